//! Decides whether a pod may be evicted now without an outage, and how long a drain waits for that.

#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use cloudprovider::DeleteReason;
use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{
    Claim, Deployment, DisruptionReason, Node, Pod, Pool, keys, storage::VolumeClaim,
};
use lifecycle_core::names;

use super::{controls, delete_first, delete_reason, restore::pool_owner, workloads};
use crate::{hash::HashSet, runtime::age};

/// How long a drain that must end waits for other pods to be Ready, and for Jobs.
pub(super) const SUCCESSOR_WAIT: Duration = Duration::from_mins(30);
const JOB_WAIT: Duration = Duration::from_hours(4);
/// The wait for a pod that has no node, if none is bought for it until this one is gone.
const UNREPLACED_WAIT: Duration = Duration::from_mins(1);
/// A Job outlasts a restart of its kubelet. Kubernetes itself evicts it after this long.
const NOT_READY_WAIT: Duration = Duration::from_mins(5);

const FEW_PODS: usize = 4;

/// How the drain of one node treats its pods' workloads.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Terms {
    pub(crate) began: Option<Timestamp>,
    /// By when the pods must be gone, whatever happens to their workloads.
    pub(crate) deadline: Option<Timestamp>,
    /// From when the waits count; `None` if the drain waits for no workload.
    pub(crate) waits_from: Option<Timestamp>,
    /// Whether the node goes without a replacement for its pods.
    pub(crate) is_unreplaced: bool,
    pub(crate) follows_karpenter: bool,
}

/// When the drain of a node that goes only to save money has to end too, which is at its expiry.
pub(crate) fn saving_until(view: &View, claim: &Claim) -> Option<Timestamp> {
    claim.disruption().filter(|it| it.reason.only_saves())?;
    let life = claim.spec.expire_after.as_ref().and_then(|life| life.get());
    let expiry = claim.meta.created.zip(life).and_then(|(at, life)| at.checked_add(life).ok());
    let waits = !controls::follows_karpenter(view, claim) && !has_lost_pool(view, claim);
    waits.then(|| expiry.unwrap_or(Timestamp::MAX))
}

fn has_lost_pool(view: &View, claim: &Claim) -> bool {
    // The times keep a cache that still has an earlier pool of that name from misleading.
    let is_recreated = |pool: &Pool| {
        pool.meta.created > claim.meta.created
            && pool_owner(claim).is_some_and(|owner| owner.uid != pool.meta.uid)
    };
    let is_lost = |pool: &Arc<Pool>| pool.meta.is_deleting() || is_recreated(pool);
    claim.pool_key().is_some_and(|key| view.pool(&key).is_none_or(is_lost))
}

impl Terms {
    /// `claim` is deleting, or has been chosen for disruption.
    pub(crate) fn of(view: &View, claim: &Claim, now: Timestamp) -> Self {
        let (reason, began) = (claim.disruption().map(|it| it.reason), claim.meta.deleted);
        let follows_karpenter = controls::follows_karpenter(view, claim);
        // A user who deletes a node or its pool wants it gone, as with `kubectl drain`.
        let is_chosen = reason.is_some()
            || matches!(
                delete_reason::of(Some(claim), &[], &[]),
                DeleteReason::Expired | DeleteReason::Interrupted | DeleteReason::NotInitialized
            );
        let from = saving_until(view, claim).max(began).unwrap_or(now);
        Self {
            began,
            deadline: super::deadline::of(claim),
            waits_from: (is_chosen && !follows_karpenter && !has_lost_pool(view, claim))
                .then_some(from),
            is_unreplaced: reason == Some(DisruptionReason::OverLimit)
                || delete_first::applies(view, claim)
                || claim.disruption().and_then(|it| it.planned?.blocked).is_some(),
            follows_karpenter,
        }
    }

    /// The terms of a Node that is being deleted; `None` if it stays.
    pub(crate) fn of_node(view: &View, node: &Node, now: Timestamp) -> Option<Self> {
        match view.claim_of(node).filter(|it| it.meta.is_deleting()) {
            Some(claim) => Some(Self::of(view, claim, now)),
            None => node.meta.deleted.map(|it| Self { began: Some(it), ..Self::default() }),
        }
    }

    /// When a wait of this length ends.
    fn end(&self, wait: Duration) -> Option<Timestamp> {
        let end = self.waits_from?.checked_add(wait).unwrap_or(Timestamp::MAX);
        Some(self.deadline.map_or(end, |deadline| deadline.min(end)))
    }

    fn only_saves(&self, now: Timestamp) -> bool {
        self.waits_from.is_some_and(|from| now < from) && self.deadline.is_none()
    }

    /// Whether `pod` has a controller that will make another once the drain has evicted it.
    pub(crate) fn comes_back(&self, view: &View, pod: &Pod) -> bool {
        let finishes = self.waits_from.is_some() && workloads::is_left_to_finish(view, pod);
        self.follows_karpenter || pod.workload().is_some() && !finishes
    }
}

/// What a drain does with a pod next.
#[derive(Debug, PartialEq)]
pub(crate) enum Turn {
    /// With a pod that the API server must still show as Ready.
    Evict(Option<Arc<Pod>>),
    /// Takes it out of its ReplicaSet, which then starts its successor.
    Release,
    /// It was released, and would have gone with its Deployment's other pods.
    Delete,
    Wait(Wait),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Wait {
    why: String,
    until: Timestamp,
}

impl std::fmt::Display for Wait {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.until {
            until if until == Timestamp::MAX => write!(f, "{}, however long that takes", self.why),
            until => write!(f, "{}, until {until:.0} at the latest", self.why),
        }
    }
}

/// The evictions that have been asked for, and that the cache may not show yet.
#[derive(Debug, Default, Clone)]
pub(crate) struct Evicting {
    pub(crate) uids: HashSet<String>,
    /// Their workloads, as text.
    pub(crate) workloads: HashSet<String>,
}

impl Evicting {
    pub(crate) fn add(&mut self, pod: &Pod) {
        self.uids.insert(pod.meta.uid.clone());
        self.workloads.extend(pod.workload().map(|it| it.to_string()));
    }
}

pub(crate) fn turn(
    view: &View,
    pod: &Pod,
    terms: &Terms,
    evicting: &Evicting,
    now: Timestamp,
) -> Turn {
    let wait = |why: String, longest| match terms.end(longest).filter(|end| now < *end) {
        Some(until) => Turn::Wait(Wait { why: format!("pod {} {why}", pod.path()), until }),
        None => Turn::Evict(None),
    };
    let is_wanted = |it: &Arc<Deployment>| it.replicas > 0 && !it.meta.is_deleting();
    if pod.is_released() && !workloads::deployment(view, pod).is_some_and(is_wanted) {
        return Turn::Delete;
    }
    if !pod.is_workload() || terms.follows_karpenter {
        return Turn::Evict(None);
    }
    if workloads::is_left_to_finish(view, pod) {
        let may_work = |node: &Arc<Node>| {
            let since = node.condition("Ready").and_then(|it| it.since);
            node.is_ready() || since.is_some_and(|it| age(it, now) < NOT_READY_WAIT)
        };
        return match view.node(&pod.node_name).is_some_and(may_work) {
            true => wait("is left to finish".into(), JOB_WAIT),
            false => Turn::Evict(None),
        };
    }
    let has_consent = workloads::has_consent(view, pod);
    let has_budget = view.budgets_of(pod).next().is_some();
    // Even a drain that waits for no workload gets past `minAvailable: 1` this way.
    let still_waits = terms.end(SUCCESSOR_WAIT).is_some_and(|end| now < end);
    if (still_waits || has_budget && !has_consent) && workloads::surges(view, pod) {
        return Turn::Release;
    }
    let Some(workload) = pod.workload().filter(|_| !pod.spec.runs_to_completion) else {
        return match terms.only_saves(now) && !has_consent && pod.workload().is_none() {
            true => wait("has no controller".into(), Duration::ZERO),
            false => Turn::Evict(None),
        };
    };
    if !pod.status.is_ready || has_budget && !pod.is_released() {
        return Turn::Evict(None);
    }
    // The successor of a pod that has just gone may not exist yet.
    let is_replacing = workloads::replicas(view, pod).is_none()
        && evicting.workloads.contains(&workload.to_string());
    if workloads::is_only_replica(view, pod) && !pod.is_released() && !is_replacing {
        return match terms.only_saves(now) && !has_consent {
            true => wait(format!("is the only replica of {workload}"), Duration::ZERO),
            false => Turn::Evict(None),
        };
    }
    match takes_over(view, pod, terms, evicting, now) {
        // With few pods, a cache that is behind could hide an outage.
        Ok(other) => Turn::Evict(
            workloads::siblings(view, pod).nth(FEW_PODS).is_none().then(|| other.clone()),
        ),
        Err(why) => {
            let has_no_node = workloads::siblings(view, pod).any(|it| it.is_provisionable());
            wait(
                why,
                if terms.is_unreplaced && has_no_node { UNREPLACED_WAIT } else { SUCCESSOR_WAIT },
            )
        }
    }
}

/// The pod that keeps the workload available without `pod`, or what that waits for.
fn takes_over<'a>(
    view: &'a View,
    pod: &'a Pod,
    terms: &Terms,
    evicting: &Evicting,
    now: Timestamp,
) -> Result<&'a Arc<Pod>, String> {
    let Some(workload) = pod.workload() else { return Err("has no controller".into()) };
    let is_up = |it: &&Arc<Pod>| {
        it.status.is_ready && !it.meta.is_deleting() && !evicting.uids.contains(&it.meta.uid)
    };
    let others = || workloads::siblings(view, pod);
    if workload.kind == "StatefulSet"
        && (!others().all(|it| is_up(&it)) || workloads::lacks_a_replica(view, pod))
    {
        return Err(format!("waits for the other pods of {workload} to be Ready"));
    }
    // A pod that another drain may take sooner is no cover. Of two equal drains one must go first.
    let lasts = |it: &&Arc<Pod>| {
        let theirs = view.node(&it.node_name).and_then(|node| Terms::of_node(view, node, now));
        theirs.is_none_or(|it| {
            it.end(SUCCESSOR_WAIT) >= terms.end(SUCCESSOR_WAIT)
                || it.deadline.is_none() && it.end(SUCCESSOR_WAIT) > Some(now)
        })
    };
    let found = others().filter(is_up).find(lasts);
    found.ok_or_else(|| format!("waits for another pod of {workload} to be Ready"))
}

/// What the removal of `node` would cost, which a saving is not worth. Jobs are left out, because
/// they end by themselves.
pub(crate) fn loss(view: &View, node: &Node, now: Timestamp) -> Option<String> {
    let mut pods = view.pods_on(&node.meta.name).filter(|it| it.is_reschedulable());
    let of_pod = |pod: &Arc<Pod>| {
        if pod.spec.runs_to_completion || pod.meta.is_deleting() {
            return None;
        }
        let is_alone = pod.workload().is_none() || workloads::is_only_replica(view, pod);
        let why = match pod.workload() {
            _ if is_alone && workloads::has_consent(view, pod) => return None,
            None => "has no controller".into(),
            Some(workload) if workloads::is_only_replica(view, pod) => {
                let cause = workloads::may_surge(view, pod).err()?;
                format!(
                    "is the only replica of {workload}, and cannot get its successor first, because {cause}"
                )
            }
            Some(_) if !pod.status.is_ready || view.budgets_of(pod).next().is_some() => {
                return None;
            }
            Some(_) => takes_over(view, pod, &Terms::default(), &Evicting::default(), now).err()?,
        };
        Some(format!("pod {} {why}", pod.path()))
    };
    pods.find_map(of_pod).or_else(|| local_volume(view, node))
}

fn local_volume(view: &View, node: &Node) -> Option<String> {
    let is_expendable = |volume: &str| {
        view.pods_on(&node.meta.name).any(|pod| {
            let claims = pod.volume_claims.iter();
            let mut claims =
                claims.filter_map(|it| view.get::<VolumeClaim>(&pod.meta.namespace, it));
            claims.find(|it| it.volume_name() == Some(volume)).is_some_and(|claim| {
                claim.meta.owner("v1", "Pod").is_some()
                    || pod.meta.annotations.is_true(keys::SAFE_TO_EVICT)
            })
        })
    };
    let hosts = node.meta.labels.get(names::HOSTNAME).into_iter().chain([&*node.meta.name]);
    let kept = hosts.flat_map(|it| view.volumes_on(it)).find(|it| !is_expendable(&it.meta.name))?;
    Some(format!("it has the data of the local volume {}", kept.meta.name))
}
