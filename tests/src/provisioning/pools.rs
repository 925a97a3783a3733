//! A pool's status, its handling of launch failures, and static pools.

use std::time::Duration;

use cloudprovider::{Error, fake::Method};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::harness::{site::*, *};

#[tokio::test]
async fn an_invalid_pool_names_its_field_and_launches_nothing_until_it_is_fixed() {
    in_both_versions(async |site| {
        let (pools, _joiner) = (site.version.pools, site.start_all().await);
        site.edit_template(json!({"taints": [taint("twice")], "startupTaints": [taint("twice")]}))
            .await;
        let reason = "NodePoolValidationFailed";
        let invalid = site.wait_reason(pools, &site.tag, "ValidationSucceeded", reason).await;
        assert!(text(&invalid, "/message").contains("startupTaints[0]"), "{invalid}");
        let pod = site.pending_pod("web", "1").await;
        site.wait_said(&pod, "FailedScheduling", "startupTaints[0]").await;
        assert_eq!(site.claims().await, [] as [Value; 0]);

        site.edit_template(json!({"taints": null, "startupTaints": null})).await;
        let claim = site.boot(&site.wait_new_claim(&[]).await).await;
        assert_eq!(claim["metadata"]["labels"]["node.kubernetes.io/instance-type"], "small");
        let pool = site.wait_true(pools, &site.tag, "NodeRegistrationHealthy").await;
        assert!(is_true(&pool, "Ready") && is_true(&pool, "NodeClassReady"), "{pool}");
        let hash = |object: &Value| {
            object["metadata"]["annotations"]["karpenter.sh/nodepool-hash"].clone()
        };
        assert_eq!((hash(&claim), hash(&claim).is_string()), (hash(&pool), site.version == V1));
    })
    .await;
}

#[tokio::test]
async fn a_clouds_label_that_no_type_defines_is_reported_and_the_pool_launches_nothing() {
    in_both_versions(async |site| {
        let (pools, key) = (site.version.pools, "karpenter.k8s.aws/instance-cpu");
        site.edit_template(json!({"requirements": [one_of(key, &["16"])]})).await;
        let _joiner = site.start_all().await;
        site.wait_reason(pools, &site.tag, "RequirementsDefined", "UndefinedCloudLabel").await;
        site.wait_said(&site.tag, "UndefinedCloudLabel", key).await;
        for line in [format!("joiner explain pool/{}", site.tag), "joiner status -o json".into()] {
            let printed = site.run(&line).await;
            assert!(printed.out.contains("Require a label that the instance types"), "{printed:?}");
        }
        let pod = site.pending_pod("web", "1").await;
        site.wait_said(&pod, "FailedScheduling", key).await;
        assert_eq!(site.claims().await, [Value::Null; 0]);
        site.edit_template(json!({"requirements": []})).await;
        site.wait_new_claim(&[]).await;
        site.wait_true(pools, &site.tag, "RequirementsDefined").await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn later_claims_avoid_offerings_without_capacity() {
    simulate_both_versions(async |site| {
        let _joiner = site.start_all().await;
        for _ in 0..4 {
            site.cloud.fail(Method::Create, Error::InsufficientCapacity("sold out".into()));
        }
        site.pending_pod("web", "1").await;
        until("a launch", async || !site.cloud.instances().is_empty()).await;
        // The first Node is full, so a second small pod needs a node of its own.
        let first = site.wait_new_claim(&[]).await;
        site.boot(&first).await;
        site.run_pod("filler", &first, json!({"spec": {"containers": [container("2")]}})).await;
        site.delete("pods", &site.named("web")).await;
        site.pending_pod("more", "1").await;
        until("a second launch", async || site.cloud.instances().len() >= 2).await;
        let asked = site.cloud.calls().into_iter().filter_map(|call| call.request);
        let asked: Vec<_> = asked.map(|request| request.offering.instance_type).collect();
        assert_eq!(asked[..4], ["small"; 4]);
        assert!(asked[4..].iter().all(|name| name == "large"), "{asked:?}");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_pool_whose_nodes_never_initialize_backs_off_and_holds_up_no_other() {
    simulate_both_versions(async |mut site| {
        site.settings.initialization_timeout = Some(Duration::from_millis(100));
        site.edit_template(json!({"startupTaints": [taint("agent")]})).await;
        let _joiner = site.start_all().await;
        site.pending_pod("web", "1").await;
        let mut names: Vec<String> = Vec::new();
        let mut last_boot = None::<Instant>;
        for least in [0, 4, 8].map(Duration::from_secs) {
            let claim =
                site.wait_new_claim(&names.iter().map(String::as_str).collect::<Vec<_>>()).await;
            assert!(last_boot.is_none_or(|then| then.elapsed() >= least), "sooner than {least:?}");
            last_boot = Some(Instant::now());
            site.create(&booted(&claim, &site.launched(&claim).await)).await;
            site.wait_said(&claim, "InitializationTimeout", "agent:NoSchedule").await;
            names.push(claim);
        }

        let other = site.named("other");
        let mut pool = site.get(site.version.pools, &site.tag).await;
        pool["metadata"] = json!({"name": other});
        let untainted = json!({"startupTaints": null});
        let spec =
            if site.version == V1 { json!({"template": {"spec": untainted}}) } else { untainted };
        site.create(&with(pool, json!({"spec": spec}))).await;
        site.pending_pod_for(&other, "elsewhere", "1").await;
        let is_served =
            |claim: &Value| claim["metadata"]["labels"][site.version.pool_label] == other;
        until("the other pool's claim", async || {
            site.list(site.version.claims).await.iter().any(is_served)
        })
        .await;
    })
    .await;
}

#[tokio::test]
async fn a_static_pool_follows_its_replicas_and_removes_empty_nodes_first() {
    let world = World::start().await;
    let spec = json!({"replicas": 4, "limits": {"nodes": "6"}, "template": {"spec": {"nodeClassRef": {"name": "late"}}}});
    world.create(&with(V1.pool("fixed", KWOK), json!({"spec": spec}))).await;
    let count = world.extremes("nodeclaims", |_| true).await;
    let _joiner = world.spawn(&format!("joiner run --provider=kwok {QUICK}")).await;
    world.wait_reason("nodepools", "fixed", "NodeClassReady", "NodeClassNotFound").await;
    assert_eq!(count.most(), 0);
    let class = json!({"apiVersion": "karpenter.kwok.sh/v1alpha1", "kind": "KWOKNodeClass", "metadata": {"name": "late"}});
    world.create(&class).await;

    let is_up = |claim: &Value| is_true(claim, "Initialized") && !is_deleting(claim);
    let scale = async |replicas: usize, expected| {
        world.patch("nodepools", "fixed/scale", &json!({"spec": {"replicas": replicas}})).await;
        world.wait_all("nodeclaims", expected, is_up).await
    };
    let claims = scale(4, 4).await;
    let protected = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}});
    for (claim, extra) in claims.iter().zip([protected, json!({})]) {
        world.create(&with(pod(name(claim), text(claim, "/status/nodeName")), extra)).await;
        world.wait_true("pods", name(claim), "Ready").await;
    }
    scale(9, 6).await;
    for replicas in [2, 1] {
        let kept = scale(replicas, replicas).await;
        assert!(kept.iter().map(name).eq(claims[..replicas].iter().map(name)), "{kept:?}");
    }
    assert_eq!(count.most(), 6);
}
