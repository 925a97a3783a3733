//! Makes the pods that a workload's controller would make.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use cloudprovider::manifests::Object;
use lifecycle_api::{CapacityBuffer, DaemonSet, Pod, storage::VolumeClaim};
use lifecycle_core::Meta;
use scheduling::PendingPod;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    admission::field,
    input::Input,
    limits::{check_length, check_names},
    owners::{Identity, identity},
    warning::warn,
};

/// A Deployment, ReplicaSet, ReplicationController, StatefulSet or Job.
#[derive(Deserialize)]
struct Workload {
    spec: WorkloadSpec,
}

#[derive(Deserialize)]
struct CronJob {
    spec: CronJobSpec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CronJobSpec {
    job_template: Workload,
    #[serde(default)]
    suspend: bool,
}

#[derive(Deserialize)]
struct WorkloadSpec {
    template: Pod,
    replicas: Option<u32>,
    parallelism: Option<u32>,
    completions: Option<u32>,
    #[serde(default)]
    suspend: bool,
}

impl WorkloadSpec {
    /// How many of its pods run at once.
    fn count(&self) -> usize {
        let wanted = self.replicas.or(self.parallelism).unwrap_or(1);
        if self.suspend { 0 } else { wanted.min(self.completions.unwrap_or(u32::MAX)) as usize }
    }
}

/// A claim that each replica has for itself. Its name has the pod's name between the two parts.
struct OwnClaim {
    name: (String, String),
    template: Option<VolumeClaim>,
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn is_finished_job(stored: &Value) -> bool {
    let has_ended = |it: &Value| it["type"] == "Complete" || it["type"] == "Failed";
    list(&stored["status"]["conditions"]).any(|it| has_ended(it) && it["status"] == "True")
}

/// Counts the bytes that hashing a value reads.
#[derive(Default)]
struct ByteCount(usize);

impl std::hash::Hasher for ByteCount {
    fn write(&mut self, bytes: &[u8]) {
        self.0 += bytes.len();
    }

    fn finish(&self) -> u64 {
        self.0 as u64
    }
}

impl Input {
    pub(crate) fn add_daemon_set(&mut self, owner: &Meta, object: &Object) -> Result<()> {
        self.limits.daemons.spend(1)?;
        let (_, mut stored): (DaemonSet, Value) = (object.decode()?, object.decode()?);
        self.admission
            .default_requests(&owner.namespace, field(field(&mut stored, "spec"), "template"));
        let mut pod = DaemonSet::deserialize(&stored)?.pod();
        self.admit(owner, &stored["spec"]["template"], &mut pod)?;
        self.problem.daemons.push(Arc::new(pod));
        Ok(())
    }

    /// Adds the DaemonSet `name` by one of its pods, unless an earlier one has.
    pub(crate) fn add_daemon_of(
        &mut self,
        meta: &Meta,
        name: String,
        object: &Object,
    ) -> Result<()> {
        if !self.daemons_of_pods.insert(identity("DaemonSet", &meta.namespace, &name)) {
            return Ok(());
        }
        self.limits.daemons.spend(1)?;
        let (mut pod, mut owner): (Pod, _) = (object.decode()?, meta.clone());
        // Its controller has pinned it to one Node.
        (owner.name, Arc::make_mut(&mut pod.spec).affinity) = (name, None);
        self.admit(&owner, &object.decode()?, &mut pod)?;
        self.problem.daemons.push(Arc::new(pod));
        Ok(())
    }

    /// Adds a Pod, or the pods of a [`Workload`] or of one run of a [`CronJob`].
    pub(crate) fn add_workload(&mut self, owner: &Meta, object: &Object) -> Result<()> {
        let (kind, stored): (_, Value) = (object.kind(), object.decode()?);
        let (pod, count, template) = if kind == "Pod" {
            let pod: Pod = object.decode()?;
            let count = usize::from(!pod.is_finished());
            (pod, count, stored.clone())
        } else if kind == "CronJob" {
            let CronJob { spec: CronJobSpec { job_template: Workload { spec }, suspend } } =
                object.decode()?;
            let count = if suspend { 0 } else { spec.count() };
            (spec.template, count, stored["spec"]["jobTemplate"]["spec"]["template"].clone())
        } else {
            let Workload { spec } = object.decode()?;
            let stated = if is_finished_job(&stored) { 0 } else { spec.count() };
            let target = identity(kind, &owner.namespace, &owner.name);
            let count = self.autoscalers.replicas(&target, stated, self.is_peak);
            self.scales.insert(target, count);
            (spec.template, count, stored["spec"]["template"].clone())
        };
        self.add_pods(kind, owner, &stored, (pod, template), |_| count)
    }

    /// Adds the pods that a CapacityBuffer keeps room for. `find` looks up an object of the files.
    pub(crate) fn add_buffer<'a>(
        &mut self,
        owner: &Meta,
        object: &Object,
        find: impl Fn(&Identity) -> Option<&'a Object>,
    ) -> Result<()> {
        let buffer: CapacityBuffer = object.decode()?;
        let (kind, name, place) = match (&buffer.spec.pod_template_ref, &buffer.spec.scalable_ref) {
            (Some(it), None) => ("PodTemplate", &it.name, "/template"),
            (None, Some(it)) => (&*it.kind, &it.name, "/spec/template"),
            _ => bail!("set one of podTemplateRef and scalableRef"),
        };
        let target = identity(kind, &owner.namespace, name);
        let stored: Option<Value> = find(&target).map(Object::decode).transpose()?;
        let Some(mut template) = stored.and_then(|it| it.pointer(place).cloned()) else {
            warn(&format!(
                "the CapacityBuffer {} refers to {kind} {name}, which the plan lacks",
                owner.name
            ));
            return Ok(());
        };
        // Volumes are made for the real pods.
        *field(field(&mut template, "spec"), "volumes") = Value::Array(Vec::new());
        let scale = self.scales.get(&target).and_then(|it| u32::try_from(*it).ok());
        let count =
            |pod: &Pod| buffer.replicas(&pod.spec.requests, scale).try_into().unwrap_or(usize::MAX);
        let pod = Pod::deserialize(&template)?;
        self.add_pods(object.kind(), owner, &Value::Null, (pod, template), count)
    }

    fn add_pods(
        &mut self,
        kind: &str,
        owner: &Meta,
        stored: &Value,
        (mut pod, mut template): (Pod, Value),
        count: impl Fn(&Pod) -> usize,
    ) -> Result<()> {
        self.admission.default_requests(&owner.namespace, &mut template);
        pod.spec = Pod::deserialize(&template)?.spec;
        self.admit(owner, &template, &mut pod)?;
        add_controller_labels(kind, &owner.name, &mut pod.meta);

        let (mut size, count) = (ByteCount::default(), count(&pod));
        std::hash::Hash::hash(&(&pod.meta.labels, &pod.spec), &mut size);
        self.limits.pods.spend(count)?;
        self.limits.constraint_bytes.spend(size.0.saturating_mul(count))?;
        let own_claims = self.own_claims(stored, &template, &mut pod)?;
        self.limits
            .mounts
            .spend((own_claims.len() + pod.volume_claims.len()).saturating_mul(count))?;

        let workload: Arc<str> = format!("{kind} {}/{}", owner.namespace, owner.name).into();
        for index in 0..count {
            let mut pod = pod.clone();
            let name =
                if kind == "Pod" { owner.name.clone() } else { format!("{}-{index}", owner.name) };
            for OwnClaim { name: (before, after), template } in &own_claims {
                let claim = format!("{before}{name}{after}");
                if self
                    .storage
                    .restricts((owner.namespace.clone(), claim.clone()), template.as_ref())
                {
                    pod.volume_claims.push(claim);
                }
            }
            (pod.meta.name, pod.meta.uid) = (name, self.workloads.len().to_string());
            self.problem.pods.push(PendingPod::new(Arc::new(pod)));
            self.workloads.push(workload.clone());
        }
        Ok(())
    }

    /// Checks `pod`, and leaves it only the metadata that a new pod of `owner` has.
    fn admit(&mut self, owner: &Meta, template: &Value, pod: &mut Pod) -> Result<()> {
        ensure!(!pod.spec.containers.is_empty(), "it has no containers; check the indentation");
        check_names(&pod.meta)?;
        self.admission.apply_runtime_class(template, pod);
        self.limits.add_resources(&pod.spec.requests)?;
        let labels = std::mem::replace(&mut pod.meta, Meta::named(&owner.name)).labels;
        (pod.meta.labels, pod.meta.namespace) = (labels, owner.namespace.clone());
        pod.node_name.clear();
        self.namespaces.entry(owner.namespace.clone()).or_default();
        Ok(())
    }

    /// The claims of a StatefulSet's templates and of ephemeral volumes, where they can restrict a
    /// pod. Leaves in `pod` the claims that all replicas share and that restrict it.
    fn own_claims(
        &mut self,
        stored: &Value,
        template: &Value,
        pod: &mut Pod,
    ) -> Result<Vec<OwnClaim>> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let mut own = Vec::new();
        for claim in list(&stored["spec"]["volumeClaimTemplates"]) {
            own.push(((text(&claim["metadata"]["name"]) + "-", String::new()), claim));
        }
        pod.volume_claims.clear();
        for volume in list(&template["spec"]["volumes"]) {
            let shared = text(&volume["persistentVolumeClaim"]["claimName"]);
            if !volume["ephemeral"].is_null() {
                let name = (String::new(), format!("-{}", text(&volume["name"])));
                own.push((name, &volume["ephemeral"]["volumeClaimTemplate"]));
            } else if self.storage.restricts((pod.meta.namespace.clone(), shared.clone()), None) {
                pod.volume_claims.push(shared);
            }
        }
        // The claims that are made here have no owner, which the solver would ask of these.
        Arc::make_mut(&mut pod.spec).ephemeral_volumes.clear();
        let mut claims = Vec::new();
        for (name, claim) in own {
            check_length("the volume name", format!("{}{}", name.0, name.1).trim_matches('-'), 63)?;
            let template = self.storage.restricting(serde_json::json!({"spec": claim["spec"]}))?;
            if template.is_some() || self.storage.has_claims() {
                claims.push(OwnClaim { name, template });
            }
        }
        Ok(claims)
    }
}

/// Adds the labels by which a pod's rules can select the pods of its own workload.
fn add_controller_labels(kind: &str, owner: &str, pod: &mut Meta) {
    let keys: &[&str] = match kind {
        "Deployment" => &["pod-template-hash"],
        "StatefulSet" => &["controller-revision-hash"],
        "Job" | "CronJob" => &["job-name", "batch.kubernetes.io/job-name"],
        _ => &[],
    };
    keys.iter().for_each(|key| pod.labels.set(key, owner));
}
