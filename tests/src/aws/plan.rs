//! `joiner catalogue` and `joiner plan`, with only the rights to read and with none of Karpenter's settings.

use serde_json::{Value, json};
use testbed::{
    Component, ControlPlane,
    aws::{Aws, Fault, READER_KEY, ZONES},
};

use super::{EC2, class};
use crate::harness::*;

const TYPE: &str = "m5.4xlarge";

async fn read_only(aws: &Aws, line: &str) -> Printed {
    let mut command = command(line);
    command.envs(aws.env()).env("AWS_ACCESS_KEY_ID", READER_KEY);
    let printed = finish(command).await;
    assert!(printed.is_success, "{printed:?}");
    assert_eq!(aws.mistakes(), []);
    printed
}

#[tokio::test]
async fn the_catalogue_needs_no_cluster_and_says_if_it_has_no_prices() {
    let aws = Aws::start().await.unwrap();
    let Printed { out, err, .. } = read_only(&aws, "joiner catalogue --provider=aws").await;
    let header = out.lines().next().unwrap();
    assert!(
        header.starts_with("name,price,zone,capacityType,remaining,cpu,memory,pods,"),
        "{header}"
    );
    assert_eq!(err, "");
    let rows: Vec<_> = out.lines().filter(|it| it.starts_with("m5.large,")).collect();
    assert_eq!(rows.len(), 2 * ZONES.len());
    assert!(rows.iter().all(|it| it.contains(",1930m,6903Mi,29,")), "{rows:?}");
    assert!(
        rows.iter().any(|it| it.starts_with("m5.large,0.096,us-west-2a,on-demand,")),
        "{rows:?}"
    );

    aws.fail("GetProducts", usize::MAX, Fault::Deny);
    let by_size = read_only(&aws, "joiner catalogue --provider=aws").await;
    assert!(by_size.err.contains("no prices"), "{}", by_size.err);
    assert_eq!(by_size.out.lines().count(), out.lines().count());
}

#[tokio::test]
async fn the_savings_report_runs_with_nothing_installed_and_beside_karpenter() {
    let flag = "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition";
    let world = World::on(ControlPlane::builder().flag(Component::ApiServer, flag)).await;
    let (aws, proxy) = (Aws::start().await.unwrap(), world.plane.proxy().await.unwrap());
    for name in ["a", "b", "c"] {
        let labels = json!({
            "node.kubernetes.io/instance-type": TYPE, "topology.kubernetes.io/zone": ZONES[0].0,
            "karpenter.sh/nodepool": "default",
        });
        let size = json!({"cpu": "16", "memory": "60Gi"});
        let node = json!({"metadata": {"labels": labels}, "status": {"capacity": size, "allocatable": size}});
        world.create(&with(booted(name, &format!("aws:///{}/i-0{name}", ZONES[0].0)), node)).await;
        world
            .create(&with(pod(name, name), json!({"spec": {"containers": [container("1")]}})))
            .await;
    }
    let plan = async |source: &str| {
        let kubeconfig = proxy.kubeconfig().display();
        let line = format!("joiner plan --cluster -o json --kubeconfig={kubeconfig} {source}");
        serde_json::from_str::<Value>(&read_only(&aws, &line).await.out).unwrap()
    };
    let prices = |plan: &Value| [&plan["current"], plan].map(|it| it["pricePerHour"].as_f64());
    let one = aws.account().instance_types.iter().find(|it| it.name == TYPE).unwrap().price;
    let assert_saves = |plan: &Value| {
        let [today, after] = prices(plan).map(Option::unwrap);
        assert!((today - 3.0 * one).abs() < 1e-9 && after < one, "{plan}");
    };
    let direct = plan("--provider=aws").await;
    assert_saves(&direct);
    let table = world.plane.dir().join("aws.csv");
    std::fs::write(&table, read_only(&aws, "joiner catalogue --provider=aws").await.out).unwrap();
    assert_eq!(prices(&plan(&format!("--catalogue={}", table.display())).await), prices(&direct));

    // The class leaves no room for a pod on a node of two CPUs.
    world.plane.apply(&finish(command("joiner crds")).await.out).await.unwrap();
    let class = with(class(), json!({"spec": {"kubelet": {"kubeReserved": {"cpu": "1500m"}}}}));
    let repacks = json!({"spec": {"disruption": {"consolidateAfter": "0s"}}});
    for object in [class, with(V1.pool("default", EC2), repacks)] {
        until("its CRD", async || world.try_create(&object).await.is_ok()).await;
    }
    let beside = plan("--provider=aws").await;
    assert_saves(&beside);
    let launched = |plan: &Value| text(plan, "/moves/0/launch/0/instanceType").to_owned();
    assert!(launched(&direct).starts_with("m5."), "like for like: {direct}");
    assert_ne!(launched(&beside), "t3.small", "{beside}");

    aws.fail("GetProducts", usize::MAX, Fault::Deny);
    let by_size = plan("--provider=aws").await;
    assert!(prices(&by_size) == [None; 2] && by_size["cpu"].as_f64().unwrap() < 16.0, "{by_size}");
    assert_eq!(proxy.count(|it| it.is_write()), 0);
}
