//! Bounds the memory and the time that a plan can take. Each limit holds over all files together.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use cloudprovider::manifests::SIZE_LIMIT;
use lifecycle_core::{Meta, Resources, text::one_line};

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
            resources: (Limit::new(100, "different resources"), HashSet::new()),
        }
    }
}

impl Limits {
    /// Counts the new names in `requests`, because the solver gives each pod an amount of each.
    pub(crate) fn add_resources(&mut self, requests: &Resources) -> Result<()> {
        let (limit, seen) = &mut self.resources;
        limit.spend(requests.keys().filter(|&name| seen.insert(name.into())).count())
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
