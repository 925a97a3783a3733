//! Bounds the memory and the time that a plan can take. Each limit holds over all files together.

use std::{collections::HashSet, sync::Arc};

use anyhow::{Result, ensure};
use cloudprovider::manifests::SIZE_LIMIT;
use lifecycle_api::{Catalogue, NodeOverlay};
use lifecycle_core::{Meta, Resources, text::one_line};

pub(crate) const MAX_RESOURCES: usize = 100;
pub(crate) const MAX_TYPE_VALUES: usize = 5_000_000;

/// A sum that may not pass a limit.
pub(crate) struct Limit {
    used: usize,
    most: usize,
    unit: &'static str,
}

impl Limit {
    const fn new(most: usize, unit: &'static str) -> Self {
        Self { used: 0, most, unit }
    }

    pub(crate) fn spend(&mut self, amount: usize) -> Result<()> {
        self.used = self.used.saturating_add(amount);
        ensure!(self.used <= self.most, "a plan takes at most {} {}", self.most, self.unit);
        Ok(())
    }
}

pub(crate) struct Limits {
    pub(crate) bytes: Limit,
    /// The files and subdirectories in directories, manifests or not.
    pub(crate) entries: Limit,
    /// Known before any file is read.
    pub(crate) listed_bytes: Limit,
    pub(crate) pools: Limit,
    pub(crate) daemons: Limit,
    pub(crate) static_nodes: Limit,
    pub(crate) pods: Limit,
    pub(crate) mounts: Limit,
    /// The solver reads these fields of every replica.
    pub(crate) constraint_bytes: Limit,
    resources: (Limit, HashSet<String>),
    /// Each pool has its own copy of the catalogue.
    offerings: Limit,
    type_values: Limit,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            bytes: Limit::new(SIZE_LIMIT, "bytes of objects"),
            entries: Limit::new(100_000, "entries of directories"),
            listed_bytes: Limit::new(SIZE_LIMIT, "bytes of files in directories"),
            pools: Limit::new(1_000, "pools"),
            daemons: Limit::new(1_000, "DaemonSets"),
            static_nodes: Limit::new(1_000_000, "nodes of static pools"),
            pods: Limit::new(1_000_000, "pods"),
            mounts: Limit::new(1_000_000, "uses of volume claims"),
            constraint_bytes: Limit::new(2_000_000_000, "bytes of pods' labels and constraints"),
            resources: (Limit::new(MAX_RESOURCES, "different resources"), HashSet::new()),
            offerings: Limit::new(2_000_000, "offerings, counted for each pool"),
            type_values: Limit::new(
                MAX_TYPE_VALUES,
                "amounts and labels of instance types, counted for each pool",
            ),
        }
    }
}

impl Limits {
    /// Counts the new names in `requests`, because the solver gives each pod an amount of each.
    pub(crate) fn add_resources(&mut self, requests: &Resources) -> Result<()> {
        let (limit, seen) = &mut self.resources;
        limit.spend(requests.keys().filter(|&name| seen.insert(name.into())).count())
    }

    /// Counts one pool's catalogue.
    pub(crate) fn add_catalogue(&mut self, catalogue: &Catalogue) -> Result<()> {
        catalogue.types().iter().try_for_each(|it| {
            self.offerings.spend(it.offerings.len())?;
            self.type_values.spend(it.capacity.len() + it.labels.len())
        })
    }

    /// Each overlay is matched with each offering of the catalogues that have been counted.
    pub(crate) fn check_overlays<'a>(
        &mut self,
        overlays: impl IntoIterator<Item = &'a Arc<NodeOverlay>>,
    ) -> Result<()> {
        let mut matches = Limit::new(
            20_000_000,
            "requirements and resources of overlays, counted for each offering of each pool",
        );
        overlays.into_iter().try_for_each(|it| {
            self.add_resources(it.capacity())?;
            let size = (it.requirements().len() + it.capacity().len()).max(1);
            matches.spend(size.saturating_mul(self.offerings.used))
        })
    }

    /// Each workload is matched with each offering too.
    pub(crate) fn check_workloads(&self, count: usize) -> Result<()> {
        let mut matches =
            Limit::new(1_000_000_000, "workloads, counted for each offering of each pool");
        matches.spend(count.saturating_mul(self.offerings.used))
    }
}

pub(crate) fn check_length(what: &str, text: &str, most: usize) -> Result<()> {
    ensure!(text.len() <= most, "{what} {:?} is longer than {most} bytes", one_line(text, 40));
    Ok(())
}

/// Refuses the names that are too long for the API server.
pub(crate) fn check_names(meta: &Meta) -> Result<()> {
    check_length("the name", &meta.name, 253)?;
    check_length("the namespace", &meta.namespace, 63)?;
    meta.labels.iter().try_for_each(|(key, value)| {
        check_length("the label", key, 317).and(check_length("the label value", value, 63))
    })
}
