//! `joiner catalogue`, and the plans that its table gives.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::EXEC;
use crate::harness::*;

const ZONE_ID: &str = "example.com/zone-id";

/// Writes a script that lists these instance types, and keeps its last input in `input.json`.
fn script(folder: &Path, types: Value) -> String {
    let (path, input) = (folder.join("script"), folder.join("input.json"));
    let info = json!({"name": "test", "providerIDPrefix": "test://"});
    let body = format!("cat >{input:?}; [ $1 = info ] && echo '{info}' || echo '{types}'");
    fs::write(&path, format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    format!("--provider=exec --exec-command={}", path.display())
}

fn types() -> Value {
    let offering = |zone: &str, price: f64, more: Value| {
        let labels = json!({ZONE_ID: format!("id-{zone}")});
        with(
            json!({"zone": zone, "capacityType": "on-demand", "price": price, "labels": labels}),
            more,
        )
    };
    let reserved = json!({
        "capacityType": "reserved", "reservationID": "r", "remaining": 1,
        "labels": {"example.com/reservation": "r"},
    });
    json!([{
        "name": "small", "capacity": {"cpu": 2, "memory": "8G", "pods": 29},
        "overhead": {"cpu": "70m", "memory": "1Gi"},
        "offerings": [
            offering("a", 0.096, json!({})),
            offering("b", 0.1, json!({})),
            offering("a", 0.0, reserved),
            offering("b", 0.03, json!({"capacityType": "spot", "available": false})),
        ],
    }])
}

async fn output(line: &str) -> String {
    let printed = finish(command(line)).await;
    assert!(printed.is_success && printed.err.is_empty(), "{line}: {printed:?}");
    printed.out
}

#[tokio::test]
async fn a_providers_table_gives_the_same_plan_as_the_provider() {
    let folder = TempDir::new().unwrap();
    let exec = script(folder.path(), types());
    let expected = "\
name,price,zone,capacityType,reservationID,remaining,cpu,memory,pods,label:example.com/reservation,label:example.com/zone-id,label:kubernetes.io/os
small,0.096,a,on-demand,,,1930m,6605Mi,29,,id-a,linux
small,0.1,b,on-demand,,,1930m,6605Mi,29,,id-b,linux
small,0,a,reserved,r,1,1930m,6605Mi,29,r,id-a,linux
small,0.03,b,spot,,0,1930m,6605Mi,29,,id-b,linux
";
    assert_eq!(output(&format!("joiner catalogue {exec}")).await, expected);

    let (table, manifests) = (folder.path().join("table.csv"), folder.path().join("all.json"));
    let pinned = json!({"nodeSelector": {ZONE_ID: "id-b"}});
    for (provider, class, more, nodes) in
        [(&*exec, EXEC, pinned, 4), ("--provider=kwok", KWOK, json!({}), 1)]
    {
        let pods = [deployment("web", 3, "1500m", json!({})), deployment("b", 1, "1500m", more)];
        let items = [&V1.pool("default", class), &pods[0], &pods[1]];
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        fs::write(&manifests, list.to_string()).unwrap();
        fs::write(&table, output(&format!("joiner catalogue {provider}")).await).unwrap();
        let plan = async |source: &str| {
            let line = format!("joiner plan -o json -f {} {source}", manifests.display());
            let mut plan: Value = serde_json::from_str(&output(&line).await).unwrap();
            let keys = ["instanceType", "capacityType", "reservationID", "pricePerHour", "pods"];
            let mut rows: Vec<_> = (plan["nodes"].take().as_array().unwrap().iter())
                .map(|node| json!(keys.map(|key| &node[key])).to_string())
                .collect();
            rows.sort();
            rows
        };
        let direct = plan(provider).await;
        assert!(direct.len() >= nodes, "{direct:?}");
        assert_eq!(plan(&format!("--catalogue={}", table.display())).await, direct);
    }
}

#[tokio::test]
async fn a_plan_for_a_running_cluster_asks_the_provider_about_the_clusters_class() {
    let (world, folder) = (World::on(World::plane()).await, TempDir::new().unwrap());
    let class = json!({"metadata": {"name": "default"}, "spec": {"image": "debian"}});
    world
        .create(&with(json!({"apiVersion": "joiner.internal/v1alpha1", "kind": EXEC.1}), class))
        .await;
    world.create(&V1.pool("default", EXEC)).await;
    let printed =
        world.run(&format!("joiner plan --cluster {}", script(folder.path(), types()))).await;
    assert!(printed.is_success, "{printed:?}");
    let input = fs::read_to_string(folder.path().join("input.json")).unwrap();
    assert!(input.contains("debian"), "{input}");
}
