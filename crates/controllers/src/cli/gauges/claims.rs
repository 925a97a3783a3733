//! Claims by stage, and objects by condition.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, DisruptionReason, Marker, Node, Stage, keys};

use super::Page;
use crate::runtime::{
    Context,
    metrics::{Conditioned, catalogue::*, label, method, seconds_since, work_towards},
};

const STAGES: [&str; 5] = ["launching", "registering", "initializing", "ready", "terminating"];

/// How many objects share some labels, and since when the first of them has.
#[derive(Default)]
struct Group {
    count: u32,
    since: Option<Timestamp>,
}

impl Group {
    fn add(&mut self, since: Option<Timestamp>) {
        self.count += 1;
        self.since = self.since.into_iter().chain(since).min();
    }
}

fn ours<'a>(context: &'a Context, view: &'a View) -> impl Iterator<Item = &'a Arc<Claim>> {
    view.claims().filter(move |claim| context.scope.owns_claim(view, claim))
}

fn stage_of(claim: &Claim) -> (&'static str, Option<Timestamp>) {
    let stages = [Stage::Launched, Stage::Registered, Stage::Initialized];
    match stages.into_iter().find(|stage| !claim.has_reached(*stage)) {
        _ if claim.meta.is_deleting() => ("terminating", claim.meta.deleted),
        Some(next) => work_towards(claim, next),
        None => ("ready", claim.reached_at(Stage::Initialized)),
    }
}

pub(super) fn stages(page: &mut Page, context: &Context, view: &View) {
    let mut groups = BTreeMap::new();
    for pool in view.pools().filter(|pool| context.scope.owns_pool(view, pool)) {
        groups.extend(STAGES.map(|stage| ([&*pool.meta.name, stage], Group::default())));
    }
    let mut nodes = view.all::<Node>().count();
    for claim in ours(context, view) {
        let (stage, since) = stage_of(claim);
        groups.entry([claim.pool_name().unwrap_or_default(), stage]).or_default().add(since);
        nodes += usize::from(stage == "registering" && view.nodes_of(claim).next().is_none());
    }
    page.put(&NODE_COUNT, &[], nodes as f64);
    for (labels, group) in groups {
        page.put(&CLAIMS, &labels, group.count.into());
        page.put(&OLDEST_CLAIM, &labels, seconds_since(group.since));
    }
}

pub(super) fn conditions(page: &mut Page, context: &Context, view: &View, per_node: bool) {
    let claims = view.claims().filter(|claim| claim.is_reported(context, view));
    tally(page, claims, per_node, [CLAIM_CONDITIONS, CLAIM_CONDITION_AGE, CLAIM_DELETING]);
    let nodes = view.all::<Node>().filter(|node| node.is_reported(context, view));
    tally(page, nodes, per_node, [NODE_CONDITIONS, NODE_CONDITION_AGE, NODE_DELETING]);
    let pools = view.pools().filter(|pool| pool.is_reported(context, view));
    tally(page, pools, true, [POOL_CONDITIONS, POOL_CONDITION_AGE, POOL_DELETING]);
}

/// Without names, objects share a series, whose sum or maximum is what it would be with them.
fn tally<'a, T: Conditioned + 'a>(
    page: &mut Page,
    objects: impl Iterator<Item = &'a Arc<T>>,
    has_names: bool,
    [count, age, deletion_age]: [Metric; 3],
) {
    let (mut states, mut deleting) = (HashMap::<_, Group>::new(), HashMap::<_, Group>::new());
    for object in objects {
        let meta = object.meta();
        let (name, pool) = (if has_names { &*meta.name } else { "" }, label(meta, keys::NODE_POOL));
        for (kind, status, reason, since) in object.states() {
            states.entry([name, kind, status, reason, pool]).or_default().add(since);
        }
        if meta.is_deleting() {
            deleting.entry([name, pool]).or_default().add(meta.deleted);
        }
    }
    for (labels, group) in states {
        page.put(&count, &labels, group.count.into());
        page.put(&age, &labels, seconds_since(group.since));
    }
    for (labels, group) in deleting {
        page.put(&deletion_age, &labels, seconds_since(group.since));
    }
}

pub(super) fn eligible(page: &mut Page, context: &Context, view: &View) {
    let has_workload = |claim: &Claim| {
        let mut pods = view.nodes_of(claim).flat_map(|node| view.pods_on(&node.meta.name));
        pods.any(|pod| pod.is_reschedulable())
    };
    for (reason, marker) in [
        (DisruptionReason::Drifted, Marker::Drifted),
        (DisruptionReason::Expired, Marker::Expired),
        (DisruptionReason::Empty, Marker::Idle),
    ] {
        for version in &context.versions {
            let marked = view.claims().filter(|claim| {
                claim.version == *version
                    && claim.status.conditions.is_true(version.marker_condition(marker))
                    && context.scope.owns_claim(view, claim)
                    && !claim.is_leaving()
                    && (marker != Marker::Idle || !has_workload(claim))
            });
            let metric = version.pick(ELIGIBLE_NODES, ELIGIBLE_MACHINES);
            page.put(&metric, &[method(*version, reason)], marked.count() as f64);
        }
    }
}
