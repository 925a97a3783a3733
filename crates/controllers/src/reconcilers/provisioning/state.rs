//! What a round knows besides the cache, and what it leaves for the next.

use std::{sync::Arc, time::Duration};

use cluster_state::{Kind, View};
use futures::future::try_join_all;
use jiff::Timestamp;
use lifecycle_api::{Catalogue, Claim, Key, keys};

use super::{history::History, writes::Records};
use crate::{
    Error,
    hash::{HashMap, HashSet},
    rules::{
        launch_backoff::LaunchBackoff,
        planned_pods::{self, is_ending, outcome_pending},
    },
    runtime::{Context, Snapshot},
    simulation::Solution,
    supply::{Purpose, Supply},
};

/// How soon a round follows one that left pods without a node.
pub(super) const RECHECK: Duration = Duration::from_secs(10);
/// The pods of an unconfirmed claim wait for so many tries, and may then go to another pool.
const PATIENT_TRIES: u32 = 5;

/// Which pods a solve is about.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Pods {
    /// Those that the scheduler keeps off the nodes that they seem to fit. Joiner believes the
    /// scheduler, so they may only get new nodes.
    Refused,
    Others,
}

/// The last step that a round has taken. It skips those that have nothing to do, and never goes back.
#[derive(Debug, Clone, Copy, Default, PartialEq, PartialOrd)]
pub(super) enum Progress {
    #[default]
    Begun,
    ListedPools,
    Resized,
    PlacedRefused,
    PlacedOthers,
    AnsweredMoves,
}

#[derive(Default)]
pub(super) struct RoundState {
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

    /// The UIDs of the claims whose outcome this round has recorded; `None` before its first record.
    pub(super) recorded: Option<HashSet<String>>,
    pub(super) progress: Progress,
    pub(super) solution: Option<(Pods, Solution)>,
}

impl RoundState {
    /// Keeps only what outlasts a round.
    pub(super) fn next_round(&mut self) {
        let Self { hints, fits_since, has_all_claims, closed, .. } = std::mem::take(self);
        *self = Self { hints, fits_since, has_all_claims, closed, ..Self::default() };
    }

    pub(super) fn note_recorded(&mut self, records: &Records) {
        let recorded = self.recorded.get_or_insert_default();
        // A claim that the API server refused has no UID.
        for (claim, wanted) in records.claims.iter().filter(|it| !it.0.meta.uid.is_empty()) {
            let is_closed = !wanted.annotations.contains(keys::PLANNED_PODS);
            self.closed.extend(is_closed.then(|| claim.meta.uid.clone()));
            recorded.insert(claim.meta.uid.clone());
        }
        self.solution = None;
    }

    /// Forgets the closed claims that cannot be judged again.
    pub(super) fn forget_closed(&mut self, view: &View) {
        let claims = view.claims().filter(|claim| outcome_pending(claim)).chain(&self.ended);
        let known: HashSet<_> = claims.map(|claim| &claim.meta.uid).collect();
        self.closed.retain(|uid| known.contains(uid));
    }

    /// Whether a claim has ended and is not judged yet. A solve would give its pods a new claim at once.
    pub(super) fn has_new_ending(&self, at: Snapshot<'_>) -> bool {
        let open = at
            .view
            .claims()
            .filter(|it| outcome_pending(it) && !self.closed.contains(&it.meta.uid));
        !self.ended.is_empty()
            || open.filter(|it| is_ending(it)).any(|it| at.scope.owns_claim(at.view, it))
    }

    /// What the pools can launch now. It also brings what this says of them up to date.
    pub(super) fn supply(
        &mut self,
        at: Snapshot<'_>,
        context: &Context,
        history: &History,
    ) -> Supply {
        let mut supply = context.catalogues.supply(at, Purpose::Capacity);
        let unconfirmed = history.unconfirmed();
        // The limits cannot count an unconfirmed claim, so its pool creates no other.
        let held =
            unconfirmed.iter().filter_map(|it| Some((it.new.claim.pool_key()?, it.describe())));
        supply.excluded.extend(held);
        supply.unconfirmed = unconfirmed.len();
        let patient = unconfirmed.iter().filter(|it| it.tries < PATIENT_TRIES);
        self.unconfirmed_pods =
            patient.flat_map(|it| planned_pods::of(&it.new.claim)).map(String::from).collect();
        for pool in at.our_pools() {
            let listing = context.catalogues.listing(at.view, pool);
            self.listed.extend(listing.map(|it| (pool.key(), it.listed)));
            self.backoffs.insert(pool.key(), LaunchBackoff::current(at.view, pool, at.now));
        }
        supply
    }

    /// Lists the claims, unless the cache is known to have them all.
    pub(super) async fn list_claims(&mut self, context: &Context) -> Result<(), Error> {
        if !self.has_all_claims {
            let kinds = context.versions().into_iter().map(Kind::Claim);
            try_join_all(kinds.map(|kind| context.watches.refresh(kind))).await?;
            self.has_all_claims = true;
        }
        Ok(())
    }
}
