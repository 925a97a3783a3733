//! Provisioning's metrics: what Nodes offer, what their pods request, and how long pods wait.

use std::sync::Arc;

use cluster_state::View;
use lifecycle_api::{ApiVersion, Node, Phase, Pod, keys};
use lifecycle_core::{Resources, names};

use crate::{
    rules::{bill::Bill, controls, pool_conditions},
    runtime::{
        Context,
        metrics::{Page, catalogue::*, label, seconds_since},
    },
};

pub(super) fn write(page: &mut Page, context: &Context, view: &View) {
    utilization(page, view);
    for pool in view.pools().filter(|pool| context.scope.owns_pool(view, pool)) {
        let (name, bill) = (&*pool.meta.name, Bill::of(view, pool));
        page.put(&POOL_PRICE, &[name], bill.price_per_hour);
        page.put(&POOL_PAUSED, &[name], f64::from(u8::from(controls::is_paused(view, pool))));
        for (resource, share) in bill.requested {
            page.put(&POOL_REQUESTED, &[name, resource], share);
        }
        for kind in pool_conditions::ALL {
            let has_failed = pool_conditions::failed(pool, kind).is_some();
            page.put(&POOL_PROBLEM, &[&pool.meta.name, kind], f64::from(u8::from(has_failed)));
        }
    }
    if context.settings.metrics_per_node {
        each_node(page, view);
    }
    if context.settings.metrics_per_pod {
        each_pod(page, view);
    }
}

fn requests<'a>(pods: impl Iterator<Item = &'a Arc<Pod>>) -> Resources {
    let mut sum = Resources::new();
    pods.filter(|pod| !pod.is_finished()).for_each(|pod| sum.add(&pod.spec.requests));
    sum
}

fn word(is_so: bool) -> &'static str {
    if is_so { "true" } else { "false" }
}

fn utilization(page: &mut Page, view: &View) {
    let mut allocatable = Resources::new();
    view.all::<Node>().for_each(|node| allocatable.add(&node.allocatable));
    let requested = requests(view.all::<Node>().flat_map(|node| view.pods_on(&node.meta.name)));
    for (resource, all) in allocatable.entries().filter(|(_, all)| !all.is_zero()) {
        let percent = 100.0 * requested.amount(resource).as_f64() / all.as_f64();
        page.put_resource(&UTILIZATION, &[], resource, percent);
    }
}

fn each_node(page: &mut Page, view: &View) {
    use names::{ARCH, INSTANCE_TYPE, OS, REGION, ZONE};
    let (pools, capacity_type) = ([keys::NODE_POOL, keys::PROVISIONER], keys::CAPACITY_TYPE);
    for node in view.all::<Node>() {
        let mut labels = vec![&*node.meta.name, word(view.claim_of(node).is_some())];
        let known = pools.into_iter().chain([capacity_type, ZONE, REGION, INSTANCE_TYPE, ARCH, OS]);
        labels.extend(known.map(|key| label(&node.meta, key)));
        let pods = view.pods_on(&node.meta.name);
        let counts_daemons = !node.meta.labels.contains(keys::PROVISIONER);
        let counted = pods.clone().filter(|pod| counts_daemons || !pod.is_daemon());
        let mut overhead = node.capacity.clone();
        overhead.subtract(&node.allocatable);
        page.put(&NODE_AGE, &labels, seconds_since(node.meta.created));
        page.put_resources(&ALLOCATABLE, &labels, &node.allocatable);
        page.put_resources(&OVERHEAD, &labels, &overhead);
        page.put_resources(&POD_REQUESTS, &labels, &requests(counted));
        page.put_resources(&DAEMON_REQUESTS, &labels, &requests(pods.filter(|it| it.is_daemon())));
    }
}

/// The API path of the pod's first owner.
fn owner(pod: &Pod) -> String {
    let Some(owner) = pod.meta.owners.first() else { return String::new() };
    let (namespace, kind) = (&pod.meta.namespace, owner.kind.to_lowercase());
    format!("/apis/{}/namespaces/{namespace}/{kind}s/{}", owner.api_version, owner.name)
}

fn each_pod(page: &mut Page, view: &View) {
    use names::{ARCH, INSTANCE_TYPE, ZONE};
    for pod in view.all::<Pod>() {
        let (node, is_bound) = (view.node(&pod.node_name), !pod.node_name.is_empty());
        let (owner, phase) = (owner(pod), format!("{:?}", pod.status.phase));
        let is_managed = node.is_some_and(|node| view.claim_of(node).is_some());
        let mut labels: Vec<&str> =
            vec![&pod.meta.name, &pod.meta.namespace, &owner, &pod.node_name, &phase];
        labels.extend([is_bound, pod.status.is_ready, is_managed].map(word));
        if let Some(node) = node {
            let known = [
                keys::NODE_POOL,
                keys::PROVISIONER,
                keys::CAPACITY_TYPE,
                ZONE,
                INSTANCE_TYPE,
                ARCH,
            ];
            labels.extend(known.map(|key| label(&node.meta, key)));
        }
        page.put(&POD_STATE, &labels, 1.0);
        if pod.status.phase == Phase::Pending {
            let age = seconds_since(pod.meta.created);
            page.put(&POD_UNSTARTED, &labels, age);
            if !is_bound {
                page.put(&POD_UNBOUND, &labels, age);
            }
        }
    }
}

pub(super) fn pod_changed(old: &Pod, new: &Pod, versions: &[ApiVersion]) {
    if old.node_name.is_empty() && !new.node_name.is_empty() {
        POD_BOUND.record(&[], seconds_since(new.meta.created));
    }
    if (old.status.phase, new.status.phase) == (Phase::Pending, Phase::Running) {
        for version in versions {
            version.pick(POD_STARTUP, OLD_POD_STARTUP).record(&[], seconds_since(new.meta.created));
        }
    }
}
