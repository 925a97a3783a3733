//! What an edit of some pools would do to a running cluster.

mod cause;
mod due;
mod replacements;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use cluster_state::{Cluster, Kind, Object, Timeouts, Watches};
use lifecycle_api::{ApiVersion, Catalogue, Claim, DisruptionReason, Key, Node, Pool, Stage};
use lifecycle_core::text::one_line;
use serde::Serialize;

pub use self::due::{Hold, Replaced};
use self::{due::Due, replacements::Outcome};
use super::{
    ClusterCopy, disruption,
    savings::{Launch, Size, price_of},
};
use crate::{
    Error, Settings, clock,
    hash::{HashMap, HashSet},
    reconcilers::{
        disruption::preview::{Verdict, verdict},
        provisioning::static_pools::resizes,
    },
    rules::{blockers, budget::BudgetUsage, limits, pods_of},
    runtime::{Discovery, Scope, Snapshot},
    supply::{Supply, corrections::Corrected},
};

/// A cluster, with a catalogue for each of its pools.
pub struct Fleet<'a> {
    /// Its objects.
    pub copy: &'a ClusterCopy,
    /// What each pool's provider lists.
    pub catalogues: HashMap<Key, Catalogue>,
}

/// A cluster before and after some pools are applied.
pub struct Edit<'a> {
    /// The cluster as it is.
    pub before: Fleet<'a>,
    /// The cluster with those pools.
    pub after: Fleet<'a>,
    /// The cluster's claims.
    pub claims: &'a [Arc<Claim>],
    /// The pools that are applied.
    pub pools: &'a [Key],
}

/// It serializes as `joiner plan -o json` prints it under `edit`.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EditPreview {
    /// The pools that are applied.
    pub pools: Vec<EditedPool>,
    /// The nodes that would be replaced or removed, by pool and name.
    pub nodes: Vec<Replaced>,
    /// The nodes that would be launched.
    pub launch: Vec<Launch>,
    /// The fleet as it is.
    pub before: Size,
    /// The fleet once every node has gone whose pods have somewhere to go.
    pub after: Size,
    /// How many pods of those nodes fit nowhere, whatever the limits.
    pub unplaced_pods: usize,
}

/// A pool that is applied.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EditedPool {
    /// Its name.
    pub name: String,
    /// Whether the cluster lacks it.
    pub new: bool,
    /// Whether it is new or differs from the cluster's.
    pub changed: bool,
    /// How many nodes its budgets let go at once now; `None` if no budget would matter.
    pub at_once: Option<usize>,
    /// How many of its nodes are to be replaced even without the edit.
    pub already_due: usize,
}

impl Fleet<'_> {
    fn load(&self, claims: &[Arc<Claim>]) -> (Cluster, Supply) {
        let cluster = self.copy.cache();
        claims.iter().for_each(|claim| cluster.observe(Object::Claim(claim.clone())));
        let real = |(key, listed): (&Key, _)| {
            let view = cluster.view();
            let real = view.pool(key).map(|pool| Corrected::new(&view, pool, listed).real);
            (key.clone(), real.unwrap_or_else(|| Catalogue::clone(listed)))
        };
        let mut supply =
            Supply { catalogues: self.catalogues.iter().map(real).collect(), ..Supply::default() };
        for pool in self.copy.pools().iter().filter(|pool| pool.validate().is_err()) {
            supply.excluded.insert(pool.key(), "it is invalid".into());
        }
        super::savings::exclude_undefined(&mut supply, self.copy);
        (cluster, supply)
    }
}

impl Edit<'_> {
    /// Lists the claims. `None`, with a warning, if the user may not.
    pub async fn read_claims(client: kube::Client) -> Result<Option<Vec<Arc<Claim>>>, Error> {
        let (cluster, timeouts) = (Cluster::new([]), Timeouts::default());
        let watches = Watches::new(client.clone(), cluster.clone(), timeouts, None);
        for &version in ApiVersion::ALL {
            let installed = Discovery::new(&client, timeouts.request).kinds(version).await?;
            for kind in installed.into_iter().filter(|kind| matches!(kind, Kind::Claim(_))) {
                match watches.refresh(kind).await {
                    Err(error) if error.code() == Some(403) => {
                        tracing::warn!("cannot show what the edit would replace: {error}");
                        return Ok(None);
                    }
                    outcome => outcome?,
                }
            }
        }
        Ok(Some(cluster.view().claims().cloned().collect()))
    }

    /// Without `has_prices`, the catalogues' prices only stand for sizes and are not reported.
    pub fn preview(&self, has_prices: bool, settings: &Settings) -> EditPreview {
        let ((old, old_supply), (new, supply)) =
            (self.before.load(self.claims), self.after.load(self.claims));
        let (old, new, scope) = (old.view(), new.view(), &Scope::default());
        let before = Snapshot { view: &old, settings, scope, now: clock::now() };
        preview(
            before,
            &old_supply,
            Snapshot { view: &new, ..before },
            &supply,
            self.pools,
            has_prices,
        )
    }
}

fn preview(
    before: Snapshot<'_>,
    old_supply: &Supply,
    at: Snapshot<'_>,
    supply: &Supply,
    applied: &[Key],
    has_prices: bool,
) -> EditPreview {
    let (mut pools, mut due, mut growth) = (Vec::new(), Vec::new(), Vec::new());
    let resizes = resizes(at);
    for pool in at.our_pools().into_iter().filter(|pool| applied.contains(&pool.key())) {
        let changed = before.view.pool(&pool.key()) != Some(pool);
        let resize = resizes.iter().find(|it| changed && it.pool.key() == pool.key());
        growth.extend(resize.map(|it| (pool, it.missing)));
        let surplus = resize.map_or(&[][..], |it| &it.surplus);
        let (found, already_due) = find(before, at, pool, surplus);
        let usage = BudgetUsage::of(at.view, pool, at.now);
        let reason = found.iter().find_map(|it| it.reason).filter(|_| changed);
        let at_once = reason.and_then(|reason| usage.allowance(pool, reason, at.now).ok());
        let at_once = at_once.filter(|it| *it < usize::MAX);
        let (name, new) = (pool.meta.name.clone(), before.view.pool(&pool.key()).is_none());
        pools.push(EditedPool { name, new, changed, at_once, already_due });
        for mut it in found.into_iter().filter(|_| changed) {
            it.row.holds = holds(at, &usage, &it);
            due.push(it);
        }
    }
    let Outcome { mut stuck, launched, unplaced_pods } =
        replacements::plan(at, supply, &due, &growth);
    for hold in stuck.values_mut().filter(|it| !has_prices && it.reason == "PodsDoNotFit") {
        hold.message += " (of the instance types that the Nodes have)";
    }
    let none = Size { price_per_hour: has_prices.then_some(0.0), ..Size::default() };
    let (mut today, mut after) = (none.clone(), none);
    let goes = due.iter().enumerate().filter(|(index, _)| !stuck.contains_key(index));
    let goes: HashSet<_> = goes.map(|(_, it)| &it.row.node).collect();
    let mut nodes: Vec<_> = before.view.all::<Node>().collect();
    // The order of a sum decides its last digits.
    nodes.sort_by_key(|node| &node.meta.name);
    for node in nodes {
        let price = price_of(before.view, old_supply, node).unwrap_or(0.0);
        today.add(&node.allocatable, price);
        if !goes.contains(&node.meta.name) {
            after.add(&node.allocatable, price);
        }
    }
    launched.iter().for_each(|new| after.add(&new.allocatable, new.price));
    let row = |(index, mut it): (usize, Due<'_>)| {
        it.row.holds.extend(stuck.remove(&index));
        it.row
    };
    let nodes = due.into_iter().enumerate().map(row).collect();
    let launch = launched.into_iter().map(|it| it.launch).collect();
    EditPreview { pools, nodes, launch, before: today, after, unplaced_pods }
}

/// The pool's claims that would go, and how many would go without the edit too.
fn find<'a>(
    before: Snapshot<'_>,
    at: Snapshot<'_>,
    pool: &'a Arc<Pool>,
    surplus: &[Arc<Claim>],
) -> (Vec<Due<'a>>, usize) {
    let (mut found, mut already_due) = (Vec::new(), 0);
    let surplus: HashSet<_> = surplus.iter().map(|it| it.key()).collect();
    let old = before.view.pool(&pool.key()).unwrap_or(pool);
    let judge = |stored| {
        // The first verdict also brings a hash of another algorithm up to date.
        let earlier = verdict(before, Arc::as_ref(stored));
        (stored, verdict(at, &earlier.claim), earlier)
    };
    let all: Vec<_> =
        at.view.claims_in(&pool.key()).filter(|it| !it.is_leaving()).map(judge).collect();
    let over = all.iter().filter(|(_, it, _)| it.is_over_limit).map(|(_, it, _)| &it.claim);
    let over = beyond_limits(at, pool, over.collect());
    for (stored, Verdict { claim, reason, drift, .. }, earlier) in all {
        already_due += usize::from(earlier.reason.is_some());
        let node = at.view.nodes_of(stored).next();
        let (reason, word, message) = match reason {
            _ if surplus.contains(&claim.key()) => {
                (None, "Surplus".into(), "it is beyond the pool's replicas".into())
            }
            _ if over.contains(&claim.key()) => {
                let message = "it is beyond the pool's limits".into();
                (Some(DisruptionReason::OverLimit), "OverLimit".into(), message)
            }
            None => continue,
            Some(reason) => {
                let drift = drift.filter(|_| reason == DisruptionReason::Drifted);
                let word = drift.unwrap_or_else(|| format!("{reason:?}"));
                let message = match earlier.reason {
                    Some(reason) => format!("it is {reason:?} already"),
                    None => cause::describe(&word, &claim, node.map(|it| &**it), old, pool),
                };
                (Some(reason), word, message)
            }
        };
        let row = Replaced {
            node: node.map_or(&claim.meta.name, |it| &it.meta.name).clone(),
            claim: claim.meta.name.clone(),
            pool: pool.meta.name.clone(),
            pods: count_pods(at, stored),
            reason: word,
            message: one_line(&message, 1000),
            holds: Vec::new(),
        };
        found.push(Due { claim, pool, reason, row });
    }
    found.sort_by(|a, b| a.row.node.cmp(&b.row.node));
    (found, already_due)
}

fn count_pods(at: Snapshot<'_>, claim: &Claim) -> usize {
    pods_of(at.view, claim).filter(|pod| pod.is_reschedulable()).count()
}

/// Those of `claims` that disruption would remove: free nodes first, and those with the fewest pods.
fn beyond_limits(at: Snapshot<'_>, pool: &Pool, mut claims: Vec<&Claim>) -> HashSet<Key> {
    claims.sort_by_cached_key(|claim| {
        let blocker =
            |it: &Arc<Node>| blockers::any(at.view, claim, it, DisruptionReason::OverLimit, at.now);
        let is_held = at.view.nodes_of(claim).next().is_none_or(|node| blocker(node).is_some());
        (is_held, count_pods(at, claim), claim.key())
    });
    let mut going = HashSet::default();
    for claim in claims {
        if limits::is_surplus(at.view, pool, claim, |it| going.contains(&it.key())) {
            going.insert(claim.key());
        }
    }
    going
}

/// What would keep the claim from being chosen.
fn holds(
    at: Snapshot<'_>,
    usage: &BudgetUsage,
    Due { claim, pool, reason, .. }: &Due<'_>,
) -> Vec<Hold> {
    let Some(reason) = *reason else { return Vec::new() };
    let node = at.view.nodes_of(claim).next().filter(|_| claim.has_reached(Stage::Initialized));
    let Some(node) = node else { return vec![Hold::new("NotInitialized", "it is still starting")] };
    if let Some(why) = blockers::pause(at.view, claim) {
        return vec![Hold::new("Paused", why)];
    }
    let blocker = blockers::any(at.view, claim, node, reason, at.now);
    let budget = disruption::budget(usage, pool, node, reason, at.now);
    let blocker = blocker.map(|why| Hold::new("DisruptionBlocked", why));
    blocker.into_iter().chain(budget.map(|it| Hold::new(it.reason, it.message))).collect()
}
