//! One controller cannot stall another, and a small binary contains only its own controller.

use std::{collections::HashSet, process::Command};

use cloudprovider::{
    Catalogue, CloudProvider, CreateRequest, Error, Instance, InstanceRef, LaunchContext,
    ProviderInfo, async_trait, fake::Fake,
};
use controllers::cli::Program;
use serde_json::json;
use testbed::Verb;

use crate::harness::{site::*, *};

#[tokio::test(start_paused = true)]
async fn launch_and_the_counter_work_while_the_list_of_pods_hangs() {
    let mut site = Site::new(&simulated_world(), V1, "pods").await;
    site.settings.request_timeout = NEVER;
    let pods = site.proxy.on(|it| it.is(Verb::List, "pods")).hold();
    let operator = site.operator().leader_election(site.proxy.client(), "default", None);
    let operator = operator.build().await.unwrap();
    let (cluster, _joiner) = (operator.cluster(), Embedded::run(operator));
    pods.reached().await.unwrap();
    let (name, _) = site.machine("a", json!({})).await;
    site.wait_total(1).await;

    // Termination reads pods, so it waits.
    site.delete("nodeclaims", &name).await;
    site.wait_total(0).await;
    assert!(!cluster.is_synced());
    site.assert_nothing_deleted();
    pods.release();
    site.wait_removed(&name).await;
}

#[tokio::test(start_paused = true)]
async fn the_counter_works_while_all_the_writes_of_launch_hang() {
    const MAX_IN_FLIGHT: usize = 48;
    let mut site = Site::new(&simulated_world(), V1, "writes").await;
    site.settings.request_timeout = NEVER;
    let _joiner = Embedded::start(site.operator()).await;
    let (name, _) = site.machine("a", json!({})).await;
    site.wait_total(1).await;

    let writes = site.proxy.on(|it| it.is(Verb::Patch, "nodeclaims")).hold();
    for index in 0..MAX_IN_FLIGHT {
        site.claim(&index.to_string(), json!({})).await;
    }
    until("the writes to hang", async || writes.hits() >= MAX_IN_FLIGHT).await;
    let doubled = json!({"status": {"capacity": {"cpu": "4"}}});
    site.patch("nodes", &format!("{name}/status"), &doubled).await;
    site.wait_total(2).await;
}

/// A provider whose `list` blocks its thread for ever, as a synchronous SDK could.
struct Blocking(Fake);

const BLOCKED: &str = "the provider blocks the controllers' thread";

#[async_trait]
impl CloudProvider for Blocking {
    fn info(&self) -> ProviderInfo {
        self.0.info()
    }

    async fn instance_types(&self, launch: &LaunchContext) -> Result<Catalogue, Error> {
        self.0.instance_types(launch).await
    }

    async fn create(&self, request: &CreateRequest) -> Result<Instance, Error> {
        self.0.create(request).await
    }

    async fn get(&self, wanted: &InstanceRef) -> Result<Instance, Error> {
        self.0.get(wanted).await
    }

    async fn list(&self, _: &str) -> Result<Vec<Instance>, Error> {
        eprintln!("{BLOCKED}");
        loop {
            std::thread::park();
        }
    }

    async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error> {
        self.0.delete(wanted).await
    }
}

/// The test runs itself again as the binary, with the program's arguments after `--`.
#[tokio::test]
async fn leases_are_renewed_while_the_controllers_thread_is_blocked() {
    const IS_CHILD: &str = "JOINER_TEST_IS_CHILD";
    if std::env::var_os(IS_CHILD).is_some() {
        let program = Program::all("child").with_provider(async |_, _| Ok(Blocking(Fake::new())));
        let matches =
            program.command().get_matches_from(std::env::args().skip_while(|it| it != "--"));
        return program.run(&matches).await.unwrap();
    }
    let world = bare_world().await;
    let mut child = Command::new(std::env::current_exe().unwrap());
    let this_test = "isolation::leases_are_renewed_while_the_controllers_thread_is_blocked";
    child.env_clear().env(IS_CHILD, "1").args([this_test, "--exact", "--nocapture", "--"]);
    child.args(["--leader-election-name=l", "--leader-election-lease-duration=3s"]);
    let joiner = world.spawn_unready(child, world.plane.kubeconfig());
    joiner.wait_log(BLOCKED).await;

    // A renewal comes every 2/15 of the Lease's duration, so ten of them outlast it.
    let (first, mut renewals) = (world.get("leases", "l").await, HashSet::new());
    until("ten renewals", async || {
        let lease = world.get("leases", "l").await;
        assert_eq!(lease["spec"]["holderIdentity"], first["spec"]["holderIdentity"]);
        renewals.insert(text(&lease, "/spec/renewTime").to_owned());
        renewals.len() > 10
    })
    .await;
}

/// Release builds are stripped of their symbols.
#[cfg(debug_assertions)]
#[test]
fn each_small_binary_has_the_symbols_of_only_its_own_controller() {
    use std::collections::BTreeSet;

    use controllers::Controller;

    // A mangled name spells each part of a path with its length, as in `11reconcilers2gc`.
    let mangled = |path: &str| -> String {
        path.split("::").map(|part| format!("{}{part}", part.len())).collect()
    };
    let module = |controller: Controller| format!("reconcilers::{controller}");
    let providers =
        ["cloudprovider::kwok", "provider_exec", "provider_cluster_api", "provider_aws"]
            .map(String::from);
    let mut all: BTreeSet<_> = Controller::ALL.iter().copied().map(module).collect();
    all.extend(providers.iter().cloned().chain(["scheduling".into()]));
    let modules_in = |binary: &str| -> BTreeSet<String> {
        let mut grep = Command::new("grep");
        grep.env("LC_ALL", "C").args(["-a", "-o", "-F"]);
        grep.args(all.iter().map(|path| format!("-e{}", mangled(path))));
        let found = grep.arg(command(binary).get_program()).output().unwrap().stdout;
        let found: HashSet<_> = std::str::from_utf8(&found).unwrap().lines().collect();
        all.iter().filter(|path| found.contains(&*mangled(path))).cloned().collect()
    };

    assert_eq!(modules_in("joiner"), all);
    for &controller in Controller::ALL {
        let mut found = modules_in(&format!("joiner-{controller}"));
        // The kubelet shares kwok's annotation keys.
        if controller.needs_provider() || controller == Controller::Kwok {
            found.retain(|path| !providers.contains(path));
        }
        if matches!(controller, Controller::Provisioning | Controller::Disruption) {
            found.remove("scheduling");
        }
        assert_eq!(found, BTreeSet::from([module(controller)]));
    }
}
