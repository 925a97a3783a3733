//! Decides whether a claim still matches its pool.

use std::time::Duration;

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Catalogue, Claim, Node, Pod, Pool, keys};
use lifecycle_core::{Labels, Requirements, names};

use crate::{
    rules::{controls, template_metadata},
    runtime::time_left,
};

pub(super) const BY_HASH: &str = "NodePoolDrifted";
pub(super) const BY_TYPE: &str = "InstanceTypeNotFound";
pub(super) const BY_DAEMON: &str = "DaemonPodUnschedulable";
/// How long a daemon pod may lack room. Preemption, or a pod that ends, may still make some.
pub(super) const DAEMON_PATIENCE: Duration = Duration::from_mins(2);
/// How often the provider is asked whether a claim has drifted.
pub(super) const INTERVAL: Duration = Duration::from_mins(5);
/// How many catalogues in a row must lack an offering before that counts as drift.
const MIN_ANSWERS: u32 = 3;

/// The reason, if the claim no longer matches the pool's template.
pub(super) fn from_pool(claim: &Claim, node: Option<&Node>, pool: &Pool) -> Option<&'static str> {
    if controls::is_requested(claim, node) {
        return Some("ReplacementRequested");
    }
    let updated = template_metadata::updated(claim, pool).map(|meta| {
        let mut claim = claim.clone();
        claim.meta = meta;
        claim
    });
    let claim = updated.as_ref().unwrap_or(claim);
    if template_metadata::is_outdated(claim, pool) == Some(true) {
        return Some(BY_HASH);
    }
    // Only the Node has some well-known labels, such as the architecture of a type that states
    // none. Its other labels may come from an agent, which would put them on a replacement too.
    let mut labels = node.map(|node| node.meta.labels.clone()).unwrap_or_default();
    labels.retain(|key, _| keys::is_well_known(key));
    labels.overlay(
        &claim
            .meta
            .labels
            .iter()
            .map(|(key, value)| (names::current_key(key), value))
            .collect::<Labels>(),
    );
    let requirements: Requirements = pool.template.requirements.iter().collect();
    let is_unmet = requirements.iter().any(|(key, wanted)| {
        // A well-known label that neither states is not drift, because a replacement would lack it too.
        let is_unknown = keys::is_well_known(key) && !labels.contains(key);
        !is_unknown && !wanted.matches(labels.get(key))
    });
    is_unmet.then_some("RequirementsDrifted")
}

/// Since when a DaemonSet's pod has had no room on `node`, if it would have some on a new node of
/// the same size.
pub(super) fn daemon_lacks_room_since(view: &View, node: &Node) -> Option<Timestamp> {
    let fits = |daemon: &Pod, is_beside: fn(&Pod) -> bool| {
        let mut needed = daemon.spec.requests.clone();
        let others = view.pods_on(&node.meta.name).filter(|it| !it.is_finished() && is_beside(it));
        others.for_each(|it| needed.add(&it.spec.requests));
        needed.fits_in(&node.allocatable)
    };
    // Only these are counted when a replacement is planned.
    let is_planned = |it: &Pod| it.meta.owner("apps/v1", "DaemonSet").is_some();
    let pending = view
        .daemons_pending_on(&node.meta.name)
        .filter(|it| it.status.is_unschedulable && is_planned(it) && !it.meta.is_deleting());
    let crowded_out = pending.filter(|it| !fits(it, |_| true) && fits(it, |it| !it.is_workload()));
    crowded_out.filter_map(|it| it.meta.created).min()
}

/// What the provider's catalogues have said about one claim's offering.
#[derive(Clone, Copy)]
pub(super) struct TypeCheck {
    pub(super) answered: Timestamp,
    /// Whether the last catalogue was empty, which proves nothing.
    is_empty: bool,
    /// Since when, and in how many answers, the offering has been missing.
    missing: Option<(Timestamp, u32)>,
}

impl TypeCheck {
    pub(super) fn after(
        last: Option<Self>,
        claim: &Claim,
        catalogue: &Catalogue,
        now: Timestamp,
    ) -> Self {
        let (before, is_empty) = (last.and_then(|it| it.missing), catalogue.types().is_empty());
        let (since, answers) = before.unwrap_or((now, 0));
        let missing = lacks_offering(claim, catalogue).then(|| (since, answers.saturating_add(1)));
        Self { answered: now, is_empty, missing: if is_empty { before } else { missing } }
    }

    pub(super) fn is_listed(&self) -> bool {
        !self.is_empty && self.missing.is_none()
    }

    /// How long the last answer is used. A missing offering is asked about more often.
    pub(super) fn interval(&self, timeout: Duration) -> Duration {
        let often = (timeout / 2).clamp(Duration::from_millis(200), Duration::from_secs(30));
        if self.missing.is_some() { often } else { INTERVAL }
    }

    /// `has_condition` says that the claim's condition has this reason, perhaps from before a restart.
    pub(super) fn is_lost(&self, timeout: Duration, has_condition: bool) -> bool {
        let has_lasted = |(since, answers)| {
            answers >= MIN_ANSWERS && time_left(since, timeout, self.answered).is_none()
        };
        !self.is_empty && self.missing.is_some_and(|missing| has_condition || has_lasted(missing))
    }
}

/// Whether the claim's offering is absent. One that is only sold out is not.
fn lacks_offering(claim: &Claim, catalogue: &Catalogue) -> bool {
    let label = |key| claim.meta.labels.get(key);
    let Some(name) = label(names::INSTANCE_TYPE) else { return false };
    let mut offerings = catalogue.get(name).into_iter().flat_map(|it| &it.offerings);
    !offerings.any(|offering| {
        // A reservation that ends leaves its machine running on demand.
        let is_bought_so = |bought| {
            offering.capacity_type == bought
                || bought == "reserved" && offering.capacity_type == "on-demand"
        };
        (offering.zone.is_empty() || label(names::ZONE).is_none_or(|zone| zone == offering.zone))
            && label(keys::CAPACITY_TYPE).is_none_or(is_bought_so)
    })
}

/// Brings a hash of another algorithm up to date, so that later edits can be seen. A claim that
/// had drifted keeps its old value, and so stays drifted.
pub(super) fn update_hash_version(claim: &mut Claim, pool: &Pool, has_drifted: bool) {
    if pool.hash.is_none() && template_metadata::is_outdated(claim, pool) == Some(false) {
        pool.store_hash(&mut claim.meta);
    }
    let is_outdated = claim.meta.annotations.contains(keys::HASH)
        && template_metadata::comparable_hash(claim).is_none();
    let Some(hash) = pool.hash.as_deref().filter(|_| is_outdated) else { return };
    claim.meta.annotations.set(keys::HASH_VERSION, keys::CURRENT_HASH_VERSION);
    if !has_drifted {
        claim.meta.annotations.set(keys::HASH, hash);
    }
}

#[cfg(test)]
mod tests {
    use lifecycle_api::{ApiVersion, InstanceType, Offering};
    use lifecycle_core::{Meta, Operator::*, RequirementSpec};

    use super::*;
    use crate::testing::NOW;

    fn claim(labels: &[(&str, &str)], hash: &[(&str, &str)]) -> Claim {
        let mut meta = Meta::default();
        (meta.labels, meta.annotations) =
            (labels.iter().copied().collect(), hash.iter().copied().collect());
        Claim::new(ApiVersion::V1, meta, Default::default())
    }

    #[test]
    fn only_a_certain_difference_is_drift() {
        let stamped = |hash, version| [(keys::HASH, hash), (keys::HASH_VERSION, version)];
        for (pool_hash, stamp, requirement, expected) in [
            (Some("1"), stamped("1", "v3"), ("team", In), None),
            (Some("2"), stamped("1", "v3"), ("team", NotIn), Some("NodePoolDrifted")),
            (Some("2"), stamped("1", "v2"), ("team", In), None),
            (None, stamped("1", "v3"), ("team", In), None),
            (None, stamped("1", "v3"), ("team", NotIn), Some("RequirementsDrifted")),
            (None, stamped("1", "v3"), ("tier", Exists), Some("RequirementsDrifted")),
            (None, stamped("1", "v3"), (names::REGION, In), None),
        ] {
            let mut pool = Pool::new(ApiVersion::V1, Meta::default());
            pool.hash = pool_hash.map(Into::into);
            pool.template.requirements =
                vec![RequirementSpec::new(requirement.0, requirement.1, ["web"])];
            assert_eq!(
                from_pool(&claim(&[("team", "web")], &stamp), None, &pool),
                expected,
                "{requirement:?}"
            );
        }
    }

    #[test]
    fn edits_of_a_pool_with_an_unknown_field_drift_and_the_field_itself_does_not() {
        use serde_json::{from_value, json};

        use crate::testing::{self, with};
        let pool = |labels, spec| -> Pool {
            let template = json!({"metadata": {"labels": labels}, "spec": spec});
            from_value(testing::pool("default", json!({"spec": {"template": template}}))).unwrap()
        };
        let (team, unknown) = (json!({"team": "a"}), json!({"novel": 1}));
        let first = pool(team.clone(), unknown.clone());
        let ours = first.new_claim("a".into(), &Requirements::default(), Default::default());
        let mut karpenters =
            claim(&[("team", "a")], &[(keys::HASH, "7"), (keys::HASH_VERSION, "v3")]);
        karpenters.spec = ours.spec.clone();
        let mut taken_over = karpenters.clone();
        update_hash_version(&mut taken_over, &first, false);
        assert_eq!(taken_over.meta.annotations.get(keys::HASH), Some("7"));
        let dated = json!([{"key": "k", "effect": "NoSchedule", "timeAdded": NOW}]);
        for (edited, drifts, is_seen_without_a_hash) in [
            (first.clone(), false, true),
            (pool(team.clone(), json!({"novel": 2})), false, true),
            (pool(json!({"team": "b"}), unknown.clone()), true, true),
            (pool(team.clone(), with(unknown.clone(), json!({"expireAfter": "1h"}))), true, true),
            (pool(team.clone(), json!({"taints": dated})), true, true),
            (pool(json!({}), unknown), true, false),
            (pool(team, json!({})), false, false),
        ] {
            let others = is_seen_without_a_hash.then_some(&karpenters);
            for claim in [&ours, &taken_over].into_iter().chain(others) {
                assert_eq!(
                    from_pool(claim, None, &edited),
                    drifts.then_some(BY_HASH),
                    "{edited:?}"
                );
            }
        }
    }

    #[test]
    fn of_the_labels_that_only_the_node_has_only_well_known_ones_count() {
        let drifted = Some("RequirementsDrifted");
        for (key, operator, expected) in
            [("disk", NotIn, None), ("disk", In, drifted), (names::ARCH, NotIn, drifted)]
        {
            let (mut pool, mut node) =
                (Pool::new(ApiVersion::V1, Meta::default()), Node::default());
            pool.template.requirements = vec![RequirementSpec::new(key, operator, ["odd"])];
            node.meta.labels.set(key, "odd");
            assert_eq!(from_pool(&claim(&[], &[]), Some(&node), &pool), expected, "{key}");
        }
    }

    #[test]
    fn a_type_is_lost_only_if_no_offering_is_left_for_the_claim() {
        let mut sold_out = Offering::new("a", "on-demand", 1.0);
        sold_out.available = false;
        let catalogue =
            Catalogue::new(vec![InstanceType::new("small", Default::default(), vec![sold_out])]);
        let empty = Catalogue::default();
        for (name, zone, bought, expected) in [
            ("small", "a", "on-demand", false),
            ("small", "a", "reserved", false),
            ("small", "a", "spot", true),
            ("small", "b", "on-demand", true),
            ("large", "a", "on-demand", true),
        ] {
            let claim = claim(
                &[(names::INSTANCE_TYPE, name), (names::ZONE, zone), (keys::CAPACITY_TYPE, bought)],
                &[],
            );
            let is_lost =
                |it| TypeCheck::after(None, &claim, it, NOW).is_lost(Duration::ZERO, true);
            assert_eq!(is_lost(&catalogue), expected, "{name} {zone} {bought}");
            assert!(!is_lost(&empty));
        }
    }
}
