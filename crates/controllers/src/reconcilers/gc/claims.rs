//! Decides which claims to delete because their instance or their Node is gone.

use std::sync::Arc;

use cloudprovider::{Instance, InstanceState};
use lifecycle_api::{Claim, Stage};
use tokio::time::Instant;

use super::invalid::Problems;
use crate::{
    hash::{HashMap, HashSet},
    runtime::{CloudInfo, Snapshot, stored_time_left},
};

#[derive(Debug)]
pub(super) enum Action {
    GetInstances(Vec<Arc<Claim>>),
    ReadNodes(Vec<Arc<Claim>>),
    /// With the reason for the log.
    DeleteClaims(Vec<Arc<Claim>>, &'static str),
}

/// What one pass has found out so far.
#[derive(Default)]
pub(super) struct Observed<'a> {
    /// The claims to check. They are read before the cloud is listed.
    pub(super) claims: Vec<Arc<Claim>>,
    pub(super) instances: &'a [Instance],
    /// The answers of the get calls that succeeded, by claim UID.
    pub(super) lookups: Option<HashMap<String, Option<Instance>>>,
    pub(super) has_read_nodes: bool,
}

/// The claims whose instances the cloud has had time to show.
pub(super) fn past_grace(at: Snapshot<'_>) -> Vec<Arc<Claim>> {
    let is_old = |since| stored_time_left(since, at.settings.gc_grace, at.now).is_none();
    let launched = at.our_claims().filter(|claim| claim.provider_id().is_some());
    launched
        .filter(|claim| claim.reached_at(Stage::Launched).is_some_and(is_old))
        .cloned()
        .collect()
}

/// Deletes a claim only if the listing lacks its instance, a get call agrees, and no Node of it is
/// Ready when it is read again.
pub(super) fn without_instance(
    at: Snapshot<'_>,
    cloud: &CloudInfo,
    seen: &Observed<'_>,
) -> Option<Action> {
    let is_alive = |instance: &&Instance| instance.state != InstanceState::Terminating;
    let listed: HashMap<_, _> =
        seen.instances.iter().filter(is_alive).map(|it| (&*it.provider_id, it)).collect();
    let (mut claims, problems) = (seen.claims.clone(), Problems::new(seen.instances));
    claims.retain(|claim| {
        let instance = claim.provider_id().and_then(|id| listed.get(id));
        let lookup = seen.lookups.as_ref().map(|all| all.get(&claim.meta.uid));
        !instance.is_some_and(|instance| cloud.instance_of(claim).matches(instance))
            && problems.of(claim).is_none()
            && !at.view.nodes_of(claim).any(|node| node.may_be_ready())
            && lookup
                .is_none_or(|answer| answer.is_some_and(|it| !it.iter().any(|it| is_alive(&it))))
    });
    match seen.lookups {
        _ if claims.is_empty() => None,
        None => Some(Action::GetInstances(claims)),
        Some(_) if !seen.has_read_nodes => Some(Action::ReadNodes(claims)),
        Some(_) => Some(Action::DeleteClaims(claims, "its instance is gone")),
    }
}

/// When each registered claim was first seen without a Node, by UID. A kubelet registers again only
/// if it restarts, so the instance of such a claim is of no use.
#[derive(Default)]
pub(super) struct MissingNodes(HashMap<String, Instant>);

impl MissingNodes {
    /// Brings the times up to date, and returns the claims that have had no Node for `--gc-grace`.
    pub(super) fn overdue(&mut self, at: Snapshot<'_>, now: Instant) -> Vec<Arc<Claim>> {
        let registered = at.our_claims().filter(|claim| claim.has_reached(Stage::Registered));
        let mut claims: Vec<_> =
            registered.filter(|claim| at.view.nodes_of(claim).next().is_none()).cloned().collect();
        let uids: HashSet<_> = claims.iter().map(|claim| claim.meta.uid.clone()).collect();
        self.0.retain(|uid, _| uids.contains(uid));
        claims.retain(|claim| {
            now - *self.0.entry(claim.meta.uid.clone()).or_insert(now) >= at.settings.gc_grace
        });
        claims
    }
}

/// Deletes the overdue claims that have no Node on the API server either.
pub(super) fn without_node(at: Snapshot<'_>, seen: &Observed<'_>) -> Option<Action> {
    let mut claims = seen.claims.clone();
    claims.retain(|claim| at.view.nodes_of(claim).next().is_none());
    match seen.has_read_nodes {
        _ if claims.is_empty() => None,
        false => Some(Action::ReadNodes(claims)),
        true => Some(Action::DeleteClaims(claims, "its Node is gone")),
    }
}
