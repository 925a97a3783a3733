//! What workloads notice when their nodes are consolidated or replaced.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::harness::*;

const RELEASED: &str = "joiner/released-from";

fn app(pod: &Value) -> &str {
    text(pod, "/metadata/labels/app")
}

fn is_released(pod: &Value) -> bool {
    !pod["metadata"]["annotations"][RELEASED].is_null()
}

fn budget(name: &str, spec: Value) -> Value {
    let spec = with(spec, json!({"selector": {"matchLabels": {"app": name}}}));
    json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": name}, "spec": spec})
}

fn stateful(name: &str, replicas: usize) -> Value {
    with(deployment(name, replicas, "100m", json!({})), json!({"kind": "StatefulSet"}))
}

fn job(name: &str, seconds: u64, spec: Value) -> Value {
    let metadata = json!({"labels": {"app": name}, "annotations": {"example.test/runs-for": seconds.to_string()}});
    let pod = json!({"metadata": metadata, "spec": {"restartPolicy": "Never", "containers": [container("100m")]}});
    let spec = with(json!({"backoffLimit": 0, "template": pod}), spec);
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec})
}

/// A pool with one node that is too large for the pods of `objects`, and what starts Joiner.
async fn one_large_node(
    objects: &[Value],
    pods: usize,
) -> (World, impl AsyncFn() -> Embedded + use<>) {
    let world = World::in_memory_with_scheduler();
    let on_demand = [one_of("karpenter.sh/capacity-type", &["on-demand"])];
    let template = json!({"spec": {"template": {"spec": {"requirements": on_demand}}}});
    world.create(&with(V1.pool("default", SIM), template)).await;
    world.create(&deployment("ballast", 1, "6", json!({}))).await;
    let start = world.add_cloud().await;
    let joiner = start().await;
    world.wait_all("pods", 1, is_running).await;
    drop(joiner);
    for object in objects {
        world.create(object).await;
    }
    world.wait_all("pods", pods + 1, is_running).await;
    world.delete("deployments", "ballast").await;
    world.wait_all("pods", pods, is_running).await;
    (world, start)
}

impl World {
    async fn only_claim(&self) -> String {
        name(&self.wait_all("nodeclaims", 1, |_| true).await[0]).into()
    }

    async fn shrink(&self) {
        self.patch(
            "nodepools",
            "default",
            &json!({"spec": {"disruption": {"consolidateAfter": "0s"}}}),
        )
        .await;
    }

    async fn roll(&self) {
        let edit = json!({"spec": {"template": {"metadata": {"labels": {"edition": "2"}}}}});
        self.patch("nodepools", "default", &edit).await;
    }

    async fn serving(&self, wanted: &'static str) -> Extremes {
        self.extremes("pods", move |it| app(it) == wanted && is_running(it)).await
    }

    /// Waits longer than [`until`] does, and returns how long.
    async fn outlast(&self, claim: &str, most: Duration) -> Duration {
        let began = Instant::now();
        while self.try_get("nodeclaims", claim).await.is_some() {
            assert!(began.elapsed() < most, "{}", self.explain(claim).await);
            sleep(Duration::from_secs(5)).await;
        }
        began.elapsed()
    }
}

#[tokio::test(start_paused = true)]
async fn no_workload_falls_to_zero_in_a_shrink_or_a_roll() {
    let objects = [
        deployment("single", 1, "100m", json!({})),
        deployment("pinned", 1, "100m", json!({})),
        budget("pinned", json!({"minAvailable": 1})),
        deployment("pair", 2, "100m", json!({})),
        stateful("set", 3),
    ];
    let (world, start) = one_large_node(&objects, 7).await;
    let mut counts = Vec::new();
    for name in ["single", "pinned", "pair", "set"] {
        counts.push(world.serving(name).await);
    }
    let _joiner = start().await;
    for is_roll in [false, true] {
        let old = world.only_claim().await;
        if is_roll {
            world.roll().await
        } else {
            world.shrink().await
        }
        world.outlast(&old, Duration::from_mins(10)).await;
        world.wait_all("pods", 7, |it| is_running(it) && !is_released(it)).await;
    }
    assert_eq!(counts.iter().map(Extremes::fewest).collect::<Vec<_>>(), [1, 1, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn the_annotation_restores_karpenters_drain() {
    let (world, start) = one_large_node(
        &[deployment("single", 1, "100m", json!({})), job("job", 3000, json!({}))],
        2,
    )
    .await;
    let (serving, old) = (world.serving("single").await, world.only_claim().await);
    world
        .patch(
            "nodepools",
            "default",
            &json!({"metadata": {"annotations": {"joiner/drain": "karpenter"}}}),
        )
        .await;
    let _joiner = start().await;
    world.shrink().await;
    world.wait_gone("nodeclaims", &old).await;
    world.wait_true("jobs", "job", "Failed").await;
    assert_eq!(serving.fewest(), 0);
}

/// What happens while Joiner is down, after it has released the pod.
#[tokio::test(start_paused = true)]
async fn a_released_pod_is_never_left_behind() {
    let rollout = json!({"spec": {"template": {"metadata": {"annotations": {"edition": "2"}}}}});
    for (change, left) in [
        (Some(json!({})), 1),
        (Some(rollout), 1),
        (Some(json!({"spec": {"replicas": 0}})), 0),
        (None, 0),
    ] {
        let objects =
            [deployment("web", 1, "100m", json!({})), budget("web", json!({"minAvailable": 1}))];
        let (world, start) = one_large_node(&objects, 1).await;
        let (serving, old, joiner) =
            (world.serving("web").await, world.only_claim().await, start().await);
        world.roll().await;
        until("the release", async || world.list("pods").await.iter().any(is_released)).await;
        drop(joiner);
        match &change {
            Some(patch) => drop(world.patch("deployments", "web", patch).await),
            None => world.delete("deployments", "web").await,
        }
        let _joiner = start().await;
        world.wait_gone("nodeclaims", &old).await;
        world.wait_all("pods", left, |it| is_running(it) && !is_released(it)).await;
        assert_eq!(serving.fewest(), left, "{change:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_single_replica_survives_a_crash_after_each_change() {
    let state = async |world: &World| {
        let mut all = Vec::new();
        for resource in ["pods", "nodes", "nodeclaims"] {
            all.extend(
                world
                    .list(resource)
                    .await
                    .iter()
                    .map(|it| it["metadata"]["resourceVersion"].clone()),
            );
        }
        all
    };
    let (world, start) = one_large_node(&[deployment("web", 1, "100m", json!({}))], 1).await;
    let (serving, old, mut crashes) = (world.serving("web").await, world.only_claim().await, 0);
    world.roll().await;
    while world.try_get("nodeclaims", &old).await.is_some() {
        let (before, _joiner) = (state(&world).await, start().await);
        until("a change", async || state(&world).await != before).await;
        crashes += 1;
    }
    world.wait_all("pods", 1, |it| is_running(it) && !is_released(it)).await;
    assert!(serving.fewest() == 1 && crashes > 10, "{crashes} crashes");
    world.only_claim().await;
}

#[tokio::test(start_paused = true)]
async fn a_saving_leaves_what_it_would_cost() {
    let bare = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "bare"}, "spec": {"containers": [container("100m")]}});
    let web = || deployment("web", 1, "100m", json!({}));
    let annotated = |it, value| {
        with(
            it,
            json!({"spec": {"template": {"metadata": {"annotations": {SAFE_TO_EVICT: value}}}}}),
        )
    };
    let recreated = || with(web(), json!({"spec": {"strategy": {"type": "Recreate"}}}));
    let quota = json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "none"}, "spec": {"hard": {"pods": "0"}}});
    let tolerant = deployment("web", 1, "100m", json!({"tolerations": [{"operator": "Exists"}]}));
    for (objects, why) in [
        (vec![bare.clone()], Some("has no controller")),
        (vec![with(bare, json!({"metadata": {"annotations": {SAFE_TO_EVICT: "true"}}}))], None),
        (vec![stateful("set", 1)], Some("is the only replica of StatefulSet default/set")),
        (vec![recreated()], Some("strategy never runs two pods")),
        (vec![annotated(recreated(), "true")], None),
        (vec![recreated(), budget("web", json!({"maxUnavailable": 1}))], None),
        (vec![web(), quota], Some("ResourceQuota")),
        (
            vec![web(), budget("web", json!({"minAvailable": "100%"}))],
            Some("PodDisruptionBudget web"),
        ),
        (vec![annotated(web(), "false")], Some(SAFE_TO_EVICT)),
        (
            vec![tolerant.clone(), budget("web", json!({"maxUnavailable": 0}))],
            Some("PodDisruptionBudget web"),
        ),
        (vec![tolerant], None),
    ] {
        let (world, start) = one_large_node(&objects, 1).await;
        let (old, _joiner) = (world.only_claim().await, start().await);
        world.shrink().await;
        let Some(why) = why else {
            world.wait_gone("nodeclaims", &old).await;
            continue;
        };
        sleep(Duration::from_mins(5)).await;
        let said = world.explain(&old).await;
        assert!(said.contains(why) && world.only_claim().await == old, "{why}: {said}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_empty_node_stays_for_its_local_volume_and_not_for_another_groups_daemon() {
    let (world, start) = one_large_node(&[], 0).await;
    let (old, node) = (world.only_claim().await, name(&world.list("nodes").await[0]).to_owned());
    let owner = json!({"apiVersion": "apps.kruise.io/v1alpha1", "kind": "DaemonSet", "name": "agent", "uid": "agent", "controller": true});
    let mut daemon = pod("agent", &node);
    daemon["metadata"] = json!({"name": "agent", "ownerReferences": [with(owner, json!({"kind": "AdvancedDaemonSet"}))]});
    world.create(&daemon).await;
    let reach = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [one_of("kubernetes.io/hostname", &[&node])]}]}});
    let spec =
        json!({"local": {"path": "/data"}, "nodeAffinity": reach, "claimRef": {"name": "data"}});
    world.create(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "data"}, "spec": spec})).await;
    let _joiner = start().await;
    world.shrink().await;
    assert!(world.wait_event(&old, "DisruptionBlocked").await.contains("the local volume data"));
    assert!(world.explain(&old).await.contains("it is Empty, but it has the data"));
    world.delete("persistentvolumes", "data").await;
    world.wait_gone("nodeclaims", &old).await;
}

#[tokio::test(start_paused = true)]
async fn a_job_finishes_on_a_closed_node_and_gets_no_other() {
    for is_roll in [false, true] {
        let (world, start) = one_large_node(&[job("job", 1200, json!({}))], 1).await;
        let (old, claims) =
            (world.only_claim().await, world.extremes("nodeclaims", |_| true).await);
        let _joiner = start().await;
        if is_roll {
            world.roll().await
        } else {
            world.shrink().await
        }
        world
            .wait_all("nodes", 1, |it| {
                items(it, "/spec/taints").iter().any(|it| it["effect"] == "NoSchedule")
            })
            .await;
        until("the wait to show", async || world.explain(&old).await.contains("is left to finish"))
            .await;
        world.outlast(&old, Duration::from_mins(25)).await;
        assert!(is_true(&world.get("jobs", "job").await, "Complete") && claims.most() == 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_roll_waits_for_a_bounded_time() {
    let ignores = json!({"podFailurePolicy": {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}});
    let pair = deployment("pair", 2, "100m", json!({}));
    for (object, pods, minutes) in [
        (job("job", 90_000, json!({})), 1, 240),
        (job("job", 90_000, ignores), 1, 0),
        (pair, 2, 30),
    ] {
        let (world, start) = one_large_node(&[object], pods).await;
        // From now on, no new pod of a Deployment is ever scheduled.
        for set in world.list("replicasets").await {
            let gated =
                json!({"spec": {"template": {"spec": {"schedulingGates": [{"name": "never"}]}}}});
            world.patch("replicasets", name(&set), &gated).await;
        }
        let (old, _joiner) = (world.only_claim().await, start().await);
        world.roll().await;
        if minutes > 0 {
            until("the wait's end to show", async || {
                world.explain(&old).await.contains("at the latest")
            })
            .await;
        }
        let took = world.outlast(&old, Duration::from_mins(minutes + 5)).await;
        assert!(took >= Duration::from_mins(minutes.saturating_sub(1)), "{took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn brief_jobs_do_not_restart_the_timer() {
    let (world, start) = one_large_node(&[deployment("web", 2, "100m", json!({}))], 2).await;
    let (old, _joiner) = (world.only_claim().await, start().await);
    world
        .patch("nodepools", "default", &json!({"spec": {"disruption": {"consolidateAfter": "5m"}}}))
        .await;
    for minute in 0..12 {
        world.create(&job(&format!("job-{minute}"), 5, json!({}))).await;
        sleep(Duration::from_mins(1)).await;
    }
    assert!(world.try_get("nodeclaims", &old).await.is_none(), "{}", world.explain(&old).await);
    assert!(!world.list("jobs").await.iter().any(|it| is_true(it, "Failed")));
}

#[tokio::test(start_paused = true)]
async fn an_empty_node_is_not_kept_for_a_pod_whose_volume_it_cannot_reach() {
    let (world, start) = one_large_node(&[], 0).await;
    let terms =
        json!([{"matchExpressions": [one_of("topology.kubernetes.io/zone", &["elsewhere"])]}]);
    let spec = json!({"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}});
    world
        .create(&json!({"kind": "PersistentVolume", "metadata": {"name": "far"}, "spec": spec}))
        .await;
    let metadata =
        json!({"name": "far", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}});
    let claim = json!({"kind": "PersistentVolumeClaim", "metadata": metadata, "spec": {"volumeName": "far"}});
    world.create(&claim).await;
    let volumes = json!([{"name": "far", "persistentVolumeClaim": {"claimName": "far"}}]);
    world.create(&with(pod("far", ""), json!({"spec": {"volumes": volumes}}))).await;
    world.wait_reason("pods", "far", "PodScheduled", "Unschedulable").await;
    let _joiner = start().await;
    world.shrink().await;
    world.wait_none("nodeclaims").await;
}
