//! What the CRDs accept and refuse. Joiner's and Karpenter's must give the same verdicts.

use serde_json::{Value, json};
use testbed::ControlPlane;

use crate::harness::*;

/// `None` if the API server accepts it, else a part of the refusal, such as the field's name.
type Verdict = Option<&'static str>;

/// An object to create, and then perhaps a patch for it or for its status.
struct Case {
    object: Value,
    patch: Option<Value>,
    verdict: Verdict,
}

fn created(object: Value, spec: Value, verdict: Verdict) -> Case {
    Case { object: with(object, json!({"spec": spec})), patch: None, verdict }
}

fn patched(object: Value, patch: Value, verdict: Verdict) -> Case {
    Case { object, patch: Some(patch), verdict }
}

fn pool() -> Value {
    V1.pool("", KWOK)
}

fn claim() -> Value {
    V1.claim("", KWOK)
}

fn class() -> Value {
    json!({"apiVersion": "karpenter.kwok.sh/v1alpha1", "kind": "KWOKNodeClass"})
}

fn requiring(requirement: Value) -> Value {
    json!({"requirements": [requirement]})
}

/// What a NodeClaim's spec and a NodePool's template have in common.
fn node_specs() -> Vec<Case> {
    let key = |key: &str| requiring(one_of(key, &["a"]));
    let compared = |operator: &str, values: &[&str]| {
        requiring(json!({"key": "a", "operator": operator, "values": values}))
    };
    let at_least = |count: i32| requiring(with(one_of("a", &["b"]), json!({"minValues": count})));
    let valued =
        |list: &str, value: &str| json!({list: [with(taint("a"), json!({"value": value}))]});
    let (in_list, in_class) = (Some("requirements"), Some("nodeClassRef"));
    let specs = [
        (key("example.com/Team_1"), None),
        (key("karpenter.sh/capacity-type"), None),
        (key("karpenter.sh.example.com/a"), None),
        (key("example.com/karpenter.sh"), None),
        (key("karpenter.sh/initialized"), in_list),
        (key("sub.karpenter.sh/a"), in_list),
        (key("mykarpenter.sh/a"), in_list),
        (key("karpenter.sh"), in_list),
        (key("kubernetes.io/hostname"), in_list),
        (key("a b"), in_list),
        (key(&"a".repeat(317)), in_list),
        (compared("In", &[]), in_list),
        (compared("NotIn", &[]), None),
        (compared("Gte", &["0"]), None),
        (compared("Lt", &["-1"]), in_list),
        (compared("Gt", &["1", "2"]), in_list),
        (compared("Lte", &["many"]), in_list),
        (compared("Near", &["1"]), in_list),
        (at_least(1), None),
        (at_least(0), in_list),
        (at_least(2), in_list),
        (json!({"requirements": vec![one_of("a", &["b"]); 101]}), in_list),
        (json!({"requirements": null}), in_list),
        (valued("taints", "example.com/b"), None),
        (valued("taints", "b c"), Some("taints[0].value")),
        (valued("taints", ""), Some("taints[0].value")),
        (valued("startupTaints", "-"), Some("startupTaints[0].value")),
        (json!({"taints": [taint("")]}), Some("taints[0].key")),
        (json!({"taints": [{"key": "a"}]}), Some("taints[0].effect")),
        (json!({"nodeClassRef": {"group": "a/v1"}}), in_class),
        (json!({"nodeClassRef": {"group": ""}}), in_class),
        (json!({"nodeClassRef": {"kind": ""}}), in_class),
        (json!({"nodeClassRef": {"name": ""}}), in_class),
        (json!({"expireAfter": "Never", "terminationGracePeriod": "1h30m"}), None),
        (json!({"expireAfter": "1d"}), Some("expireAfter")),
        (json!({"terminationGracePeriod": "Never"}), Some("terminationGracePeriod")),
    ];
    let in_pool = |spec, verdict| created(pool(), json!({"template": {"spec": spec}}), verdict);
    let in_both = |(spec, verdict): (Value, Verdict)| {
        [created(claim(), spec.clone(), verdict), in_pool(spec, verdict)]
    };
    let own_pool = key("karpenter.sh/nodepool");
    let differing = [created(claim(), own_pool.clone(), None), in_pool(own_pool, in_list)];
    specs.into_iter().flat_map(in_both).chain(differing).collect()
}

fn pool_specs() -> Vec<Case> {
    let label =
        |key: &str, value: &str| json!({"template": {"metadata": {"labels": {key: value}}}});
    let budget = |budget: Value| json!({"disruption": {"budgets": [budget]}});
    let at = |schedule: &str| budget(json!({"schedule": schedule, "duration": "1h"}));
    let specs = [
        (label("team", ""), None),
        (label("karpenter.sh/capacity-type", "spot"), None),
        (label("team", &"a".repeat(63)), None),
        (label("team", &"a".repeat(64)), Some("labels")),
        (label("team", "a b"), Some("labels")),
        (label("karpenter.sh/nodepool", "a"), Some("labels")),
        (label("karpenter.sh/registered", "a"), Some("labels")),
        (label("kubernetes.io/hostname", "a"), Some("labels")),
        (at("@weekly"), None),
        (at("0 9 * * mon-fri"), None),
        (at("@often"), Some("schedule")),
        (at("0 9 * *"), Some("schedule")),
        (budget(json!({"duration": "1h"})), Some("budgets")),
        (budget(json!({"schedule": "@daily", "duration": "30s"})), Some("duration")),
        (budget(json!({"nodes": "100%", "reasons": ["Empty", "Drifted"]})), None),
        (budget(json!({"nodes": "101%"})), Some("nodes")),
        (budget(json!({"reasons": ["Empty", "Empty"]})), Some("reasons")),
        (budget(json!({"reasons": ["Expired"]})), Some("reasons")),
        (json!({"disruption": {"budgets": vec![json!({}); 51]}}), Some("budgets")),
        (json!({"disruption": {"consolidateAfter": null}}), Some("consolidateAfter")),
        (json!({"disruption": {"consolidationPolicy": "Always"}}), Some("consolidationPolicy")),
        (json!({"limits": {"cpu": 4, "memory": "1.5Gi"}, "weight": 100}), None),
        (json!({"limits": {"memory": "1GB"}}), Some("limits")),
        (json!({"weight": 101}), Some("weight")),
        (json!({"replicas": 0, "limits": {"nodes": 2}}), None),
        (json!({"replicas": -1}), Some("replicas")),
        (json!({"replicas": 1, "weight": 1}), Some("weight")),
        (json!({"replicas": 1, "limits": {"nodes": 2, "cpu": 1}}), Some("limit")),
    ];
    specs.map(|(spec, verdict)| created(pool(), spec, verdict)).into()
}

fn edits() -> Vec<Case> {
    let class = |class| json!({"spec": {"template": {"spec": {"nodeClassRef": class}}}});
    vec![
        patched(pool(), class(json!({"name": "other"})), None),
        patched(pool(), class(json!({"kind": "Other"})), Some("immutable")),
        patched(pool(), class(json!({"group": "other"})), Some("immutable")),
        patched(pool(), json!({"spec": {"replicas": 1}}), Some("spec")),
        patched(claim(), json!({"spec": {"expireAfter": "1h"}}), Some("immutable")),
    ]
}

fn conditions() -> Vec<Case> {
    let whole = json!({
        "type": "example.com/Checked", "status": "True", "reason": "Checked", "message": "",
        "observedGeneration": 0, "lastTransitionTime": "2025-01-01T00:00:00Z",
    });
    // The last column says whether a NodeClaim accepts it all the same.
    let changes = [
        (json!({}), None, true),
        (json!({"reason": null}), Some("reason"), true),
        (json!({"reason": ""}), Some("reason"), true),
        (json!({"message": null}), Some("message"), true),
        (json!({"reason": "two words"}), Some("reason"), false),
        (json!({"reason": "a".repeat(1025)}), Some("reason"), false),
        (json!({"message": "a".repeat(32_769)}), Some("message"), false),
        (json!({"type": "two words"}), Some("type"), false),
        (json!({"type": "a".repeat(317)}), Some("type"), false),
        (json!({"status": "Maybe"}), Some("status"), false),
        (json!({"observedGeneration": -1}), Some("observedGeneration"), false),
        (json!({"lastTransitionTime": null}), Some("lastTransitionTime"), false),
    ];
    let cases = changes.into_iter().flat_map(|(change, verdict, suits_claim)| {
        let status = json!({"status": {"conditions": [with(whole.clone(), change)]}});
        [(pool(), verdict), (class(), verdict), (claim(), verdict.filter(|_| !suits_claim))]
            .map(|(object, verdict)| patched(object, status.clone(), verdict))
    });
    cases.collect()
}

fn v1alpha5_objects() -> Vec<Case> {
    let (machine, provisioner) = (|| V1ALPHA5.claim("", KWOK), || V1ALPHA5.pool("", KWOK));
    let valid = json!({
        "clusterDNS": ["192.0.2.10"], "containerRuntime": "containerd", "cpuCFSQuota": true,
        "evictionHard": {"memory.available": "5%"}, "evictionMaxPodGracePeriod": 60,
        "imageGCHighThresholdPercent": 100, "kubeReserved": {"cpu": 1, "memory": "1Gi"},
        "maxPods": 0, "anotherSetting": 1,
    });
    let wrong = [
        ("clusterDNS", json!("192.0.2.10")),
        ("containerRuntime", json!(1)),
        ("cpuCFSQuota", json!("yes")),
        ("evictionHard", json!({"a": 5})),
        ("evictionSoft", json!([])),
        ("evictionSoftGracePeriod", json!({"a": 5})),
        ("evictionMaxPodGracePeriod", json!("1m")),
        ("imageGCHighThresholdPercent", json!(101)),
        ("imageGCLowThresholdPercent", json!(-1)),
        ("kubeReserved", json!({"memory": "1GB"})),
        ("systemReserved", json!({"cpu": true})),
        ("maxPods", json!(-1)),
        ("podsPerCore", json!("2")),
    ];
    let kubelets = wrong.map(|(field, value)| (json!({field: value}), Some(field)));
    let kubelets = kubelets.into_iter().chain([(valid, None)]).flat_map(|(kubelet, verdict)| {
        [
            created(machine(), json!({"kubelet": kubelet}), verdict),
            created(provisioner(), json!({"kubeletConfiguration": kubelet}), verdict),
        ]
    });
    let others = [
        created(machine(), json!({"machineTemplateRef": {"name": null}}), Some("name")),
        created(machine(), requiring(json!({"key": "a"})), Some("operator")),
        created(provisioner(), json!({"weight": 0}), Some("weight")),
        patched(provisioner(), json!({"status": {"lastScaleTime": "now"}}), Some("lastScaleTime")),
    ];
    kubelets.chain(others).collect()
}

async fn assert_verdicts(world: &World) {
    let slow = created(class(), json!({"nodeRegistrationDelay": "1d"}), Some("Delay"));
    let cases = [node_specs(), pool_specs(), edits(), conditions(), v1alpha5_objects(), vec![slow]];
    let mut wrong = Vec::new();
    for (index, Case { object, patch, verdict }) in cases.into_iter().flatten().enumerate() {
        let name = format!("case-{index}");
        let object = with(object, json!({"metadata": {"name": name}}));
        let outcome = match &patch {
            None => world.try_create(&object).await,
            Some(patch) => {
                world.create(&object).await;
                let part = if patch["status"].is_null() { "" } else { "/status" };
                world.try_patch(text(&object, "/kind"), &format!("{name}{part}"), patch).await
            }
        };
        let refusal = outcome.err().map(|refusal| refusal.message);
        let is_right = match (&refusal, verdict) {
            (Some(message), Some(part)) => message.contains(part),
            (refusal, verdict) => refusal.is_none() && verdict.is_none(),
        };
        if !is_right {
            let (kind, sent) = (&object["kind"], patch.as_ref().unwrap_or(&object).to_string());
            wrong.push(format!("{kind} {sent:.400}: expected {verdict:?}, got {refusal:?}"));
        }
    }
    assert!(wrong.is_empty(), "{} wrong verdicts:\n{}", wrong.len(), wrong.join("\n"));
}

#[tokio::test]
async fn joiners_crds_refuse_what_karpenters_refuse() {
    assert_verdicts(&World::on(World::plane()).await).await;
}

#[tokio::test]
#[cfg_attr(not(upstream_crds), ignore = "set UPSTREAM_CRDS to a folder with Karpenter's CRDs")]
async fn karpenters_crds_give_the_same_verdicts() {
    let world = World::on(ControlPlane::builder()).await;
    for manifest in upstream_crds().unwrap() {
        world.plane.apply(&manifest).await.unwrap();
    }
    assert_verdicts(&world).await;
}

#[tokio::test]
async fn a_pool_that_an_earlier_crd_accepted_can_still_be_updated() {
    let world = World::on(ControlPlane::builder()).await;
    world.plane.apply(LAX_NODE_POOLS).await.unwrap();
    let template = json!({
        "metadata": {"labels": {"mykarpenter.sh/team": "web"}},
        "spec": {"taints": [with(taint("a"), json!({"value": ""}))]},
    });
    let disruption = json!({"budgets": [{"nodes": "1", "reasons": ["Empty", "Empty"]}]});
    let spec = json!({"spec": {"template": template, "disruption": disruption}});
    let named = |name: &str| with(V1.pool(name, KWOK), spec.clone());
    world.create(&named("old")).await;

    world.plane.apply(&finish(command("joiner crds --api v1")).await.out).await.unwrap();
    until("a new pool like it to be refused", async || {
        let fresh = named(&format!("new-{}", fastrand::u64(..)));
        world.try_create(&fresh).await.is_err_and(|refusal| refusal.code == 422)
    })
    .await;
    world.patch("nodepools", "old", &json!({"metadata": {"annotations": {"a": "b"}}})).await;
    world.patch("nodepools", "old/status", &json!({"status": {"nodes": 1}})).await;
    let pool = world.patch("nodepools", "old", &json!({"spec": {"weight": 5}})).await;
    assert_eq!((&pool["spec"]["weight"], &pool["status"]["nodes"]), (&json!(5), &json!(1)));
}
