//! Closes the nodes that are about to go, so that no evicted pod lands on one and moves twice.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use lifecycle_api::{Key, Node, keys};

use crate::{
    hash::{HashMap, HashSet},
    rules::{
        blockers, controls,
        roll::{is_rolling, next_in_roll},
        steering::{candidate_taint, is_candidate_taint},
    },
    runtime::{Snapshot, time_left},
};

/// A roll keeps its nodes closed from one command to the next.
const BETWEEN_COMMANDS: Duration = Duration::from_secs(20);

/// Why nodes are closed. After a restart they are opened, until there is a reason again.
#[derive(Default)]
pub(super) struct Candidates {
    /// The names of the Nodes that the last search of consolidation would remove next.
    pub(super) of_consolidation: HashSet<String>,
    /// When each pool was last seen to roll.
    pub(super) rolling: HashMap<Key, Timestamp>,
}

impl Candidates {
    /// Each Node whose taint is wrong, with the Node as it should be.
    pub(super) fn changes(&mut self, at: Snapshot<'_>) -> Vec<(Arc<Node>, Node)> {
        let Snapshot { view, now, .. } = at;
        let mut pools = at.our_pools();
        pools.retain(|it| !controls::is_paused(view, it));
        let rolling = pools.iter().filter(|it| is_rolling(view, it, now));
        self.rolling.extend(rolling.map(|it| (it.key(), now)));
        self.rolling.retain(|_, seen| time_left(*seen, BETWEEN_COMMANDS, now).is_some());
        let rolling = pools.iter().filter(|it| self.rolling.contains_key(&it.key()));
        let in_roll: HashSet<_> = rolling.flat_map(|it| next_in_roll(view, it, now)).collect();
        let nodes =
            at.our_claims().flat_map(|claim| view.nodes_of(claim).map(move |it| (claim, it)));
        let changes = nodes.filter(|(_, it)| !it.is_leaving()).filter_map(|(claim, stored)| {
            let name = &stored.meta.name;
            let is_wanted = (in_roll.contains(&**name) || self.of_consolidation.contains(name))
                && !blockers::is_nominated(claim, now)
                && blockers::pause(view, claim).is_none();
            let is_right = stored.has_taint(keys::DISRUPTION_CANDIDATE) == is_wanted
                && !stored.has_taint(keys::CONSOLIDATION_CANDIDATE);
            (!is_right).then(|| {
                let mut node = Node::clone(stored);
                node.taints.retain(|it| !is_candidate_taint(it));
                node.taints.extend(is_wanted.then(candidate_taint));
                (stored.clone(), node)
            })
        });
        changes.collect()
    }
}
