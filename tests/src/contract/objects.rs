//! How the API server creates, changes and deletes one object.

use jiff::Timestamp;

use super::*;

fn version(object: &Value) -> u64 {
    text(object, "/metadata/resourceVersion").parse().unwrap()
}

fn labelled(value: &str) -> Value {
    json!({"metadata": {"labels": {"a": value}}})
}

pub(super) async fn a_name_is_taken_once_and_the_server_fills_in_the_identity(world: &World) {
    let claim = with(V1.claim("once", FAKE), json!({"status": {"providerID": "a://b"}}));
    let first = world.create(&claim).await;
    assert_eq!((&first["metadata"]["generation"], &first["status"]), (&json!(1), &Value::Null));
    text(&first, "/metadata/creationTimestamp").parse::<Timestamp>().unwrap();
    let refusal = world.try_create(&claim).await.unwrap_err();
    assert_eq!((refusal.code, refusal.reason.as_str()), (409, "AlreadyExists"));

    world.delete("nodeclaims", "once").await;
    assert_eq!(code(world.try_patch("nodeclaims", "once", &labelled("b")).await), 404);
    assert_eq!(delete_with(world, "nodeclaims", "once", json!({})).await, 404);
    assert_ne!(world.create(&claim).await["metadata"]["uid"], first["metadata"]["uid"]);

    let unnamed = with(claim, json!({"metadata": {"name": null, "generateName": "once-"}}));
    let generated = world.create(&unnamed).await;
    assert_eq!(name(&generated).strip_prefix("once-").map(str::len), Some(5));
}

pub(super) async fn a_merge_patch_merges_maps_and_replaces_lists(world: &World) {
    let node = add_node(world, "merge", "a", json!([taint("a"), taint("b")])).await;
    let labels = json!({"zone": null, "kubernetes.io/hostname": null, "new": "1"});
    let patch = json!({"metadata": {"labels": labels}, "spec": {"taints": [taint("c")]}});
    let patched = world.patch("nodes", &node, &patch).await;
    assert_eq!(patched["metadata"]["labels"], json!({"case": "merge", "new": "1"}));
    assert_eq!(taint_keys(&patched), ["c"]);

    let twice = json!({"spec": {"taints": [taint("c"), taint("c")]}});
    assert_eq!(code(world.try_patch("nodes", &node, &twice).await), 422);
    let empty =
        json!({"metadata": {"finalizers": []}, "spec": {"taints": [], "unschedulable": false}});
    let emptied = world.patch("nodes", &node, &empty).await;
    assert_eq!(emptied["spec"], json!({"providerID": "test://merge-a"}));
    assert_eq!(emptied["metadata"].get("finalizers"), None);
}

pub(super) async fn the_version_follows_changes_and_the_generation_follows_the_spec(world: &World) {
    let mut last = world.create(&V1.pool("versions", FAKE)).await;
    let both = |count: u64| json!({"spec": {"weight": count}, "status": {"nodes": count}});
    for (path, patch, is_change, generation, weight, nodes) in [
        ("versions", labelled("1"), true, 1, None, None),
        ("versions", labelled("1"), false, 1, None, None),
        ("versions", both(2), true, 2, Some(2), None),
        ("versions/status", both(3), true, 2, Some(2), Some(3)),
        ("versions/status", with(both(4), labelled("2")), true, 2, Some(2), Some(4)),
    ] {
        let pool = world.patch("nodepools", path, &patch).await;
        assert_eq!(version(&pool).cmp(&version(&last)), is_change.cmp(&false), "{path} {patch}");
        let found = (pool["spec"]["weight"].as_u64(), pool["status"]["nodes"].as_u64());
        assert_eq!(found, (weight, nodes), "{path} {patch}");
        assert_eq!(pool["metadata"]["generation"], generation, "{path} {patch}");
        assert_eq!(pool["metadata"]["labels"]["a"], "1", "{path} {patch}");
        last = pool;
    }
}

pub(super) async fn a_stale_version_or_another_uid_is_a_conflict(world: &World) {
    let old = world.create(&V1.claim("stale", FAKE)).await;
    let new = world.patch("nodeclaims", "stale", &labelled("1")).await;
    let at = |it: &Value| json!({"resourceVersion": it["metadata"]["resourceVersion"]});
    let locked = |it: &Value| with(labelled("2"), json!({"metadata": at(it)}));
    for path in ["stale", "stale/status"] {
        assert_eq!(code(world.try_patch("nodeclaims", path, &locked(&old)).await), 409, "{path}");
    }
    assert_eq!(code(world.request(http::Method::PUT, "nodeclaims", "/stale", &old).await), 409);
    for wrong in [at(&old), json!({"uid": "other"})] {
        let options = json!({"preconditions": wrong});
        assert_eq!(delete_with(world, "nodeclaims", "stale", options).await, 409);
    }
    let newest = world.patch("nodeclaims", "stale", &locked(&new)).await;
    let right = with(at(&newest), json!({"uid": newest["metadata"]["uid"]}));
    assert_eq!(
        delete_with(world, "nodeclaims", "stale", json!({"preconditions": right})).await,
        200
    );
    assert_eq!(world.try_get("nodeclaims", "stale").await, None);
}

pub(super) async fn a_finalizer_holds_a_deleted_object(world: &World) {
    let finalizers = |all: &[&str]| json!({"metadata": {"finalizers": all}});
    world.create(&with(V1.claim("held", FAKE), finalizers(&["a.test/a", "a.test/b"]))).await;
    world.delete("nodeclaims", "held").await;
    let deleting = world.get("nodeclaims", "held").await;
    assert!(is_deleting(&deleting) && deleting["metadata"]["generation"] == 2, "{deleting}");
    world.delete("nodeclaims", "held").await;
    assert_eq!(world.get("nodeclaims", "held").await, deleting);

    assert_eq!(code(world.try_patch("nodeclaims", "held", &finalizers(&["a.test/c"])).await), 422);
    world.patch("nodeclaims", "held", &finalizers(&["a.test/a"])).await;
    assert!(is_deleting(&world.get("nodeclaims", "held").await));
    world.patch("nodeclaims", "held", &finalizers(&[])).await;
    assert_eq!(world.try_get("nodeclaims", "held").await, None);
}

pub(super) async fn annotations_have_a_size_limit(world: &World) {
    world.create(&V1.claim("large", FAKE)).await;
    for (bytes, expected) in [(256 << 10, 200), ((256 << 10) + 1, 422)] {
        let patch = json!({"metadata": {"annotations": {"a": "x".repeat(bytes - 1)}}});
        assert_eq!(code(world.try_patch("nodeclaims", "large", &patch).await), expected, "{bytes}");
    }
}

pub(super) async fn custom_objects_and_pods_get_defaults(world: &World) {
    let pool = world.create(&V1.pool("defaults", FAKE)).await;
    assert_eq!(pool["spec"]["template"]["spec"]["expireAfter"], "720h");
    let removal = json!({"spec": {"disruption": {"budgets": null}}});
    let pool = world.patch("nodepools", "defaults", &removal).await;
    assert_eq!(pool["spec"]["disruption"]["budgets"], json!([{"nodes": "10%"}]));

    let nowhere = json!({"spec": {"nodeSelector": {"case": "defaults"}}});
    let pod = world.create(&with(pod("defaults", ""), nowhere)).await;
    let tolerations = ["not-ready", "unreachable"].map(|it| {
        let key = format!("node.kubernetes.io/{it}");
        json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300})
    });
    assert_eq!(pod["spec"]["tolerations"], json!(tolerations));
    assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], 30);
    assert_eq!(pod["status"]["phase"], "Pending");
}

pub(super) async fn a_bound_pod_has_a_grace_that_can_only_be_shortened(world: &World) {
    let node = add_node(world, "grace", "a", Value::Null).await;
    world.create(&with(pod("grace", &node), json!({"spec": on_nodes_of("grace")}))).await;
    let mut starts = Vec::new();
    for (asked, left) in [(None, 600), (Some(900), 600), (Some(400), 400), (None, 400)] {
        assert_eq!(
            delete_with(world, "pods", "grace", json!({"gracePeriodSeconds": asked})).await,
            200
        );
        let pod = world.get("pods", "grace").await;
        assert_eq!(pod["metadata"]["deletionGracePeriodSeconds"], left, "{asked:?}");
        let end: Timestamp = text(&pod, "/metadata/deletionTimestamp").parse().unwrap();
        starts.push(end.as_second() - left);
    }
    assert_eq!(starts, [starts[0]; 4]);
    world.stop_pod("grace").await;
    assert_eq!(world.try_get("pods", "grace").await, None);

    // Nothing has to stop in a pod that has no Node, or that has finished.
    world.create(&with(pod("grace-unbound", ""), json!({"spec": on_nodes_of("none")}))).await;
    world.create(&pod("grace-done", &node)).await;
    report(world, "grace-done", "Succeeded", false).await;
    for pod in ["grace-unbound", "grace-done"] {
        world.delete("pods", pod).await;
        assert_eq!(world.try_get("pods", pod).await, None);
    }
}
