//! One machine, from its boot to its end, and how its Node shows that.

use std::{sync::Arc, time::Duration};

use cloudprovider::{CreateRequest, Instance, InstanceState, Interruption, InterruptionKind};
use jiff::{SignedDuration, Timestamp};
use joiner_checker::{
    Fact, Object,
    keys::{HEALTHY_POOL, LASTING_TAINT, STARTUP_TAINT},
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    Cloud,
    catalogue::{MAX_PODS, cpus_of},
};
use crate::{
    api::DeleteOptions,
    kubernetes::pod::{set_condition, set_taint},
    time::{now, percent, seconds, sleep_seconds, until},
};

pub(super) const KUBELET: &str = "kubelet";
const CLOUD_CONTROLLER: &str = "cloud-controller";
const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// How long the controller manager waits for a silent kubelet.
const MONITOR_GRACE: Duration = Duration::from_secs(50);

/// What can be wrong with a machine from its start.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Defect {
    NeverBoots,
    HalfItsCpus,
    RoomForOnePod,
    /// Its Node keeps a taint that no pool declares.
    Tainted,
    KeepsStartupTaint,
    /// An agent taints its Node with `NoExecute` as soon as a pod is bound.
    ThrowsPodsOut,
    /// It comes with a notice of maintenance in 30 days.
    DueForMaintenance,
}

pub(crate) struct Machine {
    pub(crate) instance: Instance,
    pub(crate) pool: String,
    pub(super) image: u64,
    pub(super) defect: Option<Defect>,
    pub(super) visible_from: Instant,
    /// Whether its kubelet has come up and is working.
    pub(crate) is_up: bool,
    pub(super) notice: Option<Interruption>,
    /// What its kubelet registers.
    node: Value,
}

impl Cloud {
    pub(super) fn launch(self: &Arc<Self>, request: &CreateRequest) -> Instance {
        let mut state = self.state.lock();
        state.made += 1;
        let name = format!("m{:05}", state.made);
        let pool = request.claim.pool_name().unwrap_or_default().to_owned();
        let defect = self.traits.defects.get(&*pool).copied();
        let defect = defect.or_else(|| state.next_defect.take_if(|_| pool != HEALTHY_POOL));
        let instance = request.instance(format!("sim://{name}"));
        let class = request.template.class.as_ref();
        let image = class.and_then(|it| it.spec["image"].as_u64()).unwrap_or(0);
        let delay =
            if self.traits.shows_new_machines_late { seconds(0..4) } else { Duration::ZERO };
        self.journal.record(Fact::Launched {
            machine: name.clone(),
            pool: pool.clone(),
            claim_uid: request.claim.meta.uid.clone(),
            provider_id: instance.provider_id.clone(),
            image,
        });
        let machine = Machine {
            node: self.node(&name, request, defect),
            instance: instance.clone(),
            pool,
            image,
            defect,
            visible_from: Instant::now() + delay,
            is_up: false,
            notice: None,
        };
        state.machines.insert(name.clone(), machine);
        tokio::spawn(self.clone().boot(name, defect));
        instance
    }

    fn node(&self, name: &str, request: &CreateRequest, defect: Option<Defect>) -> Value {
        let cpus = cpus_of(&request.offering.instance_type);
        let capacity = json!({"cpu": cpus.to_string(), "memory": format!("{}Gi", cpus * 4), "pods": MAX_PODS.to_string()});
        let mut node = json!({
            "kind": "Node",
            "metadata": {"name": name, "labels": request.register_labels},
            "spec": {"providerID": format!("sim://{name}"), "taints": request.register_taints},
            "status": {"capacity": capacity, "allocatable": capacity},
        });
        node["metadata"]["labels"]["kubernetes.io/hostname"] = name.into();
        let allocatable = &mut node["status"]["allocatable"];
        match defect {
            Some(Defect::HalfItsCpus) => allocatable["cpu"] = (cpus / 2).to_string().into(),
            Some(Defect::RoomForOnePod) => allocatable["pods"] = "1".into(),
            _ if self.traits.overstates_sizes => {
                allocatable["cpu"] = format!("{}m", cpus * 900).into()
            }
            _ => {}
        }
        set_taint(&mut node, LASTING_TAINT, "NoSchedule", defect == Some(Defect::Tainted));
        set_taint(&mut node, UNINITIALIZED, "NoSchedule", true);
        node
    }

    async fn boot(self: Arc<Self>, name: String, defect: Option<Defect>) -> Option<()> {
        if defect == Some(Defect::DueForMaintenance) {
            let deadline = now() + SignedDuration::from_hours(30 * 24);
            self.announce(&name, InterruptionKind::Maintenance, Some(deadline));
        }
        sleep_seconds(if percent(10) { 90..240 } else { 20..70 }).await;
        (defect != Some(Defect::NeverBoots)).then_some(())?;
        self.register(&name)?;
        sleep_seconds(1..4).await;
        let untaint = |by, key| {
            self.api.store().edit(by, "nodes", &name, |it| set_taint(it, key, "NoSchedule", false))
        };
        untaint(CLOUD_CONTROLLER, UNINITIALIZED);
        sleep_seconds(2..20).await;
        self.set_up(&name, true)?;
        sleep_seconds(1..40).await;
        (defect != Some(Defect::KeepsStartupTaint)).then(|| untaint("agent", STARTUP_TAINT))
    }

    /// Has the kubelet create its Node, as it does whenever it starts and finds none.
    pub(crate) fn register(&self, name: &str) -> Option<()> {
        let mut node = self.state.lock().machines.get(name)?.node.clone();
        set_condition(&mut node, "Ready", "False", "KubeletNotReady");
        self.api.store().add(KUBELET, node).map(drop)
    }

    fn set_up(&self, name: &str, is_up: bool) -> Option<()> {
        self.state.lock().machines.get_mut(name)?.is_up = is_up;
        let status = if is_up { "True" } else { "False" };
        self.api
            .store()
            .edit(KUBELET, "nodes", name, |it| set_condition(it, "Ready", status, "Kubelet"));
        Some(())
    }

    /// Makes the Node not Ready, for ever if `length` is `None`.
    pub(crate) async fn break_down(
        self: Arc<Self>,
        name: String,
        length: Option<Duration>,
    ) -> Option<()> {
        self.set_up(&name, false)?;
        sleep(length?).await;
        self.set_up(&name, true)
    }

    /// Removes the machine. Kubernetes notices later, and the cloud controller then deletes its Node.
    pub(crate) async fn end(self: Arc<Self>, name: String, was_reclaimed: bool) -> Option<()> {
        self.state.lock().machines.remove(&name)?;
        self.journal.record(Fact::Ended { machine: name.clone(), was_reclaimed });
        sleep(MONITOR_GRACE).await;
        let silent =
            |node: &mut Value| set_condition(node, "Ready", "Unknown", "NodeStatusUnknown");
        self.api.store().edit("controller-manager", "nodes", &name, silent);
        sleep_seconds(0..5).await;
        let store = &mut *self.api.store();
        store.get("nodes", &name).filter(|it| !it.is_deleting())?;
        store.delete(CLOUD_CONTROLLER, "nodes", &name, &DeleteOptions::default());
        Some(())
    }

    pub(super) fn terminate(self: &Arc<Self>, name: &str, machine: &mut Machine) {
        machine.instance.state = InstanceState::Terminating;
        let (cloud, name) = (self.clone(), name.to_owned());
        tokio::spawn(async move {
            sleep_seconds(if cloud.traits.deletes_slowly { 60..400 } else { 2..30 }).await;
            cloud.end(name, false).await
        });
    }

    /// Lists a notice for the machine, or with `None` withdraws it.
    pub(crate) fn announce(&self, name: &str, kind: InterruptionKind, deadline: Option<Timestamp>) {
        if let Some(machine) = self.state.lock().machines.get_mut(name) {
            machine.notice =
                deadline.map(|it| Interruption::new(&machine.instance.provider_id, kind, it));
            self.journal.record(Fact::Notice { machine: name.into(), deadline });
        }
    }

    /// Announces a stop and carries it out. After maintenance the machine may come back.
    pub(crate) async fn interrupt(
        self: Arc<Self>,
        name: String,
        kind: InterruptionKind,
        notice: Duration,
    ) -> Option<()> {
        let deadline = Timestamp::from_second((now() + notice).as_second()).ok()?;
        self.announce(&name, kind, Some(deadline));
        sleep(until(deadline)?).await;
        self.state
            .lock()
            .machines
            .get(&name)?
            .notice
            .as_ref()
            .filter(|it| it.deadline == deadline)?;
        self.journal.input(format!("the cloud stops {name}"));
        if kind == InterruptionKind::Spot || percent(50) {
            return self.end(name, true).await;
        }
        self.clone().break_down(name.clone(), Some(seconds(30..110))).await;
        self.announce(&name, kind, None);
        Some(())
    }
}
