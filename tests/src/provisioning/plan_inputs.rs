//! `joiner plan` on directories, on the output of kubectl, and on pools with mistakes.

use std::{fs, os::unix::fs::symlink, path::Path};

use serde_json::{Value, json};

use super::plan::{of_nodes, plan, report};
use crate::harness::*;

fn pods(report: &Value) -> u64 {
    items(report, "/nodes").iter().map(|node| node["pods"].as_u64().unwrap()).sum()
}

fn of_kind(kind: &str, name: &str, spec: Value) -> Value {
    json!({"kind": kind, "metadata": {"name": name}, "spec": spec})
}

async fn plan_path(path: &Path, flags: &str) -> Printed {
    finish(command(&format!("joiner plan --provider=kwok {flags} -f {}", path.display()))).await
}

#[tokio::test]
async fn a_directory_is_read_as_kubectl_reads_it() {
    let folder = tempfile::tempdir().unwrap();
    let root = &folder.path().join("manifests");
    fs::create_dir_all(root.join("apps/deep.yaml")).unwrap();
    assert!(plan_path(root, "").await.err.contains("has no .yaml, .yml or .json file; -R"));
    let web = |name, replicas| deployment(name, replicas, "1", json!({})).to_string();
    for (name, text) in [
        ("pool.yml", V1.pool("default", KWOK).to_string()),
        ("web.json", web("web", 1)),
        ("README.md", "Not: a: manifest".into()),
        ("apps/deep.yaml/api.yaml", web("api", 2)),
        ("../outside", web("linked", 4)),
    ] {
        fs::write(root.join(name), text).unwrap();
    }
    symlink("../outside", root.join("linked.yaml")).unwrap();
    symlink("..", root.join("apps/loop")).unwrap();
    symlink("..", root.join("apps/loop.yaml")).unwrap();
    for (flags, placed) in [("", "Pods placed: 5."), ("-R", "Pods placed: 7.")] {
        let printed = plan_path(root, flags).await;
        assert!(printed.out.contains(placed) && printed.err.is_empty(), "{printed:?}");
    }

    let bad = root.join("bad\u{1b}.yaml");
    for (target, cause) in [(&*bad, "cannot be read"), (Path::new("/dev/null"), "not a regular")] {
        symlink(target, &bad).unwrap();
        let err = plan_path(root, "").await.err;
        assert!(err.contains("bad .yaml") && err.contains(cause), "{err}");
        fs::remove_file(&bad).unwrap();
    }
    // Neither is YAML, so only a refusal before reading names the limit.
    for name in ["a.yaml", "b.yaml"] {
        fs::File::create(root.join(name)).unwrap().set_len(129 << 20).unwrap();
    }
    assert!(plan_path(root, "").await.err.contains("bytes of files in directories"));
}

#[tokio::test]
async fn each_pod_of_a_listing_counts_once() {
    let owned = |object: Value, kind: &str, name: &str| {
        let owner = json!([{"kind": kind, "name": name, "controller": true}]);
        with(object, json!({"metadata": {"ownerReferences": owner}}))
    };
    let pod_of = |kind, owner: &str, index: u8| {
        let spec = json!({"spec": {"containers": [container("1")]}});
        owned(with(pod(&format!("{owner}-{index}"), "gone"), spec), kind, owner)
    };
    let web = deployment("web", 3, "1", json!({}));
    let set = with(web.clone(), json!({"kind": "ReplicaSet", "metadata": {"name": "web-1"}}));
    let set = owned(set, "Deployment", "web");
    let done =
        json!({"kind": "Job", "status": {"conditions": [{"type": "Complete", "status": "True"}]}});
    let listed = [0, 1].map(|index| pod_of("ReplicaSet", "web-1", index));
    let daemons = [0, 1].map(|index| pod_of("DaemonSet", "agent", index));
    let one_type = [one_of("node.kubernetes.io/instance-type", &["c-8x-amd64-linux"])];
    let template = json!({"spec": {"template": {"spec": {"requirements": one_type}}}});
    for (more, placed, cpu) in [
        (vec![with(web.clone(), done)], 2, "2"),
        (daemons.to_vec(), 2, "3"),
        (vec![set.clone()], 3, "3"),
        (vec![set, web], 3, "3"),
    ] {
        let pool = with(V1.pool("default", KWOK), template.clone());
        let found = report(&[&[pool], &listed[..], &more].concat(), "").await;
        assert_eq!((pods(&found), &found["nodes"][0]["requests"]["cpu"]), (placed, &json!(cpu)));
    }
}

#[tokio::test]
async fn autoscalers_and_cron_jobs_count_in_full_only_at_the_peak() {
    let scaler = |name: &str, min: Value| {
        let target = json!({"kind": "Deployment", "name": name});
        let spec = json!({"scaleTargetRef": target, "minReplicas": min, "maxReplicas": 10});
        of_kind("HorizontalPodAutoscaler", name, spec)
    };
    let job =
        json!({"spec": {"parallelism": 3, "template": {"spec": {"containers": [container("1")]}}}});
    let cron = |suspend| of_kind("CronJob", "sum", json!({"jobTemplate": job, "suspend": suspend}));
    let web = |replicas| deployment("web", replicas, "1", json!({}));
    for (objects, least, most) in [
        ([web(5), scaler("web", json!(2))], 2, 10),
        ([scaler("web", Value::Null), web(5)], 1, 10),
        ([web(0), scaler("web", json!(2))], 0, 0),
        ([web(5), scaler("other", json!(2))], 5, 5),
        ([web(1), cron(false)], 1, 4),
        ([web(1), cron(true)], 1, 1),
    ] {
        let all = [&objects[..], &[V1.pool("default", KWOK)]].concat();
        let found = [report(&all, "").await, report(&all, "--peak").await];
        assert_eq!(found.each_ref().map(pods), [least, most], "{objects:?}");
    }
    let printed = plan(&scaler("web", json!(11)).to_string(), "").await;
    assert!(printed.err.contains("maxReplicas is less than its minReplicas"), "{printed:?}");
}

#[tokio::test]
async fn the_claim_templates_of_a_stateful_set_choose_its_zone() {
    let topology = json!({"key": "topology.kubernetes.io/zone", "values": ["test-zone-c"]});
    let class = json!({
        "kind": "StorageClass", "metadata": {"name": "zonal"}, "provisioner": "disk",
        "allowedTopologies": [{"matchLabelExpressions": [topology]}],
    });
    for (name, zone) in [("zonal", "test-zone-c"), ("elsewhere", "test-zone-a")] {
        let claims = [json!({"metadata": {"name": "data"}, "spec": {"storageClassName": name}})];
        let set = json!({"kind": "StatefulSet", "spec": {"volumeClaimTemplates": claims}});
        let set = with(deployment("db", 1, "1", json!({})), set);
        let found = report(&[set, class.clone(), V1.pool("default", KWOK)], "").await;
        assert_eq!(of_nodes(&found, "zone"), json!([zone]), "{found}");
    }
}

#[tokio::test]
async fn strict_fails_on_pods_that_do_not_fit_and_on_warnings_about_pools() {
    let pool = |spec| with(V1.pool("default", KWOK), json!({"spec": spec}));
    let requiring =
        |key| pool(json!({"template": {"spec": {"requirements": [one_of(key, &["16"])]}}}));
    let other = V1.pool("other", Class("karpenter.k8s.aws", "EC2NodeClass"));
    let monitors = (0..50).map(|at| of_kind("ServiceMonitor", &format!("m{at}"), json!({})));
    let noise = monitors.chain([of_kind("Prometheus", "main", json!({"replicas": 2}))]);
    let base = Vec::from_iter(noise.chain([deployment("web", 1, "1", json!({}))]));
    let common = "note: skipped the kinds that make no pods: 50 ServiceMonitor\n\
        warning: Prometheus main may make pods, which the plan leaves out\n";
    for (objects, cause) in [
        (vec![requiring("karpenter.kwok.sh/instance-cpu")], ""),
        (vec![pool(json!({"limits": {"cpu": 0}}))], "pods that do not fit: 1,"),
        (vec![pool(json!({"limit": {"cpu": 0}}))], "spec.limit (write limits)"),
        (
            vec![requiring("karpenter.k8s.aws/instance-cpu")],
            "defines karpenter.k8s.aws/instance-cpu",
        ),
        (vec![pool(json!({})), other], "the pool other: it is skipped"),
    ] {
        let text = json!([&base[..], &objects].concat()).to_string();
        let (lax, strict) = (plan(&text, "").await, plan(&text, "--strict").await);
        assert!(lax.is_success && lax.out == strict.out, "{lax:?} {strict:?}");
        assert!(strict.err.contains(cause) && strict.err.contains(common), "{strict:?}");
        assert_eq!((strict.is_success, strict.err == common), (cause.is_empty(), cause.is_empty()));
    }
}

#[tokio::test]
async fn a_v1beta1_pool_is_read_with_its_kubelet_settings() {
    let spec =
        json!({"nodeClassRef": {"name": "default"}, "requirements": [], "kubelet": {"maxPods": 4}});
    let disruption = json!({"consolidationPolicy": "WhenUnderutilized", "expireAfter": "720h"});
    let pool =
        of_kind("NodePool", "old", json!({"template": {"spec": spec}, "disruption": disruption}));
    let pool = with(pool, json!({"apiVersion": "karpenter.sh/v1beta1"}));
    let found = report(&[pool, deployment("web", 8, "10m", json!({}))], "--strict").await;
    assert_eq!(of_nodes(&found, "pods"), json!([4, 4]));
}

#[tokio::test]
async fn inputs_whose_product_is_too_large_are_refused() {
    let pools = |count| Vec::from_iter((0..count).map(|at| V1.pool(&format!("p{at}"), KWOK)));
    let spec = json!({"requirements": [], "price": "1"});
    let overlays = (0..8000).map(|at| of_kind("NodeOverlay", &format!("o{at}"), spec.clone()));
    let workloads = (0..1500).map(|at| deployment(&format!("w{at}"), 1, "1", json!({})));
    for (objects, columns, part) in [
        (pools(1000), 0, "2000000 offerings, counted for each pool"),
        (pools(100), 90, "amounts and labels of instance types"),
        (overlays.collect(), 0, "requirements and resources of overlays"),
        (workloads.chain(pools(100)).collect(), 0, "workloads, counted for each offering"),
        (pools(1), 900, "more than 100 columns of resources"),
    ] {
        let titles: String = (0..columns).map(|at| format!(",example.com/r{at}")).collect();
        let rows = (0..2400).map(|at| format!("t{at},1,2,4Gi{}\n", ",1".repeat(columns)));
        let [table, file] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        fs::write(&table, format!("name,price,cpu,memory{titles}\n{}", String::from_iter(rows)))
            .unwrap();
        fs::write(&file, json!(objects).to_string()).unwrap();
        let (table, file) = (table.path().display(), file.path().display());
        let printed = finish(command(&format!("joiner plan --catalogue {table} -f {file}"))).await;
        assert!(!printed.is_success && printed.err.contains(part), "{part}: {printed:?}");
    }
}

#[tokio::test]
async fn json_escapes_the_characters_that_a_terminal_would_obey() {
    let (name, escaped) = ("a\u{9b}b\u{202e}c\u{7f}", r"a\u009bb\u202ec\u007f");
    let objects = json!([V1.pool("default", KWOK), deployment("NAME", 1, "9999", json!({}))]);
    let printed = plan(&objects.to_string().replace("NAME", escaped), "-o json").await;
    assert!(printed.out.is_ascii() && printed.out.contains(escaped), "{printed:?}");
    let report: Value = serde_json::from_str(&printed.out).unwrap();
    assert_eq!(report["unplaced"][0]["workload"], format!("Deployment default/{name}"));
}

#[tokio::test]
async fn a_pool_that_requires_a_clouds_label_which_no_type_defines_gets_no_node() {
    let requirements = [one_of("karpenter.k8s.aws/instance-cpu", &["16"])];
    let edit = json!({"spec": {"template": {"spec": {"requirements": requirements}}}});
    let objects = [with(V1.pool("default", KWOK), edit), deployment("web", 1, "1", json!({}))];
    assert_eq!(report(&objects, "").await["nodes"], json!([]));
}

#[tokio::test]
async fn a_buffer_counts_with_the_pods_that_it_keeps_room_for() {
    let web = deployment("web", 10, "1", json!({}));
    let template = json!({"kind": "PodTemplate", "metadata": {"name": "shape"}, "template": web["spec"]["template"]});
    for (spec, flags, expected) in [
        (json!({"scalableRef": {"kind": "Deployment", "name": "web"}, "percentage": 25}), "", 13),
        (json!({"podTemplateRef": {"name": "shape"}, "limits": {"cpu": 4}}), "", 14),
        (json!({"podTemplateRef": {"name": "missing"}, "replicas": 4}), "", 10),
        (
            json!({"podTemplateRef": {"name": "shape"}, "replicas": 4}),
            "--feature-gates CapacityBuffer=false",
            10,
        ),
    ] {
        let buffer = of_kind("CapacityBuffer", "spare", spec);
        let objects = [buffer, web.clone(), template.clone(), V1.pool("default", KWOK)];
        assert_eq!(pods(&report(&objects, flags).await), expected, "{}", objects[0]);
    }
}
