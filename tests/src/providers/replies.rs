//! A provider's bad reply or panic affects only the instance or the claim that it is about.

use std::{
    fs,
    os::unix::fs::symlink,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use cloudprovider::{Error, HookOutcome, RegistrationHook, async_trait, fake::Method};
use futures::future::join_all;
use lifecycle_api::{Claim, Node};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{EXEC, machines};
use crate::harness::{site::*, *};

const CLUSTER_ANNOTATION: &str = "joiner/cluster-id";

/// The example script behind a few lines that a test can change.
struct Script(TempDir);

impl Script {
    fn new() -> Self {
        let script = Self(TempDir::new().unwrap());
        let runner = workspace().join("crates/provider-exec/testdata/run-body.sh");
        symlink(runner, script.path("script")).unwrap();
        symlink(workspace().join("examples/exec/provider.sh"), script.path("example")).unwrap();
        fs::create_dir(script.path("cloud")).unwrap();
        script.intercept("");
        script
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Runs `lines` before the example. They can call it as `example`, and read `$input`.
    fn intercept(&self, lines: &str) {
        let example = r#"example() { printf %s "$input" | "$here/example" "$verb"; }"#;
        let body = format!("verb=$1 input=$(cat)\n{example}\n{lines}\nexample\n");
        fs::write(self.path("draft"), body).unwrap();
        fs::rename(self.path("draft"), self.path("body")).unwrap();
    }

    fn command(&self, line: &str) -> std::process::Command {
        let mut command = command(line);
        command.env("CLOUD_DIR", self.path("cloud"));
        command.args(["--provider=exec", "--exec-command"]).arg(self.path("script"));
        command
    }

    async fn start(&self, world: &World, flags: &str) -> Running {
        let line = format!("joiner run --controllers=launch,gc,termination {QUICK} {flags}");
        world.spawn_command(self.command(&line), world.plane.kubeconfig()).await
    }

    /// Adds the machine `vm-NAME` of the cluster `a`, which has no claim.
    fn plant(&self, name: &str, changes: Value) -> PathBuf {
        let machine = json!({
            "providerID": format!("folder://vm-{name}"), "clusterID": "a", "claimUID": name,
            "instanceType": "small", "zone": "zone-a", "capacityType": "on-demand",
        });
        let file = self.path(&format!("cloud/vm-{name}.json"));
        fs::write(self.path("draft"), with(machine, changes).to_string()).unwrap();
        fs::rename(self.path("draft"), &file).unwrap();
        file
    }
}

async fn world_with_class() -> World {
    let world = World::on(World::plane()).await;
    world
        .create(&json!({
            "apiVersion": "joiner.internal/v1alpha1", "kind": "ExecNodeClass",
            "metadata": {"name": "default"}, "spec": {"image": "debian"},
        }))
        .await;
    world
}

/// Returns the claim's UID, after which the example names its machine.
async fn launch(world: &World, name: &str) -> String {
    world.create(&V1.claim(name, EXEC)).await;
    text(&world.wait_true("nodeclaims", name, "Launched").await, "/metadata/uid").into()
}

/// Waits until a condition of the claim has `part` in its message.
async fn wait_says(world: &World, claims: &str, name: &str, part: &str) {
    let says = |it: &Value| it["message"].as_str().is_some_and(|text| text.contains(part));
    world.wait_for(claims, name, part, |it| items(it, "/status/conditions").iter().any(says)).await;
}

#[tokio::test]
async fn odd_entries_in_a_listing_are_reported_and_the_rest_are_swept() {
    let (world, script) = (world_with_class().await, Script::new());
    let joiner = script.start(&world, "--cluster-id=a").await;
    let uid = launch(&world, "stopped").await;
    fs::write(script.path("cloud/text.json"), r#""not an instance""#).unwrap();
    let mut kept = vec![
        script.path("cloud/text.json"),
        script.plant(&uid, json!({"state": "stopped"})),
        script.plant("foreign", json!({"providerID": "aws:///1"})),
        script.plant("stopped", json!({"state": "stopped"})),
        script.plant("zoneless", json!({"zone": null})),
    ];
    let swept = [
        script.plant("plain", json!({})),
        script.plant("labelled", json!({"labels": {"a": "b c", "d": 1}, "capacity": {"cpu": "x"}})),
    ];
    until("the sweep", async || swept.iter().all(|file| !file.exists())).await;
    assert!(world.wait_event("stopped", "InvalidInstance").await.contains(r#"state is "stopped""#));

    let invalid = async || joiner.metric("joiner_provider_invalid_replies_total", "List").await;
    let goal = invalid().await + 4.0;
    until("more listings", async || invalid().await >= goal).await;
    let mut left = machines(&script.path("cloud"));
    left.sort();
    kept.sort();
    assert_eq!(left, kept);
    assert!(!is_deleting(&world.get("nodeclaims", "stopped").await));
    for problem in ["providerID is", "zone is missing", "the entry"] {
        assert_eq!(joiner.log().matches(problem).count(), 1, "{problem}\n{}", joiner.log());
    }

    // A claim's machine is deleted with it, whatever its state.
    world.delete("nodeclaims", "stopped").await;
    world.wait_gone("nodeclaims", "stopped").await;
    assert!(!script.path(&format!("cloud/vm-{uid}.json")).exists());
}

#[tokio::test]
async fn a_scripts_failures_affect_only_their_own_claims() {
    let (world, script) = (world_with_class().await, Script::new());
    script.intercept(
        r#"case $verb:$input in
        instance-types:*) example | jq '.[0].offerings[0].price = "low" | . + [{name: "odd"}]'; exit ;;
        create:*'"claimName":"hanging'*) echo >>"$here/hanging"; while [ -d "$here" ]; do sleep 1; done; exit 1 ;;
        create:*'"claimName":"noisy"'*) seq -f 'trying endpoint %g' 40 >&2; echo 'no quota' >&2; exit 1 ;;
        esac"#,
    );
    let mut joiner = script.start(&world, "--exec-timeout=10m").await;
    let in_pool = json!({"metadata": {"labels": {V1.pool_label: "hanging"}}});
    for number in 0..40 {
        world.create(&with(V1.claim(&format!("hanging-{number}"), EXEC), in_pool.clone())).await;
    }
    let hanging = || fs::read_to_string(script.path("hanging")).unwrap_or_default().len();
    until("creates to hang", async || hanging() >= 14).await;

    launch(&world, "healthy").await;
    let labels = &world.get("nodeclaims", "healthy").await["metadata"]["labels"];
    assert_eq!(labels["topology.kubernetes.io/zone"], "zone-b", "zone-a has no valid price");
    // A claim that waits for a slot has made no attempt whose outcome could be unknown.
    let claims = world.list("nodeclaims").await;
    let attempts = claims.iter().map(|it| &it["metadata"]["annotations"]["joiner/launch-attempt"]);
    assert_eq!((attempts.filter(|it| it.is_string()).count(), hanging()), (14, 14));

    world.create(&V1.claim("noisy", EXEC)).await;
    wait_says(&world, "nodeclaims", "noisy", "endpoint 40 no quota").await;
    world.delete("nodeclaims", "healthy").await;
    world.wait_gone("nodeclaims", "healthy").await;
    joiner.terminate().await.unwrap();
}

#[tokio::test]
async fn a_scripts_machine_is_not_lost_when_the_cluster_id_changes() {
    let (world, script) = (world_with_class().await, Script::new());
    // Only the reply to get can show the machines of another cluster ID.
    script.intercept(r#"[ "$verb" != list ] || { echo '[]'; exit; }"#);
    let joiner = script.start(&world, "--cluster-id=old").await;
    launch(&world, "recorded").await;
    let uid = launch(&world, "unrecorded").await;
    drop(joiner);
    let unrecorded = json!({"metadata": {"annotations": {CLUSTER_ANNOTATION: null}}});
    world.patch("nodeclaims", "unrecorded", &unrecorded).await;

    let _joiner = script.start(&world, "--cluster-id=new").await;
    world.delete_all("nodeclaims").await;
    world.wait_gone("nodeclaims", "recorded").await;
    assert!(machines(&script.path("cloud")).len() == 1, "the machine outlived its claim");
    wait_says(&world, "nodeclaims", "unrecorded", r#""old", not "new""#).await;
    assert_eq!(machines(&script.path("cloud")), [script.path(&format!("cloud/vm-{uid}.json"))]);
}

#[tokio::test(start_paused = true)]
async fn a_machine_is_not_lost_when_the_cluster_id_changes() {
    simulate_both_versions(async |site| {
        let (claims, joiner) = (site.version.claims, site.start().await);
        let (recorded, _) = site.machine("recorded", json!({})).await;
        let (unrecorded, id) = site.machine("unrecorded", json!({})).await;
        drop(joiner);
        let annotate = |id: Value| json!({"metadata": {"annotations": {CLUSTER_ANNOTATION: id}}});
        site.patch(claims, &unrecorded, &annotate(Value::Null)).await;
        for node in [&recorded, &unrecorded] {
            site.set_ready(node, "Unknown").await;
        }

        let _joiner = Embedded::start(site.operator().cluster_id("new")).await;
        site.wait_gc_passes(18).await;
        site.assert_nothing_deleted();
        join_all([&recorded, &unrecorded].map(|name| site.delete(claims, name))).await;
        site.wait_removed(&recorded).await;
        wait_says(&site, claims, &unrecorded, &format!(r#""{CLUSTER_ID}", not "new""#)).await;
        assert_eq!(site.instance_ids(), [id]);

        site.patch(claims, &unrecorded, &annotate(CLUSTER_ID.into())).await;
        site.wait_removed(&unrecorded).await;
        assert_eq!(site.cloud.instances(), []);
    })
    .await;
}

/// Panics for claims whose names end in `cursed`, until it is mended.
#[derive(Default)]
struct Fragile {
    is_mended: AtomicBool,
}

#[async_trait]
impl RegistrationHook for Fragile {
    fn name(&self) -> &str {
        "fragile"
    }

    async fn run(&self, claim: &mut Claim, _: &Node) -> Result<HookOutcome, Error> {
        let is_mended = self.is_mended.load(Ordering::Relaxed);
        assert!(is_mended || !claim.meta.name.ends_with("cursed"), "no asset tag");
        Ok(HookOutcome::Done)
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_or_a_bad_label_from_a_provider_or_a_hook_stops_nothing_else() {
    simulate_both_versions(async |site| {
        let hook = Arc::new(Fragile::default());
        let _joiner = Embedded::start(site.operator().registration_hook(hook.clone())).await;
        let cursed = site.claim("cursed", json!({})).await;
        site.create(&booted(&cursed, &site.launched(&cursed).await)).await;
        let message = site.wait_event(&cursed, "RegistrationHookPending").await;
        assert!(message.contains("fragile") && message.contains("no asset tag"), "{message}");

        for method in [Method::Create, Method::Get, Method::List, Method::Delete] {
            site.cloud.panic_on(method);
        }
        let (name, _) = site.machine("a", json!({})).await;
        assert!(site.wait_event(&name, "LaunchFailed").await.contains("panicked"));
        site.delete(site.version.claims, &name).await;
        site.wait_removed(&name).await;
        hook.is_mended.store(true, Ordering::Relaxed);
        site.wait_ready(&cursed).await;

        let mut instance = site.cloud.instances().remove(0);
        instance.provider_id += "-labelled";
        instance.claim_uid = Some("restored".into());
        instance.cluster_id = None;
        instance.labels = [("team", "a"), ("owner", "A B")].into_iter().collect();
        instance.annotations.set("not a key", "");
        site.cloud.insert(instance.clone());
        let record = json!({"metadata": {"annotations": {
            "joiner/provider-id": instance.provider_id,
            "joiner/launched-for": format!("{}/restored", site.named("labelled")),
        }}});
        let labelled = site.claim("labelled", record).await;
        assert_eq!(site.launched(&labelled).await, instance.provider_id);
        assert_eq!(site.get_claim(&labelled).await["metadata"]["labels"]["team"], "a");
    })
    .await;
}

#[tokio::test]
async fn the_check_warns_of_missing_fields_and_plan_skips_a_bad_type() {
    let script = Script::new();
    let edit_types = |filter: &str| {
        let edit =
            format!(r#"[ "$verb" != instance-types ] || {{ example | jq '{filter}'; exit; }}"#);
        script.intercept(&edit);
    };
    let run = async |line: &str| {
        let mut command = script.command(line);
        command.current_dir(workspace().join("examples/exec"));
        finish(command).await
    };
    let check = "joiner provider check --class class.yaml --yes";
    edit_types(r#"map(del(.labels, .capacity.pods, .capacity["ephemeral-storage"]))"#);
    let warned = run(check).await;
    let warnings: Vec<_> = warned.out.lines().filter(|it| it.starts_with("warning")).collect();
    assert!(warned.is_success && warnings.len() == 3, "{warned:?}");
    for (warning, field) in warnings.iter().zip(["ephemeral-storage", "pods", "kubernetes.io/arch"])
    {
        assert!(warning.contains(&format!("{field} is missing from small, large")), "{warning}");
    }

    edit_types(r#". + [.[0] | .name = "odd" | .labels.owner = "A B"]"#);
    let planned = run("joiner plan -f pool.yaml class.yaml").await;
    assert!(planned.is_success && planned.err.contains("owner"), "{planned:?}");
    let failed = run(check).await;
    assert!(!failed.is_success && failed.out.contains("owner"), "{failed:?}");
}
