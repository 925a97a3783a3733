//! Listings and watches.

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Api, WatchEvent, WatchParams};

use super::*;

async fn list(world: &World, resource: &str, query: &str) -> Value {
    world.request(http::Method::GET, resource, &format!("?{query}"), &Value::Null).await.unwrap()
}

fn names(list: &Value) -> Vec<&str> {
    items(list, "/items").iter().map(name).collect()
}

pub(super) async fn a_watch_sends_each_change_after_its_version_in_order(world: &World) {
    let held = json!({"metadata": {"finalizers": ["a.test/a"]}});
    let start = world.create(&config_map("watched", "a", 0)).await;
    // The watch opens after some of its changes, and before the others.
    world.patch("configmaps", "watched", &json!({"data": {"a": "1"}})).await;
    world.patch("configmaps", "watched", &json!({"data": {"a": "1"}})).await;
    world.delete("configmaps", "watched").await;
    let api = Api::<ConfigMap>::namespaced(world.plane.client(), "default");
    let from = text(&start, "/metadata/resourceVersion");
    let events = api.watch(&WatchParams::default(), from).await.unwrap();
    world.create(&with(config_map("watched", "a", 2), held)).await;
    world.delete("configmaps", "watched").await;
    let release = json!({"metadata": {"finalizers": null}, "data": {"a": "3"}});
    world.patch("configmaps", "watched", &release).await;

    let events = events.try_filter_map(async |event| {
        let (what, object) = match event {
            WatchEvent::Added(it) => ("added", json!(it)),
            WatchEvent::Modified(it) => ("modified", json!(it)),
            WatchEvent::Deleted(it) => ("deleted", json!(it)),
            _ => return Ok(None),
        };
        Ok((name(&object) == "watched").then_some((what, object)))
    });
    let events: Vec<_> = events.take(5).try_collect().await.unwrap();
    let seen: Vec<_> =
        events.iter().map(|(what, it)| (*what, text(it, "/data/a"), is_deleting(it))).collect();
    let expected = [
        ("modified", "1", false),
        ("deleted", "1", false),
        ("added", "2", false),
        ("modified", "2", true),
        ("deleted", "2", true),
    ];
    assert_eq!(seen, expected);
    let version = |it: &Value| text(it, "/metadata/resourceVersion").parse::<u64>().unwrap();
    assert!(events.is_sorted_by(|one, next| version(&one.1) < version(&next.1)), "{events:?}");
}

pub(super) async fn the_pages_of_a_listing_show_one_moment(world: &World) {
    for name in ["c", "a", "b"] {
        world.create(&V1ALPHA5.claim(name, FAKE)).await;
    }
    let first = list(world, "machines", "limit=2").await;
    world.delete("machines", "c").await;
    world.create(&V1ALPHA5.claim("d", FAKE)).await;
    let token = text(&first, "/metadata/continue");
    let second = list(world, "machines", &format!("limit=2&continue={token}")).await;
    assert_eq!((names(&first), names(&second)), (vec!["a", "b"], vec!["c"]));
    assert_eq!(second["metadata"]["resourceVersion"], first["metadata"]["resourceVersion"]);
    assert_eq!(second["metadata"]["continue"].as_str().unwrap_or_default(), "");
    assert_eq!(names(&list(world, "machines", "").await), ["a", "b", "d"]);
}

pub(super) async fn a_listing_selects_the_pods_of_a_node(world: &World) {
    for suffix in ["a", "b"] {
        let node = add_node(world, "fields", suffix, Value::Null).await;
        world.create(&pod(&format!("on-{node}"), &node)).await;
    }
    let selected = list(world, "pods", "fieldSelector=spec.nodeName%3Dfields-b").await;
    assert_eq!(names(&selected), ["on-fields-b"]);
}
