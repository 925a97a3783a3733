//! Decides what a static pool needs in order to have its `replicas`.

use std::sync::Arc;

use cluster_state::View;
use fastrand::Rng;
use jiff::Timestamp;
use lifecycle_api::{Catalogue, Claim, Key, Pool, Protection, Replacement, Stage, keys};
use lifecycle_core::{Requirements, Resources};

use super::{
    new_claim::{NewClaim, claim_of},
    writes::{Answer, Writes},
};
use crate::{
    hash::HashMap,
    rules::{
        controls, delete_first, generate_name, launch_backoff::LaunchBackoff, pods_of,
        replacement::has_failed,
    },
    runtime::{Snapshot, age},
    supply::{Supply, problems},
};

/// A round creates at most this many claims for one pool, to bound memory.
const MAX_NEW_CLAIMS: usize = 1000;
/// This bounds the size of `joiner/avoid-offerings`.
const MAX_AVOIDED: usize = 128;

pub(crate) struct Resize<'a> {
    pub(crate) pool: &'a Pool,
    /// How many claims are missing.
    pub(crate) missing: usize,
    /// The claims beyond `replicas`.
    pub(crate) surplus: Vec<Arc<Claim>>,
    /// The claims that wait for an answer, each with the name of its replacement if it needs one.
    awaiting_plan: Vec<(Arc<Claim>, Option<Key>)>,
}

/// The name is derived from the claim, so that a restart finds a replacement that no answer names yet.
fn replacement_of(pool: &Pool, claim: &Claim, since: Timestamp) -> Key {
    let uid: String = claim.meta.uid.chars().filter(char::is_ascii_alphanumeric).take(6).collect();
    Key::new(
        pool.version,
        format!("{}-{uid}{:03x}", pool.meta.name, since.as_millisecond() & 0xfff),
    )
}

/// The static pools that need a change.
pub(crate) fn resizes(at: Snapshot<'_>) -> Vec<Resize<'_>> {
    let pools = at.our_pools().into_iter().filter(|_| at.settings.static_capacity);
    let pools = pools.filter(|pool| !pool.meta.is_deleting() && pool.meta.unreadable.is_none());
    let resizes = pools.filter_map(|pool| Some(resize(at, pool, pool.replicas?)));
    resizes.filter(|it| it.missing + it.surplus.len() + it.awaiting_plan.len() > 0).collect()
}

fn resize<'a>(at: Snapshot<'_>, pool: &'a Pool, replicas: usize) -> Resize<'a> {
    let Snapshot { view, scope, now, .. } = at;
    let living = view.claims_in(&pool.key()).filter(|claim| !claim.meta.is_deleting());
    let (leaving, mut staying): (Vec<_>, Vec<_>) =
        living.cloned().partition(|claim| claim.is_leaving());
    let mut resize = Resize { pool, missing: 0, surplus: Vec::new(), awaiting_plan: Vec::new() };
    let mut count = staying.len();
    for claim in leaving {
        let Some(disruption) = claim.disruption() else { continue };
        if disruption.reason.only_removes() || delete_first::applies(view, &claim) {
            count += 1;
            continue;
        }
        let replacement = replacement_of(pool, &claim, disruption.since);
        let is_made = view.claim(&replacement).is_some();
        // Until its replacement exists, a leaving claim counts as a replica.
        match disruption.planned {
            Some(_) => count += usize::from(has_failed(view, &claim)),
            None if is_made || count < replicas => {
                count += usize::from(!is_made);
                resize.awaiting_plan.push((claim, Some(replacement)));
            }
            None => resize.awaiting_plan.push((claim, None)),
        }
    }
    resize.missing = replicas.saturating_sub(count);
    let excess = staying.len().saturating_sub(replicas);
    if excess > 0 && !controls::is_paused(view, pool) {
        staying.retain(|claim| scope.owns_claim(view, claim));
        let mut ranked: Vec<_> =
            staying.into_iter().map(|claim| (removal_rank(view, &claim, now), claim)).collect();
        ranked
            .sort_by(|((a, a_cost), _), ((b, b_cost), _)| a.cmp(b).then(a_cost.total_cmp(b_cost)));
        resize.surplus = ranked.into_iter().take(excess).map(|(_, claim)| claim).collect();
    }
    resize
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Unlaunched,
    Starting,
    Empty,
    Busy,
    Protected,
}

/// The claim with the lowest rank is deleted first. Within a rank, the cost is that of evicting the
/// pods, scaled by the share of `expireAfter` that is left.
fn removal_rank(view: &View, claim: &Claim, now: Timestamp) -> (Rank, f64) {
    let pods: Vec<_> = pods_of(view, claim).filter(|pod| !pod.is_finished()).collect();
    let rank = if claim.provider_id().is_none() {
        Rank::Unlaunched
    } else if pods.iter().any(|pod| matches!(pod.protection(now), Protection::Active(_))) {
        Rank::Protected
    } else if pods.iter().any(|pod| pod.is_workload()) {
        Rank::Busy
    } else if claim.has_reached(Stage::Initialized) {
        Rank::Empty
    } else {
        Rank::Starting
    };
    let life =
        claim.spec.expire_after.as_ref().and_then(|life| life.get()).filter(|life| !life.is_zero());
    let spent =
        life.map_or(0.0, |life| age(claim.meta.created.unwrap_or(now), now).div_duration_f64(life));
    (rank, pods.iter().map(|pod| pod.eviction_cost()).sum::<f64>() * (1.0 - spent).max(0.0))
}

/// How many machines that meet `requirements` are left, if all their offerings have a limited stock.
fn stock(catalogue: &Catalogue, requirements: &Requirements) -> Option<usize> {
    let suitable = catalogue.suitable(requirements, &Resources::new());
    let available = suitable.iter().filter(|it| it.offering.available);
    available.map(|it| Some(it.offering.remaining? as usize)).sum()
}

/// The claims to create and to delete for `resizes`, within the limits.
pub(super) fn writes(
    at: Snapshot<'_>,
    supply: &Supply,
    backoffs: &HashMap<Key, LaunchBackoff>,
    resizes: Vec<Resize<'_>>,
    names: &mut Rng,
) -> Writes {
    let (mut writes, usage) = (Writes::default(), supply.usage(at));
    for Resize { pool, missing, surplus, awaiting_plan } in resizes {
        let by_limit =
            usage.headroom(pool).value(keys::NODES).map(|it| (it.millis() / 1000) as usize);
        let taken = usage.nodes + writes.create.len();
        let by_cap = at.settings.max_nodes.map(|most| most.saturating_sub(taken));
        let sold_out =
            supply.usable(pool).map(|it| problems::sold_out(pool, it, &supply.set_aside));
        let requirements = pool.template.requirements.iter().collect();
        let by_stock = supply.usable(pool).ok().and_then(|it| stock(it, &requirements));
        let (mut room, blocker) = match &sold_out {
            Ok(Some((_, why))) => (0, why.as_str()),
            Ok(None) => (
                by_limit.into_iter().chain(by_cap).chain(by_stock).fold(MAX_NEW_CLAIMS, usize::min),
                "limit reached for nodes",
            ),
            Err(why) => (0, *why),
        };
        // A static claim allows all of its pool's offerings, so launch is told which to try last.
        let failed = backoffs.get(&pool.key()).into_iter().flat_map(|it| &it.avoid);
        let avoid = failed.chain(&supply.set_aside).take(MAX_AVOIDED);
        let mut create = |name, replaces| {
            let claim = claim_of(pool, name, &requirements, Resources::new());
            let new = NewClaim::new(claim, [], avoid.clone(), replaces);
            writes.create.push(new.because("Replicas", []));
        };
        (0..missing.min(room)).for_each(|_| create(generate_name(pool, names), None));
        room = room.saturating_sub(missing);
        for (claim, replacement) in awaiting_plan {
            let mut answer = Replacement::default();
            match replacement {
                Some(key) if at.view.claim(&key).is_some() => answer.add(&key),
                Some(key) if room > 0 => {
                    room -= 1;
                    answer.add(&key);
                    create(key.name, claim.disruption().map(|it| it.reason));
                }
                Some(_) => answer.blocked = Some(format!("pool {}: {blocker}", pool.meta.name)),
                None => {}
            }
            writes.answer.push((claim, Answer { replacement: answer, hosts: Vec::new() }));
        }
        writes.delete.extend(surplus);
    }
    writes
}
