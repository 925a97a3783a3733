//! One machine, and how it looks to Joiner and to Kubernetes.

use std::time::Instant;

use joiner_checker::{
    Object,
    keys::{HEALTHY_POOL, INSTANCE_TYPE, ZONE},
};
use serde_json::{Value, json};

use super::CLUSTER_ID;
use crate::soak::terms::{DISK, cpus_of};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Boot {
    /// It has no provider ID until create is called again.
    Unfinished,
    At(Instant),
    Never,
    /// Its kubelet is registering the Node.
    UnderWay,
    Done,
}

pub(super) struct Machine {
    /// Also the name of its Node.
    pub(super) name: String,
    pub(super) provider_id: String,
    /// The input of the create call, with the offering that the machine really got.
    pub(super) request: Value,
    pub(super) visible_from: Instant,
    pub(super) boot: Boot,
    pub(super) boots_ready: bool,
    pub(super) has_reused_id: bool,
    /// A create call for its claim resumes it, however often that comes.
    pub(super) is_resumable: bool,
    /// The share of its CPUs that its Node reports as allocatable.
    pub(super) allocatable_percent: u64,
    pub(super) extra_taint: Option<&'static str>,
    pub(super) has_slow_disk: bool,
    /// Set once it is terminating.
    pub(super) ends_at: Option<Instant>,
}

impl Machine {
    pub(super) fn new(name: String, request: Value) -> Self {
        Self {
            provider_id: format!("soak://{name}"),
            name,
            request,
            visible_from: Instant::now(),
            boot: Boot::Never,
            boots_ready: true,
            has_reused_id: false,
            is_resumable: false,
            allocatable_percent: 100,
            extra_taint: None,
            has_slow_disk: false,
            ends_at: None,
        }
    }

    /// Others' machines in the same account: another cluster's, and one that Joiner did not make.
    pub(super) fn foreign() -> [Self; 2] {
        [("neighbour", Some("other")), ("heirloom", None)].map(|(name, owner)| {
            let request = json!({
                "clusterID": owner, "claimUID": owner,
                "instanceType": "small", "zone": "a", "capacityType": "on-demand",
            });
            Self::new(name.into(), request)
        })
    }

    pub(super) fn is_ours(&self) -> bool {
        self.request["clusterID"] == CLUSTER_ID
    }

    pub(super) fn pool(&self) -> &str {
        self.request.text("/pool")
    }

    /// Whether it always boots, is as listed, and is never reclaimed.
    pub(super) fn is_reliable(&self) -> bool {
        self.pool() == HEALTHY_POOL
    }

    pub(super) fn is_visible(&self) -> bool {
        self.visible_from <= Instant::now()
    }

    pub(super) fn instance(&self) -> Value {
        let is_unfinished = self.boot == Boot::Unfinished;
        let state = match (is_unfinished, self.ends_at) {
            (true, _) => "creating",
            (false, None) => "running",
            (false, Some(_)) => "terminating",
        };
        let id = (!is_unfinished).then_some(&self.provider_id);
        let mut instance = json!({"providerID": id, "state": state});
        for key in ["clusterID", "claimUID", "instanceType", "zone", "capacityType"] {
            instance[key] = self.request[key].clone();
        }
        instance
    }

    /// What its kubelet registers. It has no address.
    pub(super) fn node(&self) -> Value {
        let cpus = cpus_of(self.request.text("/instanceType")).unwrap_or_default();
        let mut allocatable = capacity(cpus);
        allocatable["cpu"] = format!("{}m", cpus * 10 * self.allocatable_percent).into();
        let mut labels = self.request["registerLabels"].clone();
        labels["kubernetes.io/hostname"] = self.name.as_str().into();
        labels[INSTANCE_TYPE] = self.request["instanceType"].clone();
        labels[ZONE] = self.request["zone"].clone();
        if self.has_slow_disk {
            labels[DISK] = "slow".into();
        }
        let mut taints = self.request.items("/registerTaints").to_vec();
        let extra = self.extra_taint.filter(|key| taints.iter().all(|it| it["key"] != *key));
        taints.extend(extra.map(|key| json!({"key": key, "effect": "NoSchedule"})));
        let ready = if self.boots_ready { "True" } else { "False" };
        json!({
            "metadata": {"name": self.name, "labels": labels, "annotations": {"kwok.x-k8s.io/node": "fake"}},
            "spec": {"providerID": self.provider_id, "taints": taints},
            "status": {"capacity": capacity(cpus), "allocatable": allocatable, "conditions": [{"type": "Ready", "status": ready}]},
        })
    }
}

pub(super) fn capacity(cpus: u64) -> Value {
    json!({"cpu": cpus.to_string(), "memory": format!("{cpus}Gi"), "pods": "16"})
}
