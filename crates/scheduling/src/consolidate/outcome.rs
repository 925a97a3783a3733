//! Consolidation's output.

use std::{collections::BTreeMap, sync::Arc};

use lifecycle_api::{Key, Pod};

use crate::{Plan, Reason};

/// What one pass has found. Nodes are indices into [`Problem::nodes`](crate::Problem::nodes).
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Consolidation {
    /// The moves to begin now.
    pub moves: Vec<Move>,
    /// The nodes that should go too, once the budgets allow it. No move puts a pod on them.
    pub later: Vec<usize>,
    /// The nodes that were tried alone, each with why it stays.
    pub stays: Vec<(usize, Stay)>,
}

/// Nodes to remove together, and where their pods go.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Move {
    /// The nodes to remove.
    pub removed: Vec<usize>,
    /// Their price per hour.
    pub price: f64,
    /// Their pods that need another node.
    pub pods: Vec<Arc<Pod>>,
    /// The indices of those to evict before the others, which could otherwise take their room.
    pub first: Vec<usize>,
    /// Copies of some of the pods. They keep the room that the scheduler is expected to waste.
    pub spare: Vec<Arc<Pod>>,
    /// A place for each of those pods, and after them for each copy.
    pub plan: Plan,
    /// The most that each of the plan's new nodes may cost. Together they still save enough.
    pub ceilings: Vec<f64>,
    /// Its score in each pool that has the policy `Balanced`.
    pub scores: BTreeMap<Key, f64>,
}

impl Move {
    /// How much less the fleet costs per hour afterwards.
    pub fn saving(&self) -> f64 {
        self.price - self.plan.price()
    }
}

/// Why a node is not removed. It prints as one line.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Stay {
    /// A pod that needs a node is planned for it.
    #[error("pod {0} is expected on it")]
    Expects(String),
    /// One of its pods fits on no other node, and on no new one.
    #[error("pod {pod} fits nowhere else: {reason}")]
    NoRoom {
        /// The pod's namespace and name.
        pod: String,
        /// Why no pool launches a node for it.
        reason: Reason,
    },
    /// Replacing it saves too little.
    #[error(
        "{}a move would change the price from {price:.4} to {after:.4} per hour, and must bring it to {ceiling:.4} or less",
        .pod.as_ref().map(|pod| format!("pod {pod} fits on no other node; ")).unwrap_or_default()
    )]
    SmallSaving {
        /// A pod that needs a new node.
        pod: Option<String>,
        /// The node's price.
        price: f64,
        /// The price of its replacements.
        after: f64,
        /// The most that they may cost.
        ceiling: f64,
    },
    /// It is a spot node, and so would its replacement be.
    #[error(
        "a cheaper spot node would save {0:.4} per hour, but the feature gate SpotToSpotConsolidation is off"
    )]
    SpotToSpot(f64),
    /// A spot node has too few cheaper instance types to choose from.
    #[error("only {0} spot instance types are cheap enough to replace it, and 15 are needed")]
    FewSpotTypes(usize),
    /// Too few values of this label are cheap enough.
    #[error("the instance types that are cheap enough to replace it do not meet minValues of {0}")]
    MinValues(String),
    /// The saving is too small for the disruption, under the policy `Balanced`.
    #[error("its move scores {0:.2} under the policy Balanced, and needs 0.50")]
    Unbalanced(f64),
    /// The saving is too small a share of the pool's bill for the share of its pods that would move.
    #[error(
        "its move would save {0:.4} per hour, which is too little of its pool's bill for its evictions"
    )]
    NotWorthEvictions(f64),
    /// Replicas that prefer to be apart would lose one of the hosts or zones that they keep.
    #[error("pod {pod} prefers to be apart from its replicas by {key}, and they would be less so")]
    Apart {
        /// The pod's namespace and name.
        pod: String,
        /// The topology key.
        key: String,
    },
    /// The move would need more new nodes than one move may have.
    #[error("replacing it would take {0} new nodes, which is too many for one move")]
    ManyNodes(usize),
}
