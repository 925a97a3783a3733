//! What the chart makes of its values. These need no cluster.

use serde_json::{Value, json};

use super::{accounts::words, helm};
use crate::harness::*;

async fn render(values: &str) -> Vec<Value> {
    let printed = helm(&format!("template joiner --set {values}"), None).await;
    assert!(printed.is_success, "{printed:?}");
    serde_saphyr::from_multiple(&printed.out).unwrap()
}

fn find<'a>(objects: &'a [Value], kind: &str, wanted: &str) -> &'a Value {
    let found = objects.iter().find(|object| object["kind"] == kind && name(object) == wanted);
    found.unwrap_or_else(|| panic!("no {kind} {wanted}"))
}

fn pod_of<'a>(objects: &'a [Value], deployment: &str) -> &'a Value {
    &find(objects, "Deployment", deployment)["spec"]["template"]["spec"]
}

#[tokio::test]
async fn the_chart_passes_lint_and_has_the_version_of_the_binaries() {
    let printed = helm("lint --strict --set provider=kwok", None).await;
    assert!(printed.is_success, "{printed:?}");
    let objects = render("provider=kwok").await;
    let image = text(pod_of(&objects, "joiner"), "/containers/0/image");
    assert_eq!(image, concat!("joiner:", env!("CARGO_PKG_VERSION")));
}

#[tokio::test]
async fn wrong_values_are_refused_with_the_reason() {
    for (values, part) in [
        ("mode=single", "set provider to exec"),
        ("provider=aws", "/provider"),
        ("provider=kwok,replica=1", "replica"),
        ("provider=exec", "--set-file exec.script"),
        ("provider=exec,exec.command=/p,controllers={kwok}", "does not run with provider exec"),
        ("provider=kwok,flags.gc-intervall=1m", "flags.gc-intervall is not a flag"),
        ("provider=kwok,flags.metrics-port=1", "flags.metrics-port is not a flag"),
    ] {
        let printed = helm(&format!("template joiner --set {values}"), None).await;
        assert!(!printed.is_success && printed.err.contains(part), "{values}: {}", printed.err);
    }
}

#[tokio::test]
async fn a_real_cloud_gets_no_means_to_simulate_and_its_secret_goes_only_to_the_script() {
    let objects = render(
        "provider=exec,mode=separate,exec.script=true;,exec.envSecret=keys,exec.filesSecret=keys",
    )
    .await;
    let rules = objects.iter().flat_map(|object| items(object, "/rules"));
    for rule in rules {
        let (resources, verbs) = (words(rule, "/resources"), words(rule, "/verbs"));
        assert!(!(resources.contains(&"nodes") && verbs.contains(&"create")), "{rule}");
        assert!(!resources.iter().any(|it| ["nodes/status", "pods/status"].contains(it)), "{rule}");
    }
    assert!(!json!(objects).to_string().contains("joiner-kwok"));

    let launch = pod_of(&objects, "joiner-launch");
    assert!(text(launch, "/containers/0/image").ends_with("-exec"));
    assert_eq!(launch["containers"][0]["envFrom"], json!([{"secretRef": {"name": "keys"}}]));
    assert_eq!(
        launch["volumes"][1]["configMap"],
        json!({"name": "joiner-script", "defaultMode": 0o555})
    );
    assert_eq!(launch["volumes"][2]["secret"]["secretName"], "keys");
    let counter = pod_of(&objects, "joiner-counter").to_string();
    assert!(!counter.contains("keys") && !counter.contains("-exec"), "{counter}");
}

#[tokio::test]
async fn flags_and_resources_reach_the_processes_that_they_are_for() {
    let objects = render(
        "provider=kwok,mode=separate,controllers={counter,provisioning},flags.max-nodes=2000000,\
         resources.counter.limits.memory=1Gi",
    )
    .await;
    assert_eq!(objects.iter().filter(|object| object["kind"] == "Deployment").count(), 2);
    let [counter, provisioning] =
        ["joiner-counter", "joiner-provisioning"].map(|it| &pod_of(&objects, it)["containers"][0]);
    let class = "--node-class=karpenter.kwok.sh/KWOKNodeClass";
    assert_eq!(words(counter, "/args"), [class, "--log-format=json"]);
    assert!(words(provisioning, "/args").contains(&"--max-nodes=2000000"));
    assert_eq!(counter["resources"], json!({"limits": {"memory": "1Gi"}}));
    assert!(provisioning["resources"]["requests"]["memory"].is_string());
}

#[tokio::test]
async fn monitoring_objects_carry_the_rules_and_the_dashboard() {
    let objects = render(
        "provider=kwok,serviceMonitor.enabled=true,prometheusRule.enabled=true,dashboard.enabled=true",
    )
    .await;
    let labels = &find(&objects, "Service", "joiner")["metadata"]["labels"];
    let monitor = &find(&objects, "ServiceMonitor", "joiner")["spec"];
    assert_eq!(labels[text(monitor, "/jobLabel")], "joiner");
    let selector = monitor["selector"]["matchLabels"].as_object().unwrap();
    assert!(selector.iter().all(|(key, value)| labels[key] == *value));
    let rules = find(&objects, "PrometheusRule", "joiner");
    assert_eq!(rules["spec"]["groups"][0]["rules"][0]["alert"], "JoinerDown");
    let dashboard = text(find(&objects, "ConfigMap", "joiner-dashboard"), "/data/joiner.json");
    assert_eq!(serde_json::from_str::<Value>(dashboard).unwrap()["title"], "Joiner");
}
