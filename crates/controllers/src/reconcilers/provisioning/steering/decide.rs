//! Decides which closed Nodes open now, and which pods are nominated first.

use std::{cmp::Reverse, collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use jiff::Timestamp;
use lifecycle_api::{Claim, Node, Pod, Stage, WhenUnsatisfiable, keys};
use lifecycle_core::Effect;

use crate::{
    hash::{HashMap, HashSet},
    rules::{
        moves::StoredMove,
        planned_pods, pods_of,
        replacement::{awaited, planned_by_move, replacements_of},
        steering::{is_closed, is_held, is_lifted, is_restricted},
    },
    runtime::{Decision, Snapshot, age, time_left},
    simulation::{Simulation, id_of},
};

/// Nodes that become usable this close together open together, so that one's pods do not take
/// another's room.
const TOGETHER: Duration = Duration::from_millis(400);
/// How long a usable Node waits for daemons, whose pods may never come.
const DAEMON_WAIT: Duration = Duration::from_secs(3);
/// An opening makes the scheduler try every pending pod, and it clears the nomination of each whose
/// Node is still closed. So a Node is restricted first while others start, or open within this time.
const RETRIES_LAST: Duration = Duration::from_secs(1);
/// A restriction helps only once all its pods tolerate it, and more would take too long to patch.
/// Nominations help one by one.
const MAX_TOLERATIONS: usize = 100;
/// Nominating more pending pods would take the client over a second, and so many fill their nodes
/// well in any order.
const LARGE_BURST: usize = 500;
/// How long a restricted Node waits for the scheduler to bind its pods.
const LONGEST_RESTRICTION: Duration = Duration::from_secs(10);
/// How long nominations alone must do, after a pod could not be given a toleration.
const AFTER_REFUSAL: Duration = Duration::from_mins(10);
/// For this long after a Node has opened, its pods are nominated again. The scheduler tries each
/// pod within ten seconds.
const RENOMINATE_FOR: Duration = Duration::from_secs(15);
/// A scheduler that has cleared so many of a pod's nominations to one node knows better.
const MAX_NOMINATIONS: u8 = 4;

/// Losing it only delays an opening by a moment.
#[derive(Default)]
pub(super) struct Memory {
    usable_since: HashMap<String, Timestamp>,
    opened: HashMap<String, Timestamp>,
    /// By the pod's UID and the Node's name.
    nominations: HashMap<(String, String), u8>,
    tolerations: HashSet<(String, String)>,
    pub(super) toleration_refused: Option<Timestamp>,
}

impl Memory {
    /// The Nodes that are closed or have just been opened. It forgets all others.
    pub(super) fn nodes(&mut self, at: Snapshot<'_>) -> Vec<Arc<Node>> {
        self.opened.retain(|_, since| time_left(*since, RENOMINATE_FOR, at.now).is_some());
        self.usable_since.retain(|name, _| at.view.node(name).is_some_and(|it| is_closed(it)));
        self.nominations.retain(|(_, node), _| self.opened.contains_key(node));
        self.tolerations.retain(|(_, node)| self.opened.contains_key(node));
        let is_ours =
            |it: &Node| at.view.claim_of(it).is_some_and(|it| at.scope.owns_claim(at.view, it));
        let nodes = at.view.all::<Node>().filter(|it| {
            (is_closed(it) || self.opened.contains_key(&it.meta.name))
                && !it.is_leaving()
                && is_ours(it)
        });
        nodes.cloned().collect()
    }
}

/// What is planned for one Node.
#[derive(Default)]
pub(super) struct Expected {
    /// Its pending pods, in an order in which each meets its rules.
    pub(super) pods: Vec<Arc<Pod>>,
    pub(super) lacks_daemons: bool,
    pub(super) is_in_large_burst: bool,
}

/// By the Node's name.
pub(super) struct Placed(pub(super) BTreeMap<String, Expected>);

impl Placed {
    pub(super) fn of(simulation: Simulation, nodes: &[Arc<Node>]) -> Self {
        let mut all: BTreeMap<_, _> =
            nodes.iter().map(|it| (it.meta.name.clone(), Expected::default())).collect();
        let names: Vec<_> = simulation.problem.nodes.iter().map(|it| it.name.clone()).collect();
        for node in scheduling::lacking_daemons(&simulation.problem) {
            let expected = names[node].as_ref().and_then(|name| all.get_mut(name));
            expected.into_iter().for_each(|it| it.lacks_daemons = true);
        }
        let solution = simulation.solve();
        let hosts: HashMap<_, _> =
            solution.plan.placements.iter().map(|it| (it.pod, it.node)).collect();
        for position in &solution.plan.order {
            let expected = hosts.get(position).and_then(|&it| all.get_mut(names[it].as_ref()?));
            if let (Some(expected), Some((pod, None))) = (expected, solution.pods.get(*position)) {
                expected.pods.push(pod.clone());
            }
        }
        let is_pending = |it: &&usize| matches!(solution.pods.get(**it), Some((_, None)));
        let is_large = hosts.keys().filter(is_pending).count() > LARGE_BURST;
        all.values_mut().for_each(|it| it.is_in_large_burst = is_large);
        Self(all)
    }
}

#[derive(Default)]
pub(super) struct Steps {
    /// Each pod with the name of its Node.
    pub(super) nominate: Vec<(Arc<Pod>, String)>,
    pub(super) open: Vec<String>,
    /// Each pod with the Node whose restriction it is to tolerate.
    pub(super) tolerate: Vec<(Arc<Pod>, Arc<Node>)>,
    pub(super) restrict: Vec<String>,
}

pub(super) fn decide(
    at: Snapshot<'_>,
    placed: &Placed,
    memory: &mut Memory,
) -> Decision<Infallible, Steps> {
    Decision::new(Steps::default(), |decision| {
        let (Snapshot { view, now, .. }, replacements) = (at, awaited(at.view, at.now));
        let may_restrict =
            memory.toleration_refused.is_none_or(|it| time_left(it, AFTER_REFUSAL, now).is_none());
        let (mut usable, mut restricted) = (Vec::new(), Vec::new());
        for (name, expected) in &placed.0 {
            let Some(node) = view.node(name).filter(|it| is_closed(it)) else { continue };
            let Some(claim) = view.claim_of(node) else { continue };
            if is_restricted(node) {
                let since =
                    memory.opened.get(name).filter(|_| may_restrict && !expected.pods.is_empty());
                match since.is_none_or(|it| decision.has_passed(*it, LONGEST_RESTRICTION, now)) {
                    true => decision.wanted.open.push(name.clone()),
                    false => restricted.push(name),
                }
                continue;
            }
            let is_kept = replacements.contains(&claim.key()) && !has_preferences(at, claim);
            if !is_usable(node, claim, expected, is_kept) {
                memory.usable_since.remove(name);
                continue;
            }
            let since = *memory.usable_since.entry(name.clone()).or_insert(now);
            let lacks_daemons = is_held(node) && expected.lacks_daemons;
            if !lacks_daemons || decision.has_passed(since, DAEMON_WAIT, now) {
                usable.push((name, age(since, now), replacements.contains(&claim.key())));
            }
        }
        // Further successors, or the Nodes of other pending pods, may be about to come.
        let has_others = at.our_claims().any(|it| {
            let is_usable = usable.iter().any(|(name, ..)| **name == it.status.node_name);
            planned_pods::outcome_pending(it)
                && !is_usable
                && view.nodes_of(it).all(|it| is_held(it))
        });
        let expects_more = has_others || usable.iter().any(|it| it.2);
        let left = usable.iter().map(|it| TOGETHER.saturating_sub(it.1)).min();
        if let Some(left) = left.filter(|it| expects_more && !it.is_zero()) {
            decision.requeue.within(left);
            usable.clear();
        }
        let recent =
            memory.opened.iter().filter(|it| time_left(*it.1, RETRIES_LAST, now).is_some());
        let busy = recent
            .map(|it| it.0)
            .chain(usable.iter().map(|it| it.0))
            .chain(restricted.iter().copied());
        let is_crowded = has_others || busy.collect::<HashSet<_>>().len() > 1;
        let pods: usize =
            usable.iter().filter_map(|it| placed.0.get(it.0)).map(|it| it.pods.len()).sum();
        let restricts = may_restrict && is_crowded && pods <= MAX_TOLERATIONS;
        for (name, ..) in usable {
            let has_pods =
                placed.0.get(name).is_some_and(|it| !it.pods.is_empty() && !it.is_in_large_burst);
            if restricts && has_pods && view.node(name).is_some_and(|it| is_held(it)) {
                decision.wanted.restrict.push(name.clone());
                restricted.push(name);
            } else {
                decision.wanted.open.push(name.clone());
            }
            memory.opened.insert(name.clone(), now);
        }
        for name in restricted {
            let Some((node, expected)) = view.node(name).zip(placed.0.get(name)) else { continue };
            let is_new =
                |it: &&Arc<Pod>| memory.tolerations.insert((it.meta.uid.clone(), name.clone()));
            let pods = expected.pods.iter().filter(is_new);
            decision.wanted.tolerate.extend(pods.map(|it| (it.clone(), node.clone())));
        }
        for (name, expected) in placed.0.iter().filter(|it| memory.opened.contains_key(it.0)) {
            if view
                .node(name)
                .is_none_or(|it| is_closed(it) && !decision.wanted.open.contains(name))
            {
                continue;
            }
            for pod in nominees(&expected.pods).filter(|_| !expected.is_in_large_burst) {
                let current = view.get::<Pod>(&pod.meta.namespace, &pod.meta.name);
                let is_due = |it: &&Arc<Pod>| {
                    it.meta.uid == pod.meta.uid
                        && it.node_name.is_empty()
                        && it.status.nominated_node.as_deref() != Some(name)
                };
                let Some(pod) = current.filter(is_due) else { continue };
                let count =
                    memory.nominations.entry((pod.meta.uid.clone(), name.clone())).or_default();
                if *count < MAX_NOMINATIONS {
                    *count += 1;
                    decision.wanted.nominate.push((pod.clone(), name.clone()));
                }
            }
        }
        // If there is no time for all, the small pods are the ones that find other room.
        decision.wanted.nominate.sort_by_key(|(pod, _)| {
            Reverse(["cpu", "memory"].map(|it| pod.spec.requests.amount(it)))
        });
        None
    })
}

/// Whether only Joiner keeps the Node from its use. A replacement that `is_kept` waits for the
/// successors of its pods, so that no other evicted pod takes their room.
fn is_usable(node: &Node, claim: &Claim, expected: &Expected, is_kept: bool) -> bool {
    // A pod that tolerates a startup taint may be the agent that removes it.
    let could_run = |pod: &Arc<Pod>| {
        node.taints.iter().all(|it| {
            is_lifted(it)
                || it.effect == Effect::PreferNoSchedule
                || it.is_tolerated_by(&pod.spec.tolerations)
        })
    };
    let is_up = claim.has_reached(Stage::Initialized);
    match &expected.pods[..] {
        [] => is_up && is_held(node) && !is_kept,
        pods => is_up || pods.iter().any(could_run),
    }
}

/// Whether a pod that is to move to `new` has a preference. Its successor would go to any node with
/// room rather than wait for a closed one, so the replacement must be open for it.
fn has_preferences(Snapshot { view, .. }: Snapshot<'_>, new: &Claim) -> bool {
    let prefers = |pod: &Pod| {
        pod.spec.spread.iter().any(|it| it.when_unsatisfiable == WhenUnsatisfiable::ScheduleAnyway)
            || pod.spec.affinity.as_ref().is_some_and(|it| {
                let terms = it.pod_affinity.preferred.len() + it.pod_anti_affinity.preferred.len();
                terms + it.node_affinity.preferred.len() > 0
            })
    };
    let (key, id) = (new.key(), id_of(&new.key()));
    let mut leaving = view.claims().filter(|it| it.meta.annotations.contains(keys::DISRUPTION));
    leaving.any(|old| {
        let moving: Option<HashSet<_>> = StoredMove::of(old)
            .map(|mut it| it.hosts.remove(&id).unwrap_or_default().into_iter().collect());
        let is_replaced = || planned_by_move(old).chain(replacements_of(old)).any(|it| it == key);
        let goes_there = |pod: &Pod| match &moving {
            Some(ids) => ids.contains(planned_pods::id_of(pod)),
            None => is_replaced(),
        };
        pods_of(view, old).any(|pod| pod.is_reschedulable() && prefers(pod) && goes_there(pod))
    })
}

/// The scheduler counts the other pods that are nominated to a node as if they ran there. So of the
/// pods that must spread, it refuses those beyond the skew, until the others are bound.
fn nominees(pods: &[Arc<Pod>]) -> impl Iterator<Item = &Arc<Pod>> {
    let mut counts = HashMap::<_, u32>::default();
    pods.iter().filter(move |pod| {
        let spread = pod.spec.spread.iter();
        let required =
            spread.filter(|it| it.when_unsatisfiable == WhenUnsatisfiable::DoNotSchedule);
        required.map(|it| it.max_skew).min().is_none_or(|skew| {
            let count = counts.entry((&pod.meta.namespace, &pod.meta.labels)).or_default();
            *count += 1;
            *count <= skew
        })
    })
}
