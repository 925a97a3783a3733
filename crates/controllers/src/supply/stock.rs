//! Takes the machines that claims are about to get out of a catalogue's stock.

use std::time::Duration;

use jiff::Timestamp;
use lifecycle_api::{Catalogue, Claim, OfferingId, Stage};

use crate::{
    rules::launch::{suitable_offerings, tried_offering},
    runtime::{Snapshot, stored_time_left},
};

/// `catalogue` less the launches that the provider may not have counted when it was asked at
/// `listed_at`. A launch that was under way then counts twice until the next answer.
pub(super) fn subtract_pending_launches(
    at: Snapshot<'_>,
    mut catalogue: Catalogue,
    listed_at: Timestamp,
) -> Catalogue {
    if catalogue.choices().all(|it| it.offering.remaining.is_none()) {
        return catalogue;
    }
    // A claim that is being deleted still has its machine.
    for claim in at.view.claims().filter(|it| at.scope.owns_claim(at.view, it)) {
        let taken = match claim.reached_at(Stage::Launched) {
            Some(launched) if stored_time_left(launched, Duration::ZERO, listed_at).is_none() => {
                None
            }
            Some(_) => claim.offering(),
            None if claim.meta.is_deleting() => tried_offering(claim),
            None => next_offering(claim, &catalogue),
        };
        taken.iter().for_each(|id| catalogue.take_stock(id));
    }
    catalogue
}

/// The offering that launch is trying for the claim, or will try next.
fn next_offering(claim: &Claim, catalogue: &Catalogue) -> Option<OfferingId> {
    let failed = claim.unavailable_offerings().into_iter().collect();
    let in_stock =
        suitable_offerings(claim, catalogue).into_iter().filter(|it| it.offering.is_in_stock());
    tried_offering(claim)
        .into_iter()
        .chain(in_stock.map(|it| it.id()))
        .find(|id| !id.is_among(&failed))
}

#[cfg(test)]
mod tests {
    use lifecycle_api::keys;
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn each_launch_that_the_provider_has_not_counted_takes_one_machine() {
        let listed = catalogue().map_types(|it| {
            it.offerings.iter_mut().for_each(|offering| offering.remaining = Some(2));
        });
        let new = |name| claim(name, json!({}));
        let launched = || vec![claim_at(Stage::Launched, "a", json!({}))];
        let in_b = json!(OfferingId::new("small", "zone-b", "spot"));
        let failed =
            annotated(keys::UNAVAILABLE, json!([OfferingId::new("small", "zone-a", "spot")]));
        let anywhere = json!(OfferingId::new("small", "", "spot"));
        // The claim `a` was launched 60 seconds ago.
        for (claims, seconds_ago, expected) in [
            (launched(), 59, [2, 2]),
            (launched(), 60, [1, 2]),
            (vec![claim_at(Stage::Launched, "a", deleted(1))], 60, [1, 2]),
            (vec![claim("a", deleted(1))], 0, [2, 2]),
            (vec![new("a")], 0, [1, 2]),
            (vec![new("a"), new("b"), new("c")], 0, [0, 1]),
            (vec![claim("a", annotated(keys::OFFERING, in_b))], 0, [2, 1]),
            (vec![claim("a", annotated(keys::OFFERING, anywhere))], 0, [1, 2]),
            (vec![claim("a", failed)], 0, [2, 1]),
        ] {
            let left = Fixture::new(claims)
                .snapshot(|at| subtract_pending_launches(at, listed.clone(), ago(seconds_ago)));
            let spot =
                left.get("small").unwrap().offerings.iter().filter(|it| it.capacity_type == "spot");
            assert_eq!(spot.filter_map(|it| it.remaining).collect::<Vec<_>>(), expected);
        }
    }
}
