//! Binds each pending pod to the least allocated Node that suits it.
//!
//! It knows CPU, memory and pod counts, taints, node affinity, required anti-affinity, required
//! spread, the zones of volumes and nominations. It neither preempts nor follows a pod's preferences.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

use joiner_checker::{Object, thousandths};
use serde_json::{Value, json};

use super::{
    pod::{
        condition, is_active, matches_terms, request, selects, set_condition, tolerates_all,
        toleration,
    },
    volumes::affinities_of,
};
use crate::api::{ApiServer, Change, Store};

const SCHEDULER: &str = "scheduler";
const RESOURCES: [&str; 3] = ["cpu", "memory", "pods"];
const NOMINATED: &str = "/status/nominatedNodeName";
const ANTI_AFFINITY: &str =
    "/spec/affinity/podAntiAffinity/requiredDuringSchedulingIgnoredDuringExecution";

struct Host {
    node: Arc<Value>,
    pods: Vec<Arc<Value>>,
    allocatable: [u64; 3],
    requested: [u64; 3],
}

fn needs(pod: &Value) -> [u64; 3] {
    [request(pod, "cpu"), request(pod, "memory"), 1000]
}

impl Host {
    fn add(&mut self, pod: Arc<Value>) {
        self.requested.iter_mut().zip(needs(&pod)).for_each(|(sum, need)| *sum += need);
        self.pods.push(pod);
    }

    /// The share of each resource, in thousandths, that would be left beside a pod.
    fn left(&self, needs: [u64; 3]) -> Option<[u64; 3]> {
        let left = |at: usize| {
            let left = self.allocatable[at].checked_sub(self.requested[at] + needs[at])?;
            Some(left * 1000 / self.allocatable[at].max(1))
        };
        Some([left(0)?, left(1)?, left(2)?])
    }
}

pub(super) fn start(server: &ApiServer) {
    let keys = |_: &Store, change: &Change| {
        let pod = &change.object;
        let is_new = pod.host().is_empty() && condition(pod, "PodScheduled").is_null();
        let matters = !change.is("pods") || is_new || change.is_gone || !is_active(pod);
        Vec::from_iter(matters.then(String::new))
    };
    server.control(&["pods", "nodes", "persistentvolumeclaims"], keys, |store, _| schedule(store));
}

fn schedule(store: &mut Store) -> Option<Duration> {
    let mut pending = store.pods_on("");
    pending.retain(|it| is_active(it) && it.items("/spec/schedulingGates").is_empty());
    pending.first()?;
    pending.sort_by_key(|it| {
        (Reverse(it["spec"]["priority"].as_i64()), it.time("/metadata/creationTimestamp"))
    });
    let host = |node: &Arc<Value>| {
        let allocatable =
            RESOURCES.map(|it| thousandths(&node["status"]["allocatable"][it]).unwrap_or(0));
        let mut host =
            Host { node: node.clone(), pods: Vec::new(), allocatable, requested: [0; 3] };
        store
            .pods_on(node.name())
            .into_iter()
            .filter(|it| !it.is_finished())
            .for_each(|it| host.add(it));
        host
    };
    let mut hosts: Vec<_> = store.all("nodes").map(host).collect();
    let mut nominated: Vec<_> =
        pending.iter().filter(|it| !it.text(NOMINATED).is_empty()).cloned().collect();
    for pod in pending {
        nominated.retain(|it| it.uid() != pod.uid());
        match choose(store, &hosts, &nominated, &pod).map(|index| &mut hosts[index]) {
            Some(host) => {
                store.edit(SCHEDULER, "pods", pod.name(), |it| {
                    it["spec"]["nodeName"] = host.node.name().into();
                    set_condition(it, "PodScheduled", "True", "");
                });
                host.add(pod);
            }
            None if condition(&pod, "PodScheduled").is_null() => {
                store.edit(SCHEDULER, "pods", pod.name(), |it| {
                    set_condition(it, "PodScheduled", "False", "Unschedulable")
                });
            }
            None if !pod.text(NOMINATED).is_empty() => {
                store.merge(
                    SCHEDULER,
                    "pods",
                    pod.name(),
                    &json!({"status": {"nominatedNodeName": null}}),
                );
            }
            None => {}
        }
    }
    None
}

/// The pods in `nominated` keep their room against all but those of a higher priority.
fn choose(store: &Store, hosts: &[Host], nominated: &[Arc<Value>], pod: &Value) -> Option<usize> {
    let (volumes, priority) =
        (affinities_of(store, pod)?, |it: &Value| it["spec"]["priority"].as_i64().unwrap_or(0));
    let needs_on = |host: &Host| {
        let ahead = nominated
            .iter()
            .filter(|it| it.text(NOMINATED) == host.node.name() && priority(it) >= priority(pod));
        ahead
            .map(|it| needs(it))
            .fold(needs(pod), |sum, more| [0, 1, 2].map(|at| sum[at] + more[at]))
    };
    let score = |Host { node, .. }: &Host, [cpu, memory, _]: [u64; 3]| {
        let avoided = node.items("/spec/taints").iter().filter(|it| toleration(pod, it).is_none());
        (
            pod.text(NOMINATED) == node.name(),
            Reverse(avoided.count()),
            cpu + memory,
            fastrand::u16(..),
        )
    };
    let suits = |Host { node, .. }: &Host| {
        tolerates_all(pod, node.items("/spec/taints"))
            && selects(pod, node)
            && volumes.iter().all(|it| matches_terms(it, node))
            && keeps_apart(hosts, pod, node)
            && spreads(hosts, pod, node)
    };
    let fitting = hosts
        .iter()
        .enumerate()
        .filter_map(|(index, it)| Some((index, it, it.left(needs_on(it))?)));
    let best = fitting.filter(|(_, it, _)| suits(it)).max_by_key(|(_, it, left)| score(it, *left));
    best.map(|(index, ..)| index)
}

fn keeps_apart(hosts: &[Host], pod: &Value, node: &Value) -> bool {
    hosts.iter().all(|host| {
        let repels = |one: &Value, other: &Value| {
            one.items(ANTI_AFFINITY).iter().any(|term| {
                let key = term.text("/topologyKey");
                node.label(key).is_some_and(|it| host.node.label(key) == Some(it))
                    && term["labelSelector"].selects(other)
            })
        };
        host.pods.iter().all(|other| !repels(pod, other) && !repels(other, pod))
    })
}

fn spreads(hosts: &[Host], pod: &Value, node: &Value) -> bool {
    let constraints = pod.items("/spec/topologySpreadConstraints").iter();
    constraints.filter(|it| it["whenUnsatisfiable"] == "DoNotSchedule").all(|constraint| {
        let (key, mut counts) = (constraint.text("/topologyKey"), BTreeMap::new());
        let counts_in =
            |it: &&Arc<Value>| !it.is_deleting() && constraint["labelSelector"].selects(it);
        for host in hosts.iter().filter(|it| selects(pod, &it.node)) {
            if let Some(domain) = host.node.label(key) {
                *counts.entry(domain).or_insert(0) +=
                    host.pods.iter().filter(counts_in).count() as u64;
            }
        }
        let here = node.label(key).and_then(|domain| counts.get(domain));
        let skew = here.zip(counts.values().min()).map(|(here, least)| here + 1 - least);
        skew.is_some_and(|it| Some(it) <= constraint["maxSkew"].as_u64())
    })
}
