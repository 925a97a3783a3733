//! Resources as short vectors of integers.

use std::collections::BTreeSet;

use lifecycle_api::Pod;
use lifecycle_core::Resources;

use crate::{AttachLimits, Problem};

/// One amount for each of the [`Dimensions`], never negative.
pub(crate) type Amounts = Vec<i64>;

pub(crate) const CPU: usize = 0;
pub(crate) const MEMORY: usize = 1;
/// The most that a node can have of a resource. A larger request fits on no node.
pub(crate) const UNLIMITED: i64 = i64::MAX / 4;

pub(crate) fn has_volumes(pod: &Pod) -> bool {
    !pod.volume_claims.is_empty() || !pod.spec.inline_disks.is_empty()
}

/// The resources that pending pods ask for, then the CSI drivers that have an attach limit.
pub(crate) struct Dimensions<'a> {
    resources: Vec<&'a str>,
    drivers: Vec<&'a str>,
}

impl<'a> Dimensions<'a> {
    pub(crate) fn new(problem: &'a Problem) -> Self {
        let mut resources = vec!["cpu", "memory"];
        let mut others = BTreeSet::new();
        for pending in &problem.pods {
            others.extend(pending.pod.spec.requests.keys().filter(|r| !resources.contains(r)));
        }
        resources.extend(others);
        let mut drivers = BTreeSet::new();
        if problem.pods.iter().any(|pending| has_volumes(&pending.pod)) {
            let of_types = problem.pools.iter().flat_map(|supply| supply.attach_limits.values());
            let limits = problem.nodes.iter().map(|node| &node.attach_limits).chain(of_types);
            drivers.extend(limits.flat_map(AttachLimits::keys).map(String::as_str));
        }
        Self { resources, drivers: drivers.into_iter().collect() }
    }

    pub(crate) fn len(&self) -> usize {
        self.resources.len() + self.drivers.len()
    }

    pub(crate) fn has_drivers(&self) -> bool {
        !self.drivers.is_empty()
    }

    pub(crate) fn of_driver(&self, driver: &str) -> Option<usize> {
        self.drivers.binary_search(&driver).ok().map(|at| self.resources.len() + at)
    }

    pub(crate) fn name(&self, dimension: usize) -> String {
        match dimension.checked_sub(self.resources.len()) {
            Some(driver) => format!("{} attachments", self.drivers[driver]),
            None => self.resources[dimension].into(),
        }
    }

    /// `requests`, rounded as kube-scheduler rounds them, with no volumes.
    pub(crate) fn need(&self, requests: &Resources) -> Amounts {
        let amounts = self.resources.iter().enumerate().map(|(dimension, name)| {
            let amount = requests.amount(name);
            if dimension == CPU { amount.millis() } else { amount.units() }.max(0)
        });
        amounts.chain(self.drivers.iter().map(|_| 0)).collect()
    }

    pub(crate) fn usable(&self, allocatable: &Resources, limits: Option<&AttachLimits>) -> Amounts {
        let mut usable = self.need(allocatable);
        for (amount, driver) in usable[self.resources.len()..].iter_mut().zip(&self.drivers) {
            *amount = limits.and_then(|all| all.get(*driver)).map_or(UNLIMITED, |&n| n.into());
        }
        combine(&mut usable, &vec![UNLIMITED; self.len()], i64::min);
        usable
    }
}

pub(crate) fn fits<T: PartialOrd>(need: &[T], usable: &[T]) -> bool {
    need.iter().zip(usable).all(|(need, usable)| need <= usable)
}

pub(crate) fn combine<T: Copy>(into: &mut [T], other: &[T], with: impl Fn(T, T) -> T) {
    for (mine, theirs) in into.iter_mut().zip(other) {
        *mine = with(*mine, *theirs);
    }
}

pub(crate) fn add(into: &mut [i64], other: &[i64]) {
    combine(into, other, i64::saturating_add);
}

/// Stops at zero, so an overcommitted node still takes pods that do not request that resource.
pub(crate) fn subtract(from: &mut [i64], other: &[i64]) {
    combine(from, other, |mine, theirs| mine.saturating_sub(theirs).max(0));
}

/// How many times `need` fits in `usable`, as a fraction.
pub(crate) fn copies(need: impl IntoIterator<Item = f64>, usable: &[i64]) -> f64 {
    let asked = need.into_iter().zip(usable).filter(|(need, _)| *need > 0.0);
    asked.map(|(need, &usable)| usable as f64 / need).fold(UNLIMITED as f64, f64::min)
}
