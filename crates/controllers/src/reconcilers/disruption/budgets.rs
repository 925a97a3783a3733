//! Spends the pools' disruption budgets during one pass.

use lifecycle_api::{DisruptionReason, Key};

use super::command::{Candidate, Command};
use crate::{
    hash::{HashMap, HashSet},
    rules::{
        blockers,
        budget::{self, BudgetUsage},
        limits,
    },
    runtime::{Event, Snapshot},
};

pub(super) struct Budgets<'a> {
    pub(super) at: Snapshot<'a>,
    /// Each pool's usage, and its allowance for each reason.
    pools: HashMap<Key, (BudgetUsage, HashMap<DisruptionReason, usize>)>,
    chosen: HashSet<Key>,
    events: &'a mut Vec<Event>,
}

impl<'a> Budgets<'a> {
    pub(super) fn new(at: Snapshot<'a>, events: &'a mut Vec<Event>) -> Self {
        Self { at, pools: HashMap::default(), chosen: HashSet::default(), events }
    }

    /// Whether the budgets of its pool let the candidate leave.
    pub(super) fn has_room(&mut self, Candidate { claim, node, pool, reason }: &Candidate) -> bool {
        let entry = self.pools.entry(pool.key());
        let (usage, allowances) = entry.or_insert_with(|| {
            (BudgetUsage::of(self.at.view, pool, self.at.now), HashMap::default())
        });
        if blockers::is_inevitable(claim, *reason, self.at.now) {
            return true;
        }
        let allowance = *allowances.entry(*reason).or_insert_with(|| {
            let allowance = usage.allowance(pool, *reason, self.at.now).unwrap_or_else(|why| {
                let message = format!("no node is disrupted: {why}");
                self.events
                    .push(Event::warning(pool, "DisruptionBlocked", message).about("invalid"));
                0
            });
            if allowance == 0 {
                let message = budget::hold(self.at.view, pool).unwrap_or_else(|| {
                    format!("the budgets allow no disruption of {reason:?} nodes now")
                });
                self.events.push(Event::normal(pool, "DisruptionBlocked", message));
            }
            allowance
        });
        usage.counted_for(node, *reason) < allowance
    }

    /// Whether an annotation or a PodDisruptionBudget keeps the candidate. This reads all its pods,
    /// so ask `has_room` first.
    pub(super) fn is_blocked(&mut self, Candidate { claim, node, reason, .. }: &Candidate) -> bool {
        let blocker = blockers::any(self.at.view, claim, node, *reason, self.at.now);
        blocker
            .map(|why| self.events.push(Event::normal(claim, "DisruptionBlocked", why)))
            .is_some()
    }

    /// Whether the candidate has to go for its pool's limits, besides those that are chosen already.
    pub(super) fn is_surplus(&self, Candidate { claim, pool, .. }: &Candidate) -> bool {
        limits::is_surplus(self.at.view, pool, claim, |it| self.chosen.contains(&it.key()))
    }

    /// The command for `candidate`, if it may leave and is not chosen yet.
    pub(super) fn take(&mut self, candidate: &Candidate) -> Option<Command> {
        let Candidate { claim, node, pool, reason } = candidate;
        if !self.has_room(candidate)
            || self.is_blocked(candidate)
            || !self.chosen.insert(claim.key())
        {
            return None;
        }
        self.pools.get_mut(&pool.key())?.0.spend(claim, node);
        Some(Command::single(*reason, claim))
    }
}
