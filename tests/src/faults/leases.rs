//! Processes that hold a Lease and cannot do its work, or whose work another process does too.

use std::{sync::Arc, time::Duration};

use cloudprovider::{Error, HookOutcome, RegistrationHook, async_trait};
use controllers::{Controller, Operator};
use lifecycle_api::{Claim, Node};
use serde_json::{Value, json};
use testbed::Verb;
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

#[tokio::test]
async fn two_processes_that_run_one_controller_under_two_leases_name_the_missing_flag() {
    let world = bare_world().await;
    let proxy = world.plane.proxy().await.unwrap();
    let spawn = async |line: &str, kubeconfig| {
        let line = format!("{line} --leader-election-lease-duration=3s");
        world.spawn_command(command(&line), kubeconfig).await
    };
    let refusal = proxy.on(|it| it.is(Verb::List, "leases")).fail(403);
    let (run, counter, registration) = tokio::join!(
        spawn("joiner run --provider kwok", world.plane.kubeconfig()),
        spawn("joiner-counter", world.plane.kubeconfig()),
        spawn("joiner-registration", proxy.kubeconfig()),
    );
    for name in ["counter", "registration"] {
        let advice = "pass --node-class karpenter.kwok.sh/KWOKNodeClass to that process";
        let warning = format!("Lease joiner-{name}, so both write the same objects; {advice}");
        run.wait_log(&warning).await;
    }
    counter.wait_log("Lease joiner-counter-kwoknodeclass, so both").await;
    assert!(counter.log().contains("pass --node-class GROUP/KIND"));

    // A role that may not read the other Lease costs only the warning.
    refusal.reached().await.unwrap();
    proxy.clear_requests();
    until("renewals", async || proxy.count(|it| it.is(Verb::Update, "leases")) > 2).await;
    assert!(registration.is_ready().await && !registration.log().contains("Forbidden"));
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
