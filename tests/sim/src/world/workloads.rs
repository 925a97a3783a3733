//! Draws the workloads, and changes them.

use joiner_checker::{
    Fact, Object,
    keys::{DO_NOT_DISRUPT, HEALTHY_POOL, POOL_LABEL, ZONE},
};
use serde_json::{Value, json};

use super::{
    Ingredient::*,
    USER, World,
    pools::{DEDICATED, STATIC_POOL},
};
use crate::{
    api::DeleteOptions,
    cloud::{RUNS_FOR, STOPS_IN},
    kubernetes::names,
};

pub(super) const DAEMON_MILLICPUS: u64 = 100;
const WEEK: u64 = 7 * 24 * 3600;

pub(super) fn template(app: &str, millicpus: u64) -> Value {
    let requests = json!({"cpu": format!("{millicpus}m"), "memory": format!("{millicpus}Mi")});
    let container = json!({"name": "main", "image": "none", "resources": {"requests": requests}});
    json!({"metadata": {"labels": {"app": app}}, "spec": {"containers": [container]}})
}

pub(super) fn workload(kind: &str, name: &str, replicas: u64, template: Value) -> Value {
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template});
    json!({"kind": kind, "metadata": {"name": name}, "spec": spec})
}

impl World {
    pub(super) fn create_workloads(&mut self) {
        if self.has(DaemonSet) {
            let mut pod = template("daemon", DAEMON_MILLICPUS);
            pod["spec"]["priority"] = 1000.into();
            pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
            self.api.store().add(USER, workload("DaemonSet", "daemon", 0, pod));
        }
        for (pool, pods) in
            self.flaws.iter().map(|it| (it.pool(), it.pods())).chain([(HEALTHY_POOL, 1)])
        {
            let mut pod = template(pool, 1500);
            pod["spec"]["nodeSelector"] = json!({POOL_LABEL: pool});
            pod["spec"]["tolerations"] = json!([{"key": DEDICATED, "operator": "Exists"}]);
            self.api.store().add(USER, workload("Deployment", pool, pods, pod));
        }
        for index in 0..self.rng.u32(2..=5) {
            self.create_workload(format!("app{index}"), index == 0);
        }
    }

    fn create_workload(&mut self, name: String, is_first: bool) {
        let mut pod = self.draw_pod(&name);
        let own = json!({"matchLabels": {"app": name}});
        if self.gets(Topology) && self.percent(50) {
            let term = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": own});
            pod["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                json!([term]);
        } else if self.gets(Topology) {
            let spread = json!({"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": own});
            pod["spec"]["topologySpreadConstraints"] = json!([spread]);
        }
        if is_first && self.has(TolerantPods) {
            pod["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
            pod["spec"]["nodeSelector"] = json!({POOL_LABEL: "one"});
        }
        let is_stateful = self.gets(StatefulSets)
            && self.percent(50)
            && pod.items("/spec/topologySpreadConstraints").is_empty();
        let (kind, plural) = if is_stateful {
            ("StatefulSet", "statefulsets")
        } else {
            ("Deployment", "deployments")
        };
        let mut object = workload(kind, &name, self.rng.u64(1..8), pod);
        if is_stateful {
            let claim = json!({"storageClassName": "zonal", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
            object["spec"]["volumeClaimTemplates"] =
                json!([{"metadata": {"name": "data"}, "spec": claim}]);
        }
        self.api.store().add(USER, object);
        if self.gets(PodBudgets) {
            let (field, value) = self.pick(&[
                ("maxUnavailable", json!(1)),
                ("maxUnavailable", json!("50%")),
                ("maxUnavailable", json!(0)),
                ("minAvailable", json!(1)),
            ]);
            let spec = json!({"selector": own, field: value});
            self.api.store().add(
                USER,
                json!({"kind": "PodDisruptionBudget", "metadata": {"name": name}, "spec": spec}),
            );
        }
        self.workloads.push((plural, name));
    }

    fn draw_pod(&mut self, app: &str) -> Value {
        let mut pod = template(app, self.pick(&[100, 250, 500, 1000, 1500, 3000]));
        let pools: Vec<_> = self.files.keys().filter(|it| *it != STATIC_POOL).cloned().collect();
        if self.percent(40) {
            pod["spec"]["nodeSelector"] = json!({POOL_LABEL: self.pick(&pools)});
        }
        let grace = if self.gets(LongGrace) { WEEK } else { self.pick(&[0, 30, 30, 300]) };
        pod["spec"]["terminationGracePeriodSeconds"] = grace.into();
        pod["metadata"]["annotations"][STOPS_IN] = self.pick(&["1", "10", "200"]).into();
        if self.gets(DoNotDisrupt) && self.percent(40) {
            pod["metadata"]["annotations"][DO_NOT_DISRUPT] = "true".into();
        }
        pod
    }

    pub(super) fn scale_something(&mut self) -> String {
        let (plural, name, most) = match (self.percent(20), self.pick(&self.workloads.clone())) {
            (true, _) => ("deployments", HEALTHY_POOL.into(), 4),
            (false, (plural, name)) => (plural, name, self.pick(&[2, 6, 16])),
        };
        let replicas = self.rng.u32(..most);
        self.api.store().merge(USER, plural, &name, &json!({"spec": {"replicas": replicas}}));
        if replicas == 0 {
            self.journal.record(Fact::ScaledToZero { app: name.clone() });
        }
        format!("{name} is scaled to {replicas}")
    }

    pub(super) fn roll_out(&mut self) -> Option<String> {
        let (plural, name) =
            Some(self.pick(&self.workloads.clone())).filter(|it| it.0 == "deployments")?;
        let mut pod = template(&name, self.pick(&[250, 500, 1500]));
        pod["metadata"]["annotations"] =
            json!({"example.test/rollout": self.next_serial().to_string()});
        self.api.store().merge(USER, plural, &name, &json!({"spec": {"template": pod}}));
        Some(name)
    }

    /// Submits a pod that ends by itself, in a Job or alone.
    pub(super) fn submit(&mut self, is_job: bool) -> String {
        let name = format!("batch{}", self.next_serial());
        let mut object = self.draw_pod(&name);
        object["metadata"]["annotations"][RUNS_FOR] = self.pick(&["20", "300", "3000"]).into();
        object["kind"] = "Pod".into();
        object["spec"]["restartPolicy"] = "Never".into();
        if is_job {
            object = json!({"kind": "Job", "spec": {"template": object, "ttlSecondsAfterFinished": 600}});
        }
        object["metadata"]["name"] = name.as_str().into();
        self.api.store().add(USER, object);
        name
    }

    pub(super) fn remove_workloads(&mut self) {
        self.journal.input("the workloads are deleted");
        let store = &mut *self.api.store();
        for plural in [
            "capacitybuffers",
            "deployments",
            "statefulsets",
            "jobs",
            "poddisruptionbudgets",
            "pods",
        ] {
            for name in names(store.all(plural).filter(|it| it.controller().is_null())) {
                store.delete(USER, plural, &name, &DeleteOptions::default());
            }
        }
    }
}
