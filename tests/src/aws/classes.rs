//! The life of an EC2NodeClass, under Joiner's CRD and under Karpenter's.

use serde_json::{Value, json};

use super::{EC2, Eks, class};
use crate::harness::*;

const CLASSES: &str = "ec2nodeclasses";
const HASH: &str = "karpenter.k8s.aws/ec2nodeclass-hash";
const VERSION: &str = "karpenter.k8s.aws/ec2nodeclass-hash-version";

fn annotation<'a>(object: &'a Value, key: &str) -> &'a Value {
    &object["metadata"]["annotations"][key]
}

/// Applies `patch` to the class's spec, and waits for Ready to have `status` for the new spec.
async fn edit(world: &World, patch: Value, status: &str) -> Value {
    let edited = world.patch(CLASSES, "default", &json!({"spec": patch})).await;
    let is_settled = |it: &Value| {
        let ready = condition(it, "Ready");
        ready["status"] == status && ready["observedGeneration"] == edited["metadata"]["generation"]
    };
    world.wait_for(CLASSES, "default", status, is_settled).await
}

async fn lives_and_is_deleted(eks: &Eks) {
    let (world, aws) = (&eks.world, &eks.aws);
    let (id, zone) = ("cr-0a".into(), "us-west-2a".into());
    let (instance_type, ends, tags) =
        ("m5.large".into(), "2100-01-01T00:00:00Z".parse().ok(), Default::default());
    aws.account().reservations.push(testbed::aws::Reservation {
        id,
        instance_type,
        zone,
        count: 0,
        ends,
        tags,
    });
    world
        .create(&with(
            class(),
            json!({"spec": {"capacityReservationSelectorTerms": [{"id": "cr-0a"}]}}),
        ))
        .await;
    // With a budget of zero, a drifted node stays.
    let budgets = json!({"spec": {"disruption": {"budgets": [{"nodes": "0"}]}}});
    world.create(&with(V1.pool("default", EC2), budgets)).await;
    let _joiner = eks.joiner("").await;

    let ready = world.wait_true(CLASSES, "default", "Ready").await;
    let counts = ["subnets", "securityGroups", "amis", "capacityReservations"];
    assert_eq!(counts.map(|it| items(&ready["status"], &format!("/{it}")).len()), [3, 1, 5, 1]);
    assert_eq!(ready["metadata"]["finalizers"], json!(["karpenter.k8s.aws/termination"]));
    assert_eq!(ready["spec"]["metadataOptions"]["httpTokens"], "required");
    let profile = &ready["status"]["instanceProfile"];
    world.create(&deployment("web", 1, "500m", json!({}))).await;
    let claim = world.wait_all("nodeclaims", 1, |it| is_true(it, "Initialized")).await.remove(0);
    assert_eq!(annotation(&claim, HASH), annotation(&ready, HASH));
    assert_eq!(annotation(&claim, "karpenter.k8s.aws/instance-profile-name"), profile);
    assert_eq!(&aws.instances()[0].template["IamInstanceProfile"]["Name"], profile);
    let claim = name(&claim);

    let earlier = json!({"metadata": {"annotations": {HASH: "1", VERSION: "v4"}}});
    world.patch("nodeclaims", claim, &earlier).await;
    let unsupported = edit(world, json!({"placementGroupSelector": {"name": "a"}}), "False").await;
    let message = &condition(&unsupported, "Ready")["message"];
    assert_eq!(message, "Joiner does not support spec.placementGroupSelector");
    assert_eq!(unsupported["status"]["amis"], ready["status"]["amis"]);
    edit(world, json!({"placementGroupSelector": null}), "True").await;
    let is_restamped = |it: &Value| annotation(it, VERSION) == "v5";
    let restamped = world.wait_for("nodeclaims", claim, "the new hash", is_restamped).await;
    assert_eq!(
        (annotation(&restamped, HASH), is_drifted(&restamped)),
        (annotation(&ready, HASH), false)
    );

    for (patch, reason) in [
        (json!({"securityGroupSelectorTerms": [{"id": "sg-0f"}]}), "SecurityGroupDrift"),
        (json!({"amiSelectorTerms": [{"alias": "bottlerocket@latest"}]}), "NodeClassDrift"),
    ] {
        edit(world, patch, "True").await;
        let has_reason = |it: &Value| condition(it, "Drifted")["reason"] == reason;
        world.wait_for("nodeclaims", claim, reason, has_reason).await;
    }

    world.delete(CLASSES, "default").await;
    let names_claim = |it: &Value| condition(it, "Ready")["message"].to_string().contains(claim);
    world.wait_for(CLASSES, "default", "the name of its claim", names_claim).await;
    assert!(aws.account().profiles.len() == 2 && !aws.account().templates.is_empty());
    world.delete("deployments", "web").await;
    world.delete("nodeclaims", claim).await;
    world.wait_gone(CLASSES, "default").await;
    let account = aws.account();
    assert_eq!(
        (account.profiles.len(), account.templates.len(), account.instances.len()),
        (1, 0, 1)
    );
}

#[tokio::test]
async fn a_class_is_resolved_drifts_its_node_and_is_cleaned_up() {
    lives_and_is_deleted(&Eks::start().await).await;
}

/// The type of each field of a schema, with its default.
fn fields(schema: &Value, path: &str, all: &mut Vec<String>) {
    all.push(format!("{path}: {} {}", schema["type"], schema["default"]));
    let named = schema["properties"].as_object().into_iter().flatten();
    let inner = ["items", "additionalProperties"].map(|it| ("*", &schema[it]));
    for (name, child) in named.map(|(name, it)| (name.as_str(), it)).chain(inner) {
        if child.is_object() {
            fields(child, &format!("{path}.{name}"), all);
        }
    }
}

#[tokio::test]
#[cfg_attr(not(upstream_aws), ignore = "set UPSTREAM_AWS to a folder with Karpenter's CRD")]
async fn karpenters_crd_has_the_same_fields_and_works_as_well() {
    let eks = Eks::start().await;
    let spec_fields = async || {
        let crd =
            eks.world.get("customresourcedefinitions", "ec2nodeclasses.karpenter.k8s.aws").await;
        let (root, mut all) =
            (&crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"], Vec::new());
        fields(&root["properties"]["spec"], "spec", &mut all);
        all
    };
    let own = spec_fields().await;
    let folder = std::env::var("UPSTREAM_AWS").unwrap();
    let crd = std::fs::read_to_string(format!("{folder}/karpenter.k8s.aws_ec2nodeclasses.yaml"));
    eks.world.plane.apply(&crd.unwrap()).await.unwrap();
    assert_eq!(own, spec_fields().await);
    until("Karpenter's rules to apply", async || {
        let patch = json!({"metadata": {"name": "two"}, "spec": {"instanceProfile": "existing"}});
        let (post, both) = (http::Method::POST, with(class(), patch));
        eks.world.request(post, CLASSES, "?dryRun=All", &both).await.is_err_and(|it| it.code == 422)
    })
    .await;
    lives_and_is_deleted(&eks).await;
}
