//! How long a solve takes over 400 instance types.

use std::{sync::Arc, time::Duration};

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use lifecycle_core::names;
use scheduling::{ExistingNode, PendingPod, PoolSupply, Problem};
use serde_json::{from_value, json};

#[path = "../src/tests/fixtures.rs"]
mod fixtures;

fn mixed(count: usize) -> Problem {
    fixtures::problem(fixtures::linear(1..=100), fixtures::mixed_pods(count))
}

/// No two pods alike, so that grouping them gains nothing.
fn distinct_sizes(count: usize) -> Problem {
    let mut rng = fastrand::Rng::with_seed(7);
    let pods = (0..count).map(|_| {
        let (cpu, memory) = (rng.u32(50..2000), rng.u32(50..6000));
        let requests = json!({"cpu": format!("{cpu}m"), "memory": format!("{memory}Mi")});
        fixtures::pod(json!({}), requests, json!({}))
    });
    fixtures::problem(fixtures::linear(1..=100), pods.collect())
}

/// The mix beside 5,000 nodes that hold 50,000 pods.
fn beside_a_cluster(count: usize) -> Problem {
    let mut problem = mixed(count);
    for (at, pods) in fixtures::mixed_pods(50_000).chunks(10).enumerate() {
        let labels = [(names::ZONE, fixtures::ZONES[at % 3])].into_iter().collect();
        let mut node = ExistingNode::new(format!("node-{at}"), labels, fixtures::capacity(8, 32));
        node.pods = pods.iter().cloned().map(Arc::new).collect();
        problem.nodes.push(node);
    }
    problem
}

/// Each pod has an unbound claim, and there are as many volumes to choose from.
fn unbound_volumes(count: usize) -> Problem {
    let pods = (0..count).map(|at| {
        let mut pod = fixtures::pod(json!({}), json!({"cpu": 1}), json!({}));
        pod.volume_claims.push(at.to_string());
        pod
    });
    let mut problem = fixtures::problem(fixtures::linear(1..=100), pods.collect());
    let class = json!({
        "metadata": {"name": "local"}, "provisioner": "kubernetes.io/no-provisioner",
        "volumeBindingMode": "WaitForFirstConsumer",
    });
    problem.storage_classes.extend(from_value(class));
    for name in (0..count).map(|at| at.to_string()) {
        let size = json!({"storage": "2Gi"});
        let spec = json!({"storageClassName": "local", "resources": {"requests": size}});
        let metadata = json!({"name": name, "namespace": "default"});
        problem.volume_claims.extend(from_value(json!({"metadata": metadata, "spec": spec})));
        let spec = json!({"storageClassName": "local", "capacity": size});
        problem.volumes.extend(from_value(json!({"metadata": {"name": name}, "spec": spec})));
    }
    assert_eq!(scheduling::solve(&problem).unplaced.len(), 0);
    problem
}

fn measure(criterion: &mut Criterion, name: &str, counts: &[usize], make: fn(usize) -> Problem) {
    let mut group = criterion.benchmark_group(name);
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    group.warm_up_time(Duration::from_millis(300)).measurement_time(Duration::from_secs(2));
    for &count in counts {
        group.throughput(Throughput::Elements(count as u64));
        group.bench_with_input(BenchmarkId::from_parameter(count), &make(count), |run, problem| {
            run.iter(|| scheduling::solve(problem));
        });
    }
    group.finish();
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    measure(&mut criterion, "mixed", &[1_000, 10_000, 100_000], mixed);
    measure(&mut criterion, "distinct_sizes", &[1_000, 10_000, 100_000], distinct_sizes);
    measure(&mut criterion, "beside_a_cluster", &[1, 10_000], beside_a_cluster);
    measure(&mut criterion, "unbound_volumes", &[1_000, 10_000], unbound_volumes);
    criterion.final_summary();
}
