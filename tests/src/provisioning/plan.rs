//! `joiner plan`, which needs no cluster.

use serde_json::{Value, json};

use crate::harness::*;

const POOL: &str = "\
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: default}
spec:
  template:
    metadata:
      labels: {version: 1.30, gpu: no}
    spec:
      nodeClassRef: {group: karpenter.kwok.sh, kind: KWOKNodeClass, name: default}
      requirements:
        - {key: karpenter.kwok.sh/instance-cpu, operator: In, values: [4]}
  disruption:
    consolidateAfter: 0s
    budgets: [{nodes: 0}]
---
apiVersion: karpenter.sh/v1alpha5
kind: Provisioner
metadata: {name: old}
spec:
  labels: {version: 1.20}
  taints: [{key: old, effect: NoSchedule}]
";

fn workload(name: &str, replicas: &str, cpu: &str) -> String {
    format!(
        "---
kind: Deployment
metadata: {{name: {name}}}
spec:
  replicas: {replicas}
  selector: {{matchLabels: {{tier: 1}}}}
  template:
    spec:
      nodeSelector: {{version: 1.30, gpu: no}}
      containers: [{{name: main, resources: {{requests: {{cpu: {cpu}}}}}}}]
"
    )
}

async fn plan(text: &str, flags: &str) -> Printed {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    finish(command(&format!("joiner plan --provider=kwok {flags} -f {}", file.path().display())))
        .await
}

#[tokio::test]
async fn a_file_as_people_type_it_gives_nodes_prices_and_reasons() {
    let text = [POOL, &workload("web", "7", "1"), &workload("giant", "2", "8")].concat();
    let printed = plan(&text, "-o json").await;
    let report: Value =
        serde_json::from_str(&printed.out).unwrap_or_else(|_| panic!("{printed:?}"));
    let pods: Vec<_> = items(&report, "/nodes").iter().map(|node| &node["pods"]).collect();
    assert_eq!(json!(pods), json!([3, 3, 1]));
    // Spot is 70% of 0.025 for each of four CPUs and 0.001 for each gigabyte of 8 GiB.
    let each = 0.7 * (0.1 + 0.001 * 8.589_934_592);
    assert!((report["pricePerHour"].as_f64().unwrap() - 3.0 * each).abs() < 1e-9, "{report}");
    assert_eq!(report["unplaced"][0]["workload"], "Deployment default/giant");
    assert!(
        report["unplaced"][0]["reason"]
            .to_string()
            .contains("pool default: no instance type has enough cpu")
    );

    let table = plan(&text, "").await.out;
    assert!(table.contains("Nodes: 3. Pods placed: 7."), "{table}");
    assert_eq!(plan(&format!("\u{feff}{}", text.replace('\n', "\r\n")), "").await.out, table);
}

#[tokio::test]
async fn a_bad_file_gets_its_cause_and_no_plan() {
    let web = workload("web", "1", "1");
    for (text, cause) in [
        (web.clone(), "no NodePool or Provisioner"),
        (
            POOL.replace("consolidateAfter", "after"),
            "NodePool default: in spec: disruption: missing",
        ),
        (POOL.replace("{name: old}", "{name: ''}"), "it has no name"),
        ([POOL, &web, &web].concat(), "Deployment web: it is given twice"),
        ([POOL, &workload("web", "-1", "1")].concat(), "spec.replicas"),
        ([POOL, &workload("web", "1", "1 core")].concat(), "1 core"),
        ([POOL, &workload("web", "2000000000", "1")].concat(), "at most 1000000 pods"),
    ] {
        let printed = plan(&text, "").await;
        assert!(
            !printed.is_success && printed.out.is_empty() && printed.err.contains(cause),
            "{printed:?}"
        );
    }
}
