//! A voluntary disruption in progress, as it is stored on its claim.
//!
//! Disruption and provisioning may be separate processes, and either may be killed, so they talk
//! through this one annotation: disruption sets it, and provisioning adds its answer.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{ApiVersion, Claim, Key, keys, v1};

/// Why a node is disrupted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DisruptionReason {
    /// The node runs no workload pods.
    Empty,
    /// The node has outlived its pool's expiry time.
    Expired,
    /// The node no longer matches its pool.
    Drifted,
    /// The node's pods fit on cheaper nodes.
    Underutilized,
    /// The cloud has announced that it will stop the node.
    Interrupted,
    /// The node's pool enforces its limits, and is above one.
    OverLimit,
}

impl DisruptionReason {
    /// The budget reason that this disruption counts against. Expiry and interruption count as
    /// `Drifted`, because budgets have no reasons for them.
    pub fn budget_reason(self) -> v1::BudgetReason {
        match self {
            Self::Empty => v1::BudgetReason::Empty,
            Self::Expired | Self::Drifted | Self::Interrupted => v1::BudgetReason::Drifted,
            Self::Underutilized | Self::OverLimit => v1::BudgetReason::Underutilized,
        }
    }

    /// Whether the node goes without any node taking its place.
    pub fn only_removes(self) -> bool {
        matches!(self, Self::Empty | Self::OverLimit)
    }

    /// Whether the node goes only to save money.
    pub fn only_saves(self) -> bool {
        matches!(self, Self::Empty | Self::Underutilized)
    }
}

/// A voluntary disruption in progress.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Disruption {
    /// Why the node is disrupted.
    pub reason: DisruptionReason,
    /// When the node was chosen for disruption.
    pub since: Timestamp,
    /// The replacement that provisioning planned; `None` until it has planned one.
    #[serde(rename = "answer", skip_serializing_if = "Option::is_none")]
    pub planned: Option<Replacement>,
    /// The generations of the pool and of its node class when the node was chosen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generations: Option<(i64, Option<i64>)>,
    /// How many answers were withdrawn, because other pods took the room that they had planned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u8>,
}

impl Disruption {
    /// A disruption whose replacement is not planned yet.
    pub fn new(reason: DisruptionReason, since: Timestamp) -> Self {
        Self { reason, since, planned: None, generations: None, retries: None }
    }
}

/// Where the pods of a disrupted node will go.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Replacement {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    node_claims: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    machines: Vec<String>,
    /// Why the node cannot be replaced, if it cannot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocked: Option<String>,
}

impl Replacement {
    /// Adds a claim that must be initialized before the node is drained.
    pub fn add(&mut self, claim: &Key) {
        let names = claim.version.pick(&mut self.node_claims, &mut self.machines);
        if !names.contains(&claim.name) {
            names.push(claim.name.clone());
        }
    }

    /// The claims that must be initialized before the node is drained.
    pub fn claims(&self) -> impl Iterator<Item = Key> {
        let v1 = self.node_claims.iter().map(|name| Key::new(ApiVersion::V1, name));
        v1.chain(self.machines.iter().map(|name| Key::new(ApiVersion::V1Alpha5, name)))
    }
}

impl Claim {
    /// The voluntary disruption that it has been chosen for.
    pub fn disruption(&self) -> Option<Disruption> {
        serde_json::from_str(self.meta.annotations.get(keys::DISRUPTION)?).ok()
    }

    /// Stores or removes its disruption.
    pub fn set_disruption(&mut self, disruption: Option<&Disruption>) {
        match disruption {
            Some(it) => {
                self.meta.annotations.set(keys::DISRUPTION, serde_json::json!(it).to_string())
            }
            None => drop(self.meta.annotations.remove(keys::DISRUPTION)),
        }
    }

    /// Whether it is deleting or has been chosen for disruption.
    pub fn is_leaving(&self) -> bool {
        self.meta.is_deleting() || self.meta.annotations.contains(keys::DISRUPTION)
    }
}
