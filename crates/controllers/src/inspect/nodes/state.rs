//! Says in a word or two what is happening to a node, or why it stays. It runs no simulation, because
//! it is asked about every node each second.

use std::time::Duration;

use jiff::Timestamp;
use lifecycle_api::{Claim, DisruptionReason, Key, Node, Pool, Stage, keys};
use lifecycle_core::text::one_line;
use serde::Serialize;

use super::super::{Blocker, claim, consolidation::unsteady, disruption};
use crate::{
    hash::HashMap,
    rules::{
        bill::StoredBill,
        blockers,
        budget::BudgetUsage,
        consolidation::{count_pods, delay, node_hold, pool_hold},
        has_workload,
    },
    runtime::{Snapshot, age},
};

/// A new Node is not Ready for a while, and may appear before its claim has its provider ID.
const JOINING: Duration = Duration::from_mins(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Level {
    Trouble,
    Changing,
    Staying,
    Unmanaged,
}

#[derive(Debug, Clone, Serialize)]
pub(super) struct State {
    #[serde(rename = "state")]
    pub(super) word: String,
    pub(super) message: String,
    #[serde(skip)]
    pub(super) level: Level,
}

impl Level {
    pub(super) fn state(self, word: impl Into<String>, message: impl AsRef<str>) -> State {
        State { word: word.into(), message: one_line(message.as_ref(), 1000), level: self }
    }
}

impl State {
    pub(super) fn unmanaged(node: Option<&Node>, now: Timestamp) -> Self {
        let message = "no claim has its provider ID";
        let is_new = |it: &Node| it.meta.created.is_some_and(|at| age(at, now) < JOINING);
        match node.filter(|it| !it.is_ready()) {
            None => Level::Unmanaged.state("Unmanaged", message),
            Some(it) if is_new(it) => Level::Changing.state("Joining", format!("{message} yet")),
            Some(_) => {
                Level::Trouble.state("NotReady", format!("the Node is not Ready, and {message}"))
            }
        }
    }
}

/// What takes a look at a whole pool or cluster, and so is worked out once.
pub(super) struct Pools<'a> {
    pub(super) at: Snapshot<'a>,
    all: HashMap<Key, Facts<'a>>,
    pods: usize,
}

struct Facts<'a> {
    pool: &'a Pool,
    bill: StoredBill,
    usage: BudgetUsage,
    pause: Option<Blocker>,
    hold: Option<String>,
}

impl<'a> Pools<'a> {
    pub(super) fn new(at: Snapshot<'a>) -> Self {
        let Snapshot { view, settings, now, .. } = at;
        let facts = |pool: &'a Pool| Facts {
            pool,
            bill: StoredBill::of(view, pool),
            usage: BudgetUsage::of(view, pool, now),
            pause: disruption::pause(view, pool),
            hold: pool_hold(view, pool, settings, now),
        };
        Self {
            at,
            all: view.pools().map(|it| (it.key(), facts(it))).collect(),
            pods: count_pods(view),
        }
    }

    pub(super) fn price(&self, claim: &Claim) -> Option<f64> {
        self.all.get(&claim.pool_key()?)?.bill.price(&claim.offering()?)
    }

    pub(super) fn state(&self, claim: &Claim, node: Option<&Node>) -> State {
        let Snapshot { view, now, .. } = self.at;
        let blocker = claim::blockers(view, claim, now).into_iter().next();
        let facts = claim.pool_key().and_then(|key| self.all.get(&key));
        match (blocker, node.zip(facts), disruption::due(view, claim)) {
            (Some(it), Some((node, _)), Some(due)) if it.reason == "DisruptionBlocked" => {
                let why = blockers::any(view, claim, node, due, now).unwrap_or_default();
                let (word, _) = disruption::keeper(view, claim, node, due, &why, now);
                Level::Trouble.state(format!("{due:?}: {word}"), it.message)
            }
            (Some(it), ..) => in_transition(claim, &it),
            (None, Some((node, facts)), Some(due)) => self.awaiting_turn(facts, node, due),
            (None, Some((node, facts)), None) => self.staying(facts, claim, node),
            (None, None, _) => {
                Level::Staying.state("NoPool", "it has no pool, so it is never replaced")
            }
        }
    }

    fn awaiting_turn(&self, facts: &Facts<'_>, node: &Node, due: DisruptionReason) -> State {
        let budget = || disruption::budget(&facts.usage, facts.pool, node, due, self.at.now);
        let paused = facts.pause.clone().map(|it| ("Paused", it));
        match paused.or_else(|| Some(("Budget", budget()?))) {
            Some((word, it)) => Level::Changing.state(format!("{due:?}: {word}"), it.message),
            None => {
                Level::Changing.state(format!("{due:?}"), "it waits to be chosen for disruption")
            }
        }
    }

    fn staying(&self, facts: &Facts<'_>, claim: &Claim, node: &Node) -> State {
        let (Snapshot { view, settings, now, .. }, pool) = (self.at, facts.pool);
        let stays = |word, why: &str| Level::Staying.state(word, why);
        let reason = DisruptionReason::Underutilized;
        let hold = || {
            node_hold(view, claim, node, self.pods, now)
                .or_else(|| blockers::running_job(view, claim, node))
        };
        if node.unschedulable {
            stays("Cordoned", "it takes no new pods")
        } else if let Some(pause) = &facts.pause {
            stays("Paused", &pause.message)
        } else if pool.replicas.is_some() {
            stays("Static", "it is one of its pool's replicas")
        } else if let Some(why) = crate::rules::buffers::hold(claim) {
            stays("Buffer", &why)
        } else if !has_workload(view, claim) {
            match pool.empty_after {
                Some(_) => {
                    stays("Empty", "it has no workload pods, and stays for its pool's delay")
                }
                None => stays("Empty", "it has no workload pods, but its pool keeps empty nodes"),
            }
        } else if let Some(why) = &facts.hold {
            stays(if delay(pool, settings).is_none() { "Policy" } else { "BackingOff" }, why)
        } else if let Some(why) = hold() {
            stays(disruption::keeper(view, claim, node, reason, &why, now).0, &why)
        } else if let Some(why) = unsteady(claim) {
            stays("Settling", why)
        } else if let Some(why) = claim.meta.annotations.get(keys::UNCONSOLIDATABLE) {
            stays("Needed", why)
        } else if let Some(it) = disruption::budget(&facts.usage, pool, node, reason, now) {
            stays("Budget", &it.message)
        } else {
            stays("Needed", "no cheaper place has been found for its pods")
        }
    }
}

/// A claim that is starting, leaving or broken.
fn in_transition(claim: &Claim, blocker: &Blocker) -> State {
    use Level::{Changing, Trouble};
    let chosen = claim.disruption().map(|it| it.reason);
    let (level, word) = match blocker.reason {
        "LaunchFailed" | "Throttled" | "NodeGone" | "Unreadable" => (Trouble, blocker.reason),
        "MultipleNodesFound" => (Trouble, "DuplicateNode"),
        "TerminationFailed" => (Trouble, "DeleteFailed"),
        "ReplacementBlocked" => (Trouble, "NoReplacement"),
        "PodDisruptionBudget" => (Trouble, "Draining: PDB"),
        "PodProtected" => (Trouble, "Draining: Protected"),
        "InstanceTerminating" | "Finalizers" => (Changing, "Terminating"),
        _ if claim.meta.is_deleting() => (Changing, "Draining"),
        _ if !claim.has_reached(Stage::Launched) => (Changing, "Launching"),
        _ if !claim.has_reached(Stage::Registered) => (Changing, "Registering"),
        _ if !claim.has_reached(Stage::Initialized) => (Changing, "Initializing"),
        "NodeNotReady" => (Trouble, "NotReady"),
        _ if chosen == Some(DisruptionReason::Underutilized) => (Changing, "Consolidating"),
        _ if chosen.is_some_and(DisruptionReason::only_removes) => (Changing, "Removing"),
        _ => (Changing, "Replacing"),
    };
    let reason = chosen.map(|it| format!("it is {it:?}; ")).unwrap_or_default();
    level.state(word, reason + &blocker.message)
}
