//! Gives a claim exactly one instance: a new one, a linked one, or the one that an earlier
//! attempt made.

use std::time::Duration;

use cloudprovider::{CreateRequest, Error as CloudError, Instance, InstanceState, Template};
use cluster_state::Kind;
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Catalogue, Choice, Claim, Key, Stage, keys};
use lifecycle_core::{ConditionStatus, Labels, Patch, Requirements, names, text};

use super::Draft;
use crate::{
    Error,
    runtime::{Cloud, Event, Next, Pacer, age, time_left},
};

const LONGEST_MESSAGE: usize = 300;
/// After so many offerings without capacity the claim is given up, and the pool plans anew.
const MOST_OFFERINGS: usize = 32;

/// How one turn of a launch ended.
enum Outcome {
    Launched,
    /// The cloud is still making the instance.
    Creating,
    /// The next offering can be tried at once.
    NextOffering,
    /// It did not work, and may later.
    Failed(String),
    /// Nothing new is known; the condition already says why.
    Waiting,
    /// The claim must go, for this reason.
    Hopeless(&'static str),
}

pub(super) async fn step(
    draft: &mut Draft<'_>,
    cloud: &Cloud,
    pacer: &Pacer<Key>,
    next: &mut Next,
) -> Result<(), Error> {
    let (key, claim) = (draft.claim.key(), &mut draft.claim);
    claim.meta.add_finalizer(keys::FINALIZER);
    if let (ApiVersion::V1, Some(class)) = (claim.version, &claim.spec.class)
        && names::is_label_value(&class.name)
    {
        claim.meta.labels.set(&class.kind.label(), class.name.as_str());
    }
    if claim.has_reached(Stage::Launched) {
        return Ok(());
    }
    if !claim.status.provider_id.is_empty() {
        claim.mark_reached(Stage::Launched, Timestamp::now());
        return Ok(());
    }
    if let Some(pause) = pacer.wait(&key) {
        next.within(pause);
        return Ok(());
    }

    let template = cloud.template_of(&draft.context.cluster.view(), claim);
    let outcome = match (Launch { draft, cloud, template }).turn().await {
        Err(error @ (Error::Provider(_) | Error::TimedOut { .. })) => {
            Outcome::Failed(error.to_string())
        }
        other => other?,
    };
    let (claim, now) = (&mut draft.claim, Timestamp::now());
    match outcome {
        Outcome::Launched => pacer.forget(&key),
        Outcome::NextOffering => next.within(Duration::ZERO),
        Outcome::Creating => {
            claim.mark_waiting(
                Stage::Launched,
                "InstanceCreating",
                "the cloud is creating the instance",
                now,
            );
            let pause = age(claim.meta.created.unwrap_or(now), now) / 4;
            next.within(
                pacer.hold(&key, pause.clamp(Duration::from_millis(500), Duration::from_secs(10))),
            );
        }
        Outcome::Waiting => next.within(
            pacer.hold(&key, draft.context.settings.gc_grace / 2 + Duration::from_millis(100)),
        ),
        Outcome::Failed(cause) => {
            let reason = if claim.link().is_some() { "LinkFailed" } else { "LaunchFailed" };
            let message = text::one_line(&cause, LONGEST_MESSAGE);
            claim.mark_waiting(Stage::Launched, reason, &message, now);
            draft.context.events.publish(Event::warning(claim, reason, &message));
            next.within(pacer.back_off(&key));
        }
        Outcome::Hopeless(reason) => draft.give_up(reason).await?,
    }
    Ok(())
}

struct Launch<'a, 'b> {
    draft: &'a mut Draft<'b>,
    cloud: &'a Cloud,
    template: Template,
}

impl Launch<'_, '_> {
    async fn turn(&mut self) -> Result<Outcome, Error> {
        let claim = &self.draft.claim;
        if claim.provider_id().is_some() {
            return self.find_known_instance().await;
        }
        let Some(attempt) = claim.annotated_time(keys::LAUNCH_ATTEMPT) else {
            return self.create(None).await;
        };
        // Judged before the look-up, whose answer may be as old as its start.
        let must_wait = !self.cloud.info.idempotent && self.is_settling(attempt);
        match self.cloud.get(&self.cloud.instance_of(claim)).await? {
            Some(found) if found.state == InstanceState::Terminating => {
                Ok(Outcome::Hopeless("garbage_collected"))
            }
            Some(found) if !found.provider_id.is_empty() => self.adopt(&found, None).await,
            None if must_wait => Ok(Outcome::Waiting),
            Some(_) | None => self.create(Some(attempt)).await,
        }
    }

    fn is_settling(&self, since: Timestamp) -> bool {
        time_left(since, self.cloud.settling_time(&self.draft.context.settings), Timestamp::now())
            .is_some()
    }

    /// The claim names its instance: by a link, or by a record that outlived its status.
    async fn find_known_instance(&mut self) -> Result<Outcome, Error> {
        self.draft.save_metadata(Patch::new()).await?;
        let (context, claim) = (self.draft.context, &self.draft.claim);
        let began = Timestamp::now();
        let found = self.cloud.get(&self.cloud.instance_of(claim)).await?;
        if let Some(found) = found.filter(|found| found.state != InstanceState::Terminating) {
            return self.adopt(&found, None).await;
        }
        // A new instance may not show yet. Its age is unknown, so the grace runs from the first miss.
        let missed = claim.annotated_time(keys::LAUNCH_ATTEMPT).unwrap_or_else(Timestamp::now);
        let is_fresh = claim.link().is_none()
            && claim.instance_uid() == claim.meta.uid
            && time_left(missed, context.settings.gc_grace, began).is_some();
        let claim = &mut self.draft.claim;
        if is_fresh {
            claim.meta.annotations.set(keys::LAUNCH_ATTEMPT, missed.to_string());
        } else {
            context.feeds.refresh(Kind::Node).await?;
            if !context.cluster.view().nodes_of(claim).any(|node| node.may_be_ready()) {
                return Ok(Outcome::Hopeless("garbage_collected"));
            }
        }
        let id = claim.provider_id().unwrap_or_default();
        Ok(Outcome::Failed(format!("the cloud does not show the instance {id}")))
    }

    /// Why the claim's node class cannot be used, if it cannot.
    fn class_problem(&self) -> Option<Outcome> {
        let name = &self
            .draft
            .claim
            .spec
            .class
            .as_ref()
            .filter(|_| self.cloud.info.has_class_objects)?
            .name;
        let Some(class) = &self.template.class else {
            // It may have been applied together with the claim, and be on its way.
            return Some(Outcome::Failed(format!(
                "the {} {name} does not exist",
                self.cloud.info.class_kind.kind
            )));
        };
        match class.status.conditions.get("Ready")?.status {
            ConditionStatus::True => None,
            ConditionStatus::False => Some(self.class_not_ready(name)),
            ConditionStatus::Unknown => {
                Some(Outcome::Failed(format!("the node class {name} is not ready yet")))
            }
        }
    }

    fn class_not_ready(&self, detail: &str) -> Outcome {
        let message = format!("the node class is not ready: {detail}");
        self.draft.context.events.publish(Event::warning(
            &self.draft.claim,
            "NodeClassNotReady",
            &message,
        ));
        Outcome::Hopeless("nodeclass_not_ready")
    }

    fn out_of_capacity(&self, detail: &str) {
        self.draft.context.events.publish(Event::warning(
            &self.draft.claim,
            "InsufficientCapacityError",
            detail,
        ));
    }

    async fn create(&mut self, previous: Option<Timestamp>) -> Result<Outcome, Error> {
        if let Some(problem) = self.class_problem() {
            return Ok(problem);
        }
        let catalogue = self.cloud.catalogue(&self.template).await?;
        let claim = &self.draft.claim;
        let suitable = suitable_offerings(claim, &catalogue);
        if suitable.is_empty() {
            return Ok(Outcome::Failed(
                "no instance type meets the claim's requirements and requests".into(),
            ));
        }
        let mut failed = claim.unavailable_offerings();
        let is_open =
            |choice: &Choice<'_>| choice.offering.available && !failed.contains(&choice.id());
        let Some(choice) =
            suitable.into_iter().find(is_open).filter(|_| failed.len() < MOST_OFFERINGS)
        else {
            self.out_of_capacity("no offering that suits the claim has capacity");
            return Ok(Outcome::Hopeless("insufficient_capacity"));
        };

        // The lock makes sure that this copy is current: not launched, and not deleted.
        let annotations = &mut self.draft.claim.meta.annotations;
        annotations.set(keys::LAUNCH_ATTEMPT, Timestamp::now().to_string());
        // If an earlier attempt may have made the machine, what was noted for that one stands.
        for (key, value) in self.cloud.launch_annotations(&self.template).iter() {
            if previous.is_none() || !annotations.contains(key) {
                annotations.set(key, value);
            }
        }
        self.draft.save_metadata_if_current().await?;
        let mut labelled = self.draft.claim.clone();
        labelled.meta.labels = own_labels(&labelled, &catalogue);
        let mut request = CreateRequest::new(self.template.clone(), labelled, choice);
        request.previous_attempt = previous;

        let refusal = match self.cloud.create(&request).await {
            Ok(instance) if instance.provider_id.is_empty() => return Ok(Outcome::Creating),
            Ok(instance) => return self.adopt(&instance, Some(&catalogue)).await,
            Err(Error::Provider(CloudError::ClassNotReady(detail))) => {
                self.class_not_ready(&detail)
            }
            Err(Error::Provider(CloudError::InsufficientCapacity(detail))) => {
                self.out_of_capacity(&format!("{}: {detail}", choice.id()));
                failed.push(choice.id());
                let failed = serde_json::json!(failed).to_string();
                self.draft.claim.meta.annotations.set(keys::UNAVAILABLE, failed);
                Outcome::NextOffering
            }
            Err(error) => return Err(error),
        };
        // This attempt is known to have made nothing, which says nothing of the one before.
        let annotations = &mut self.draft.claim.meta.annotations;
        match previous {
            Some(attempt) => annotations.set(keys::LAUNCH_ATTEMPT, attempt.to_string()),
            None => drop(annotations.remove(keys::LAUNCH_ATTEMPT)),
        }
        Ok(refusal)
    }

    async fn adopt(
        &mut self,
        instance: &Instance,
        catalogue: Option<&Catalogue>,
    ) -> Result<Outcome, Error> {
        let catalogue = match catalogue {
            Some(catalogue) => catalogue.clone(),
            None => self.cloud.catalogue(&self.template).await?,
        };
        record_launch(&mut self.draft.claim, instance, &catalogue, Timestamp::now());
        self.draft.save_metadata(Patch::new()).await?;
        Ok(Outcome::Launched)
    }
}

/// The offerings that a claim could be launched as, the cheapest first.
pub(crate) fn suitable_offerings<'a>(claim: &Claim, catalogue: &'a Catalogue) -> Vec<Choice<'a>> {
    let mut requirements: Requirements = claim.spec.requirements.iter().collect();
    // The claim's labels win on its Node, so the machine had better match them.
    requirements.add_labels(&claim.meta.labels);
    catalogue.suitable(&requirements, &claim.spec.requests)
}

/// The claim's labels, over those that its requirements call for and no offering gives.
pub(crate) fn own_labels(claim: &Claim, catalogue: &Catalogue) -> Labels {
    let mut labels =
        catalogue.derived_labels(claim.version, &claim.spec.requirements.iter().collect());
    labels.overlay(&claim.meta.labels);
    labels
}

/// Makes `claim` describe `instance`.
pub(crate) fn record_launch(
    claim: &mut Claim,
    instance: &Instance,
    catalogue: &Catalogue,
    now: Timestamp,
) {
    let instance_type = catalogue.get(&instance.instance_type);
    let mut labels = instance_type.map(|it| it.labels.clone()).unwrap_or_default();
    let offerings = instance_type.into_iter().flat_map(|it| &it.offerings);
    let mut same_place =
        offerings.filter(|o| o.zone == instance.zone && o.capacity_type == instance.capacity_type);
    // Offerings that differ only in labels are told apart by the instance's own.
    let agrees = |labels: &Labels| {
        labels.iter().all(|(key, value)| instance.labels.get(key).is_none_or(|own| own == value))
    };
    if let Some(offering) = same_place.find(|offering| agrees(&offering.labels)) {
        labels.overlay(&offering.labels);
    }
    let stated = [
        (names::INSTANCE_TYPE, &instance.instance_type),
        (names::ZONE, &instance.zone),
        (keys::CAPACITY_TYPE, &instance.capacity_type),
    ];
    for (key, value) in stated.into_iter().filter(|(_, value)| !value.is_empty()) {
        labels.set(key, value.as_str());
    }
    labels.overlay(&instance.labels);
    labels.overlay(&own_labels(claim, catalogue));
    claim.meta.labels = labels;
    claim.meta.annotations.overlay(&instance.annotations);

    let mut sized = instance_type.cloned().unwrap_or_default();
    sized.capacity.overlay(&instance.capacity);
    claim.status.allocatable = sized.allocatable().normalized();
    claim.status.capacity = sized.capacity.normalized();
    if let (ApiVersion::V1, Some(image)) = (claim.version, &instance.image_id) {
        claim.status.image_id.clone_from(image);
    }
    claim.record_instance(&instance.provider_id);
    claim.mark_reached(Stage::Launched, now);
}
