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
async fn lint_with_the_defaults_asks_for_a_provider_and_finds_nothing_else() {
    let printed = helm("lint --strict", None).await;
    assert!(printed.is_success && printed.err.contains("set provider to exec"), "{printed:?}");
    assert!(printed.err.lines().all(|it| it.contains("set provider")), "{printed:?}");
}

#[tokio::test]
async fn a_digest_names_the_image_of_a_script_too() {
    for (tag, expected) in [
        ("v1", "joiner:v1-exec"),
        ("v1@sha256:ab", "joiner:v1@sha256:ab"),
        ("sha256:ab", "joiner@sha256:ab"),
        ("@sha256:ab", "joiner@sha256:ab"),
    ] {
        let objects = render(&format!("provider=exec,exec.command=/p,image.tag={tag}")).await;
        assert_eq!(text(pod_of(&objects, "joiner"), "/containers/0/image"), expected);
    }
}

#[tokio::test]
async fn only_the_processes_that_call_aws_get_its_role() {
    let values = "provider=aws,mode=separate,aws.clusterName=prod,aws.interruptionQueue=notices";
    let objects = render(&format!("{values},aws.serviceAccountAnnotations.role=arn")).await;
    let role = |name| &find(&objects, "ServiceAccount", name)["metadata"]["annotations"]["role"];
    assert_eq!([role("joiner-launch"), role("joiner-counter")], [&json!("arn"), &Value::Null]);
    let args = words(pod_of(&objects, "joiner-disruption"), "/containers/0/args");
    assert!(
        args.contains(&"--cluster-name=prod") && args.contains(&"--interruption-queue=notices")
    );
    find(&objects, "CustomResourceDefinition", "ec2nodeclasses.karpenter.k8s.aws");

    let objects = render(&values.replace("notices", "false")).await;
    let args = words(pod_of(&objects, "joiner-disruption"), "/containers/0/args");
    assert!(args.contains(&"--interruption-queue=off"), "{args:?}");

    let objects = render(&format!("{values},aws.existingServiceAccount=karpenter")).await;
    let accounts = objects.iter().filter(|it| it["kind"] == "ServiceAccount").map(name);
    assert_eq!(Vec::from_iter(accounts), ["joiner-counter", "joiner-registration"]);
    assert_eq!(pod_of(&objects, "joiner-gc")["serviceAccountName"], "karpenter");
    let binding = find(&objects, "ClusterRoleBinding", "nodes:joiner-gc");
    assert_eq!(binding["subjects"][0]["name"], "karpenter");
}

#[tokio::test]
async fn wrong_values_are_refused_with_the_reason() {
    for (values, part) in [
        ("mode=single", "set provider to exec"),
        ("provider=azure", "/provider"),
        ("provider=aws", "needs aws.clusterName"),
        ("provider=aws,aws.clusterName=a,flags.interruption-queue=a", "set aws.interruptionQueue"),
        (
            "provider=aws,aws.clusterName=a,aws.existingServiceAccount=a,aws.serviceAccountAnnotations.a=b",
            "set only one",
        ),
        ("provider=kwok,replica=1", "replica"),
        ("provider=cluster-api", "needs clusterAPI.cluster"),
        ("provider=cluster-api,clusterAPI.cluster=prod", "/clusterAPI/cluster"),
        (
            "provider=cluster-api,clusterAPI.cluster=a/b,clusterAPI.providerIDPrefix=c",
            "infrastructureKinds",
        ),
        ("provider=exec", "--set-file exec.script"),
        ("provider=exec,exec.command=/p,controllers={kwok}", "does not run with provider exec"),
        ("provider=kwok,flags.gc-intervall=1m", "flags.gc-intervall is not a flag"),
        ("provider=kwok,flags.metrics-port=1", "flags.metrics-port is not a flag"),
        ("provider=kwok,flags.leader-election-name=a", "set leaderElection.name"),
        ("provider=kwok,mode=separate,leaderElection.name=a", "needs mode single"),
        ("provider=exec,exec.command=/p,exec.memory=lots", "/exec/memory"),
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
    let mut statuses = Vec::new();
    for (role, rule) in
        objects.iter().flat_map(|it| items(it, "/rules").iter().map(move |rule| (it, rule)))
    {
        let (resources, verbs) = (words(rule, "/resources"), words(rule, "/verbs"));
        assert!(!(resources.contains(&"nodes") && verbs.contains(&"create")), "{rule}");
        let written =
            resources.into_iter().filter(|it| ["nodes/status", "pods/status"].contains(it));
        statuses.extend(written.map(|it| (name(role).rsplit(':').next().unwrap(), it)));
    }
    // These are for nominating a pod, and for closing a Node to one that tolerates every taint.
    statuses.sort_unstable();
    assert_eq!(
        statuses,
        [("joiner-provisioning", "pods/status"), ("joiner-termination", "nodes/status")]
    );
    assert!(!json!(objects).to_string().contains("joiner-kwok"));

    let launch = pod_of(&objects, "joiner-launch");
    assert!(text(launch, "/containers/0/image").ends_with("-exec"));
    assert_eq!(
        launch["containers"][0]["envFrom"],
        json!([{"prefix": "EXEC_ENV_", "secretRef": {"name": "keys"}}])
    );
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

#[tokio::test]
async fn a_pod_that_runs_scripts_has_their_orphans_reaped() {
    let objects = render("provider=exec,exec.command=/p,mode=separate").await;
    assert_eq!(pod_of(&objects, "joiner-launch")["shareProcessNamespace"], true);
    assert!(pod_of(&objects, "joiner-counter")["shareProcessNamespace"].is_null());
}

#[tokio::test]
async fn a_pod_that_runs_scripts_has_memory_for_them() {
    for (values, deployment, limit) in [
        ("mode=single", "joiner", json!("2304Mi")),
        ("mode=separate", "joiner-launch", json!("2176Mi")),
        ("mode=separate", "joiner-counter", json!("128Mi")),
        ("exec.memory=512Mi,resources.withPods.limits.memory=1.5Gi", "joiner", json!("2048Mi")),
        ("resources.withPods.limits.memory=1G", "joiner", json!("3002Mi")),
        ("resources.withPods.limits.memory=1073741824", "joiner", json!("3072Mi")),
        ("exec.memory=0Mi", "joiner", json!("256Mi")),
        ("resources.withPods.limits=null", "joiner", Value::Null),
        ("mode=separate,resources.launch.limits.memory=1Gi", "joiner-launch", json!("1Gi")),
    ] {
        let objects = render(&format!("provider=exec,exec.command=/p,{values}")).await;
        let resources = &pod_of(&objects, deployment)["containers"][0]["resources"];
        assert_eq!(resources["limits"]["memory"], limit, "{values}");
    }
}

#[tokio::test]
async fn the_pods_may_run_on_the_control_plane() {
    let objects = render("provider=kwok").await;
    let tolerations = items(pod_of(&objects, "joiner"), "/tolerations");
    let key = "node-role.kubernetes.io/control-plane";
    assert!(tolerations.contains(&with(taint(key), json!({"operator": "Exists"}))));
}

#[tokio::test]
async fn registration_may_delete_nodes_only_where_owner_references_are_enforced() {
    for is_enforced in [false, true] {
        let values = format!("provider=kwok,mode=separate,ownerReferencesEnforced={is_enforced}");
        let objects = render(&values).await;
        let role = find(&objects, "ClusterRole", "nodes:joiner-registration");
        let deletes =
            items(role, "/rules").iter().any(|it| words(it, "/verbs").contains(&"delete"));
        assert_eq!(deletes, is_enforced);
    }
}

/// `helm upgrade --reuse-values` from the first release leaves these keys out.
#[tokio::test]
async fn the_chart_renders_without_the_values_that_came_later() {
    let later = "crds=null,leaderElection=null,ownerReferencesEnforced=null,exec.memory=null";
    let objects = render(&format!("provider=exec,exec.command=/p,{later}")).await;
    let mut roles = objects.iter().filter(|it| it["kind"] == "Role");
    let with_leases = roles.find(|it| it.to_string().contains("leases")).unwrap();
    assert_eq!(with_leases["metadata"]["namespace"], "nodes");
}

/// Argo CD renders the chart like this. It prunes what is left out, and deletes hooks to renew them.
#[tokio::test]
async fn without_a_cluster_the_chart_prints_every_crd_and_protects_it() {
    let kept = json!({"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Prune=false"});
    for (values, count) in [("crds=null", 9), ("crds.install=true", 9), ("crds.install=false", 0)] {
        let mut crds = render(&format!("provider=kwok,{values}")).await;
        crds.retain(|object| object["kind"] == "CustomResourceDefinition");
        assert_eq!(crds.len(), count, "{values}");
        assert!(crds.iter().all(|crd| crd["metadata"]["annotations"] == kept));
    }
}
