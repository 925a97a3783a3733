//! Pools that launch nodes by themselves.

mod judged;
mod plan;
mod pools;
mod workloads;
