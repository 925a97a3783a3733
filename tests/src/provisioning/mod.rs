//! Pools that launch nodes by themselves.

mod edit;
mod like_for_like;
mod optional;
mod plan;
mod plan_files;
mod plan_inputs;
mod pools;
mod predictions;
mod savings;
mod scheduler;
mod surprises;
mod workloads;
