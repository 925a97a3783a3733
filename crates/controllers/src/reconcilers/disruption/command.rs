//! What a method proposes and the engine carries out: claims that are deleted together or not at all.
//!
//! A command is stored on its claims. `joiner/disruption` is set first and removed last, so after a
//! restart it leads to anything else that was left half done.

use std::{collections::BTreeSet, sync::Arc};

use lifecycle_api::{Claim, Disruption, DisruptionReason, Key, Node, Pool, Replacement, keys};

use crate::{
    rules::{
        generations::generations,
        moves::{PlannedClaim, StoredMove},
        replacement::replacements_of,
    },
    runtime::Snapshot,
};

/// A claim that has a reason to be disrupted, and may become a command.
pub(super) struct Candidate {
    pub(super) claim: Arc<Claim>,
    pub(super) node: Arc<Node>,
    pub(super) pool: Arc<Pool>,
    pub(super) reason: DisruptionReason,
}

#[derive(Clone)]
pub(super) struct Command {
    pub(super) reason: DisruptionReason,
    /// The leader comes last. Only a move has more than one.
    pub(super) claims: Vec<Arc<Claim>>,
    /// Each claim's part of a move, in the same order. Other commands have none.
    pub(super) parts: Vec<StoredMove>,
}

impl Command {
    pub(super) fn single(reason: DisruptionReason, claim: &Arc<Claim>) -> Self {
        Self { reason, claims: vec![claim.clone()], parts: Vec::new() }
    }

    /// The command that is stored on `claim`, with those of its claims that still exist.
    pub(super) fn of(
        Snapshot { view, scope, .. }: Snapshot<'_>,
        claim: &Arc<Claim>,
    ) -> Option<Self> {
        let reason = claim.disruption()?.reason;
        if reason != DisruptionReason::Underutilized {
            return Some(Self::single(reason, claim));
        }
        let mut all: Vec<_> = StoredMove::members(view, &StoredMove::of(claim)?.id).collect();
        all.retain(|(it, _)| {
            scope.owns_claim(view, it) && it.disruption().is_some_and(|it| it.reason == reason)
        });
        all.sort_by_key(|(claim, part)| (part.is_leader, claim.key()));
        let (claims, parts) = all.into_iter().map(|(claim, part)| (claim.clone(), part)).unzip();
        Some(Self { reason, claims, parts })
    }

    /// Each claim as it is, and as it is once the command is stored on it.
    pub(super) fn marks(
        &self,
        Snapshot { view, now, .. }: Snapshot<'_>,
    ) -> Vec<(Arc<Claim>, Claim)> {
        let mut answer = Replacement::default();
        self.planned_claims().for_each(|it| answer.add(&it.key()));
        let mark = |(position, stored): (usize, &Arc<Claim>)| {
            let (mut wanted, mut disruption) =
                (Claim::clone(stored), Disruption::new(self.reason, now));
            let pool = stored.pool_key().and_then(|key| view.pool(&key));
            disruption.generations = pool.map(|pool| generations(view, pool));
            if let Some(part) = self.parts.get(position) {
                // Provisioning answers the leader, once it has created the replacements.
                disruption.planned = part.replacements.is_empty().then(|| answer.clone());
                wanted.meta.annotations.remove(keys::UNCONSOLIDATABLE);
                part.store(&mut wanted);
            }
            wanted.set_disruption(Some(&disruption));
            (stored.clone(), wanted)
        };
        self.claims.iter().enumerate().map(mark).collect()
    }

    /// The ID of its move, if it is one.
    pub(super) fn move_id(&self) -> Option<&str> {
        self.parts.first().map(|it| &*it.id)
    }

    pub(super) fn is_move(&self) -> bool {
        !self.parts.is_empty()
    }

    /// How many claims it began with.
    pub(super) fn size(&self) -> usize {
        self.parts.first().map_or(1, |it| it.size)
    }

    /// Its claims that are not being deleted. The reconcile of the last one carries it out.
    pub(super) fn live(&self) -> impl DoubleEndedIterator<Item = &Arc<Claim>> {
        self.claims.iter().filter(|it| !it.meta.is_deleting())
    }

    pub(super) fn pools(&self) -> BTreeSet<Key> {
        self.claims.iter().filter_map(|it| it.pool_key()).collect()
    }

    /// A move's leader, with its part.
    pub(super) fn leader(&self) -> Option<(&Arc<Claim>, &StoredMove)> {
        self.claims.last().zip(self.parts.last().filter(|it| it.is_leader))
    }

    /// The claims that a move's search has planned.
    pub(super) fn planned_claims(&self) -> impl Iterator<Item = &PlannedClaim> {
        self.parts.iter().flat_map(|it| &it.replacements)
    }

    /// The claims that must be ready before its own are deleted.
    pub(super) fn replacements(&self) -> BTreeSet<Key> {
        let named = self.claims.iter().flat_map(|it| replacements_of(it));
        self.planned_claims().map(PlannedClaim::key).chain(named).collect()
    }
}
