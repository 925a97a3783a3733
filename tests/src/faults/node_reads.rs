//! A check of one claim's Node does not list every Node.

use std::time::Duration;

use serde_json::json;
use testbed::{Request, Verb};

use crate::harness::{site::*, *};

#[tokio::test(start_paused = true)]
async fn collection_gets_a_node_by_name() {
    let mut site = Site::new(&simulated_world(), V1, "by-name").await;
    site.settings.watch_timeout = NEVER;
    let joiner = site.start().await;
    let (name, id) = site.machine("a", json!({})).await;
    drop(joiner);

    // The cache keeps a copy that is not Ready, so only a fresh read can save the claim.
    site.set_ready(&name, "Unknown").await;
    let builder = controllers::Operator::builder(site.proxy.client());
    let builder = builder.controllers([controllers::Controller::Gc]).cluster_id(CLUSTER_ID);
    let builder = builder.settings(site.settings.clone()).provider(site.provider.clone());
    let operator = builder.build().await.unwrap();
    let (cluster, _joiner) = (operator.cluster(), Embedded::run(operator));
    cluster.synced().await;
    let _silence = site.proxy.silence_watches(|it| it.resource == "nodes");
    site.set_ready(&name, "True").await;
    let is_get = |it: &Request| it.is(Verb::Get, "nodes");
    site.proxy.clear_requests();
    site.cloud.remove(&id);

    until("the fresh copy", async || cluster.view().node(&name).unwrap().is_ready()).await;
    // The silent watch is given up in the end, and that lists too.
    let lists = site.proxy.count(|it| it.is(Verb::List, "nodes"));
    site.wait_gc_passes(2).await;
    site.assert_nothing_deleted();
    assert_eq!((site.proxy.count(is_get), lists), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn a_timeout_gets_the_claims_node_by_name() {
    let mut site = Site::new(&simulated_world(), V1, "timeout").await;
    site.settings.watch_timeout = NEVER;
    site.settings.initialization_timeout = Some(Duration::from_secs(1));
    let _joiner = site.start().await;
    let startup = json!({"spec": {"startupTaints": [taint("example.com/starting")]}});
    let name = site.claim("a", startup).await;
    let id = site.launched(&name).await;
    site.proxy.clear_requests();
    site.create(&booted(&name, &id)).await;

    let is_delete = |it: &Request| it.is(Verb::Delete, "nodeclaims");
    until("the claim to be deleted", async || site.proxy.count(is_delete) > 0).await;
    let before: Vec<_> =
        site.proxy.requests().into_iter().take_while(|it| !is_delete(it)).collect();
    let has = |verb| before.iter().any(|it| it.is(verb, "nodes"));
    assert!(has(Verb::Get) && !has(Verb::List), "{before:?}");
}

#[tokio::test(start_paused = true)]
async fn a_node_that_registers_after_its_claim_and_machine_are_gone_is_removed() {
    let site = Site::new(&simulated_world(), V1, "late").await;
    let _joiner = site.start_all().await;
    let (name, _) = site.machine("a", json!({})).await;
    let id = site.launched(&name).await;
    site.delete("nodeclaims", &name).await;
    site.wait_removed(&name).await;

    let pooled = json!({"metadata": {"labels": {"karpenter.sh/nodepool": site.tag}}});
    site.create(&with(booted(&name, &id), pooled)).await;
    site.set_ready(&name, "Unknown").await;
    site.wait_gone("nodes", &name).await;
}
