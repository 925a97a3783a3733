//! The counter's gauges: pools' usage, claims by stage, and objects by condition.

use std::{collections::BTreeMap, sync::Arc};

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, Node, Stage, keys};
use lifecycle_core::Quantity;

use super::conditions::Conditioned;
use crate::{
    hash::HashMap,
    runtime::{
        Context,
        metrics::{Page, catalogue::*, label, seconds_since, work_towards},
    },
};

pub(super) fn write(page: &mut Page, context: &Context, view: &View) {
    usage(page, context, view);
    stages(page, context, view);
    conditions(page, context, view, context.settings.metrics_per_node);
}

fn usage(page: &mut Page, context: &Context, view: &View) {
    for pool in view.pools().filter(|pool| context.scope.owns_pool(view, pool)) {
        let (version, name, totals) = (pool.version, [&*pool.meta.name], view.totals(&pool.key()));
        let mut usage = totals.capacity;
        usage.set(keys::NODES, Quantity::whole(totals.nodes));
        for (resource, limit) in pool.limits.entries() {
            // A query that divides by the limit needs both series.
            let used = usage.amount(resource);
            usage.set(resource, used);
            if version == ApiVersion::V1Alpha5 {
                let share = if limit.is_zero() { 1.0 } else { used.as_f64() / limit.as_f64() };
                page.put_resource(&PROVISIONER_PERCENT, &name, resource, 100.0 * share);
            }
        }
        page.put_resources(&version.pick(POOL_LIMIT, PROVISIONER_LIMIT), &name, &pool.limits);
        page.put_resources(&version.pick(POOL_USAGE, PROVISIONER_USAGE), &name, &usage);
    }
}

const STAGES: [&str; 6] =
    ["launching", "registering", "initializing", "ready", "not_ready", "terminating"];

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

fn stage_of(view: &View, claim: &Claim) -> (&'static str, Option<Timestamp>) {
    let stages = [Stage::Launched, Stage::Registered, Stage::Initialized];
    let initialized = claim.reached_at(Stage::Initialized);
    match stages.into_iter().find(|stage| !claim.has_reached(*stage)) {
        _ if claim.meta.is_deleting() => ("terminating", claim.meta.deleted),
        Some(next) => work_towards(claim, next),
        None if view.nodes_of(claim).any(|node| node.may_be_ready()) => ("ready", initialized),
        None => {
            let since = view.nodes_of(claim).find_map(|node| node.condition("Ready")?.since);
            ("not_ready", since.or(initialized))
        }
    }
}

fn stages(page: &mut Page, context: &Context, view: &View) {
    let mut groups = BTreeMap::new();
    for pool in view.pools().filter(|pool| context.scope.owns_pool(view, pool)) {
        groups.extend(STAGES.map(|stage| ([&*pool.meta.name, stage], Group::default())));
    }
    let mut nodes = view.all::<Node>().count();
    for claim in view.claims().filter(|claim| context.scope.owns_claim(view, claim)) {
        let (stage, since) = stage_of(view, claim);
        groups.entry([claim.pool_name().unwrap_or_default(), stage]).or_default().add(since);
        nodes += usize::from(stage == "registering" && view.nodes_of(claim).next().is_none());
    }
    page.put(&NODE_COUNT, &[], nodes as f64);
    for (labels, group) in groups {
        page.put(&CLAIMS, &labels, group.count.into());
        page.put(&OLDEST_CLAIM, &labels, seconds_since(group.since));
    }
}

fn conditions(page: &mut Page, context: &Context, view: &View, per_node: bool) {
    let claims = view.claims().filter(|claim| claim.is_reported(context, view));
    by_condition(page, claims, per_node, [CLAIM_CONDITIONS, CLAIM_CONDITION_AGE, CLAIM_DELETING]);
    let nodes = view.all::<Node>().filter(|node| node.is_reported(context, view));
    by_condition(page, nodes, per_node, [NODE_CONDITIONS, NODE_CONDITION_AGE, NODE_DELETING]);
    let pools = view.pools().filter(|pool| pool.is_reported(context, view));
    by_condition(page, pools, true, [POOL_CONDITIONS, POOL_CONDITION_AGE, POOL_DELETING]);
}

/// Without names, objects share a series, whose sum or maximum is what it would be with them.
fn by_condition<'a, T: Conditioned + 'a>(
    page: &mut Page,
    objects: impl Iterator<Item = &'a Arc<T>>,
    has_names: bool,
    [count, age, deletion_age]: [Metric; 3],
) {
    let (mut states, mut deleting) =
        (HashMap::<_, Group>::default(), HashMap::<_, Group>::default());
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn an_initialized_claim_is_ready_only_while_its_node_is() {
        for (status, expected) in [
            (Some("True"), ("ready", 60)),
            (Some("False"), ("not_ready", 5)),
            (Some("Unknown"), ("not_ready", 5)),
            (None, ("not_ready", 60)),
        ] {
            let ready = |it| json!({"status": {"conditions": [condition("Ready", it, 5)]}});
            let fixture = Fixture::new(status.map(|it| node("a", ready(it))));
            fixture.put(claim_at(Stage::Initialized, "a", json!({})));
            let found = stage_of(&fixture.cluster.view(), &fixture.claim("a"));
            assert_eq!(found, (expected.0, Some(ago(expected.1))));
        }
    }
}
