//! The scenarios, and the order in which they share one cluster.

mod availability;
mod aws;
mod cluster_api;
mod isolation;
mod lifecycle;
mod list;
mod manual;
mod pool;
mod script;
mod site;

use std::{
    cell::Cell,
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Instant,
};

use anyhow::Result;
use hosts::{Host, Sandbox};
use testbed::cluster_api::Controllers;

use self::site::Site;

pub(crate) const PARTS: [&str; 5] = ["aws", "cluster-api", "script", "readme", "chart"];

pub(crate) fn workspace() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

#[derive(Default)]
struct Tally {
    passed: Cell<u32>,
    failed: Cell<u32>,
}

impl Tally {
    /// Runs one scenario. `None` lets the caller leave out those that build on it.
    async fn test<T>(&self, name: &str, scenario: impl Future<Output = Result<T>>) -> Option<T> {
        let began = Instant::now();
        let result = scenario.await;
        let seconds = began.elapsed().as_secs();
        match &result {
            Ok(_) => println!("test {name} ... ok ({seconds} s)"),
            Err(error) => println!("test {name} ... FAILED ({seconds} s)\n{error:#}\n"),
        }
        if result.is_ok() { &self.passed } else { &self.failed }.update(|count| count + 1);
        result.ok()
    }
}

pub(crate) async fn run(sandbox: Sandbox, tools: &[PathBuf], parts: &[String]) -> Result<ExitCode> {
    let (tally, machine) = (Tally::default(), isolation::machine_state()?);
    let site = Site::start(sandbox, tools).await?;
    let wants = |part: &str| parts.is_empty() || parts.iter().any(|it| it == part);
    let mut hosts = Vec::new();
    for number in 1..=10 {
        hosts.push(site.cluster.boot(&format!("host-{number}")).await?);
    }
    let system = site.cluster.boot("system").await?;
    site.trust(&hosts)?;

    let all = async {
        tally.test("a host cannot change the machine", isolation::confined(&site, &system)).await?;
        if wants("aws") {
            tally.test("a kubelet starts from AL2023's settings", aws::kubelet(&site)).await?;
        }
        if let Some(checkout) = Controllers::checkout().filter(|_| wants("cluster-api")) {
            let scenario = cluster_api::lifecycle(&site, &checkout);
            tally.test("Cluster API's controllers bring up hosts", scenario).await?;
        }
        if wants("script") {
            script(&tally, &site, &mut hosts[..3]).await?;
        }
        if wants("readme") {
            tally.test("the README leads to a pod", manual::readme(&site, &hosts[..3])).await?;
        }
        if wants("chart") {
            chart(&tally, &site, &system, &mut hosts).await?;
        }
        Some(())
    };
    all.await;
    tally.test("the machine is as it was", async { isolation::unchanged(&machine) }).await;

    let (passed, failed) = (tally.passed.get(), tally.failed.get());
    if failed > 0 {
        println!("{}", site.describe().await);
        let parent = workspace().join("target");
        fs::create_dir_all(&parent)?;
        println!("The logs are in {}", sandbox.save_logs(&parent.canonicalize()?)?.display());
    }
    println!("hosts: {passed} passed, {failed} failed");
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The script alone, called as Joiner calls it.
async fn script(tally: &Tally, site: &Site, hosts: &mut [Host]) -> Option<()> {
    tally.test("a missing record is an error", script::missing_record(site, hosts)).await?;
    tally.test("a list of hosts is read or refused", list::read_or_refused(site)).await;
    tally.test("the script passes provider check", script::conformance(site, hosts)).await?;
    tally.test("calls at once share no host", script::contention(site, hosts)).await?;
    tally.test("a killed create is resumed", script::crash(site, &hosts[0])).await?;
    tally.test("a failed join is retried", script::failed_join(site, &hosts[0])).await?;
    tally.test("a late create joins nothing", script::late_create(site, &hosts[0])).await?;
    tally.test("a host with another key is left alone", script::host_key(site, hosts)).await?;
    tally.test("text is never evaluated", script::text(site, &hosts[0])).await?;
    tally.test("a dead host is not gone", script::unreachable(site, &mut hosts[0])).await
}

/// Joiner in the chart's two pods. Each lifecycle scenario has a pool and hosts of its own.
async fn chart(tally: &Tally, site: &Site, system: &Host, hosts: &mut [Host]) -> Option<()> {
    let (drift, rest) = hosts.split_at_mut(2);
    let (pack, rest) = rest.split_at_mut(3);
    let (repair, rest) = rest.split_at_mut(2);
    let [solo, mute, old] = rest else { return None };
    let types = [
        ("drift", &*drift),
        ("pack", pack),
        ("repair", repair),
        ("solo", std::slice::from_ref(solo)),
        ("mute", std::slice::from_ref(mute)),
        ("old", std::slice::from_ref(old)),
    ];
    tally.test("the chart's pods run from the image", manual::chart(site, system, &types)).await?;

    let failed = tally.failed.get();
    tokio::join!(
        async {
            tally.test("drift replaces a host", lifecycle::drift(site, drift)).await?;
            tally.test("a drain honours a PDB and grace", lifecycle::drain(site, drift)).await?;
            tally
                .test("a single replica answers every request", availability::single_replica(site))
                .await
        },
        async {
            tally.test("an existing Node moves over", manual::move_over(site, old)).await;
            tally.test("delete-first needs no spare", lifecycle::delete_first(site, solo)).await
        },
        tally.test("three hosts are packed into one", lifecycle::consolidation(site, pack)),
        tally.test("a killed host is repaired", lifecycle::repair(site, repair)),
        tally.test(
            "a host that never joined is marked as failed",
            lifecycle::never_joined(site, mute)
        ),
    );
    (tally.failed.get() == failed).then_some(())?;
    tally.test("deleting the pools leaves nothing", lifecycle::delete_pools(site, hosts)).await
}
