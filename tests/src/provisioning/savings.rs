//! `joiner plan` with a catalogue file, and with a dump of a cluster that Joiner does not manage.

use serde_json::{Value, json};

use crate::harness::*;

/// Three `big` nodes that have one pod of one CPU each, and a node of the control plane.
fn dump() -> Value {
    let node = |name: &str, role: &str| {
        let labels = json!({"node.kubernetes.io/instance-type": "big", "topology.kubernetes.io/zone": "z", role: ""});
        let status = json!({
            "allocatable": {"cpu": "8", "memory": "32Gi", "pods": "110"},
            "conditions": [{"type": "Ready", "status": "True"}],
        });
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status})
    };
    let mut all = vec![node("master", "node-role.kubernetes.io/control-plane")];
    all[0]["spec"] = json!({"taints": [taint("node-role.kubernetes.io/control-plane")]});
    for name in ["a", "b", "c"] {
        all.push(node(name, "worker"));
        all.push(with(pod(name, name), json!({"spec": {"containers": [container("1")]}})));
    }
    json!({"apiVersion": "v1", "kind": "List", "items": all})
}

/// The result as JSON, or the error.
async fn plan(objects: &Value, catalogue: Option<&str>) -> Result<Value, String> {
    let folder = tempfile::tempdir().unwrap();
    let (file, types) = (folder.path().join("objects.json"), folder.path().join("types"));
    std::fs::write(&file, objects.to_string()).unwrap();
    std::fs::write(&types, catalogue.unwrap_or_default()).unwrap();
    let flag = catalogue.map(|_| format!("--catalogue {}", types.display())).unwrap_or_default();
    let printed =
        finish(command(&format!("joiner plan -o json -f {} {flag}", file.display()))).await;
    if printed.is_success {
        Ok(serde_json::from_str(&printed.out).unwrap())
    } else {
        Err(printed.err)
    }
}

#[tokio::test]
async fn the_nodes_that_keep_room_for_a_buffer_are_no_saving() {
    let mut objects = dump();
    for node in ["a", "b"] {
        let room = json!({"joiner/buffer-room": r#"{"default/spare": 1}"#});
        let kept = json!({"metadata": {"annotations": room}, "status": {"nodeName": node}});
        objects["items"].as_array_mut().unwrap().push(with(V1.claim(node, KWOK), kept));
    }
    let found = plan(&objects, None).await.unwrap();
    let is_kept = |it: &&Value| text(it, "/reason").contains("CapacityBuffer default/spare");
    let kept = items(&found, "/held").iter().filter(is_kept).map(|it| &it["node"]);
    assert_eq!(json!(Vec::from_iter(kept)), json!(["a", "b"]), "{found}");
}

#[tokio::test]
async fn a_dump_shows_its_saving_with_two_columns_more_columns_or_no_table() {
    let offering = json!({"zone": "z", "capacityType": "on-demand", "price": 8});
    let exec = json!([{"name": "big", "capacity": {"cpu": 8, "memory": "32Gi", "pods": 110}, "offerings": [offering]}]);
    for (catalogue, prices, cpu) in [
        (None, json!([null, null]), 16.0),
        (Some("\u{feff}Name;Price\r\nbig;8,00\r\n"), json!([32.0, 16.0]), 16.0),
        (Some(&*exec.to_string()), json!([32.0, 16.0]), 16.0),
        (Some("name,price,cpu,memory\nbig,8\nsmall,3,4,8Gi\n"), json!([32.0, 11.0]), 12.0),
    ] {
        let found = plan(&dump(), catalogue).await.unwrap();
        assert_eq!(
            json!([found["current"]["pricePerHour"], found["pricePerHour"]]),
            prices,
            "{found}"
        );
        assert_eq!(
            (&found["current"]["cpu"], &found["cpu"]),
            (&json!(32.0), &json!(cpu)),
            "{found}"
        );
        let held = items(&found, "/held").iter().find(|it| it["node"] == "master").unwrap();
        assert_eq!(held["reason"], "it is in no pool");
    }
    let error = plan(&dump(), Some("name,price\nbig,-1\n")).await.unwrap_err();
    assert!(error.contains("\"big\": offerings[0]: price is -1"), "{error}");
}

#[tokio::test]
async fn a_catalogue_file_plans_a_pool_of_any_class_or_none() {
    let table = "name\tprice\tcpu\tmemory\tlabel:example.com/family\ncheap\t1\t4\t8Gi\ta\ndear\t2\t4\t8Gi\tb\n";
    let family =
        json!({"template": {"spec": {"requirements": [one_of("example.com/family", &["b"])]}}});
    let pool =
        with(V1.pool("aws", Class("karpenter.k8s.aws", "EC2NodeClass")), json!({"spec": family}));
    let zone = json!({"nodeSelector": {"topology.kubernetes.io/zone": "us-east-1b"}});
    let web = deployment("web", 8, "1", zone);
    for (objects, price) in [(json!([web]), 2.0), (json!([web, pool]), 4.0)] {
        let found = plan(&objects, Some(table)).await.unwrap();
        assert_eq!(
            (&found["pricePerHour"], &found["nodes"][0]["zone"]),
            (&json!(price), &json!("us-east-1b"))
        );
    }
}

#[tokio::test]
async fn a_cluster_without_karpenters_crds_is_only_read() {
    let world = World::on(testbed::ControlPlane::builder()).await;
    for object in items(&dump(), "/items") {
        world.create(object).await;
    }
    for node in ["a", "b", "c"] {
        world.patch("nodes", node, &json!({"spec": {"taints": null}})).await;
    }
    let proxy = world.plane.proxy().await.unwrap();
    let line = format!("joiner plan --cluster --kubeconfig {}", proxy.kubeconfig().display());
    let printed = finish(command(&line)).await;
    assert!(printed.out.contains("move 2 pods and save 50% of the CPU"), "{printed:?}");
    assert!(
        proxy
            .requests()
            .iter()
            .all(|it| matches!(it.verb, testbed::Verb::Get | testbed::Verb::List))
    );
}

#[tokio::test]
async fn static_and_other_pools_share_the_stock_of_a_catalogue() {
    let offering = |kind, price, remaining| json!({"zone": "", "capacityType": kind, "price": price, "remaining": remaining});
    let offerings = [offering("reserved", 1, 2), offering("on-demand", 10, 2)];
    let types = json!([{"name": "t", "capacity": {"cpu": 2, "memory": "8Gi", "pods": 9}, "offerings": offerings}]);
    let with_replicas = async |replicas: usize| {
        let fixed = with(V1.pool("fixed", KWOK), json!({"spec": {"replicas": replicas}}));
        let objects =
            json!([fixed, V1.pool("default", KWOK), deployment("web", 5, "2", json!({}))]);
        plan(&objects, Some(&types.to_string())).await
    };
    let found = with_replicas(3).await.unwrap();
    assert_eq!((found["pricePerHour"].as_f64(), items(&found, "/unplaced").len()), (Some(22.0), 1));
    assert!(
        with_replicas(5).await.unwrap_err().contains("needs 5 nodes, but only 4 machines remain")
    );
}
