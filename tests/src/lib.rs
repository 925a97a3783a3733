//! End-to-end tests. Each has a control plane of its own: the simulation's if its clock is paused,
//! and otherwise a real one.
//!
//! They read and write plain JSON, so that they see what users see and not what Joiner's own
//! types make of it.
#![cfg(test)]

mod aws;
mod bad_input;
mod chart;
mod compatibility;
mod contract;
mod crash_points;
mod crd_rules;
mod disruption;
mod embedding;
mod encodings;
mod faults;
mod harness;
mod inspection;
mod isolation;
mod lifecycle;
mod manual;
mod monitoring;
mod node_control;
mod providers;
mod provisioning;
mod proxy;
