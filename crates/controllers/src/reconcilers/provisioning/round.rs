//! Decides what one round does: it judges the open claims, resizes the static pools, places the
//! pods, and then creates the replacements that consolidation has asked for.

use std::{sync::Arc, time::Duration};

use cluster_state::View;
use fastrand::Rng;
use jiff::Timestamp;
use lifecycle_api::{Catalogue, Claim, Key, Pod, keys};

use super::{
    moves,
    outcomes::{Judge, Records, is_ending},
    placement::{Placement, place},
    static_pools,
    writes::Writes,
};
use crate::{
    hash::{HashMap, HashSet},
    rules::{
        launch_backoff::LaunchBackoff,
        planned_pods::{id_of, is_open},
    },
    runtime::{Decision, Event, Snapshot, age},
    simulation::{Demand, Simulation, Solution, Supply},
};

/// How soon a round follows one that left pods without a node.
pub(super) const RECHECK: Duration = Duration::from_secs(10);
/// The scheduler gets this much more time for each pending pod, since it takes them one by one.
const TIME_PER_POD: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Observed {
    /// The node that the last round planned for each pod, by the pod's UID.
    pub(super) hints: HashMap<String, String>,
    /// Since when each pending pod has had room on an initialized node, by the pod's UID.
    pub(super) fits_since: HashMap<String, Timestamp>,
    /// Whether the cache is known to have every claim that an earlier leader created.
    pub(super) has_all_claims: bool,
    /// The UIDs of the claims whose outcome has been counted, even if that is not stored yet.
    pub(super) closed: HashSet<String>,

    /// The back-off of each pool in scope.
    pub(super) backoffs: HashMap<Key, LaunchBackoff>,
    /// The pools' catalogues as the provider lists them.
    pub(super) listed: HashMap<Key, Catalogue>,
    /// The claims that have failed, been refused or been deleted since the last round.
    pub(super) ended: Vec<Arc<Claim>>,
    /// The IDs of the pods whose claims the API server has not confirmed yet.
    pub(super) unconfirmed_pods: HashSet<String>,
    /// The source of the new claims' names.
    pub(super) name_seed: u64,

    /// The UIDs of the claims that this round has judged.
    pub(super) judged: HashSet<String>,
    pub(super) has_recorded: bool,
    pub(super) has_listed_pools: bool,
    pub(super) has_resized: bool,
    pub(super) has_placed_refused: bool,
    pub(super) has_placed_others: bool,
    pub(super) has_answered_moves: bool,
    pub(super) solution: Option<(Pods, Solution)>,
}

impl Observed {
    /// Keeps only what outlasts a round.
    pub(super) fn next_round(&mut self) {
        let Self { hints, fits_since, has_all_claims, closed, .. } = std::mem::take(self);
        *self = Self { hints, fits_since, has_all_claims, closed, ..Self::default() };
    }

    pub(super) fn note_recorded(&mut self, records: &Records) {
        // A claim that the API server refused has no UID.
        for (claim, wanted) in records.claims.iter().filter(|it| !it.0.meta.uid.is_empty()) {
            let is_closed = !wanted.annotations.contains(keys::PLANNED_PODS);
            self.closed.extend(is_closed.then(|| claim.meta.uid.clone()));
            self.judged.insert(claim.meta.uid.clone());
        }
        (self.has_recorded, self.solution) = (true, None);
    }

    /// Forgets the closed claims that cannot be judged again.
    pub(super) fn forget_closed(&mut self, view: &View) {
        let claims = view.claims().filter(|claim| is_open(claim)).chain(&self.ended);
        let known: HashSet<_> = claims.map(|claim| &claim.meta.uid).collect();
        self.closed.retain(|uid| known.contains(uid));
    }

    /// Remembers where the solved pods go, and returns how many have no place.
    pub(super) fn remember(&mut self, placement: &Placement, now: Timestamp) -> usize {
        let Some((pods, solution)) = self.solution.take() else { return 0 };
        for uid in solution.pods.iter().map(|(pod, _)| &pod.meta.uid) {
            if placement.schedulable.contains(uid) {
                self.fits_since.entry(uid.clone()).or_insert(now);
            } else if pods == Pods::Others || placement.hints.contains_key(uid) {
                // A refused pod stays refused until it has a new claim.
                self.fits_since.remove(uid);
            }
        }
        match pods {
            Pods::Refused => self.has_placed_refused = true,
            Pods::Others => (self.has_placed_others, self.hints) = (true, HashMap::default()),
        }
        self.hints.extend(placement.hints.clone());
        solution.plan.unplaced.len()
    }
}

/// Which pods a solve is about.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Pods {
    /// Those that the scheduler keeps off the nodes that they seem to fit. Joiner believes the
    /// scheduler, so they may only get new nodes.
    Refused,
    Others,
}

pub(super) enum Action {
    Record(Records),
    ListPools,
    ListClaims,
    Resize(Writes),
    AnswerMoves(Writes),
    Solve(Pods, Box<Simulation>),
    Place(Pods, Placement),
}

pub(super) fn decide(at: Snapshot<'_>, supply: &Supply, seen: &Observed) -> Decision<Action> {
    Decision::new((), |decision| {
        let mut names = Rng::with_seed(seen.name_seed);
        for end in seen.backoffs.values().flat_map(|it| it.ends(at.now)) {
            decision.requeue.within(age(at.now, end));
        }
        if let Some((pods, solution)) = &seen.solution {
            decision.requeue.within(RECHECK);
            let judge = Judge { at, supply, seen, decision };
            let records = judge.after_solving(solution, *pods == Pods::Refused);
            return Some(match records.is_empty() {
                true => Action::Place(*pods, place(at, solution, seen, &mut names, decision)),
                false => Action::Record(records),
            });
        }
        if seen.has_placed_others {
            return answer_moves(at, supply, seen, decision);
        }
        let demand = Demand::gather(at, &seen.hints);
        if !seen.has_recorded || has_new_ending(at, seen) {
            let records = Judge { at, supply, seen, decision }.before_solving(&demand);
            if !records.is_empty() {
                return Some(Action::Record(records));
            }
        }
        let resizes = static_pools::resizes(at);
        if !resizes.is_empty() || !demand.is_empty() {
            decision.requeue.within(RECHECK);
        }
        let (pods, demand) = choose_pods(at, demand, seen, &mut decision.events);
        let must_resize = !resizes.is_empty() && !seen.has_resized;
        let must_delete = must_resize && resizes.iter().any(|it| !it.surplus.is_empty());
        if !must_resize && demand.is_empty() {
            return answer_moves(at, supply, seen, decision);
        }
        Some(if must_delete && !seen.has_listed_pools {
            Action::ListPools
        } else if !seen.has_all_claims {
            Action::ListClaims
        } else if must_resize {
            Action::Resize(static_pools::writes(at, supply, &seen.backoffs, resizes, &mut names))
        } else {
            let mut simulation = Simulation::new(at, supply, demand);
            match pods {
                Pods::Refused => simulation.close_nodes(),
                Pods::Others => {
                    simulation.overlook_new_taints(at, supply);
                    simulation.reserve_for_moves(at);
                }
            }
            Action::Solve(pods, Box::new(simulation))
        })
    })
}

/// Moves come last, so that pending pods get what is left of the limits first.
fn answer_moves(
    at: Snapshot<'_>,
    supply: &Supply,
    seen: &Observed,
    decision: &mut Decision<Action>,
) -> Option<Action> {
    if !moves::is_asked(at) {
        return None;
    }
    decision.requeue.within(RECHECK);
    match seen.has_all_claims {
        _ if seen.has_answered_moves => None,
        true => Some(Action::AnswerMoves(moves::writes(at, supply, &seen.backoffs))),
        false => Some(Action::ListClaims),
    }
}

/// Whether a claim has ended and is not judged yet. A solve would give its pods a new claim at once.
pub(super) fn has_new_ending(at: Snapshot<'_>, seen: &Observed) -> bool {
    let open = at.view.claims().filter(|it| is_open(it) && !seen.closed.contains(&it.meta.uid));
    !seen.ended.is_empty()
        || open.filter(|it| is_ending(it)).any(|it| at.scope.owns_claim(at.view, it))
}

/// The part of `demand` that the next solve is about.
fn choose_pods(
    at: Snapshot<'_>,
    mut demand: Demand,
    seen: &Observed,
    events: &mut Vec<Event>,
) -> (Pods, Demand) {
    let extra = TIME_PER_POD.saturating_mul(u32::try_from(demand.pods.len()).unwrap_or(u32::MAX));
    let timeout = at.settings.scheduling_timeout.saturating_add(extra);
    let is_refused = |pod: &Pod| {
        seen.fits_since.get(&pod.meta.uid).is_some_and(|since| age(*since, at.now) >= timeout)
    };
    let failing: Vec<_> = seen.backoffs.values().filter(|it| !it.is_empty()).collect();
    demand.retain(|pod| {
        let wait = failing.iter().find_map(|it| Some(it.describe_pod(it.holds_pod(pod, at.now)?)));
        let event = |why| Event::warning(pod, "FailedScheduling", why).about("back-off");
        events.extend(wait.as_ref().filter(|_| pod.node_name.is_empty()).map(event));
        wait.is_none() && !seen.unconfirmed_pods.contains(id_of(pod))
    });
    let has_refused =
        !seen.has_placed_refused && demand.pods.iter().any(|it| is_refused(&it.0.pod));
    demand.retain(|pod| is_refused(pod) == has_refused);
    if has_refused {
        demand.awaiting_plan.clear();
    }
    (if has_refused { Pods::Refused } else { Pods::Others }, demand)
}
