//! Collects the volume claims that restrict where their pods can run. The files are not the whole
//! cluster, so a claim whose volume or class they do not describe restricts nothing.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use cloudprovider::manifests::Object;
use lifecycle_api::storage::{StorageClass, Volume, VolumeClaim};
use scheduling::Problem;
use serde::Deserialize;
use serde_json::Value;

use crate::admission::field;

const DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";

/// A namespace and a name.
type Path = (String, String);

#[derive(Default)]
pub(crate) struct Storage {
    classes: HashMap<String, Arc<StorageClass>>,
    default_class: Option<String>,
    volumes: HashMap<String, Arc<Volume>>,
    /// The volume whose `claimRef` names each claim.
    reserved: HashMap<Path, String>,
    /// `None` for a claim that restricts nothing.
    claims: HashMap<Path, Option<Arc<VolumeClaim>>>,
}

impl Storage {
    pub(crate) fn add_class(&mut self, object: &Object) -> Result<()> {
        let (class, mut stored): (StorageClass, Value) = (object.decode()?, object.decode()?);
        if class.meta.annotations.is_true(DEFAULT_CLASS) {
            self.default_class = Some(class.meta.name.clone());
        }
        // No volume has been made yet, so one of an `Immediate` class can be in any allowed zone too.
        *field(&mut stored, "volumeBindingMode") = "WaitForFirstConsumer".into();
        self.classes.insert(class.meta.name, serde_json::from_value(stored)?);
        Ok(())
    }

    pub(crate) fn add_volume(&mut self, object: &Object) -> Result<()> {
        let (volume, stored): (Arc<Volume>, Value) = (object.decode()?, object.decode()?);
        let part = |key| stored["spec"]["claimRef"][key].as_str().map(String::from);
        if let Some(claim) = part("namespace").zip(part("name")) {
            self.reserved.insert(claim, object.name().into());
        }
        self.volumes.insert(object.name().into(), volume);
        Ok(())
    }

    /// The classes and the volumes must have been added.
    pub(crate) fn add_claim(&mut self, namespace: &str, object: &Object) -> Result<()> {
        let (_, mut stored): (VolumeClaim, Value) = (object.decode()?, object.decode()?);
        let path = (namespace.to_owned(), object.name().to_owned());
        if let Some(volume) = self.reserved.get(&path) {
            *field(field(&mut stored, "spec"), "volumeName") = volume.as_str().into();
        }
        let claim = self.restricting(stored)?.map(|claim| named(claim, &path));
        self.claims.insert(path, claim);
        Ok(())
    }

    /// Reads a claim or a claim's template, if it restricts its pods.
    pub(crate) fn restricting(&self, mut stored: Value) -> Result<Option<VolumeClaim>> {
        let class = field(field(&mut stored, "spec"), "storageClassName");
        if class.is_null() {
            *class = self.default_class.as_deref().unwrap_or_default().into();
        }
        let mut claim = VolumeClaim::deserialize(stored)?;
        claim.assume_bound();
        claim.meta.annotations.remove("volume.kubernetes.io/selected-node");
        let is_described = match claim.volume_name() {
            Some(volume) => self.volumes.contains_key(volume),
            None => claim.class_name().is_some_and(|class| self.classes.contains_key(class)),
        };
        Ok(is_described.then_some(claim))
    }

    pub(crate) fn has_claims(&self) -> bool {
        !self.claims.is_empty()
    }

    /// Whether a claim restricts its pods. If it does not exist, it is made from `template`.
    pub(crate) fn restricts(&mut self, path: Path, template: Option<&VolumeClaim>) -> bool {
        if let Some(claim) = self.claims.get(&path) {
            return claim.is_some();
        }
        let Some(template) = template else { return false };
        self.claims.insert(path.clone(), Some(named(template.clone(), &path)));
        true
    }

    pub(crate) fn add_to(self, problem: &mut Problem) {
        problem.storage_classes.extend(self.classes.into_values());
        problem.volumes.extend(self.volumes.into_values());
        problem.volume_claims.extend(self.claims.into_values().flatten());
        // The same files must give the same plan.
        problem.volume_claims.sort_by(|a, b| {
            (&a.meta.namespace, &a.meta.name).cmp(&(&b.meta.namespace, &b.meta.name))
        });
    }
}

fn named(mut claim: VolumeClaim, path: &Path) -> Arc<VolumeClaim> {
    (claim.meta.namespace, claim.meta.name) = path.clone();
    Arc::new(claim)
}
