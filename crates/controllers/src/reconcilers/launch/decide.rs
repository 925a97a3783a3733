//! Decides how a claim gets its instance: a new one, a linked one, or one from an earlier attempt.

use std::{collections::BTreeSet, time::Duration};

use cloudprovider::{CreateRequest, Error as CloudError, Instance, InstanceState, LaunchContext};
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Catalogue, Choice, Claim, OfferingId, Stage, keys};
use lifecycle_core::{ConditionStatus, Labels, names, text};
use serde_json::json;

use crate::{
    Error,
    rules::{
        launch::{
            LaunchAttempt, avoided_offerings, is_affordable, launched_as, own_labels,
            record_launch, suitable_offerings, suspected_scopes, tried_offering,
        },
        limits::allowance,
        restore,
    },
    runtime::{CloudInfo, Decision, Event, Lookup, Snapshot, age, time_left},
};

/// Enough for the end of a script's standard error, which comes last and has the cause.
const MAX_MESSAGE_BYTES: usize = 1000;
/// After this many offerings without capacity the claim is deleted, and provisioning plans again.
const MAX_OFFERINGS: usize = 32;
/// The same where one create tries many, so that another capacity type still gets its turn.
const MAX_OFFERINGS_WITH_ALTERNATIVES: usize = 512;
const SLOT_RETRY: Duration = Duration::from_secs(2);
const MAX_LOOKUP_PAUSE: Duration = Duration::from_secs(30);

/// What this reconcile has found out so far.
#[derive(Default)]
pub(super) struct Observed {
    pub(super) launch: LaunchContext,
    /// How long the claim must wait before its next provider call.
    pub(super) backoff: Option<Duration>,
    pub(super) lookup: Option<Lookup>,
    pub(super) catalogue: Option<Catalogue>,
    /// The offerings that have just failed other claims.
    pub(super) unavailable: BTreeSet<OfferingId>,
    /// Those that are only likely to fail.
    pub(super) avoided: BTreeSet<OfferingId>,
    pub(super) launch_annotations: Labels,
    /// How many launches the claim's pool has begun. Equal offerings take turns by it.
    pub(super) turn: usize,
    pub(super) created: Option<(Box<CreateRequest>, Result<Instance, Error>)>,
    pub(super) has_read_nodes: bool,
    /// Whether the wait for a create slot got one.
    pub(super) has_slot: Option<bool>,
    /// The error of any other action.
    pub(super) failure: Option<Error>,
}

#[derive(Debug)]
pub(super) enum Action {
    GetInstance,
    GetCatalogue,
    ReadNodes,
    AwaitSlot,
    Create(Box<CreateRequest>),
    SaveLaunch,
    RetryAfter(Duration),
    BackOff,
    /// With the reason for the metric and for `joiner/failure`.
    DeleteClaim(&'static str),
}

impl Action {
    /// Whether the launch step ends with this action.
    pub(super) fn is_last(&self) -> bool {
        matches!(
            self,
            Self::SaveLaunch | Self::RetryAfter(_) | Self::BackOff | Self::DeleteClaim(_)
        )
    }
}

pub(super) fn decide(
    at: Snapshot<'_>,
    cloud: &CloudInfo,
    claim: &Claim,
    seen: &Observed,
) -> Decision<Action, Claim> {
    Decision::new(claim.clone(), |decision| Decider { at, cloud, seen, decision }.next_action())
}

struct Decider<'a> {
    at: Snapshot<'a>,
    cloud: &'a CloudInfo,
    seen: &'a Observed,
    decision: &'a mut Decision<Action, Claim>,
}

impl Decider<'_> {
    fn next_action(&mut self) -> Option<Action> {
        let (claim, seen) = (&mut self.decision.wanted, self.seen);
        claim.meta.add_finalizer(keys::FINALIZER);
        restore::note_instance(claim, &self.cloud.cluster_id);
        restore::recall_instance(claim, &self.cloud.cluster_id);
        restore::reattach(self.at.view, claim);
        if let (ApiVersion::V1, Some(class)) = (claim.version, &claim.spec.class)
            && names::is_label_value(&class.name)
        {
            claim.meta.labels.set(&class.kind.label(), class.name.as_str());
        }
        if claim.has_reached(Stage::Launched) {
            return None;
        }
        if !claim.status.provider_id.is_empty() {
            claim.mark_reached(Stage::Launched, self.at.now);
            return None;
        }
        if let Some(pause) = seen.backoff {
            return self.decision.wait(pause);
        }
        Some(match (&seen.failure, &seen.created, LaunchAttempt::of(claim), &seen.lookup) {
            (Some(error), ..) => self.after_error(error),
            (_, Some((request, reply)), ..) => return self.after_create(request, reply),
            (.., None, _) if claim.provider_id().is_none() => self.create(None),
            (.., None) => Action::GetInstance,
            (.., Some(LaunchAttempt::CreateBegan(began)), Some(lookup)) => {
                self.resume(began, lookup)
            }
            (.., Some(LaunchAttempt::FirstMissed(missed)), Some(lookup)) => {
                self.adopt_known(missed, lookup)
            }
            (.., None, Some(lookup)) => self.adopt_known(self.at.now, lookup),
        })
    }

    fn warn(&mut self, reason: &'static str, message: impl ToString) {
        self.decision.events.push(Event::warning(&self.decision.wanted, reason, message));
    }

    /// Reports a failure that a later try may get past.
    fn fail(&mut self, cause: &str) -> Action {
        let claim = &mut self.decision.wanted;
        let reason = if claim.link().is_some() { "LinkFailed" } else { "LaunchFailed" };
        let message = text::one_line(cause, MAX_MESSAGE_BYTES);
        claim.mark_waiting(Stage::Launched, reason, &message, self.at.now);
        self.warn(reason, message);
        Action::BackOff
    }

    fn after_error(&mut self, error: &Error) -> Action {
        if !error.is_throttled() {
            return self.fail(&error.to_string());
        }
        self.mark_throttled(&error.to_string());
        error.retry_after().map_or(Action::BackOff, Action::RetryAfter)
    }

    fn mark_throttled(&mut self, message: &str) {
        self.decision.wanted.mark_waiting(Stage::Launched, "Throttled", message, self.at.now);
    }

    /// Continues after a create call whose outcome was not recorded.
    fn resume(&mut self, attempt: Timestamp, lookup: &Lookup) -> Action {
        let settings = self.at.settings;
        let may_still_appear = !self.cloud.idempotent
            && time_left(attempt, self.cloud.settling_time(settings), lookup.began).is_some();
        match &lookup.found {
            Some(found) if found.state == InstanceState::Terminating => {
                Action::DeleteClaim("garbage_collected")
            }
            Some(found) if !found.provider_id.is_empty() => self.adopt(found),
            // The machine is being made, so the catalogue and the class no longer have a say.
            Some(found) if !found.instance_type.is_empty() => {
                let Some(catalogue) = &self.seen.catalogue else { return Action::GetCatalogue };
                let (instance_type, offering) = &launched_as(found, catalogue);
                self.request(
                    Choice { instance_type, offering },
                    Vec::new(),
                    catalogue,
                    Some(attempt),
                )
            }
            None if may_still_appear => {
                let mut pause = settings.gc_grace / 2;
                // Such a cloud shows most instances long before its delay has passed.
                if !self.cloud.visibility_delay.is_zero() {
                    pause =
                        pause.min(age(attempt, self.at.now).clamp(SLOT_RETRY, MAX_LOOKUP_PAUSE));
                }
                Action::RetryAfter(pause + Duration::from_millis(100))
            }
            Some(_) | None => self.create(Some(attempt)),
        }
    }

    /// Adopts the instance that the claim names in its link or in `joiner/provider-id`.
    fn adopt_known(&mut self, first_missed: Timestamp, lookup: &Lookup) -> Action {
        let found = lookup.found.as_ref().filter(|it| it.state != InstanceState::Terminating);
        if let Some(found) = found {
            return self.adopt(found);
        }
        // A new instance may not be visible yet. Its age is unknown, so count from the first miss.
        let claim = &mut self.decision.wanted;
        let may_be_new = claim.link().is_none()
            && claim.instance_uid() == claim.meta.uid
            && time_left(first_missed, self.at.settings.gc_grace, lookup.began).is_some();
        if may_be_new {
            LaunchAttempt::FirstMissed(first_missed).store(claim);
        } else if !self.seen.has_read_nodes {
            return Action::ReadNodes;
        } else if !self.at.view.nodes_of(claim).any(|node| node.may_be_ready()) {
            return Action::DeleteClaim("garbage_collected");
        }
        let id = claim.provider_id().unwrap_or_default();
        let cause = format!("the cloud does not show the instance {id}");
        self.fail(&cause)
    }

    fn adopt(&mut self, instance: &Instance) -> Action {
        let Some(catalogue) = &self.seen.catalogue else { return Action::GetCatalogue };
        let claim = &mut self.decision.wanted;
        record_launch(claim, instance, catalogue, self.at.now);
        // A machine that does not come up must count against the offering that the cloud chose.
        if self.cloud.max_types_per_create > 0 && tried_offering(claim).is_some() {
            claim.meta.annotations.set(keys::OFFERING, json!(instance.offering()).to_string());
        }
        note_unavailable(claim, &instance.sold_out);
        claim.meta.annotations.set(keys::CLUSTER_ID, self.seen.launch.cluster_id.as_str());
        Action::SaveLaunch
    }

    /// What to do if the claim's node class cannot be used.
    fn check_class(&mut self) -> Option<Action> {
        let class = self.decision.wanted.spec.class.as_ref();
        let name = class.filter(|_| self.cloud.has_class_objects)?.name.clone();
        let Some(class) = &self.seen.launch.class else {
            // The class may have been applied together with the claim, so retry.
            let kind = &self.cloud.class_kind.kind;
            return Some(self.fail(&format!("the {kind} {name} does not exist")));
        };
        match class.status.conditions.get("Ready")?.status {
            ConditionStatus::True => None,
            ConditionStatus::False => Some(self.class_not_ready(&name)),
            ConditionStatus::Unknown => {
                Some(self.fail(&format!("the node class {name} is not ready yet")))
            }
        }
    }

    fn class_not_ready(&mut self, detail: &str) -> Action {
        self.warn("NodeClassNotReady", format!("the node class is not ready: {detail}"));
        Action::DeleteClaim("nodeclass_not_ready")
    }

    fn create(&mut self, previous: Option<Timestamp>) -> Action {
        if let Some(action) = self.check_class() {
            return action;
        }
        let Some(catalogue) = &self.seen.catalogue else { return Action::GetCatalogue };
        let claim = &mut self.decision.wanted;
        let (suitable, failed) = (
            suitable_offerings(claim, catalogue),
            BTreeSet::from_iter(claim.unavailable_offerings()),
        );
        if suitable.is_empty() {
            return self.fail("no instance type meets the claim's requirements and requests");
        }
        let is_open = |it: &Choice<'_>| {
            it.offering.is_in_stock()
                && is_affordable(claim, it.offering.price)
                && (failed.is_empty() || !it.id().is_among(&failed))
        };
        // A call of unknown outcome is repeated as it was. Among equals the cheapest comes first.
        let unsettled = previous.and(tried_offering(claim));
        let mut avoided = self.seen.unavailable.clone();
        avoided.extend(avoided_offerings(claim));
        let refused = failed.iter().chain(&self.seen.unavailable);
        let suspected = suspected_scopes(Some(self.cloud), refused);
        avoided.extend(self.seen.avoided.iter().filter(|it| !suspected.contains(it)).cloned());
        let rank = |it: &Choice<'_>| {
            let is_other = unsettled.as_ref().is_some_and(|id| *id != it.id());
            if avoided.is_empty() && suspected.is_empty() {
                return (is_other, false, 0);
            }
            let id = it.id();
            // A machine whose zone was left to the cloud has failed for every zone.
            let in_any_zone =
                OfferingId::new(&it.instance_type.name, "", &it.offering.capacity_type);
            (
                is_other,
                id.is_among(&avoided) || avoided.contains(&in_any_zone),
                id.scopes().iter().filter(|it| suspected.contains(it)).count(),
            )
        };
        let open: Vec<_> = suitable.into_iter().filter(is_open).collect();
        let choice = open.iter().min_by_key(|it| rank(it)).map(|best| {
            let differs_only_in_zone = |it: &&Choice<'_>| {
                let (own, other) = (it.offering, best.offering);
                (&it.instance_type.name, &own.capacity_type, own.price, rank(it))
                    == (&best.instance_type.name, &other.capacity_type, other.price, rank(best))
            };
            let equal: Vec<_> = open.iter().filter(differs_only_in_zone).collect();
            **equal.get(self.seen.turn % equal.len().max(1)).unwrap_or(&best)
        });
        let max_types = self.cloud.max_types_per_create;
        let most = if max_types > 0 { MAX_OFFERINGS_WITH_ALTERNATIVES } else { MAX_OFFERINGS };
        let Some(choice) = choice.filter(|_| failed.len() < most) else {
            let ceiling = claim.meta.annotations.get(keys::PRICE_CEILING);
            let price = ceiling.map(|it| format!(" at {it} per hour or less")).unwrap_or_default();
            let message = format!("no offering that suits the claim has capacity{price}");
            self.warn("InsufficientCapacityError", message);
            return Action::DeleteClaim("insufficient_capacity");
        };
        let pool = self.seen.launch.pool.as_ref().filter(|_| max_types > 0);
        let allowed = pool.map(|pool| allowance(self.at.view, pool, claim)).unwrap_or_default();
        let is_within_limits = |it: &Choice<'_>| {
            let [own, first] = [it, &choice].map(|it| &it.instance_type.capacity);
            allowed.entries().all(|(name, most)| own.amount(name) <= first.amount(name).max(*most))
        };
        let risk = |it: &Choice<'_>| {
            let (_, is_avoided, suspicions) = rank(it);
            (is_avoided, suspicions)
        };
        let highest_risk = risk(&choice);
        let others = open.iter().copied();
        let others = others.filter(|it| is_within_limits(it) && risk(it) <= highest_risk);
        // The cloud weighs risk too, and must not pick spot that costs more than on-demand.
        let on_demand = others.clone().find(|it| it.offering.capacity_type == "on-demand");
        let dearest = on_demand.filter(|_| choice.offering.capacity_type == "spot");
        let others =
            others.filter(|it| dearest.is_none_or(|most| it.offering.price <= most.offering.price));
        self.request(choice, choice.alternatives(others, max_types), catalogue, previous)
    }

    /// Records the attempt only once the call can begin, because its outcome is unknown from then on.
    fn request(
        &mut self,
        choice: Choice<'_>,
        alternatives: Vec<Choice<'_>>,
        catalogue: &Catalogue,
        previous: Option<Timestamp>,
    ) -> Action {
        match self.seen.has_slot {
            None if self.cloud.max_concurrent_calls.is_some() => return Action::AwaitSlot,
            Some(false) => {
                self.mark_throttled("the provider is busy with other create calls");
                return Action::RetryAfter(SLOT_RETRY);
            }
            None | Some(true) => {}
        }
        let claim = &mut self.decision.wanted;
        LaunchAttempt::CreateBegan(self.at.now).store(claim);
        claim.meta.annotations.set(keys::OFFERING, json!(choice.id()).to_string());
        claim.meta.annotations.set(keys::CLUSTER_ID, self.seen.launch.cluster_id.as_str());
        // An earlier attempt may have made the instance, so its annotations are kept.
        for (key, value) in self.seen.launch_annotations.iter() {
            if previous.is_none() || !claim.meta.annotations.contains(key) {
                claim.meta.annotations.set(key, value);
            }
        }
        let mut labelled = claim.clone();
        labelled.meta.labels = own_labels(claim, catalogue);
        let mut request = CreateRequest::new(self.seen.launch.clone(), labelled, choice)
            .with_alternatives(alternatives);
        request.previous_attempt = previous;
        Action::Create(Box::new(request))
    }

    fn sold_out(&mut self, offerings: Vec<OfferingId>, detail: &str) -> Option<Action> {
        let named = text::first_few(&offerings, 3);
        self.warn("InsufficientCapacityError", format!("{named}: {detail}"));
        note_unavailable(&mut self.decision.wanted, &offerings);
        self.decision.wait(Duration::ZERO)
    }

    fn after_create(
        &mut self,
        request: &CreateRequest,
        reply: &Result<Instance, Error>,
    ) -> Option<Action> {
        let (claim, now) = (&mut self.decision.wanted, self.at.now);
        let is_resumed = self.seen.lookup.as_ref().is_some_and(|it| it.found.is_some());
        let action = match reply {
            Ok(instance) if instance.provider_id.is_empty() => {
                let progress = instance.progress.as_deref();
                let message = progress.unwrap_or("the cloud is creating the instance");
                let message = text::one_line(message, MAX_MESSAGE_BYTES);
                claim.mark_waiting(Stage::Launched, "InstanceCreating", &message, now);
                let pause = age(claim.meta.created.unwrap_or(now), now) / 4;
                let pause = pause.clamp(Duration::from_millis(500), Duration::from_secs(10));
                return Some(Action::RetryAfter(pause));
            }
            Ok(instance) => return Some(self.adopt(instance)),
            Err(error) if error.is_throttled() => Some(self.after_error(error)),
            // The instance exists, so the claim can neither take another offering nor do without it.
            Err(error) if is_resumed => return Some(self.after_error(error)),
            Err(Error::Provider(CloudError::ClassNotReady(detail))) => {
                Some(self.class_not_ready(detail))
            }
            Err(Error::Provider(CloudError::InsufficientCapacity(detail))) => {
                self.sold_out(request.offerings().cloned().collect(), detail)
            }
            Err(Error::Provider(CloudError::Shortage(scope, detail))) => {
                self.sold_out(vec![scope.around(&request.offering)], detail)
            }
            Err(Error::Provider(CloudError::SoldOut(named, detail))) => {
                let mut named = BTreeSet::from_iter(named.iter().cloned());
                // Otherwise the same request would be repeated without end.
                if !request.offerings().any(|it| it.is_among(&named)) {
                    named.insert(request.offering.clone());
                }
                self.sold_out(named.into_iter().collect(), detail)
            }
            Err(error @ Error::Provider(CloudError::Refused(_))) => Some(self.after_error(error)),
            Err(error) => return Some(self.after_error(error)),
        };
        // This attempt made nothing, but the outcome of the one before it is still unknown.
        let claim = &mut self.decision.wanted;
        match request.previous_attempt {
            Some(attempt) => LaunchAttempt::CreateBegan(attempt).store(claim),
            None => claim
                .meta
                .annotations
                .retain(|key, _| ![keys::LAUNCH_ATTEMPT, keys::OFFERING].contains(&key)),
        }
        action
    }
}

/// Every process learns from this annotation what to avoid.
fn note_unavailable(claim: &mut Claim, offerings: &[OfferingId]) {
    if !offerings.is_empty() {
        let mut failed = claim.unavailable_offerings();
        failed.extend_from_slice(offerings);
        failed.truncate(2 * MAX_OFFERINGS_WITH_ALTERNATIVES);
        claim.meta.annotations.set(keys::UNAVAILABLE, json!(failed).to_string());
    }
}
