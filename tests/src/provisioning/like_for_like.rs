//! The savings report for nodes that no pool describes, and its page.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::plan_files::{case, prices, report, run};
use crate::harness::*;

const GROUP: &str = "eks.amazonaws.com/nodegroup";

/// A Node of 8 CPUs in the node group `group`.
fn node(name: &str, group: &str, family: &str, zone: &str) -> Value {
    let arch = if ["m6g", "a1"].contains(&family) { "arm64" } else { "amd64" };
    let labels = json!({
        GROUP: group, "kubernetes.io/arch": arch, "topology.kubernetes.io/zone": zone,
        "node.kubernetes.io/instance-type": format!("{family}.2xlarge"),
        "eks.amazonaws.com/capacityType": "ON_DEMAND",
    });
    let gpus = u8::from(family.starts_with('g'));
    let status = json!({
        "allocatable": {"cpu": "7910m", "memory": "28800Mi", "pods": "110", "nvidia.com/gpu": gpus},
        "conditions": [{"type": "Ready", "status": "True"}],
    });
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status})
}

/// A pod of one CPU that may be evicted.
fn small(name: &str, node: &str, spec: Value) -> Value {
    with(pod(name, node), json!({"spec": with(json!({"containers": [container("1")]}), spec)}))
}

async fn report_on(objects: &[Value]) -> Value {
    report(&json!(objects).to_string(), &prices()).await
}

/// These fields of each node that the moves launch, in order.
fn launched(found: &Value, fields: &[&str]) -> Vec<String> {
    let all = items(found, "/moves").iter().flat_map(|it| items(it, "/launch"));
    let shown =
        |it: &Value| Vec::from_iter(fields.iter().filter_map(|field| it[field].as_str())).join(" ");
    let mut all = Vec::from_iter(all.map(shown));
    all.sort();
    all
}

/// Each entry's name and its `field`, in cents per hour where that is per month.
fn cents(found: &Value, list: &str, field: &str) -> Value {
    let hourly = |it: &Value| it[field].as_f64().map(|it| (it / 7.3).round() as i64);
    items(found, list).iter().map(|it| (text(it, "/name"), hourly(it))).collect()
}

fn reason<'a>(found: &'a Value, node: &str) -> &'a str {
    items(found, "/held").iter().find(|it| it["node"] == node).map_or("", |it| text(it, "/reason"))
}

#[tokio::test]
async fn three_x86_nodes_stay_x86_in_their_zones_and_each_step_has_its_own_price() {
    let found = report(&case("x86-three-zones.yaml"), &prices()).await;
    let expected = ["a", "b", "c"].map(|zone| format!("m5.large us-east-1{zone} on-demand"));
    assert_eq!(launched(&found, &["instanceType", "zone", "capacityType"]), expected);
    let price = |field: &str| (found[field].as_f64().unwrap() * 100.0).round();
    assert_eq!(
        ["pricePerHour", "pricePerMonth", "savingPerMonth"].map(price),
        [30.0, 21_900.0, 65_700.0]
    );
    assert_eq!(
        cents(&found, "/steps", "pricePerMonth"),
        json!({"otherFamilies": 27, "arm": 24, "spot": 12, "all": 10})
    );
    // One m5.xlarge would hold all three pods.
    assert_eq!(cents(&found, "/protections", "costPerMonth"), json!({"zones": 10}));

    let table = run(&case("x86-three-zones.yaml"), &prices(), &[]).await.out;
    for part in [
        "like for like",
        "75%, or 657.00 a month",
        "1 on-demand m5.large in us-east-1b",
        "arm64 build",
    ] {
        assert!(table.contains(part), "{part}: {table}");
    }
}

#[tokio::test]
async fn a_small_size_takes_no_more_pods_than_it_has_addresses_for() {
    for (limit, expected) in [("110", "m5.large"), ("58", "m5.xlarge")] {
        let status = json!({"status": {"allocatable": {"pods": limit}}});
        let tiny = json!({"containers": [container("10m")]});
        let pods = (0..55).map(|it| small(&format!("p{it}"), "a", tiny.clone()));
        let objects =
            Vec::from_iter(pods.chain([with(node("a", "g", "m5", "us-east-1a"), status)]));
        assert_eq!(launched(&report_on(&objects).await, &["instanceType"]), [expected]);
    }
}

#[tokio::test]
async fn prices_for_another_region_give_no_figure() {
    let table = "name,zone,price,cpu,memory\nm5.2xlarge,us-west-2a,0.4,8,32Gi\n";
    let printed = run(&case("x86-three-zones.yaml"), table, &["-o", "html"]).await;
    assert!(printed.err.contains("no Node has a price"), "{}", printed.err);
    assert!(printed.out.contains("No figure") && !printed.out.contains("No saving"));
}

#[tokio::test]
async fn a_switch_to_spot_is_a_step_and_not_the_headline() {
    let found = report(&case("x86-three-zones.yaml"), &case("with-spot.csv")).await;
    assert_eq!(
        (&found["moves"], &found["pricePerHour"]),
        (&json!([]), &found["current"]["pricePerHour"])
    );
    assert_eq!(
        cents(&found, "/steps", "pricePerMonth"),
        json!({"otherFamilies": null, "arm": null, "spot": 42})
    );

    let insisting = json!({"nodeSelector": {"eks.amazonaws.com/capacityType": "ON_DEMAND"}});
    let found = report_on(&[node("a", "web", "m5", "z"), small("web", "a", insisting)]).await;
    assert_eq!(cents(&found, "/steps", "pricePerMonth")["spot"], 10, "{found}");
}

#[tokio::test]
async fn a_node_group_is_resized_with_its_labels_and_taints() {
    let found = report(&case("nodegroup-selector.yaml"), &prices()).await;
    assert_eq!(launched(&found, &["pool", "instanceType"]), ["db m5.large"], "{found}");

    // The agent follows the label and the taint, and makes the smallest size too small.
    let role = json!({"node-role.kubernetes.io/db": ""});
    let tainted = json!({"metadata": {"labels": role}, "spec": {"taints": [taint("db")]}});
    let tolerant =
        json!({"tolerations": [{"key": "db", "operator": "Exists"}], "nodeSelector": role});
    for (agent, expected) in [(tolerant.clone(), "db m5.xlarge"), (json!({}), "db m5.large")] {
        let agent = with(deployment("agent", 0, "1", agent), json!({"kind": "DaemonSet"}));
        let db = with(node("a", "db", "m5", "z"), tainted.clone());
        let found = report_on(&[db, small("pg", "a", tolerant.clone()), agent]).await;
        assert_eq!(launched(&found, &["pool", "instanceType"]), [expected], "{found}");
    }
}

#[tokio::test]
async fn virtual_nodes_are_neither_removed_nor_launched() {
    let kubelet = case("fargate.yaml")
        .replace("eks.amazonaws.com/compute-type: fargate", "type: virtual-kubelet");
    for dump in [case("fargate.yaml"), kubelet] {
        for (catalogue, launches) in [(String::new(), &[][..]), (prices(), &["m5.large"])] {
            let found = report(&dump, &catalogue).await;
            assert_eq!(launched(&found, &["instanceType"]), launches, "{found}");
            assert_eq!(reason(&found, "fargate-1"), "it is a virtual node");
            assert_eq!(
                (&found["current"]["nodeCount"], &found["unpricedNodes"]),
                (&json!(1), &json!(0))
            );
        }
    }
}

#[tokio::test]
async fn protections_hold_and_each_kind_has_its_cost() {
    let found = report(&case("autoscaler-protections.yaml"), &prices()).await;
    assert_eq!(found["moves"], json!([]));
    for (node, why) in
        [("a", "safe-to-evict"), ("b", "scale-down-disabled"), ("c", "has no controller")]
    {
        assert!(reason(&found, node).contains(why), "{found}");
    }
    assert_eq!(
        cents(&found, "/protections", "costPerMonth"),
        json!({"annotations": 80, "availability": 40})
    );

    let plain =
        |name: &str| with(small(name, name, json!({})), json!({"metadata": {"annotations": null}}));
    let job = with(plain("job"), json!({"spec": {"restartPolicy": "Never"}}));
    let owner =
        json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "alone", "controller": true});
    let alone = with(plain("alone"), json!({"metadata": {"ownerReferences": [owner]}}));
    let budget = json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "db"},
        "spec": {"selector": {"matchLabels": {"app": "db"}}, "maxUnavailable": 0},
    });
    let ready = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    let db = with(small("db", "db", json!({})), ready);
    let idle = with(pod("idle", "job"), json!({"metadata": {"namespace": "tools"}}));
    let nodes = ["job", "alone", "db"].map(|it| node(it, it, "m5", "z"));
    let found = report_on(&[&nodes[..], &[job, alone, budget, db, idle]].concat()).await;
    assert_eq!(
        (&found["moves"], cents(&found, "/protections", "costPerMonth")),
        (&json!([]), json!({"podDisruptionBudgets": 30, "availability": 30, "jobs": 30})),
        "{found}"
    );
    assert_eq!(found["withoutRequests"], json!([{"workload": "Test tools/idle", "pods": 1}]));
}

#[tokio::test]
async fn a_pool_decides_for_its_own_nodes_and_is_a_step_for_the_others() {
    let pool =
        with(V1.pool("default", KWOK), json!({"spec": {"disruption": {"consolidateAfter": "0s"}}}));
    let in_pool =
        json!({"metadata": {"labels": {"karpenter.sh/nodepool": "default", GROUP: null}}});
    let objects = [
        pool,
        node("a", "system", "m5", "z"),
        small("dns", "a", json!({})),
        with(node("b", "", "m5", "z"), in_pool),
        small("web", "b", json!({})),
    ];
    let found = report_on(&objects).await;
    let expected = ["default a1.large spot", "system m5.large on-demand"];
    assert_eq!(launched(&found, &["pool", "instanceType", "capacityType"]), expected, "{found}");
    assert!(found["assumptions"].to_string().contains("on-demand nodes become spot"), "{found}");
    assert_eq!(cents(&found, "/steps", "pricePerMonth")["pools"], 2, "{found}");
}

#[tokio::test]
async fn sizes_from_a_price_list_lose_what_the_nodes_lose() {
    let table = "name,price,cpu,memory\nm5.2xlarge,4,8,32Gi\nm5.xlarge,2,4,16Gi\nm5.large,1,2,8Gi";
    let requests = json!({"memory": "7500Mi", "ephemeral-storage": "1Gi"});
    let pod = small("web", "a", json!({"containers": [{"resources": {"requests": requests}}]}));
    let disk = json!({"status": {"allocatable": {"ephemeral-storage": "80Gi"}}});
    let found =
        report(&json!([with(node("a", "web", "m5", "z"), disk), pod]).to_string(), table).await;
    assert_eq!(launched(&found, &["instanceType"]), ["m5.xlarge"], "{found}");

    let (one_pod, tiny) = (json!({"status": {"allocatable": {"pods": "1"}}}), container("10m"));
    let full = |name| {
        [
            with(node(name, "web", "m5", "z"), one_pod.clone()),
            small(name, name, json!({"containers": [tiny]})),
        ]
    };
    let found = report(&json!([full("a"), full("b")]).to_string(), table).await;
    assert_eq!(launched(&found, &["instanceType"]), ["m5.large"; 2], "{found}");
}

#[tokio::test]
async fn in_any_fleet_each_kind_of_machine_keeps_its_pods_in_each_zone() {
    let mut saved = 0.0;
    for seed in 0..12 {
        let (mut random, mut objects) = (fastrand::Rng::with_seed(seed), Vec::new());
        for at in 0..random.usize(4..20) {
            let family = random.choice(["m5", "m5", "m6g", "m4", "t3", "g5"]).unwrap();
            let (name, zone) = (format!("n{at}"), random.choice(["y", "z"]).unwrap());
            let capacity = random.choice(["ON_DEMAND", "ON_DEMAND", "SPOT"]).unwrap();
            let labels =
                json!({"metadata": {"labels": {"eks.amazonaws.com/capacityType": capacity}}});
            // `m4` has a group of its own, because pods may move among the types of one group.
            let group = if family == "m4" { "old" } else { "mixed" };
            objects.push(with(node(&name, group, family, zone), labels));
            objects.extend(
                (0..random.u8(0..4)).map(|it| small(&format!("{name}-{it}"), &name, json!({}))),
            );
        }
        let found = report_on(&objects).await;
        let pods = |list| {
            let mut pods = Vec::new();
            for it in items(&found, list) {
                let family = text(it, "/instanceType").split('.').next().unwrap();
                let place = (family, text(it, "/zone"), text(it, "/capacityType"));
                pods.extend(std::iter::repeat_n(place, it["pods"].as_u64().unwrap() as usize));
            }
            pods.sort_unstable();
            pods
        };
        assert_eq!(pods("/currentNodes"), pods("/nodes"), "seed {seed}");
        let types = BTreeSet::from_iter(launched(&found, &["instanceType"]));
        let is_avoided = |it: &&String| it.starts_with("m4") || it.starts_with("t3");
        assert!(types.iter().filter(is_avoided).all(|it| it.ends_with(".2xlarge")), "{types:?}");
        let month = |field: &str| found[field].as_f64().unwrap();
        let fall = month("currentPricePerMonth") - month("pricePerMonth");
        assert!((fall - month("savingPerMonth")).abs() < 1e-6, "seed {seed}");
        saved += fall;
    }
    assert!(saved > 0.0);
}

#[tokio::test]
async fn the_page_has_the_whole_report_loads_nothing_and_keeps_text_as_text() {
    let name = "<img src=x onerror='a'>\"\u{202e}";
    let objects = json!([
        node(name, name, "m5", "z"),
        small("web", name, json!({})),
        node("b", "db", "m5", "z"),
        with(pod(name, "b"), json!({"metadata": {"annotations": null, "ownerReferences": null}})),
    ]);
    let printed = run(&objects.to_string(), &prices(), &["-ohtml", "--currency=<€>"]).await;
    let page = &printed.out;
    assert!(page.starts_with("<!doctype html>") && page.ends_with("</html>\n"), "{printed:?}");
    for part in [
        "&#60;€&#62;219 <small>less each month",
        "Other families",
        "1\u{a0}×\u{a0}m5.large<small>z",
        "52% of CPU",
        "New node: on-demand m5.large in z",
        "has no controller.",
        "Workloads without requests",
        "A month has 730 hours.",
        "&#60;img src=x onerror=&#39;a&#39;&#62;&#34;",
    ] {
        assert!(page.contains(part), "{part}: {page}");
    }
    for absent in ["<img", "<script", "<link", "href", "url(", "@import", "://", "\u{202e}"] {
        assert!(!page.contains(absent), "{absent}");
    }
    let unpriced = run(&case("autoscaler-protections.yaml"), "", &["-ohtml"]).await.out;
    assert!(unpriced.contains("No saving") && !unpriced.contains('$'), "{unpriced}");
    let manifests = run(&case("300-pods.yaml"), &prices(), &["-ohtml"]).await;
    assert!(!manifests.is_success && manifests.err.contains("needs --cluster"), "{manifests:?}");
}
