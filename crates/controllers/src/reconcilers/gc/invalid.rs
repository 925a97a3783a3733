//! Decides which claims to warn because the listing's entry for their instance is not valid.

use cloudprovider::Instance;
use lifecycle_api::Claim;

use crate::{
    hash::{HashMap, HashSet},
    runtime::{Event, Snapshot},
};

/// The problems in a listing, by provider ID and by claim UID, since an entry may have only one.
#[derive(Default)]
pub(super) struct Problems<'a> {
    by_id: HashMap<&'a str, &'a str>,
    by_uid: HashMap<&'a str, &'a str>,
}

impl<'a> Problems<'a> {
    pub(super) fn new(instances: &'a [Instance]) -> Self {
        let mut problems = Self::default();
        for instance in instances {
            let Some(problem) = instance.problem.as_deref() else { continue };
            problems.by_id.insert(&instance.provider_id, problem);
            problems.by_uid.extend(instance.claim_uid.as_deref().map(|uid| (uid, problem)));
        }
        problems
    }

    pub(super) fn of(&self, claim: &Claim) -> Option<&'a str> {
        let by_id = claim.provider_id().and_then(|id| self.by_id.get(id));
        by_id.or_else(|| self.by_uid.get(claim.instance_uid())).copied()
    }
}

/// The claim UID and the problem of each warning that the last listing called for.
#[derive(Default)]
pub(super) struct Warned(HashSet<(String, String)>);

impl Warned {
    /// One event for each problem that the last listing did not have.
    pub(super) fn new_events(&mut self, at: Snapshot<'_>, instances: &[Instance]) -> Vec<Event> {
        let (problems, earlier) = (Problems::new(instances), std::mem::take(&mut self.0));
        let mut events = Vec::new();
        for claim in at.our_claims() {
            let Some(problem) = problems.of(claim) else { continue };
            let warning = (claim.meta.uid.clone(), problem.to_owned());
            if !earlier.contains(&warning) {
                let message = format!(
                    "garbage collection leaves the claim and its instance alone, because the \
                     provider lists that instance with a field that is not valid: {problem}"
                );
                events.push(Event::warning(claim, "InvalidInstance", message).about(problem));
            }
            self.0.insert(warning);
        }
        events
    }
}
