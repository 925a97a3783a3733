//! Reads what consolidation needs and disruption does not watch: catalogues and node groups.

use std::{collections::BTreeMap, time::Duration};

use super::{super::methods::staying, consolidator::Consolidator};
use crate::{
    Error,
    runtime::Snapshot,
    simulation::fleet::FleetSimulation,
    supply::{Purpose, Supply},
};

/// How old the prices may be in a search.
pub(super) const MAX_AGE: Duration = Duration::from_mins(1);

impl Consolidator<'_> {
    /// Asks for the catalogues that are older than `max_age`, and says whether any has changed.
    pub(super) async fn fetch_catalogues(&self, max_age: Duration) -> bool {
        let (context, cloud) = (self.disruptor.context, &self.disruptor.cloud);
        let pools = context.snapshot(|at| {
            at.our_pools()
                .into_iter()
                .filter(|it| it.replicas.is_none())
                .map(|it| it.key())
                .collect()
        });
        context.catalogues.refresh_prices(cloud, pools, max_age).await;
        let revision = context.catalogues.revision();
        std::mem::replace(&mut *self.revision.lock(), revision) != revision
    }

    pub(super) fn supply(&self, at: Snapshot<'_>) -> Supply {
        let mut supply = self.disruptor.context.catalogues.supply(at, Purpose::Saving);
        // Only provisioning creates claims, and it has not accepted such a pool.
        for pool in at.our_pools().into_iter().filter(|it| !it.status.conditions.is_true("Ready")) {
            supply.excluded.entry(pool.key()).or_insert_with(|| "it is not Ready".into());
        }
        supply
    }

    /// Leaves each node group no more candidates than it has nodes above its minimum.
    pub(super) async fn keep_group_minimums(
        &self,
        simulation: &mut FleetSimulation,
    ) -> Result<(), Error> {
        let (context, cloud) = (self.disruptor.context, &self.disruptor.cloud);
        let FleetSimulation { fleet, holds, .. } = simulation;
        let mut candidates = std::mem::take(&mut fleet.candidates);
        candidates.sort_by_key(|it| fleet.problem.nodes[it.node].pods.len());
        let mut spare = BTreeMap::new();
        for candidate in candidates {
            let name = fleet.problem.nodes[candidate.node].name.as_deref().unwrap_or_default();
            let Some(node) = context.cluster.view().node(name).cloned() else { continue };
            if let Some(group) = cloud.group_of(&node).await?.filter(|it| it.min > 0) {
                if !spare.contains_key(&group.name) {
                    let nodes = cloud.nodes_in_group(&group.name).await?;
                    let size = staying(&context.cluster.view(), &nodes);
                    spare.insert(group.name.clone(), size.saturating_sub(group.min));
                }
                let Some(left) = spare.get_mut(&group.name).filter(|left| **left > 0) else {
                    let why = format!("its node group {} needs {} nodes", group.name, group.min);
                    holds.push((candidate.node, why));
                    continue;
                };
                *left -= 1;
            }
            fleet.candidates.push(candidate);
        }
        fleet.candidates.sort_by_key(|it| it.node);
        Ok(())
    }
}
