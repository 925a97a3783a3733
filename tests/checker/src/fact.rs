//! What the checker is told.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::Kind;

/// Something that happened. A machine goes by the name of its Node, which is never reused.
#[derive(Debug, Clone)]
#[expect(missing_docs, reason = "each variant's sentence names its fields")]
pub enum Fact {
    /// An object changed.
    Changed { kind: Kind, object: Arc<Value>, is_gone: bool },
    /// The cloud made a machine from this generation of its class.
    Launched { machine: String, pool: String, claim_uid: String, provider_id: String, image: u64 },
    /// A machine ceased to exist.
    Ended { machine: String, was_reclaimed: bool },
    /// The cloud announced that it will stop a machine at a deadline, or that it will not.
    Notice { machine: String, deadline: Option<Timestamp> },
    /// The cloud falsely said that a machine does not exist, long after it was made.
    FalselyNotFound { machine: String },
    /// Joiner told the cloud to delete a machine.
    MachineDeleted { machine: String },
    /// Joiner deleted a pod, which unlike an eviction no budget can refuse.
    PodDeleted { pod: String },
    /// Joiner evicted a pod.
    PodEvicted { pod: String },
    /// A user is about to delete this claim or its Node.
    UserDeleting { claim_uid: String },
    /// A user is about to edit a node class.
    NewImage { class: String, image: u64 },
    /// A user is about to edit the spec of a flawed pool.
    PoolEdited { pool: String },
    /// A user has paused or resumed a pool.
    Paused { pool: String, is_paused: bool },
    /// The other writer is about to take its finalizer off a Node.
    Released { node: String },
    /// A user wants none of the workload's pods any more.
    ScaledToZero { app: String },
    /// A user, a workload or a fault gave Joiner something new to react to. The rule that
    /// purchases and evictions stop is checked from the first of these on.
    Input { what: String },
}

/// A fact, and when it happened.
#[derive(Debug, Clone)]
pub struct Entry {
    /// The API server's revision at that moment.
    pub revision: u64,
    /// The time.
    pub at: Timestamp,
    /// What happened.
    pub fact: Fact,
}

/// What the rules must know about a run, and cannot see in its facts.
#[derive(Debug, Clone, Default)]
pub struct Terms {
    /// How long Joiner waits to learn of a claim's machine.
    pub launch_timeout: SignedDuration,
    /// How long Joiner waits for a Node.
    pub registration_timeout: SignedDuration,
    /// How old Joiner's knowledge may be, given the faults.
    pub staleness: SignedDuration,
    /// How long a pod of the [healthy pool](crate::keys::HEALTHY_POOL) may be pending.
    pub patience: SignedDuration,
    /// Whether node repair is on.
    pub repairs: bool,
    /// The pools that can never run their pods, whose label `app` has the pool's name.
    pub flawed_pools: Vec<&'static str>,
    /// Those of them that have more than one pod, so that a first try may buy several machines.
    pub crowded_pools: Vec<&'static str>,
    /// How many machines the cloud's reservation has.
    pub reservation: usize,
    /// The CPUs of each instance type.
    pub cpus: BTreeMap<&'static str, u64>,
    /// The price of each instance type, on demand and spot. It is empty if prices change.
    pub prices: BTreeMap<&'static str, [f64; 2]>,
}
