//! Keeps launches that run side by side within a deployment's maximum size.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use crate::objects::Machine;

/// Longer than a request may take and a silent watch may then go unnoticed.
const HELD_FOR: Duration = Duration::from_mins(2);

/// The Machines that this process has asked for lately, which the watch may not show yet.
#[derive(Default)]
pub(crate) struct Places {
    /// Each Machine's deployment, and when it was asked for.
    taken: BTreeMap<String, (String, Instant)>,
}

impl Places {
    /// Takes one of the `limit` places of `deployment` for the Machine `name`, if one is left
    /// beside those that the `watched` Machines have.
    pub(crate) fn take<'a>(
        &mut self,
        (deployment, limit): (&str, u32),
        name: &str,
        watched: impl IntoIterator<Item = &'a Machine>,
        now: Instant,
    ) -> bool {
        self.taken.retain(|_, (_, at)| now.duration_since(*at) < HELD_FOR);
        let asked = self.taken.iter().filter(|(_, (of, _))| of == deployment);
        let mut all: BTreeSet<&str> = asked.map(|(name, _)| name.as_str()).collect();
        for machine in watched {
            all.insert(&machine.meta.name);
        }
        // Another call for the same claim may have taken the last place.
        let has_place = all.contains(name) || all.len() < limit as usize;
        if has_place {
            self.taken.insert(name.into(), (deployment.into(), now));
        }
        has_place
    }

    /// Once the watch shows a Machine going, it alone says when that place is free.
    pub(crate) fn note(&mut self, machine: &Machine) {
        if machine.meta.is_deleting() {
            self.taken.remove(&machine.meta.name);
        }
    }
}
