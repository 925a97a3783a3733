//! `joiner plan` on the files that people have, and on manifests that come without a pool.

use std::{fmt::Write, fs};

use serde_json::{Value, json};

use super::plan::of_nodes;
use crate::harness::*;

/// A file of `testdata/plan`.
pub(super) fn case(name: &str) -> String {
    fs::read_to_string(workspace().join("tests/testdata/plan").join(name)).unwrap()
}

/// EC2's names with made-up prices, and no label. Spot costs 40%. Each family that a careful plan
/// avoids is cheaper than `m5`.
pub(super) fn prices() -> String {
    let mut table = String::from("name,price,spotPrice,cpu,memory,nvidia.com/gpu\n");
    for (family, cents, gpus) in [
        ("m5", 5.0, 0),
        ("m6a", 4.5, 0),
        ("m6g", 4.0, 0),
        ("m4", 3.0, 0),
        ("t3", 2.0, 0),
        ("a1", 1.0, 0),
        ("g4dn", 4.25, 1),
        ("g5", 25.0, 1),
    ] {
        for (size, cpus) in [("large", 2), ("xlarge", 4), ("2xlarge", 8), ("16xlarge", 64)] {
            let price = cents * f64::from(cpus) / 100.0;
            let (spot, millicores, memory) = (0.4 * price, 1000 * cpus - 90, 3600 * cpus);
            writeln!(table, "{family}.{size},{price},{spot},{millicores}m,{memory}Mi,{gpus}")
                .unwrap();
        }
    }
    table
}

pub(super) async fn run(objects: &str, catalogue: &str, flags: &[&str]) -> Printed {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("objects"), objects).unwrap();
    fs::write(folder.path().join("prices.csv"), catalogue).unwrap();
    let mut plan = command("joiner plan -f objects");
    plan.current_dir(folder.path()).args(flags);
    if !catalogue.is_empty() {
        plan.args(["--catalogue", "prices.csv"]);
    }
    finish(plan).await
}

pub(super) async fn report(objects: &str, catalogue: &str) -> Value {
    let printed = run(objects, catalogue, &["-o", "json"]).await;
    serde_json::from_str(&printed.out).unwrap_or_else(|_| panic!("{printed:?}"))
}

#[tokio::test]
async fn the_assumed_pool_is_careful_and_can_be_saved_as_printed() {
    let mut labelled = String::new();
    for line in prices().lines() {
        let (cpus, aws) = (line.split(',').nth(3).unwrap(), "label:karpenter.k8s.aws/instance");
        let more = match cpus.trim_end_matches('m').parse::<u32>() {
            Ok(millicores) => {
                format!("{},{},{}", &line[..1], &line[1..2], millicores.div_ceil(1000))
            }
            Err(_) => format!("{aws}-category,{aws}-generation,{aws}-cpu"),
        };
        writeln!(labelled, "{line},{more}").unwrap();
    }
    let web = case("300-pods.yaml");
    for (catalogue, printed_part) in [
        (prices(), r#"instance-type, operator: In, values: ["m5.2xlarge", "m5.large", "#),
        (labelled, r#"instance-category, operator: In, values: ["c", "m", "r"]}"#),
    ] {
        let found = report(&web, &catalogue).await;
        for node in items(&found, "/nodes") {
            let name = text(node, "/instanceType");
            assert!(name.starts_with("m6a.") && name != "m6a.16xlarge", "{node}");
            assert_eq!(node["capacityType"], "on-demand");
        }
        assert_eq!(
            items(&found, "/nodes").iter().filter_map(|it| it["pods"].as_u64()).sum::<u64>(),
            300
        );

        let printed = run(&web, &catalogue, &["--strict"]).await;
        assert!(printed.is_success && printed.out.contains(printed_part), "{printed:?}");
        let pool = &printed.out[printed.out.find("---").unwrap()..];
        let again = report(&format!("{web}{pool}"), &catalogue).await;
        assert_eq!((&again["nodes"], &again["assumedPools"]), (&found["nodes"], &json!([])));
    }
}

#[tokio::test]
async fn only_the_pods_that_insist_get_arm_spot_a_gpu_or_a_huge_node() {
    let selecting = |key: &str, value: &str| json!({"nodeSelector": {key: value}});
    let gpu = json!({"containers": [{"resources": {"requests": {"cpu": 1, "nvidia.com/gpu": 1}}}]});
    for (cpu, spec, expected) in [
        ("1", json!({}), ["assumed", "m6a.large", "on-demand"]),
        ("40", json!({}), ["assumed", "m6a.16xlarge", "on-demand"]),
        (
            "1",
            selecting("kubernetes.io/arch", "arm64"),
            ["assumed-arm64", "m6g.large", "on-demand"],
        ),
        (
            "1",
            selecting("karpenter.sh/capacity-type", "spot"),
            ["assumed-spot", "m6a.large", "spot"],
        ),
        ("1", gpu, ["assumed-gpu", "g4dn.large", "on-demand"]),
    ] {
        let found = report(&deployment("web", 1, cpu, spec).to_string(), &prices()).await;
        let node = ["pool", "instanceType", "capacityType"].map(|it| &found["nodes"][0][it]);
        assert_eq!(json!(node), json!(expected), "{found}");
    }
    let arm = deployment("arm", 1, "1", selecting("kubernetes.io/arch", "arm64"));
    let found =
        report(&json!([arm, deployment("web", 6, "1", json!({}))]).to_string(), &prices()).await;
    let on_arm =
        items(&found, "/nodes").iter().filter(|it| text(it, "/instanceType").starts_with("m6g"));
    assert_eq!(json!(Vec::from_iter(on_arm.map(|it| &it["pods"]))), json!([1]), "{found}");
}

#[tokio::test]
async fn strict_fails_on_missing_requests_unserved_selectors_idle_overlays_and_empty_files() {
    let idle = overlay("contract", &[one_of("team", &["web"])], json!({"price": "1"}));
    let used = overlay("contract", &[], json!({"price": "1"}));
    let with_web = |overlay| format!("{}---\n{overlay}", case("300-pods.yaml"));
    for (objects, said) in [
        (case("no-requests.yaml"), "request neither CPU nor memory: Deployment default/java"),
        (case("node-selector.yaml"), "pool assumed: no node would match on workload=general"),
        (
            with_web(idle),
            "the NodeOverlay contract selects nothing, since no offering meets team In [web]",
        ),
        ("# nothing\n---\n".into(), "the files have no objects"),
        (with_web(used), ""),
    ] {
        let (lax, strict) =
            (run(&objects, &prices(), &[]).await, run(&objects, &prices(), &["--strict"]).await);
        assert!(lax.is_success && format!("{}{}", lax.out, lax.err).contains(said), "{lax:?}");
        assert_eq!(strict.is_success, said.is_empty(), "{strict:?}");
    }
}

#[tokio::test]
async fn an_exported_table_is_read_once_its_columns_are_named() {
    let (web, table) =
        (deployment("web", 2, "1", json!({})).to_string(), case("exported-prices.csv"));
    let found = r#"its columns are "Name", "API Name", "Instance Memory", "vCPUs", "On Demand""#;
    let mut flags = vec!["--column=name=API Name", "--column=price=On Demand"];
    for (flags, cause) in [
        (&[][..], found),
        (
            &[flags[0], flags[1], "--column=cpu=Cores"],
            r#"it has no column "Cores"; its columns are"#,
        ),
        (&["--column=cost=On Demand"], "the columns are name, price"),
        (&flags, "add the columns cpu and memory, or name them with --column"),
    ] {
        let printed = run(&web, &table, flags).await;
        assert!(!printed.is_success && printed.err.contains(cause), "{printed:?}");
    }
    flags.extend(["--column=cpu=vCPUs", "--column=memory=Instance Memory", "-ojson"]);
    let printed = run(&web, &table, &flags).await;
    let skipped = "warning: skipped the rows that have no price, 1 in all: x1.huge\n";
    assert!(printed.err.ends_with(skipped) && printed.err.lines().count() == 2, "{printed:?}");
    let found: Value = serde_json::from_str(&printed.out).unwrap();
    assert_eq!(
        (of_nodes(&found, "instanceType"), &found["pricePerHour"]),
        (json!(["x1.large"]), &json!(0.096))
    );
    assert_eq!(
        found["nodes"][0]["allocatable"],
        json!({"cpu": "2", "memory": "8Gi", "pods": "110"})
    );

    let spot =
        deployment("web", 2, "1", json!({"nodeSelector": {"karpenter.sh/capacity-type": "spot"}}));
    flags.push("--column=spotPrice=Linux Spot Minimum cost");
    let printed = run(&spot.to_string(), &table, &flags).await;
    assert_eq!(serde_json::from_str::<Value>(&printed.out).unwrap()["pricePerHour"], 0.04);
}

#[tokio::test]
async fn a_stream_of_json_objects_reads_as_its_documents_do() {
    let stream = case("json-stream.json");
    let found = report(&stream, &prices()).await;
    assert_eq!(
        (&found["current"]["nodeCount"], &found["moves"][0]["pods"]),
        (&json!(1), &json!(1))
    );
    assert_eq!(found, report(&stream.replace("}\n{", "}\n---\n{"), &prices()).await);
}
