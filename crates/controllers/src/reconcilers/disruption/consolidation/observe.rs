//! Reads what consolidation needs and disruption does not watch: catalogues, node groups, and the
//! further kinds of a simulation.

use std::{collections::BTreeMap, time::Duration};

use futures::future::join_all;
use jiff::Timestamp;
use lifecycle_api::{Catalogue, Key};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{super::methods::staying, Consolidator};
use crate::{
    Error, clock,
    hash::HashMap,
    rules::{
        catalogue::corrected,
        generations::{Generations, generations},
        launch_backoff::LaunchBackoff,
        stock::less_launches,
    },
    runtime::{Snapshot, report},
    simulation::{FURTHER_KINDS, Supply, fleet::FleetSimulation},
};

/// How old the prices and the unwatched kinds may be in a search.
pub(super) const MAX_AGE: Duration = Duration::from_mins(1);
/// One pool whose catalogue hangs must not hold up the others.
const CATALOGUE_WAIT: Duration = Duration::from_secs(15);
const SOLD_OUT_FOR: Duration = Duration::from_mins(30);

#[derive(Default)]
pub(super) struct Observed {
    catalogues: Mutex<HashMap<Key, Fetched>>,
    listed: Mutex<Option<Instant>>,
}

struct Fetched {
    at: Instant,
    began: Timestamp,
    generations: Generations,
    /// `None` if the provider failed.
    listed: Option<Catalogue>,
}

impl Consolidator<'_> {
    /// Asks for the catalogues that are older than `max_age`, and says whether any has changed.
    pub(super) async fn fetch_catalogues(&self, max_age: Duration) -> bool {
        let (context, cloud) = (self.disruptor.context, &self.disruptor.cloud);
        let due = context.snapshot(|at| {
            let mut known = self.observed.catalogues.lock();
            known.retain(|key, _| at.view.pool(key).is_some());
            let pools = at.our_pools().into_iter().filter(|it| it.replicas.is_none());
            let due = pools.map(|it| (it, generations(at.view, it))).filter(|(pool, now)| {
                known
                    .get(&pool.key())
                    .is_none_or(|it| it.generations != *now || it.at.elapsed() >= max_age)
            });
            let due = due.map(|(pool, generations)| {
                let class = pool.template.class.as_ref();
                (pool.key(), generations, cloud.info.launch_context(at.view, Some(pool), class))
            });
            due.collect::<Vec<_>>()
        });
        let fetches = due.into_iter().map(async |(key, generations, launch)| {
            let began = clock::now();
            let answer = timeout(CATALOGUE_WAIT, cloud.catalogue(&launch)).await.ok();
            let listed =
                answer.and_then(|it| it.map_err(|error| report("disruption", &key, &error)).ok());
            let fetched =
                Fetched { at: Instant::now(), began, generations, listed: listed.clone() };
            self.observed
                .catalogues
                .lock()
                .insert(key, fetched)
                .is_none_or(|old| old.listed != listed)
        });
        join_all(fetches).await.contains(&true)
    }

    /// Lists the kinds that this process does not watch, unless it did within `max_age`.
    pub(super) async fn list_further_kinds(&self, max_age: Duration) -> Result<(), Error> {
        let (context, began) = (self.disruptor.context, Instant::now());
        let (watched, unwatched): (Vec<_>, Vec<_>) =
            FURTHER_KINDS.into_iter().partition(|kind| context.watched.contains(kind));
        context.cluster.synced_for(&watched).await;
        if self.observed.listed.lock().is_none_or(|at| at.elapsed() >= max_age) {
            for kind in unwatched {
                context.watches.refresh(kind).await?;
            }
            *self.observed.listed.lock() = Some(began);
        }
        Ok(())
    }

    pub(super) fn supply(&self, at: Snapshot<'_>) -> Supply {
        let mut sold_out = self.changes.sold_out.lock();
        sold_out.retain(|_, since| since.elapsed() < SOLD_OUT_FOR);
        let mut supply =
            Supply { set_aside: sold_out.keys().cloned().collect(), ..Supply::default() };
        for (key, fetched) in &*self.observed.catalogues.lock() {
            let Some((pool, listed)) = at.view.pool(key).zip(fetched.listed.as_ref()) else {
                continue;
            };
            let catalogue = less_launches(at, corrected(at.view, key, listed), fetched.began);
            supply.catalogues.insert(key.clone(), catalogue);
            let backoff = LaunchBackoff::current(at.view, pool, at.now);
            if !pool.status.conditions.is_true("Ready") || backoff.holds_pool(at.now) {
                supply.excluded.insert(key.clone(), "it is not Ready, or is backing off".into());
            }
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
