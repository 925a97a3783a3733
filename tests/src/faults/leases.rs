//! Processes that hold a Lease and cannot do its work, or whose work another process does too.

use std::{sync::Arc, time::Duration};

use cloudprovider::{Error, HookOutcome, RegistrationHook, async_trait};
use controllers::{Controller, Operator};
use lifecycle_api::{Claim, Node};
use serde_json::{Value, json};
use testbed::{Request, Verb};
use tracing_subscriber::util::SubscriberInitExt;

use crate::harness::{site::*, *};

fn is_held(lease: &Value) -> bool {
    lease["spec"]["holderIdentity"] != ""
}

#[tokio::test(start_paused = true)]
async fn a_leader_whose_cache_stays_stale_releases_its_lease_and_takes_it_again() {
    let mut site = Site::new(&simulated_world(), V1, "stale").await;
    site.settings.lease_duration = Duration::from_secs(3);
    let operator = site.operator().leader_election(site.proxy.client(), "default", Some("l"));
    let _joiner = Embedded::start(operator).await;
    site.machine("a", json!({})).await;

    let fault = site.proxy.on(|it| it.resource == "nodes").fail(503);
    site.proxy.cut_watches(|it| it.resource == "nodes");
    site.wait_for("leases", "l", "to be released", |lease| !is_held(lease)).await;
    drop(fault);
    site.wait_for("leases", "l", "to be taken", is_held).await;
    site.machine("b", json!({})).await;
}

#[tokio::test(start_paused = true)]
async fn a_controller_that_another_process_runs_for_every_class_is_left_to_it() {
    let mut site = Site::new(&simulated_world(), V1, "rivals").await;
    site.settings.lease_duration = Duration::from_secs(3);
    let other = site.plane.proxy().await.unwrap();
    let start_stock = async || {
        let stock = Operator::builder(other.client())
            .controllers([Controller::Registration, Controller::Counter])
            .settings(site.settings.clone());
        Embedded::start(stock.leader_election(other.client(), "default", None)).await
    };
    let stock = start_stock().await;
    until("its Leases", async || site.list("leases").await.len() == 2).await;
    let operator = site.operator().leader_election(site.proxy.client(), "default", None);
    let _joiner = Embedded::start(operator).await;
    site.machine("a", json!({})).await;
    site.wait_total(1).await;
    for resource in ["nodes", "nodepools"] {
        let writes = |it: &Request| it.verb == Verb::Patch && it.resource == resource;
        assert!(site.proxy.count(writes) == 0 && other.count(writes) > 0, "{resource}");
    }

    drop(stock);
    site.machine("b", json!({})).await;
    site.wait_total(2).await;

    // It also gives way to a process that starts later, within a Lease duration.
    let leases = site.list("leases").await;
    let holders: Vec<_> = leases.iter().map(|it| it["spec"]["holderIdentity"].clone()).collect();
    let _stock = start_stock().await;
    let is_new = |it: &&Value| is_held(it) && !holders.contains(&it["spec"]["holderIdentity"]);
    until("its Leases", async || site.list("leases").await.iter().filter(is_new).count() == 2)
        .await;
    tokio::time::sleep(site.settings.lease_duration + Duration::from_millis(500)).await;
    site.proxy.clear_requests();
    site.machine("c", json!({})).await;
    site.wait_total(3).await;
    assert_eq!(site.proxy.count(|it| it.is(Verb::Patch, "nodes")), 0);
}

struct Hook;

#[async_trait]
impl RegistrationHook for Hook {
    fn name(&self) -> &str {
        "inventory"
    }

    async fn run(&self, _: &mut Claim, _: &Node) -> Result<HookOutcome, Error> {
        Ok(HookOutcome::Done)
    }
}

#[tokio::test(start_paused = true)]
async fn a_claim_that_needs_hooks_waits_for_a_process_that_has_them() {
    simulate_both_versions(async |site| {
        let only = |controller| {
            Operator::builder(site.proxy.client()).controllers([controller]).cluster_id(CLUSTER_ID)
        };
        let launch = only(Controller::Launch).provider(site.provider.clone());
        let _launch = Embedded::start(launch.registration_hook(Arc::new(Hook))).await;
        let _stock = Embedded::start(only(Controller::Registration)).await;
        let name = site.claim("a", json!({})).await;
        site.create(&booted(&name, &site.launched(&name).await)).await;
        let (claims, kind) = (site.version.claims, ["Registered", "MachineRegistered"]);
        let kind = kind[usize::from(site.version != V1)];
        let waiting = site.wait_reason(claims, &name, kind, "RegistrationHookPending").await;
        assert!(text(&waiting, "/message").contains("inventory"));
        assert!(site.get("nodes", &name).await["metadata"]["ownerReferences"].is_null());

        let hooked = only(Controller::Registration).registration_hook(Arc::new(Hook));
        let _hooked = Embedded::start(hooked).await;
        site.wait_ready(&name).await;
    })
    .await;
}

#[tokio::test]
async fn hooks_in_a_process_without_registration_are_reported() {
    let world = bare_world().await;
    for (controller, is_reported) in
        [(Controller::Counter, true), (Controller::Registration, false)]
    {
        let path = world.plane.dir().join(format!("{controller}.log"));
        let file = std::fs::File::create(&path).unwrap();
        let _logging = tracing_subscriber::fmt().with_writer(file).finish().set_default();
        let builder = Operator::builder(world.plane.client()).controllers([controller]);
        builder.registration_hook(Arc::new(Hook)).build().await.unwrap();
        let log = std::fs::read_to_string(path).unwrap();
        assert_eq!(log.contains("registration hooks (inventory)"), is_reported, "{log}");
    }
}
