//! Machines, kubelets and a scheduler that do not do what the plan expects.

use std::time::Duration;

use cloudprovider::{CloudProvider, Error, InstanceType, fake::Method};
use controllers::Controller;
use serde_json::{Value, json};
use testbed::Verb;
use tokio::time::Instant;

use crate::{
    harness::{site::*, *},
    inspection::explains,
};

const TYPE: &str = "node.kubernetes.io/instance-type";

impl Site {
    async fn edit_catalogue(&self, change: impl FnMut(&mut InstanceType)) {
        let listed = self.cloud.instance_types(&Default::default()).await.unwrap();
        self.cloud.set_catalogue(listed.map_types(change));
    }

    /// Gives the next claim a Node with `patch` merged in, and returns the claim's name.
    async fn boot_next(&self, known: &[&str], patch: Value) -> String {
        let claim = self.wait_new_claim(known).await;
        self.create(&with(booted(&claim, &self.launched(&claim).await), patch)).await;
        claim
    }

    async fn type_of(&self, claim: &str) -> String {
        self.launched(claim).await;
        self.get_claim(claim).await["metadata"]["labels"][TYPE].as_str().unwrap().into()
    }

    /// Waits until the pool's condition has `reason`, and returns its message.
    async fn wait_problem(&self, kind: &str, reason: &str) -> String {
        let condition = self.wait_reason(self.version.pools, &self.tag, kind, reason).await;
        text(&condition, "/message").into()
    }

    /// Adds a pool like this site's, but with `spec` merged in, and returns its name.
    async fn second_pool(&self, spec: Value) -> String {
        let (name, mut pool) = (self.named("other"), self.get(self.version.pools, &self.tag).await);
        pool["metadata"] = json!({"name": name});
        self.create(&with(pool, json!({"spec": spec, "status": null}))).await;
        name
    }

    async fn claims_of(&self, pool: &str) -> usize {
        let all = self.list(self.version.claims).await;
        all.iter().filter(|it| it["metadata"]["labels"][self.version.pool_label] == pool).count()
    }

    fn creates_claim_of(&self, pool: &str) -> impl Fn(&testbed::Request) -> bool + use<> {
        let (claims, pool) = (self.version.claims, pool.to_owned());
        move |it| it.is(Verb::Create, claims) && it.body.to_string().contains(&pool)
    }

    /// Waits until a round has seen everything that has happened so far.
    async fn wait_round(&self, name: &str) {
        let pod = self.pending_pod(name, "1000").await;
        self.wait_event(&pod, "FailedScheduling").await;
    }

    fn asked_for(&self) -> Vec<String> {
        let requests = self.cloud.calls().into_iter().filter_map(|call| call.request);
        requests.map(|request| request.offering.to_string()).collect()
    }
}

fn with_taint(key: &str) -> Value {
    json!({"spec": {"taints": [taint(key)]}})
}

#[tokio::test(start_paused = true)]
async fn a_type_that_is_smaller_than_listed_costs_one_machine_even_across_a_restart() {
    simulate_both_versions(async |site| {
        let joiner = site.start_all().await;
        let pod = site.pending_pod("web", "1900m").await;
        let first = site.boot_next(&[], json!({"status": {"allocatable": {"cpu": "1800m"}}})).await;
        let second = site.wait_new_claim(&[&first]).await;
        assert_eq!([site.type_of(&first).await, site.type_of(&second).await], ["small", "large"]);
        let said = site.wait_problem("InstanceTypesMatchNodes", "NodesSmallerThanListed").await;
        assert_eq!(said, "small lists 2 cpu but its Nodes have 1800m");
        explains(&site, &first, &["Unused: the pods that it was launched for"]).await;

        site.edit_template(json!({"requirements": [one_of(TYPE, &["small"])]})).await;
        site.delete("pods", &pod).await;
        for claim in [first, second] {
            site.delete(site.version.claims, &claim).await;
        }
        until("no claim", async || site.claims().await.is_empty()).await;
        drop(joiner);
        let (_joiner, before) = (site.start_all().await, site.asked_for().len());
        let pod = site.pending_pod("again", "1900m").await;
        site.wait_said(&pod, "FailedScheduling", "no instance type has enough cpu").await;
        explains(&site, &format!("pod/{pod}"), &["its Nodes have 1800m"]).await;
        assert_eq!(site.asked_for().len(), before);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_type_that_is_listed_as_larger_is_not_capped_by_what_its_old_nodes_report() {
    simulate_both_versions(async |site| {
        site.edit_template(json!({"requirements": [one_of(TYPE, &["small"])]})).await;
        let _joiner = site.start_all().await;
        site.pending_pod("web", "1900m").await;
        let old = site.boot_next(&[], json!({"status": {"allocatable": {"cpu": "1800m"}}})).await;
        site.wait_problem("InstanceTypesMatchNodes", "NodesSmallerThanListed").await;
        site.edit_catalogue(|it| it.capacity.set("cpu", lifecycle_core::Quantity::whole(8))).await;
        let new = site.wait_new_claim(&[&old]).await;
        site.launched(&new).await;
        assert_eq!(site.get_claim(&new).await["status"]["allocatable"]["cpu"], "8");
        site.wait_true(site.version.pools, &site.tag, "InstanceTypesMatchNodes").await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_the_cloud_relabels_keeps_its_price_and_teaches_its_types_other_name() {
    simulate_both_versions(async |site| {
        let _joiner = site.start_all().await;
        let relabel = async |node: &str| {
            site.patch("nodes", node, &json!({"metadata": {"labels": {TYPE: "m5.large"}}})).await;
        };
        let old = site.on_demand_machine("old", "1500m").await;
        relabel(&old).await;
        let spec = json!({"containers": [container("1")], "nodeSelector": {TYPE: "m5.large"}});
        let pod = site.pending_pod_with("picky", spec).await;
        let new = site.wait_new_claim(&[&old]).await;
        assert_eq!(site.type_of(&new).await, "small");
        // Registration has put the claim's label on the Node, and the cloud has not restored its own.
        site.boot(&new).await;
        site.wait_round("probe").await;
        let failure =
            site.get_claim(&new).await["metadata"]["annotations"]["joiner/failure"].take();
        assert_eq!((site.claims().await.len(), failure), (2, Value::Null));

        for gone in [pod, site.named("probe")] {
            site.delete("pods", &gone).await;
        }
        site.delete(site.version.claims, &new).await;
        site.consolidate().await;
        let cheaper = site.wait_new_claim(&[&old, &new]).await;
        let ceiling =
            &site.get_claim(&cheaper).await["metadata"]["annotations"]["joiner/price-ceiling"];
        assert!(ceiling.is_string(), "{ceiling}");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_idle_pool_asks_for_its_catalogue_no_more_often_for_having_nodes() {
    let mut site = Site::new(&simulated_world(), V1, "idle").await;
    site.settings.instance_type_grace = Duration::ZERO;
    site.edit_pool(json!({"disruption": {"consolidateAfter": "Never"}}), json!({})).await;
    let _joiner = site.start_all().await;
    for name in ["a", "b", "c", "d", "e"] {
        site.machine(name, json!({})).await;
    }
    tokio::time::sleep(Duration::from_secs(20)).await;
    let before = site.provider.count(Method::InstanceTypes);
    tokio::time::sleep(Duration::from_mins(6)).await;
    // Provisioning asks every 15 seconds, and the checks for drift use its answers.
    assert_eq!(site.provider.count(Method::InstanceTypes) - before, 24);
}

#[tokio::test(start_paused = true)]
async fn launch_tries_last_an_offering_that_has_just_failed_another_claim() {
    simulate_both_versions(async |site| {
        let _joiner = site.start().await;
        site.cloud.fail(Method::Create, Error::InsufficientCapacity("none".into()));
        for (name, minutes) in [("a", 0), ("b", 2), ("c", 0), ("d", 2), ("e", 0)] {
            tokio::time::sleep(Duration::from_mins(minutes)).await;
            site.machine(name, json!({})).await;
        }
        // Once the failure has lapsed, the zones take turns again.
        let expected =
            ["a", "b", "b", "b", "a", "b"].map(|zone| format!("spot small in zone-{zone}"));
        assert_eq!(site.asked_for(), expected);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_without_network_is_still_starting() {
    simulate_both_versions(async |site| {
        let _joiner = site.start_all().await;
        site.pending_pod("web", "1").await;
        let claim = site.boot_next(&[], with_taint("node.kubernetes.io/network-unavailable")).await;
        site.wait_message(&claim, site.version.initialized, "network-unavailable").await;
        site.wait_round("marker").await;
        assert_eq!(site.claims().await.len(), 1);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_undeclared_taint_is_named_and_the_back_off_outlasts_a_restart() {
    simulate_both_versions(async |mut site| {
        site.settings.scheduling_timeout = Duration::from_secs(1);
        let joiner = site.start_all().await;
        let pod = site.pending_pod("web", "1").await;
        let first = site.boot_next(&[], with_taint("agent")).await;
        let said = site.wait_problem("LaunchesSucceeding", "UndeclaredTaint").await;
        assert!(said.contains("agent:NoSchedule") && said.contains("until 20"), "{said}");
        explains(&site, &format!("pod/{pod}"), &["LaunchesFailing", "agent:NoSchedule"]).await;

        let second = site.wait_new_claim(&[&first]).await;
        let before_failure = Instant::now();
        site.boot_next(&[&first], with_taint("agent")).await;
        let has_failed_twice = |pool: &Value| {
            condition(pool, "LaunchesSucceeding")["message"].to_string().contains("after 2 failed")
        };
        site.wait_for(site.version.pools, &site.tag, "to fail twice", has_failed_twice).await;
        drop(joiner);
        let _joiner = site.start_all().await;
        let third = site.boot_next(&[&first, &second], json!({})).await;
        assert!(before_failure.elapsed() >= Duration::from_secs(10));

        site.run_pod("served", &third, json!({})).await;
        site.delete("pods", &pod).await;
        site.wait_true(site.version.pools, &site.tag, "LaunchesSucceeding").await;
        assert_eq!(site.record("joiner/launch-backoff").await, Value::Null);
    })
    .await;
}

#[tokio::test]
async fn a_pod_without_a_local_volume_gets_one_new_node_and_then_a_reason() {
    let world = std::rc::Rc::new(World::with_scheduler().await);
    let mut site = Site::new(&world, V1, "local").await;
    site.settings.scheduling_timeout = Duration::from_secs(2);
    site.create(&json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "local"},
        "provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer",
    }))
    .await;
    let size = json!({"storage": "1Gi"});
    let access = json!({"storageClassName": "local", "accessModes": ["ReadWriteOnce"]});
    let add_pod = async |name: &str| {
        let spec = with(access.clone(), json!({"resources": {"requests": size}}));
        let kind = "PersistentVolumeClaim";
        site.create(
            &json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}),
        )
        .await;
        let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
        let pod = with(pod(name, ""), json!({"spec": {"volumes": volumes}}));
        until("the pod's account", async || site.try_create(&pod).await.is_ok()).await;
    };
    let add_volume = async |node: &str| {
        let host = one_of("kubernetes.io/hostname", &[node]);
        let affinity = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [host]}]}});
        let spec = json!({"capacity": size, "local": {"path": "/data"}, "nodeAffinity": affinity});
        let spec = with(access.clone(), spec);
        site.create(&json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": node}, "spec": spec})).await;
    };
    let _joiner = site.start_all().await;
    let mut nodes = Vec::new();
    for (pod, has_volume) in [("first", true), ("second", true), ("third", false)] {
        add_pod(pod).await;
        let node = site.wait_new_claim(&nodes.iter().map(String::as_str).collect::<Vec<_>>()).await;
        if has_volume {
            add_volume(&node).await;
        }
        let labels = json!({"metadata": {"labels": {"kubernetes.io/hostname": node}}});
        site.create(&with(booted(&node, &site.launched(&node).await), labels)).await;
        if has_volume {
            site.wait_for("pods", pod, "to be bound", |it| it["spec"]["nodeName"] == node).await;
        }
        nodes.push(node);
    }
    site.wait_said("third", "FailedScheduling", "the scheduler refused it a new, empty node").await;
    explains(&site, "pod/third", &["BackingOff", "no other until 20"]).await;
    assert_eq!(site.claims().await.len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_static_pool_sets_a_sold_out_offering_aside() {
    let site = Site::new(&simulated_world(), V1, "static").await;
    site.edit_catalogue(|it| it.offerings.truncate(usize::from(it.name == "small"))).await;
    for _ in 0..100 {
        site.cloud.fail(Method::Create, Error::InsufficientCapacity("sold out".into()));
    }
    let mut pool = site.get("nodepools", &site.tag).await;
    site.delete("nodepools", &site.tag).await;
    (pool["metadata"], pool["spec"]["replicas"]) = (json!({"name": site.tag}), json!(5));
    site.create(&pool).await;
    let _joiner = site.start_all().await;
    site.wait_problem("InstanceTypesAvailable", "InsufficientCapacity").await;
    until("no claim", async || site.claims().await.is_empty()).await;
    let other = site.second_pool(json!({"replicas": null})).await;
    site.wait_event(&site.pending_pod_for(&other, "marker", "1").await, "FailedScheduling").await;
    assert_eq!((site.claims().await.len(), site.asked_for().len()), (0, 5));
}

#[tokio::test(start_paused = true)]
async fn after_a_claim_times_out_the_next_one_tries_another_offering() {
    simulate_both_versions(async |mut site| {
        site.settings.launch_timeout = Duration::from_secs(2);
        for _ in 0..100 {
            site.cloud.fail(Method::Create, Error::other("the zone is down"));
        }
        let _joiner = site.start_all().await;
        site.pending_pod("web", "1").await;
        let said = site.wait_problem("LaunchesSucceeding", "LaunchFailed").await;
        assert!(said.contains("the zone is down"), "{said}");
        let next = until("another offering", async || {
            site.asked_for().into_iter().find(|it| it != "spot small in zone-a")
        });
        assert_eq!(next.await, "spot small in zone-b");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn max_pods_limits_the_pods_that_are_planned_on_a_node() {
    let site = Site::new(&simulated_world(), V1ALPHA5, "few").await;
    site.edit_template(json!({"kubeletConfiguration": {"maxPods": 4}})).await;
    for index in 0..12 {
        site.pending_pod(&index.to_string(), "10m").await;
    }
    let _joiner = site.start_all().await;
    site.wait_round("marker").await;
    site.wait_all("machines", 3, |it| it["status"]["allocatable"]["pods"] == "4").await;
}

#[tokio::test(start_paused = true)]
async fn the_first_node_fills_a_gap_in_the_catalogue() {
    let site = Site::new(&simulated_world(), V1, "gap").await;
    let agent = json!({"name": "main", "image": "none", "resources": {"requests": {"ephemeral-storage": "1Gi"}}});
    let daemon = deployment("agent", 0, "0", json!({"containers": [agent]}));
    site.create(&with(daemon, json!({"kind": "DaemonSet", "spec": {"replicas": null}}))).await;
    let _joiner = site.start_all().await;
    let requests = json!({"cpu": "8", "ephemeral-storage": "1Gi"});
    let spec = json!({"containers": [with(agent, json!({"resources": {"requests": requests}}))]});
    let pod = site.pending_pod_with("disk", spec).await;
    site.wait_said(&pod, "FailedScheduling", "ephemeral-storage").await;

    // The DaemonSet's request does not keep a node from a pod that needs no storage.
    site.pending_pod("web", "1").await;
    let first = site.wait_new_claim(&[]).await;
    site.boot_next(&[], json!({"status": {"allocatable": {"ephemeral-storage": "20Gi"}}})).await;
    assert_eq!(site.type_of(&site.wait_new_claim(&[&first]).await).await, "large");
}

#[tokio::test(start_paused = true)]
async fn a_pool_whose_claims_get_server_errors_holds_up_no_other() {
    simulate_both_versions(async |site| {
        let broken = site.second_pool(json!({})).await;
        let webhook = site.proxy.on(site.creates_claim_of(&broken)).fail(500);
        let _joiner = site.start_all().await;
        site.pending_pod_for(&broken, "stuck", "1").await;
        webhook.reached().await.unwrap();
        site.pending_pod("web", "1").await;
        site.wait_new_claim(&[]).await;
        site.wait_reason(site.version.pools, &broken, "LaunchesSucceeding", "ClaimUnconfirmed")
            .await;

        drop(webhook);
        site.wait_true(site.version.pools, &broken, "LaunchesSucceeding").await;
        site.wait_round("marker").await;
        assert_eq!(site.claims_of(&broken).await, 1);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_static_pool_whose_claims_got_server_errors_ends_with_its_replicas() {
    let site = Site::new(&simulated_world(), V1, "replicas").await;
    let broken = site.second_pool(json!({"replicas": 3})).await;
    let webhook = site.proxy.on(site.creates_claim_of(&broken)).fail(500);
    let _joiner = site.start_all().await;
    site.wait_reason("nodepools", &broken, "LaunchesSucceeding", "ClaimUnconfirmed").await;
    site.pending_pod("web", "1").await;
    site.wait_new_claim(&[]).await;

    drop(webhook);
    until("the replicas", async || site.claims_of(&broken).await >= 3).await;
    site.wait_round("marker").await;
    let asked = site.requests(site.creates_claim_of(&broken));
    let names = asked.iter().map(|it| text(&it.body, "/metadata/name"));
    assert_eq!(names.collect::<std::collections::BTreeSet<_>>().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn the_pods_of_a_claim_that_keeps_getting_server_errors_go_to_another_pool() {
    let site = Site::new(&simulated_world(), V1, "patient").await;
    let broken = site.second_pool(json!({"weight": 10})).await;
    let _webhook = site.proxy.on(site.creates_claim_of(&broken)).fail(500);
    let _joiner = site.start_all().await;
    site.pending_pod_with("anywhere", json!({"nodeSelector": null})).await;
    site.wait_new_claim(&[]).await;
    let tries = site.requests(site.creates_claim_of(&broken)).len();
    assert!(tries >= 5, "the pod moved after {tries} tries");
}

#[tokio::test(start_paused = true)]
async fn a_provider_outage_is_named_and_buys_nothing_twice() {
    simulate_both_versions(async |mut site| {
        (site.settings.batch_idle, site.settings.batch_max) = (Duration::ZERO, Duration::ZERO);
        let other = site.second_pool(json!({})).await;
        site.edit_pool(json!({"weight": 10}), json!({"weight": 10})).await;
        // Without launch, the claim stays unlaunched.
        let builder = controllers::Operator::builder(site.proxy.client()).settings(site.settings.clone());
        let builder = builder.provider(site.provider.clone()).cluster_id(CLUSTER_ID);
        let _joiner = Embedded::start(builder.controllers([Controller::Provisioning])).await;
        // Only the catalogue says that the claim's node will have room for both pods.
        site.pending_pod("web", "1").await;
        site.wait_new_claim(&[]).await;
        let mut anywhere = site.get("pods", &site.named("web")).await;
        anywhere["metadata"] = json!({"name": site.named("anywhere")});
        let either = json!({"matchExpressions": [one_of(site.version.pool_label, &[&site.tag, &other])]});
        let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [either]}});
        let spec = json!({"nodeSelector": null, "affinity": {"nodeAffinity": required}});
        site.create(&with(anywhere.clone(), json!({"spec": spec}))).await;
        site.patch("pods", &site.named("anywhere/status"), &json!({"status": anywhere["status"]})).await;
        site.wait_event(&site.named("anywhere"), "Nominated").await;

        site.provider.fail_catalogue_of(&site.tag);
        site.edit_pool(json!({"weight": 11}), json!({"weight": 11})).await;
        site.wait_problem("InstanceTypesAvailable", "InstanceTypesFailed").await;
        let late = site.pending_pod("late", "8").await;
        site.wait_said(&late, "FailedScheduling", "the provider fails").await;
        explains(&site, &format!("pod/{late}"), &["ProviderOutage", "Check the provider"]).await;
        assert_eq!((site.claims().await.len(), site.claims_of(&other).await), (1, 0));
    })
    .await;
}
