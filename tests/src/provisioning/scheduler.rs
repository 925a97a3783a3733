//! Provisioning, checked against the real scheduler.

use serde_json::{Value, json};

use super::workloads::{self, Nodes};
use crate::harness::*;

/// Waits for a round that begins after this call, by way of a pod that fits nowhere.
pub(super) async fn wait_round(world: &World, name: &str) -> String {
    world.create(&with(pod(name, ""), json!({"spec": {"containers": [container("999")]}}))).await;
    until("the pod's event", async || {
        let events = world.list("events").await;
        let is_ours = |it: &&Value| {
            it["source"]["component"] == "karpenter" && it["involvedObject"]["name"] == name
        };
        events.iter().find(is_ours).map(|event| text(event, "/message").to_owned())
    })
    .await
}

/// A cluster in which every pod runs, with the first plan for its pods.
struct Outcome {
    world: World,
    joiner: Running,
    plan: Value,
    launched: usize,
}

async fn run_workloads(seed: u64, nodes: Nodes) -> Outcome {
    let (world, workloads) = (World::with_scheduler().await, workloads::generate(seed, nodes));
    let file = world.plane.dir().join("workloads.json");
    std::fs::write(&file, json!(workloads.objects).to_string()).unwrap();
    let plan =
        finish(command(&format!("joiner plan --provider=kwok -o json -f {}", file.display())));
    let plan: Value = serde_json::from_str(&plan.await.out).unwrap();
    assert_eq!(plan["unplaced"], json!([]), "seed {seed}");
    let planned = items(&plan, "/nodes").len();

    for object in &workloads.objects {
        world.create(object).await;
    }
    let is_bound = |claim: &Value| claim["status"]["phase"] == "Bound";
    world.wait_for("persistentvolumeclaims", "data", "to be bound", is_bound).await;
    let is_refused = |pod: &Value| condition(pod, "PodScheduled")["reason"] == "Unschedulable";
    world.wait_all("pods", workloads.pods, is_refused).await;
    let swift = "--min-consolidate-after=1s --min-empty-time=1s --batch-max-duration=2s";
    let gates = "--feature-gates=SpotToSpotConsolidation=true";
    let joiner = world.spawn(&format!("joiner run --provider=kwok {QUICK} {swift} {gates}")).await;
    until(&format!("every pod of seed {seed} to run"), async || {
        let pods = world.list("pods").await;
        pods.into_iter().find(|pod| !is_running(pod)).map_or(Ok(()), Err)
    })
    .await;

    let claims = async || world.list("nodeclaims").await.len() + world.list("machines").await.len();
    let launched = claims().await;
    let why = wait_round(&world, "giant").await;
    assert!(why.contains("pool general: no instance type has enough cpu"), "{why}");
    assert!(why.contains("pool batch: taint batch:NoSchedule is not tolerated"), "{why}");
    assert_eq!(claims().await, launched, "seed {seed}: provisioning went on");
    println!("seed {seed}, {nodes:?}: {planned} nodes planned, {launched} launched");
    Outcome { world, joiner, plan, launched }
}

/// The price of the fleet over that of the first plan, unless a node is leaving or a pod is waiting.
async fn price_ratio(Outcome { world, plan, .. }: &Outcome) -> Option<f64> {
    let (nodes, pods) = (world.list("nodes").await, world.list("pods").await);
    let prices =
        nodes.iter().map(|it| it["metadata"]["labels"]["eks-node-viewer/instance-price"].as_str());
    let price: f64 = prices.map(|it| it.unwrap().parse::<f64>().unwrap()).sum();
    let is_calm = !nodes.iter().any(is_leaving)
        && pods.iter().all(|it| is_running(it) || name(it) == "giant");
    is_calm.then(|| price / plan["pricePerHour"].as_f64().unwrap())
}

/// `JOINER_SEEDS=3,4,5` runs others.
fn seeds(usual: &str) -> Vec<u64> {
    let seeds = std::env::var("JOINER_SEEDS").unwrap_or(usual.into());
    seeds.split(',').map(|seed| seed.parse().unwrap()).collect()
}

#[tokio::test]
async fn mixed_workloads_on_dedicated_nodes_need_about_the_nodes_first_planned() {
    for seed in seeds("1,2") {
        assert_about_as_planned(&run_workloads(seed, Nodes::Dedicated).await, seed);
    }
}

fn assert_about_as_planned(Outcome { plan, launched, .. }: &Outcome, seed: u64) {
    let planned = items(plan, "/nodes").len();
    assert!(
        launched.abs_diff(planned) <= (planned / 10).max(1),
        "seed {seed}: {launched} of {planned}"
    );
}

async fn consolidate(world: &World) {
    let disruption = json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]});
    for pool in ["general", "batch"] {
        world.patch("nodepools", pool, &json!({"spec": {"disruption": disruption}})).await;
    }
    let enabled = json!({"spec": {"consolidation": {"enabled": true}}});
    world.patch("provisioners", "arm", &enabled).await;
}

async fn wait_price(outcome: &Outcome, seed: u64, most: f64) {
    until(&format!("seed {seed} to cost at most {most} times its first plan"), async || {
        match price_ratio(outcome).await {
            Some(ratio) if ratio <= most => Ok(()),
            other => Err(format!("{other:?}")),
        }
    })
    .await;
}

#[tokio::test]
async fn mixed_workloads_on_shared_nodes_all_run_and_are_repacked_when_they_shrink() {
    for seed in seeds("1,2") {
        let outcome = run_workloads(seed, Nodes::Shared).await;
        assert_about_as_planned(&outcome, seed);

        for it in outcome.world.list("deployments").await {
            outcome.world.patch("deployments", name(&it), &json!({"spec": {"replicas": 1}})).await;
        }
        consolidate(&outcome.world).await;
        until("a move", async || outcome.joiner.log().contains("reason=\"underutilized\"")).await;
        wait_price(&outcome, seed, 0.6).await;
    }
}

#[tokio::test]
async fn mixed_workloads_on_shared_nodes_cost_about_what_was_first_planned() {
    for seed in seeds("1,2,3") {
        let outcome = run_workloads(seed, Nodes::Shared).await;
        let before = until("the fleet's price", async || price_ratio(&outcome).await).await;
        println!("seed {seed}: {before:.3} times the plan's price before consolidation");
        consolidate(&outcome.world).await;
        wait_price(&outcome, seed, 1.05).await;
        assert!(before <= 1.10, "seed {seed}: {before}");
    }
}

#[tokio::test]
async fn limits_hold_under_a_slow_cloud_and_a_restart() {
    let world = World::with_scheduler().await;
    world
        .patch("kwoknodeclasses", "default", &json!({"spec": {"nodeRegistrationDelay": "3s"}}))
        .await;
    let sizes = json!([one_of("karpenter.kwok.sh/instance-cpu", &["2"])]);
    let by_nodes = json!({"limits": {"nodes": "3"}, "template": {"spec": {"requirements": sizes}}});
    let by_cpu = json!({"limits": {"resources": {"cpu": "7"}}, "requirements": sizes});
    let mut counts = Vec::new();
    for (version, spec) in [(V1, by_nodes), (V1ALPHA5, by_cpu)] {
        counts.push(world.extremes(version.claims, |_| true).await);
        world.create(&with(version.pool("default", KWOK), json!({"spec": spec}))).await;
        let selector = json!({"nodeSelector": {version.pool_label: "default"}});
        world.create(&deployment(version.name, 20, "1500m", selector)).await;
    }
    let line = format!("joiner run --provider=kwok {QUICK} --batch-idle-duration=10ms");
    let mut joiner = world.spawn(&line).await;
    until("a claim", async || counts.iter().any(|count| count.most() > 0)).await;
    joiner.kill().unwrap();
    let mut joiner = world.spawn(&line).await;
    for version in VERSIONS {
        world.wait_all(version.claims, 3, |claim| is_true(claim, version.initialized)).await;
    }
    // A deleting claim counts against the limit until it is gone.
    world.delete("nodeclaims", name(&world.list("nodeclaims").await[0])).await;
    world
        .wait_all("nodeclaims", 3, |claim| is_true(claim, "Initialized") && !is_deleting(claim))
        .await;
    wait_round(&world, "giant").await;
    assert_eq!(counts.iter().map(Extremes::most).collect::<Vec<_>>(), [3, 3]);

    joiner.kill().unwrap();
    world.patch("nodepools", "default", &json!({"spec": {"limits": null}})).await;
    let _joiner = world.spawn(&format!("{line} --max-nodes=8")).await;
    world.wait_all("nodeclaims", 5, |claim| is_true(claim, "Initialized")).await;
    wait_round(&world, "another-giant").await;
    assert_eq!(counts[0].most(), 5);
}

#[tokio::test]
async fn the_sandbox_brings_its_example_up_and_leaves_nothing() {
    let mut sandbox = command("joiner-sandbox --once");
    let found_by = ["HOME", "XDG_CACHE_HOME", "KUBEBUILDER_ASSETS"];
    // Another test may still be filling the cache, and this process has no proxy settings.
    drop(World::on(testbed::ControlPlane::builder()).await);
    sandbox.envs(std::env::vars().filter(|(key, _)| found_by.contains(&key.as_str())));
    let printed = finish(sandbox).await;
    assert!(printed.is_success && printed.out.ends_with("Nothing is left.\n"), "{printed:?}");
    assert!(printed.out.contains("Price per hour: 0.4561 (was "), "{printed:?}");
    let (start, _) = printed.out.split_once("export KUBECONFIG").unwrap();
    assert!(start.matches("POOL ").count() == 1 && start.contains("70 running"), "{start}");
    let kubeconfig = printed.out.split("KUBECONFIG='").nth(1).and_then(|it| it.split('\'').next());
    assert!(!std::path::Path::new(kubeconfig.unwrap()).exists());
}
