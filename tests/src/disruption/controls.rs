//! The controls that an operator sets on pools and nodes, and the bill.

use cloudprovider::fake::Method;
use serde_json::{Value, json};

use super::replacement::busy_machine;
use crate::harness::{site::*, *};

fn annotation(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {format!("joiner/{key}"): value}}})
}

async fn printed(world: &World, line: &str) -> String {
    let printed = world.run(line).await;
    assert!(printed.is_success, "{line}: {printed:?}");
    printed.out
}

async fn wait_printed(world: &World, line: &str, part: &str) {
    until(&format!("{line} to print {part:?}"), async || {
        let out = printed(world, line).await;
        if out.contains(part) { Ok(()) } else { Err(out) }
    })
    .await;
}

#[tokio::test]
async fn a_pause_calls_off_a_requested_replacement_and_pending_pods_still_get_nodes() {
    in_both_versions(async |site| {
        let (joiner, pool) = (site.start_all().await, &site.tag);
        let (old, pod) = busy_machine(&site, "old", json!({})).await;
        printed(&site, &format!("joiner node replace {old}")).await;
        let unused = site.wait_new_claim(&[&old]).await;
        let names_it = |it: &Value| it["metadata"]["annotations"].to_string().contains(&unused);
        site.wait_for(site.version.claims, &old, "to name its replacement", names_it).await;

        assert!(
            printed(&site, &format!("joiner pause {pool}"))
                .await
                .ends_with(&format!("/{pool} paused\n"))
        );
        site.wait_for("nodes", &old, "to be untainted", |node| !is_leaving(node)).await;
        site.wait_gone(site.version.claims, &unused).await;
        drop(joiner);
        let _joiner = site.start_all().await;
        site.pending_pod("web", "1500m").await;
        let bought = site.wait_new_claim(&[&old]).await;
        site.boot(&bought).await;
        site.purge("pods", &site.named("web")).await;
        site.run_pod("bound", &bought, json!({"spec": {"containers": [container("1500m")]}})).await;
        wait_printed(&site, &format!("joiner explain {old}"), "Controls: paused, replace").await;
        wait_printed(&site, "joiner status", "Control paused: ").await;
        assert!(!is_leaving(&site.get("nodes", &old).await) && site.evictions_of(&pod).is_empty());
        let records = site.get("poolstates", &site.version.state_of(pool)).await["spec"].take();
        assert!(!records.to_string().contains("backoff"), "{records}");

        printed(&site, &format!("joiner resume {pool}")).await;
        let new = site.wait_new_claim(&[&old, &bought]).await;
        site.launched(&new).await;
        assert!(site.evictions_of(&pod).is_empty());
        site.boot(&new).await;
        site.wait_removed(&old).await;
        assert!(site.run("joiner pause none").await.err.contains("there is no pool \"none\""));
    })
    .await;
}

#[tokio::test]
async fn labels_change_in_place_and_a_lowered_limit_shrinks_the_pool_and_its_bill() {
    let world = World::with_scheduler().await;
    let one_type = [one_of("node.kubernetes.io/instance-type", &["c-2x-amd64-linux"])];
    let metadata = json!({"labels": {"team": "a", "old": "1"}, "annotations": {"note": "1"}});
    let spec = json!({
        "template": {"metadata": metadata, "spec": {"requirements": one_type}},
        "disruption": {"budgets": [{"nodes": "1"}]},
    });
    world.create(&with(V1.pool("default", KWOK), json!({"spec": spec}))).await;
    world.create(&deployment("web", 3, "1425m", json!({}))).await;
    let joiner =
        world.spawn(&format!("joiner run --provider=kwok {QUICK} --batch-max-duration=1s")).await;
    world.wait_all("pods", 3, is_running).await;
    let nodes = world.wait_all("nodes", 3, |it| it["metadata"]["labels"]["old"] == "1").await;
    // Three spot nodes at 0.0380, of whose 1900m each pod requests three quarters.
    wait_printed(&world, "joiner status", "0.1140   75%/0%").await;
    let price = joiner.metric("joiner_pool_price_per_hour", "default").await;
    assert!((price - 0.114).abs() < 1e-4, "{price}");

    let leaving = world.extremes("nodes", is_leaving).await;
    world.patch("nodes", name(&nodes[0]), &json!({"metadata": {"labels": {"own": "1"}}})).await;
    let metadata = json!({"labels": {"team": "b", "old": null}, "annotations": {"note": "2"}});
    let edit = json!({"spec": {"template": {"metadata": metadata}}});
    world
        .patch("nodepools", "default", &with(edit, annotation("metadata-updates", "in-place")))
        .await;
    let is_edited = |it: &Value| {
        let (labels, annotations) = (&it["metadata"]["labels"], &it["metadata"]["annotations"]);
        labels["team"] == "b" && labels["old"].is_null() && annotations["note"] == "2"
    };
    world.wait_all("nodes", 3, is_edited).await;
    world.wait_all("nodeclaims", 3, |it| is_edited(it) && !is_true(it, "Drifted")).await;
    assert_eq!(world.get("nodes", name(&nodes[0])).await["metadata"]["labels"]["own"], "1");
    assert_eq!(leaving.most(), 0);

    let limit =
        |cpu| with(json!({"spec": {"limits": {"cpu": cpu}}}), annotation("enforce-limits", "true"));
    world.patch("nodepools", "default", &limit("3")).await;
    world.wait_all("nodeclaims", 1, |it| !is_deleting(it)).await;
    wait_printed(&world, "joiner status", "Removed 2 OverLimit").await;
    assert!(!is_leaving(&world.wait_all("nodes", 1, |_| true).await[0]));
    world.patch("nodepools", "default", &limit("0")).await;
    world.wait_none("nodeclaims").await;
    wait_printed(&world, "joiner status", "Removed 3 OverLimit").await;
    assert_eq!(leaving.most(), 1);
    assert_eq!(joiner.metric("joiner_nodes_removed_total", "OverLimit").await, 3.0);
}

#[tokio::test]
async fn karpenters_settings_are_followed_or_get_one_line() {
    let world = World::with_scheduler().await;
    let mut types =
        one_of("node.kubernetes.io/instance-type", &["c-2x-amd64-linux", "c-4x-amd64-linux"]);
    types["minValues"] = 2.into();
    world
        .create(&with(
            V1.pool("default", KWOK),
            json!({"spec": {"template": {"spec": {"requirements": [types]}}}}),
        ))
        .await;
    world.create(&with(V1.pool("fixed", KWOK), json!({"spec": {"replicas": 1}}))).await;
    let zone =
        json!({"matchExpressions": [one_of("topology.kubernetes.io/zone", &["test-zone-c"])]});
    let wish = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": zone}]});
    world.create(&deployment("web", 1, "3", json!({"affinity": {"nodeAffinity": wish}}))).await;

    let mut line = command(&format!(
        "joiner run --provider=kwok {QUICK} --min-values-policy BestEffort --enable-profiling"
    ));
    line.envs([
        ("PREFERENCE_POLICY", "Ignore"),
        ("FEATURE_GATES", "StaticCapacity=false"),
        ("LOG_LEVEL", ""),
        ("MEMORY_LIMIT", "1"),
    ]);
    let joiner = world.spawn_command(line, world.plane.kubeconfig()).await;
    world.wait_all("pods", 1, is_running).await;
    let claim = world.wait_all("nodeclaims", 1, |_| true).await.remove(0)["metadata"].take();
    assert_eq!(claim["annotations"]["karpenter.sh/nodeclaim-min-values-relaxed"], "true");
    assert_eq!(claim["labels"]["topology.kubernetes.io/zone"], "test-zone-a");
    let log = joiner.log();
    assert!(log.matches("has no effect").count() == 2 && log.contains("created a claim"), "{log}");
}

#[tokio::test(start_paused = true)]
async fn without_the_gate_no_reserved_offering_is_launched() {
    let mut site = Site::new(&simulated_world(), V1, "reserved").await;
    let listed =
        cloudprovider::CloudProvider::instance_types(&site.cloud, &Default::default()).await;
    let cheap = cloudprovider::Offering::new("zone-a", "reserved", 0.001);
    site.cloud.set_catalogue(listed.unwrap().map_types(|it| it.offerings.push(cheap.clone())));
    for (is_on, expected) in [(true, "reserved"), (false, "spot")] {
        site.settings.reserved_capacity = is_on;
        let _joiner = site.start().await;
        site.launched(&site.claim(expected, json!({})).await).await;
        let create = site.cloud.calls().into_iter().rfind(|it| it.method == Method::Create);
        assert_eq!(create.unwrap().request.unwrap().offering.capacity_type, expected);
    }
}
