//! Decides what one round does: it judges the open claims, resizes the static pools, places the
//! pods, and then creates the replacements that consolidation has asked for.

use std::time::Duration;

use fastrand::Rng;
use lifecycle_api::Pod;

use super::{
    moves,
    outcomes::Outcomes,
    placement::{Placement, place},
    state::{Pods, Progress, RECHECK, RoundState},
    static_pools,
    writes::{Records, Writes},
};
use crate::{
    rules::planned_pods::id_of,
    runtime::{Decision, Event, Snapshot, age},
    simulation::{Demand, Simulation},
    supply::Supply,
};

/// The scheduler gets this much more time for each pending pod, since it takes them one by one.
const TIME_PER_POD: Duration = Duration::from_millis(50);

pub(super) enum Action {
    Record(Records),
    ListPools,
    ListClaims,
    Resize(Writes),
    AnswerMoves(Writes),
    Solve(Pods, Box<Simulation>),
    Place(Pods, Placement),
}

pub(super) fn decide(at: Snapshot<'_>, supply: &Supply, seen: &RoundState) -> Decision<Action> {
    Decision::new((), |decision| {
        let mut names = Rng::with_seed(seen.name_seed);
        for end in seen.backoffs.values().flat_map(|it| it.ends(at.now)) {
            decision.requeue.within(age(at.now, end));
        }
        if let Some((pods, solution)) = &seen.solution {
            decision.requeue.within(RECHECK);
            let outcomes = Outcomes { at, supply, seen, decision };
            let records = outcomes.after_solving(solution, *pods == Pods::Refused);
            return Some(match records.is_empty() {
                true => Action::Place(
                    *pods,
                    place(at, solution, seen, &mut names, &mut decision.events),
                ),
                false => Action::Record(records),
            });
        }
        if seen.progress >= Progress::PlacedOthers {
            return answer_moves(at, supply, seen, decision);
        }
        let demand = Demand::gather(at, &seen.hints);
        if seen.recorded.is_none() || seen.has_new_ending(at) {
            let records = Outcomes { at, supply, seen, decision }.before_solving(&demand);
            if !records.is_empty() {
                return Some(Action::Record(records));
            }
        }
        let resizes = static_pools::resizes(at);
        if !resizes.is_empty() || !demand.is_empty() {
            decision.requeue.within(RECHECK);
        }
        let (pods, demand) = choose_pods(at, demand, seen, &mut decision.events);
        let must_resize = !resizes.is_empty() && seen.progress < Progress::Resized;
        let must_delete = must_resize && resizes.iter().any(|it| !it.surplus.is_empty());
        if !must_resize && demand.is_empty() {
            return answer_moves(at, supply, seen, decision);
        }
        Some(if must_delete && seen.progress < Progress::ListedPools {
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
                    simulation.avoid_rolls(at);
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
    seen: &RoundState,
    decision: &mut Decision<Action>,
) -> Option<Action> {
    if !moves::is_asked(at) {
        return None;
    }
    decision.requeue.within(RECHECK);
    match seen.has_all_claims {
        _ if seen.progress == Progress::AnsweredMoves => None,
        true => Some(Action::AnswerMoves(moves::writes(at, supply, &seen.backoffs))),
        false => Some(Action::ListClaims),
    }
}

/// The part of `demand` that the next solve is about.
fn choose_pods(
    at: Snapshot<'_>,
    mut demand: Demand,
    seen: &RoundState,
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
    let has_refused = seen.progress < Progress::PlacedRefused
        && demand.pods.iter().any(|it| is_refused(&it.0.pod));
    demand.retain(|pod| is_refused(pod) == has_refused);
    if has_refused {
        demand.awaiting_plan.clear();
    }
    (if has_refused { Pods::Refused } else { Pods::Others }, demand)
}
