//! What the simulation assumes about Kubernetes. Each case runs against the stand-ins and against
//! the real control plane, so that neither the simulation nor a test that uses it is its own judge.
//!
//! The real cases share one control plane, so a case gives its objects names of their own.

mod controllers;
mod eviction;
mod objects;
mod scheduler;
mod watches;

use std::panic::AssertUnwindSafe;

use futures::{FutureExt, future::join_all};
use serde_json::{Value, json};
use testbed::Component;

use crate::harness::*;

macro_rules! contract {
    ($($module:ident::$case:ident,)*) => {
        #[tokio::test]
        async fn the_real_control_plane_keeps_the_contract() {
            // The Nodes have no kubelets to keep them alive.
            let patient = "--node-monitor-grace-period=1h";
            let plane = World::plane().controller_manager().scheduler();
            let world = World::on(plane.flag(Component::ControllerManager, patient)).await;
            let cases = [$($module::$case(&world).boxed_local(),)*];
            // One run reports every case that fails.
            let outcomes = join_all(cases.map(|it| AssertUnwindSafe(it).catch_unwind())).await;
            assert!(outcomes.iter().all(Result::is_ok));
        }

        $(#[tokio::test(start_paused = true)]
        async fn $case() {
            $module::$case(&World::in_memory_with_scheduler()).await;
        })*
    };
}

contract! {
    objects::a_name_is_taken_once_and_the_server_fills_in_the_identity,
    objects::a_merge_patch_merges_maps_and_replaces_lists,
    objects::the_version_follows_changes_and_the_generation_follows_the_spec,
    objects::a_stale_version_or_another_uid_is_a_conflict,
    objects::a_finalizer_holds_a_deleted_object,
    objects::annotations_have_a_size_limit,
    objects::custom_objects_and_pods_get_defaults,
    objects::a_bound_pod_has_a_grace_that_can_only_be_shortened,
    watches::a_watch_sends_each_change_after_its_version_in_order,
    watches::the_pages_of_a_listing_show_one_moment,
    watches::a_listing_selects_the_pods_of_a_node,
    eviction::a_budget_allows_so_many_evictions_and_then_refuses,
    eviction::an_unready_pod_goes_only_from_a_whole_workload,
    eviction::two_budgets_refuse_and_a_pending_pod_needs_none,
    controllers::an_object_goes_with_its_last_owner,
    controllers::a_node_is_tainted_by_its_state,
    controllers::a_no_execute_taint_deletes_the_pods_that_do_not_tolerate_it,
    controllers::a_deployment_replaces_a_stopping_pod_at_once,
    controllers::a_rollout_keeps_the_only_replica_until_its_successor_is_ready,
    controllers::a_stateful_set_starts_in_order_and_waits_for_a_stopping_pod,
    controllers::a_daemon_set_covers_each_node_whose_taints_it_tolerates,
    controllers::a_job_fails_on_an_eviction_and_completes_on_success,
    scheduler::a_pod_waits_until_there_is_room,
    scheduler::a_pod_goes_to_the_emptiest_node_whose_taints_it_tolerates,
    controllers::a_pod_without_its_hash_is_given_up_and_replaced,
    scheduler::a_nominated_pod_gets_its_node_ahead_of_an_older_one,
    scheduler::anti_affinity_and_spread_hold,
}

/// The code of the reply, where 200 stands for any success.
fn code<T>(reply: Result<T, Box<kube::core::Status>>) -> u16 {
    reply.map_or_else(|refusal| refusal.code, |_| 200)
}

/// A pod's spec that only the Nodes of `case` match.
fn on_nodes_of(case: &str) -> Value {
    json!({"nodeSelector": {"case": case}, "terminationGracePeriodSeconds": 600})
}

/// A workload of `kind` whose pods run on the Nodes of the case `name`.
fn workload_of(kind: &str, name: &str, replicas: usize) -> Value {
    with(deployment(name, replicas, "100m", on_nodes_of(name)), json!({"kind": kind}))
}

/// Adds the Node `{case}-{suffix}` in the zone `suffix`, and waits until pods can go there.
async fn add_node(world: &World, case: &str, suffix: &str, taints: Value) -> String {
    let name = format!("{case}-{suffix}");
    let labels = json!({"case": case, "kubernetes.io/hostname": name, "zone": suffix});
    let patch = json!({"metadata": {"labels": labels}, "spec": {"taints": taints}});
    world.create(&with(booted(&name, &format!("test://{name}")), patch)).await;
    let is_open = |it: &Value| !taint_keys(it).contains(&"node.kubernetes.io/not-ready");
    world.wait_for("nodes", &name, "to open", is_open).await;
    name
}

async fn pods_of(world: &World, app: &str) -> Vec<Value> {
    let mut pods = world.list("pods").await;
    pods.retain(|it| it["metadata"]["labels"]["app"] == app);
    pods
}

/// Waits until `app` has exactly `count` pods that are not stopping, and all are bound.
async fn wait_bound(world: &World, app: &str, count: usize) -> Vec<Value> {
    until(&format!("{count} bound pods of {app}"), async || {
        let mut pods = pods_of(world, app).await;
        pods.retain(|it| !is_deleting(it));
        let is_done =
            pods.len() == count && pods.iter().all(|it| it["spec"]["nodeName"].is_string());
        if is_done { Ok(pods) } else { Err(json!(pods)) }
    })
    .await
}

/// Reports as the pod's kubelet would.
async fn report(world: &World, pod: &str, phase: &str, is_ready: bool) {
    let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
    let status = json!({"status": {"phase": phase, "conditions": [ready]}});
    world.patch("pods", &format!("{pod}/status"), &status).await;
}

async fn evict(world: &World, pod: &str) -> u16 {
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
    code(world.request(http::Method::POST, "pods", &format!("/{pod}/eviction"), &eviction).await)
}

async fn delete_with(world: &World, resource: &str, name: &str, options: Value) -> u16 {
    code(world.request(http::Method::DELETE, resource, &format!("/{name}"), &options).await)
}
