//! Bad input gives one message with the cause and the fix, and no panic.

use serde_json::json;
use testbed::ControlPlane;

use crate::harness::*;

const NO_PORTS: &str = "--metrics-port=0 --health-probe-port=0";

#[track_caller]
fn assert_refused(printed: &Printed, parts: &[&str]) {
    let Printed { is_success, err, .. } = printed;
    assert!(
        !is_success && err.matches("error:").count() == 1 && !err.contains("panicked"),
        "{printed:?}"
    );
    for part in parts {
        assert!(err.contains(part), "{part:?} is not in {err:?}");
    }
}

#[tokio::test]
async fn bad_flags_and_missing_clusters_are_named() {
    let folder = tempfile::tempdir().unwrap();
    // Keep the port bound, so that no real API server can take it.
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let closed = testbed::free_port().unwrap();
    let kubeconfig = folder.path().join("kubeconfig");
    let config = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("http://127.0.0.1:{closed}")}}],
    });
    std::fs::write(&kubeconfig, config.to_string()).unwrap();
    let kubeconfig = kubeconfig.display();
    let cases: &[(String, &[&str])] = &[
        ("joiner run".into(), &["--provider kwok"]),
        ("joiner-gc --provider exec".into(), &["--exec-command"]),
        ("joiner-gc --provider typo".into(), &["typo", "kwok, exec"]),
        ("joiner-gc --provider kwok --gc-interval 5".into(), &["--gc-interval", "1h30m"]),
        ("joiner-gc --provider kwok --gc-interval 0s".into(), &["--gc-interval", "at least"]),
        ("joiner-counter --gc-interval 5m".into(), &["--gc-interval"]),
        ("joiner-counter --node-class KWOKNodeClass".into(), &["karpenter.kwok.sh/KWOKNodeClass"]),
        ("joiner run --controllers launch,typo".into(), &["typo", "launch, registration"]),
        (
            format!("joiner-counter --bind-address 127.0.0.1 --metrics-port {port}"),
            &["--metrics-port"],
        ),
        (format!("joiner-counter {NO_PORTS}"), &["kubeconfig"]),
        (format!("joiner-counter {NO_PORTS} --kubeconfig /no/such/file"), &["/no/such/file"]),
        (
            format!("joiner-counter {NO_PORTS} --kubeconfig {kubeconfig} --context other"),
            &["other"],
        ),
        (
            format!("joiner status --kubeconfig {kubeconfig}"),
            &["cannot reach the cluster at http://127.0.0.1"],
        ),
    ];
    for (line, parts) in cases {
        assert_refused(&finish(command(line)).await, parts);
    }
    let mut from_environment = command("joiner-gc --provider kwok");
    from_environment.env("GC_GRACE", "soon");
    assert_refused(&finish(from_environment).await, &["soon"]);
}

#[tokio::test]
async fn missing_crds_and_permissions_are_named() {
    let world = World::on(ControlPlane::builder()).await;
    let run = format!("joiner run --provider kwok {NO_PORTS}");
    assert_refused(&world.run(&run).await, &["karpenter.sh/v1", "joiner crds | kubectl apply"]);
    world.plane.apply(&finish(command("joiner crds --api v1alpha5")).await.out).await.unwrap();
    assert_refused(
        &world.run(&format!("{run} --api v1")).await,
        &["nodeclaims and nodepools", "joiner crds"],
    );

    let proxy = world.plane.proxy().await.unwrap();
    let run = format!("{run} --kubeconfig {}", proxy.kubeconfig().display());
    for (resource, message) in
        [("machines", "cannot list machines.karpenter.sh"), ("leases", "cannot get leases")]
    {
        let _forbidden = proxy.on(move |request| request.resource == resource).fail(403);
        assert_refused(&finish(command(&run)).await, &[message, "grant that permission"]);
    }
}

#[tokio::test]
async fn the_crds_default_and_validate() {
    let world = World::on(World::plane()).await;
    let pool = world
        .create(&with(V1.pool("a", KWOK), json!({"spec": {"disruption": null, "replicas": 1}})))
        .await;
    let disruption = json!({"consolidateAfter": "0s", "consolidationPolicy": "WhenEmptyOrUnderutilized", "budgets": [{"nodes": "10%"}]});
    assert_eq!(pool["spec"]["disruption"], disruption);
    assert_eq!(pool["spec"]["template"]["spec"]["expireAfter"], "720h");
    world.patch("nodepools", "a/scale", &json!({"spec": {"replicas": 3}})).await;
    assert_eq!(world.get("nodepools", "a").await["spec"]["replicas"], 3);
    assert!(is_true(&world.get("kwoknodeclasses", "default").await, "Ready"));

    world.create(&V1.claim("a", KWOK)).await;
    let edit = world.try_patch("nodeclaims", "a", &json!({"spec": {"expireAfter": "1h"}})).await;
    assert!(edit.unwrap_err().message.contains("immutable"));
    let requiring = |requirement| json!({"requirements": [requirement]});
    for (object, spec, part) in [
        (V1.claim("b", KWOK), requiring(one_of("zone", &[])), "needs values"),
        (V1.claim("b", KWOK), requiring(one_of("kubernetes.io/hostname", &["a"])), "restricted"),
        (
            V1.claim("b", KWOK),
            requiring(json!({"key": "a", "operator": "Gt", "values": ["-1"]})),
            "one integer",
        ),
        (V1.claim("b", KWOK), json!({"expireAfter": "3d"}), "expireAfter"),
        (V1.claim("b", KWOK), json!({"resources": {"requests": {"memory": "1GB"}}}), "memory"),
        (V1.claim("b", KWOK), json!({"nodeClassRef": null}), "nodeClassRef"),
        (V1.pool("b", KWOK), json!({"replicas": 1, "limits": {"cpu": 4}}), "only limit nodes"),
        (
            V1.pool("b", KWOK),
            json!({"disruption": {"budgets": [{"schedule": "@daily"}]}}),
            "go together",
        ),
        (V1ALPHA5.claim("b", KWOK), json!({"taints": [{"key": "a", "effect": "Never"}]}), "effect"),
        (V1ALPHA5.pool("b", KWOK), json!({"provider": {"a": 1}}), "exclude each other"),
    ] {
        let refusal = world.try_create(&with(object, json!({"spec": spec}))).await.unwrap_err();
        assert!(refusal.message.contains(part), "{}", refusal.message);
    }
}
