//! The providers, their commands and their examples.

mod catalogue;
pub(crate) mod cluster_api;
mod kwok;
mod optional;
mod replies;
mod ssh;

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;

const EXEC: Class = Class("joiner.internal", "ExecNodeClass");

/// `line` with the example script as its provider, and `cloud` as that script's folder.
fn with_script(line: &str, cloud: &Path) -> Command {
    let mut command = command(line);
    command.current_dir(workspace().join("examples/exec")).env("CLOUD_DIR", cloud);
    command.args(["--provider=exec", "--exec-command=./provider.sh"]);
    command
}

fn machines(cloud: &Path) -> Vec<std::path::PathBuf> {
    let files = fs::read_dir(cloud).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|it| it == "json")).collect()
}

#[tokio::test]
async fn groups_are_read_from_files_without_a_cluster() {
    let groups = async |file: &str| {
        let mut command = command("joiner kwok groups -o json --kwok-config config.yaml");
        command.current_dir(workspace().join("crates/cloudprovider/testdata/templates"));
        command.args(["--kwok-templates", file]);
        finish(command).await
    };
    let printed = groups("name-override.yaml").await;
    let expected = json!([{"name": "web", "min": 0, "max": 200, "target": 0}]);
    assert_eq!(serde_json::from_str::<Value>(&printed.out).unwrap(), expected);
    assert!(printed.err.contains("skipped"), "{printed:?}");

    let refused = groups("bad-count.yaml").await;
    assert!(!refused.is_success && refused.out.is_empty(), "{refused:?}");
    assert!(refused.err.contains("max-count is \"ten\""), "{refused:?}");
}

#[tokio::test]
async fn groups_are_scaled_by_hand_and_through_their_pools() {
    let world = World::start().await;
    let templates = [group_template("Big_Data", [1, 4, 2]), group_template("web", [0, 9, 1])];
    world.add_groups(json!(templates)).await;
    let _joiner = world.spawn(&format!("joiner run --provider=kwok {QUICK}")).await;
    let kwok = async |line: &str| {
        let printed = world.run(&format!("joiner kwok {line}")).await;
        assert!(printed.is_success, "{printed:?}");
        printed.out
    };

    assert_eq!(kwok("scale --to-target").await, "Big_Data has 2 nodes\nweb has 1 node\n");
    world.wait_all("nodes", 3, |node| is_true(node, "Ready")).await;
    for (line, words) in
        [("Big_Data 5", "max-count 4"), ("Big_Data 0", "min-count is 1"), ("db 1", "no group")]
    {
        let refused = world.run(&format!("joiner kwok scale {line}")).await;
        assert!(!refused.is_success && refused.err.contains(words), "{refused:?}");
    }
    kwok("scale Big_Data 1").await;
    kwok("scale web 3").await;
    let table = "NAME      MIN  MAX  TARGET\nBig_Data  1    4    1\nweb       0    9    3\n";
    assert_eq!(kwok("groups").await, table);
    kwok("scale web 0").await;

    for version in VERSIONS {
        world.plane.apply(&kwok(&format!("pools --api={}", version.name)).await).await.unwrap();
        assert_eq!(world.list(version.pools).await.len(), 2);
    }

    // One Node made by hand leaves room for three of the five claims.
    let requirements = [one_of("node.kubernetes.io/instance-type", &["Big_Data"])];
    for number in 0..5 {
        let claim = V1.claim(&format!("claim-{number}"), KWOK);
        world.create(&with(claim, json!({"spec": {"requirements": requirements}}))).await;
    }
    world.wait_all("nodeclaims", 3, |claim| is_true(claim, "Initialized")).await;
    world.wait_all("nodes", 4, |node| taint_keys(node) == ["kwok-provider"]).await;
    world.delete_all("nodeclaims").await;
    world.wait_none("nodeclaims").await;
    world.wait_all("nodes", 1, |node| !is_deleting(node)).await;

    let checked = world.run("joiner provider check --provider=kwok --yes").await;
    assert!(checked.is_success, "{checked:?}");
}

#[tokio::test]
async fn the_check_asks_first_and_reports_each_rule() {
    let cloud = TempDir::new().unwrap();
    let check = async |flags: &str| {
        finish(with_script(&format!("joiner provider check {flags}"), cloud.path())).await
    };
    let unasked = check("--class class.yaml").await;
    assert!(!unasked.is_success && unasked.err.contains("real instances"), "{unasked:?}");
    assert_eq!(unasked.out, "");

    let passed = check("--class class.yaml --yes -o json").await;
    assert!(passed.is_success, "{passed:?}");
    assert_eq!(serde_json::from_str::<Value>(&passed.out).unwrap()["passed"], true);

    let classless = check("--yes").await;
    assert!(!classless.is_success && classless.out.contains("set spec.image"), "{classless:?}");
    assert!(machines(cloud.path()).is_empty());
}

#[tokio::test]
async fn the_example_script_serves_a_claims_whole_lifecycle() {
    let (world, folder) = (World::start().await, TempDir::new().unwrap());
    let cloud = folder.path().join("cloud");
    fs::create_dir(&cloud).unwrap();
    let mut joiner = with_script(&format!("joiner run {QUICK}"), &cloud);
    let path = path_with([world.plane.kubectl().parent().unwrap()]);
    joiner.env("PATH", path).env("CLOUD_KUBECONFIG", world.plane.kubeconfig());
    let _joiner = world.spawn_command(joiner, world.plane.kubeconfig()).await;
    let _kubelet = world.spawn("joiner-kwok --disable-leader-election").await;
    let example = |file| fs::read_to_string(workspace().join("examples/exec").join(file)).unwrap();
    world.plane.apply(&example("class.yaml")).await.unwrap();

    // While the cloud is unreachable, the claim's condition shows the script's error.
    let away = folder.path().join("away");
    fs::rename(&cloud, &away).unwrap();
    world.plane.apply(&example("claim.yaml")).await.unwrap();
    let failure = world.wait_reason("nodeclaims", "first", "Launched", "LaunchFailed").await;
    assert!(text(&failure, "/message").contains("CLOUD_DIR is not a folder"), "{failure}");
    fs::rename(&away, &cloud).unwrap();

    let claim = world.wait_true("nodeclaims", "first", "Initialized").await;
    assert_eq!(claim["metadata"]["labels"]["node.kubernetes.io/instance-type"], "large");
    assert_eq!(claim["status"]["imageID"], "debian-13");
    assert!(claim["metadata"]["annotations"]["joiner.internal/class-hash"].is_string());
    assert_eq!(machines(&cloud).len(), 1);
    world.delete("nodeclaims", "first").await;
    world.wait_gone("nodeclaims", "first").await;
    world.wait_none("nodes").await;
    assert!(machines(&cloud).is_empty());

    // When a machine dies, its claim and its Node are deleted.
    let class = json!({"spec": {"machineTemplateRef": {"name": "folder"}}});
    world.create(&with(V1ALPHA5.claim("doomed", EXEC), class)).await;
    let claim = world.wait_true("machines", "doomed", V1ALPHA5.initialized).await;
    let node = text(&claim, "/status/nodeName");
    fs::remove_file(&machines(&cloud)[0]).unwrap();
    let lost = json!({"metadata": {"annotations": {"joiner/instance-state": "lost"}}});
    world.patch("nodes", node, &lost).await;
    let dead = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    world.try_patch("nodes", &format!("{node}/status"), &dead).await.ok();
    world.wait_gone("machines", "doomed").await;
    world.wait_none("nodes").await;

    // An edit of the class replaces the example pool's machines.
    world.plane.apply(&example("pool.yaml")).await.unwrap();
    for image in ["debian-13", "debian-14"] {
        world.patch("execnodeclasses", "folder", &json!({"spec": {"image": image}})).await;
        let runs_it = |it: &Value| it["status"]["imageID"] == image && is_true(it, "Initialized");
        world.wait_all("nodeclaims", 2, runs_it).await;
    }
    assert_eq!(machines(&cloud).len(), 2);
}

#[tokio::test]
async fn the_bare_metal_example_is_a_full_binary() {
    let (world, loans) = (World::on(World::plane()).await, TempDir::new().unwrap());
    for line in ["crds", "roles --provider=bare-metal --namespace=default"] {
        world.plane.apply(&finish(command(&format!("bare-metal {line}"))).await.out).await.unwrap();
    }
    let objects = "{apiVersion: example.com/v1, kind: Metal, metadata: {name: default}, spec: {image: sid}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: kube-root-ca.crt, namespace: default}, data: {ca.crt: pem}}";
    until("the class's CRD", async || {
        world.plane.apply(objects).await.map_err(|it| it.to_string())
    })
    .await;

    // It runs with its Leases, and with only the rights that it has printed.
    let mut config: Value =
        serde_json::from_str(&fs::read_to_string(world.plane.kubeconfig()).unwrap()).unwrap();
    config["users"][0]["user"]["as"] = "system:serviceaccount:default:bare-metal".into();
    let kubeconfig = world.plane.dir().join("bare-metal.kubeconfig");
    fs::write(&kubeconfig, config.to_string()).unwrap();
    let mut joiner =
        command("bare-metal run --provider=bare-metal --gc-grace=1s --min-drain-time=0s");
    joiner.env("LOANS_DIR", loans.path());
    let joiner = world.spawn_command(joiner, &kubeconfig).await;
    assert_eq!(fs::read_to_string(loans.path().join("ca.crt")).unwrap(), "pem");
    world.create(&V1.claim("host", Class("example.com", "Metal"))).await;
    let claim = world.wait_true("nodeclaims", "host", "Launched").await;
    assert_eq!(machines(loans.path()), [loans.path().join("rack1-01.json")]);
    assert!(fs::read_to_string(&machines(loans.path())[0]).unwrap().contains(r#""image":"sid""#));

    world.create(&booted("rack1-01", text(&claim, "/status/providerID"))).await;
    world.wait_true("nodeclaims", "host", "Registered").await;
    world.delete("nodeclaims", "host").await;
    world.wait_gone("nodeclaims", "host").await;
    assert!(machines(loans.path()).is_empty());
    assert!(!joiner.log().contains("forbidden"), "{}", joiner.log());
}

#[tokio::test]
async fn an_outside_provider_brings_its_own_flags_and_timeouts() {
    let help = finish(command("bare-metal run -h")).await.out;
    assert!(
        help.contains("--loans-dir") && help.contains("40m by default with bare-metal"),
        "{help}"
    );
    assert!(!help.contains("--exec-command"), "{help}");
    let unset = finish(command("bare-metal roles")).await;
    assert_eq!(unset.err, "error: no provider is set; pass --provider bare-metal\n");
}
