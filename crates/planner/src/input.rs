//! Reads pools and workloads from files.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use cloudprovider::manifests::Object;
use lifecycle_api::{ClassKind, Namespace, NodeClass, Pool};
use lifecycle_core::Meta;
use scheduling::Problem;
use serde::Deserialize;

use crate::{
    admission::Admission,
    autoscalers::Autoscalers,
    files::{Files, place},
    limits::{Limits, check_names},
    owners::{Counted, Identity, WORKLOADS, counted, identity},
    pools::{Manifest, PoolWarnings, is_pool},
    skipped::Skipped,
    storage::Storage,
};

#[derive(Default)]
pub(crate) struct Input {
    pub(crate) pools: Vec<Arc<Pool>>,
    pub(crate) classes: Vec<Arc<NodeClass>>,
    /// The solver's input, without its pools and nodes.
    pub(crate) problem: Problem,
    /// What each pod came from, such as `Deployment default/web`.
    pub(crate) workloads: Vec<Arc<str>>,
    pub(crate) limits: Limits,
    pub(crate) admission: Admission,
    pub(crate) storage: Storage,
    pub(crate) namespaces: BTreeMap<String, Namespace>,
    pub(crate) autoscalers: Autoscalers,
    pub(crate) is_peak: bool,
    /// The replicas of each workload.
    pub(crate) scales: HashMap<Identity, usize>,
    /// Every object of the files.
    given: HashSet<Identity>,
    /// The DaemonSets that only their pods show.
    pub(crate) daemons_of_pods: HashSet<Identity>,
    skipped: Skipped,
}

/// The object's metadata, with the namespace that kubectl would give it.
fn metadata(object: &Object) -> Result<Meta> {
    #[derive(Deserialize)]
    struct Any {
        #[serde(default)]
        metadata: Meta,
    }
    let Any { mut metadata } = object.decode()?;
    if metadata.namespace.is_empty() {
        metadata.namespace = "default".into();
    }
    check_names(&metadata)?;
    Ok(metadata)
}

impl Input {
    /// With a `class`, pools of any other kind of node class are skipped.
    pub(crate) fn new(
        Files { mut objects, limits }: Files,
        class: Option<&ClassKind>,
        is_peak: bool,
        warnings: &PoolWarnings,
    ) -> Result<Self> {
        let mut input = Self { limits, is_peak, ..Self::default() };
        // An object is added after those that give it defaults, in whatever order the files are.
        objects.sort_by_key(|(_, object)| match object.kind() {
            "LimitRange" | "RuntimeClass" | "StorageClass" | "PersistentVolume" => 0,
            "PersistentVolumeClaim" | "HorizontalPodAutoscaler" => 1,
            "CapacityBuffer" => 3,
            _ => 2,
        });
        let (mut metas, mut repeated) = (Vec::new(), HashSet::new());
        for (file, object) in &objects {
            let meta = metadata(object).with_context(|| place(file, object))?;
            let is_first = input.given.insert(identity(object.kind(), &meta.namespace, &meta.name));
            repeated.extend((!is_first && !object.name().is_empty()).then_some(metas.len()));
            metas.push(meta);
        }
        let named = objects
            .iter()
            .zip(&metas)
            .map(|((_, it), meta)| (identity(it.kind(), &meta.namespace, &meta.name), it));
        let has_buffers = objects.last().is_some_and(|(_, it)| it.kind() == "CapacityBuffer");
        let named: HashMap<_, _> = named.take_while(|_| has_buffers).collect();
        for (index, ((file, object), meta)) in objects.iter().zip(&metas).enumerate() {
            let mut add = || {
                match object.kind() {
                    "CapacityBuffer" => {
                        return input.add_buffer(meta, object, |it| named.get(it).copied());
                    }
                    "PodTemplate" if has_buffers => return Ok(()),
                    _ => {}
                }
                // Kinds of different API groups may share a name, so only those that are read count.
                if input.add(object, meta, class, warnings)? {
                    ensure!(!repeated.contains(&index), "it is given twice");
                    return Ok(());
                }
                input.skipped.add(object)
            };
            add().with_context(|| place(file, object))?;
        }
        input.skipped.report();
        input.autoscalers.report_unused();
        std::mem::take(&mut input.storage).add_to(&mut input.problem);
        for (name, mut namespace) in std::mem::take(&mut input.namespaces) {
            namespace.meta.labels.set("kubernetes.io/metadata.name", name.as_str());
            namespace.meta.name = name;
            input.problem.namespaces.push(Arc::new(namespace));
        }
        Ok(input)
    }

    /// Returns whether the plan reads objects of this kind.
    fn add(
        &mut self,
        object: &Object,
        meta: &Meta,
        class: Option<&ClassKind>,
        warnings: &PoolWarnings,
    ) -> Result<bool> {
        let (kind, name) = (object.kind(), object.name());
        match kind {
            "" => bail!("an object has no kind"),
            _ if is_pool(object) => {
                self.add_pool(Manifest::read(object, warnings)?.into_pool()?, class, warnings)?;
            }
            "HorizontalPodAutoscaler" => self.autoscalers.add(&meta.namespace, object)?,
            "CronJob" if !self.is_peak => self.skipped.cron_jobs.push(name.into()),
            "DaemonSet" => self.add_daemon_set(meta, object)?,
            "PersistentVolumeClaim" => self.storage.add_claim(&meta.namespace, object)?,
            "PersistentVolume" => self.storage.add_volume(object)?,
            "StorageClass" => self.storage.add_class(object)?,
            "LimitRange" => {
                self.admission.add_limit_range(&meta.namespace, object, &mut self.limits)?;
            }
            "RuntimeClass" => self.admission.add_runtime_class(object)?,
            "Namespace" => drop(self.namespaces.insert(name.into(), object.decode()?)),
            _ if class.is_some_and(|it| it.kind == kind) => self.classes.push(object.decode()?),
            _ if class.is_none() && kind.ends_with("NodeClass") => {}
            _ if kind == "Pod" || WORKLOADS.contains(&kind) => match counted(meta, &self.given) {
                Counted::Not => {}
                Counted::AsDaemonSet(set) if kind == "Pod" => {
                    self.add_daemon_of(meta, set, object)?
                }
                _ => self.add_workload(meta, object)?,
            },
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn add_pool(
        &mut self,
        pool: Pool,
        class: Option<&ClassKind>,
        warnings: &PoolWarnings,
    ) -> Result<()> {
        ensure!(!pool.meta.name.is_empty(), "it has no name");
        pool.validate()?;
        self.limits.pools.spend(1)?;
        let named = pool.template.class.as_ref().map(|it| &it.kind.kind);
        match named.zip(class).filter(|(kind, class)| !kind.is_empty() && **kind != class.kind) {
            Some((other, class)) => warnings.add(
                &pool.meta.name,
                &format!("it is skipped, since its class is a {other} and not a {}", class.kind),
            ),
            None => self.pools.push(Arc::new(pool)),
        }
        Ok(())
    }
}
