//! Looks up a pod's volumes, and finds which of them count against attach limits.

use std::collections::HashMap;

use lifecycle_api::{
    Pod,
    storage::{StorageClass, Volume, VolumeClaim},
};

use crate::{
    Problem,
    amounts::{Dimensions, has_volumes},
};

/// A volume that counts against an attach limit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Attachment {
    pub(crate) claim: usize,
    pub(crate) dimension: usize,
}

/// The dimension of each disk that the pod names itself, if its driver has a limit somewhere.
pub(crate) fn inline_disks(pod: &Pod, dimensions: &Dimensions) -> impl Iterator<Item = usize> {
    pod.spec.inline_disks.iter().filter_map(|driver| dimensions.of_driver(driver))
}

#[derive(Default)]
pub(crate) struct Storage<'a> {
    claims: HashMap<(&'a str, &'a str), (usize, &'a VolumeClaim)>,
    volumes: HashMap<&'a str, &'a Volume>,
    classes: HashMap<&'a str, &'a StorageClass>,
}

impl<'a> Storage<'a> {
    pub(crate) fn new(problem: &'a Problem) -> Self {
        if !problem.pods.iter().any(|pending| has_volumes(&pending.pod)) {
            return Self::default();
        }
        let claims = problem.volume_claims.iter().enumerate();
        Self {
            claims: claims
                .map(|(at, c)| ((&*c.meta.namespace, &*c.meta.name), (at, &**c)))
                .collect(),
            volumes: problem.volumes.iter().map(|v| (&*v.meta.name, &**v)).collect(),
            classes: problem.storage_classes.iter().map(|c| (&*c.meta.name, &**c)).collect(),
        }
    }

    /// The pod's claim called `name`, with its index in the problem.
    pub(crate) fn claim(&self, pod: &Pod, name: &str) -> Option<(usize, &'a VolumeClaim)> {
        let claims: &HashMap<(&str, &str), _> = &self.claims;
        claims.get(&(&*pod.meta.namespace, name)).copied()
    }

    pub(crate) fn volume_of(&self, claim: &VolumeClaim) -> Option<&'a Volume> {
        self.volumes.get(claim.volume_name()?).copied()
    }

    pub(crate) fn class_of(&self, claim: &VolumeClaim) -> Option<&'a StorageClass> {
        self.classes.get(claim.class_name()?).copied()
    }

    /// The pod's distinct claimed volumes whose drivers have a limit somewhere.
    pub(crate) fn attachments(&self, pod: &Pod, dimensions: &Dimensions) -> Vec<Attachment> {
        if !dimensions.has_drivers() {
            return Vec::new();
        }
        let attachment = |name: &String| {
            let (at, claim) = self.claim(pod, name)?;
            let driver = match self.volume_of(claim) {
                Some(volume) => volume.driver()?,
                None => self.class_of(claim)?.driver(),
            };
            Some(Attachment { claim: at, dimension: dimensions.of_driver(driver)? })
        };
        let mut all: Vec<_> = pod.volume_claims.iter().filter_map(attachment).collect();
        all.sort_unstable();
        all.dedup();
        all
    }
}
