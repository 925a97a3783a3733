//! The leader's work: each class's finalizer, hash and status, and the clean-up in AWS.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use cloudprovider::{Error, Leader};
use futures::future::join_all;
use jiff::Timestamp;
use kube::{
    Api,
    api::{self, ApiResource, DynamicObject, PatchParams},
};
use lifecycle_api::{Claim, NodeClass};
use lifecycle_core::{Labels, Meta, Patch, text::first_few};
use tokio::time::{Instant, sleep};

use super::{
    Classes, EC2NodeClass, Problem, Spec, claims_of,
    cluster::in_time,
    hash, keys,
    selectors::uncounted,
    status::{self, Status},
};
use crate::{launch_template::IDLE, user_data::Node};

/// A pass makes calls only for the answers that have expired.
const TICK: Duration = Duration::from_secs(5);
/// Keeps a wave of deleted claims from causing a pass for each.
const PAUSE: Duration = Duration::from_millis(50);
const PROFILE_SWEEP: Duration = Duration::from_mins(30);

/// Stores what was found. A list is emptied if nothing matches, but stays if AWS did not answer.
fn keep<T: Default>(slot: &mut T, found: Result<T, Problem>) -> Result<(), Problem> {
    if let Err(Problem::Unusable { .. }) = found {
        *slot = T::default();
    }
    found.map(|it| *slot = it)
}

impl Classes {
    pub(crate) async fn run(&self, leader: &dyn Leader) -> Result<(), Error> {
        tokio::join!(self.reconcile_forever(leader), self.sweep_forever(leader));
        Ok(())
    }

    async fn reconcile_forever(&self, leader: &dyn Leader) {
        let mut logged = Vec::new();
        loop {
            let classes = leader.classes();
            let passes: Vec<_> = classes.iter().map(|it| self.reconcile(it, leader)).collect();
            let outcomes = classes.iter().zip(join_all(passes).await);
            let failed =
                outcomes.filter_map(|(class, it)| Some((class.meta.name.clone(), it.err()?)));
            let failed: Vec<_> = failed.collect();
            for (class, problem) in failed.iter().filter(|it| !logged.contains(*it)) {
                tracing::warn!(class, "cannot reconcile the EC2NodeClass: {problem}");
            }
            logged = failed;
            sleep(PAUSE).await;
            tokio::select! {
                biased;
                () = leader.changed() => {}
                () = sleep(TICK) => {}
            }
        }
    }

    async fn sweep_forever(&self, leader: &dyn Leader) {
        let (mut unused, mut due) = (BTreeSet::new(), Instant::now());
        loop {
            if let Err(error) = self.delete_idle_templates(IDLE).await {
                tracing::warn!("cannot delete the idle launch templates: {error}");
            }
            if due <= Instant::now() {
                due = Instant::now() + PROFILE_SWEEP;
                if let Err(error) = self.delete_unused_profiles(leader, &mut unused).await {
                    tracing::warn!("cannot delete the unused instance profiles: {error}");
                }
            }
            sleep(IDLE).await;
        }
    }

    /// Sends `patch`, and returns the class's new version. `None` means that the class has changed
    /// or gone, which leads to another pass.
    async fn write(
        &self,
        stored: &Meta,
        patch: Patch,
        is_status: bool,
    ) -> Result<Option<String>, Problem> {
        let (Some(kube), Some(body)) = (&self.kube, patch.locked().against(stored)) else {
            return Ok(Some(stored.resource_version.clone()));
        };
        let resource = ApiResource::erase::<EC2NodeClass>(&());
        let classes = Api::<DynamicObject>::all_with(kube.clone(), &resource);
        let (name, body, params) =
            (&stored.name, api::Patch::Merge(body), PatchParams::apply("joiner"));
        let request = async {
            let reply = match is_status {
                true => classes.patch_status(name, &params, &body).await,
                false => classes.patch(name, &params, &body).await,
            };
            match reply {
                Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(None),
                reply => reply.map(|it| it.metadata.resource_version),
            }
        };
        in_time("write it", request).await
    }

    async fn reconcile(&self, class: &NodeClass, leader: &dyn Leader) -> Result<(), Problem> {
        if class.meta.is_deleting() {
            return self.finalize(class, leader).await;
        }
        let mut meta = class.meta.clone();
        meta.add_finalizer(keys::FINALIZER);
        let spec = Spec::read(&class.spec);
        let mut hash = None;
        if let Ok(spec) = &spec
            && let Ok(ca_bundle) = self.ca_bundle().await
        {
            let computed = hash::compute(spec, &ca_bundle);
            let wanted = hash.insert(hash::wanted(class, &computed).to_owned());
            meta.annotations.overlay(&hash::annotations(wanted));
            meta.annotations.set(keys::COMPUTED_HASH, format!("{}/{computed}", meta.generation));
        }
        // The finalizer comes before the profile is made, and the hash before the class is Ready.
        let patch = Patch::new().metadata(&class.meta, &meta);
        let Some(version) = self.write(&class.meta, patch, false).await? else { return Ok(()) };
        meta.resource_version = version;

        let is_hashed = hash.is_some();
        let wanted = self.wanted_status(class, spec, is_hashed).await;
        self.write(&meta, Status::of(class).patch_to(&wanted), true).await?;
        match hash {
            Some(hash) => restamp(class, &hash, leader).await,
            None => Ok(()),
        }
    }

    pub(super) async fn wanted_status(
        &self,
        class: &NodeClass,
        spec: Result<Spec, Problem>,
        is_hashed: bool,
    ) -> Status {
        let (mut it, mut dropped) = (Status::of(class), Vec::new());
        let outcomes = match spec {
            Err(problem) => vec![(status::VALID, Err(problem))],
            Ok(spec) => {
                let mut subnets = self.subnets(&spec).await.map(uncounted);
                // Their order follows the free addresses, which is not worth a write.
                if let Ok(new) = &mut subnets
                    && new.len() == it.subnets.len()
                    && new.iter().all(|subnet| it.subnets.contains(subnet))
                {
                    new.clone_from(&it.subnets);
                }
                let (images, groups) = (self.images(&spec).await, self.groups(&spec).await);
                let reservations = self.stock(&spec).await.map(uncounted);
                let profile = self.profile(class, &spec).await.map(Some);
                let valid = keep(&mut dropped, self.try_user_data(&spec).await);
                let not_hashed = || Problem::Unknown("the class has no hash yet".into());
                vec![
                    (status::IMAGES, keep(&mut it.amis, images)),
                    (status::SUBNETS, keep(&mut it.subnets, subnets)),
                    (status::GROUPS, keep(&mut it.security_groups, groups)),
                    (status::RESERVATIONS, keep(&mut it.capacity_reservations, reservations)),
                    (status::PROFILE, keep(&mut it.instance_profile, profile)),
                    (status::PLACEMENT, Ok(())),
                    (status::VALID, valid.and(is_hashed.then_some(()).ok_or_else(not_hashed))),
                ]
            }
        };
        it.conditions = status::conditions(class, &outcomes, &dropped, Timestamp::now());
        it
    }

    /// Builds the user data of a plain node, and names the settings that it leaves out.
    async fn try_user_data(&self, spec: &Spec) -> Result<Vec<String>, Problem> {
        let (cluster, labels) = (&self.cluster(spec.family()).await?, &Labels::new());
        let node = Node { spec, cluster, labels, taints: &[], max_pods: 110, image_name: "" };
        Ok(node.user_data()?.dropped)
    }

    async fn finalize(&self, class: &NodeClass, leader: &dyn Leader) -> Result<(), Problem> {
        if !class.meta.has_finalizer(keys::FINALIZER) {
            return Ok(());
        }
        let claims = leader.claims();
        let mut names: Vec<_> = claims_of(&claims, class).map(|it| it.meta.name.as_str()).collect();
        if !names.is_empty() {
            names.sort_unstable();
            let message = format!("it is deleted once its claims are: {}", first_few(&names, 5));
            let outcome = (status::VALID, Err(Problem::unusable("Terminating", message)));
            let (held, now) = (Status::of(class), Timestamp::now());
            let conditions = status::conditions(class, &[outcome], &[], now);
            let patch = held.patch_to(&Status { conditions, ..held.clone() });
            return self.write(&class.meta, patch, true).await.map(drop);
        }
        // Through the cache, so that a failure is repeated with back-off.
        let clean_up = async {
            self.delete_profiles_of(class, leader).await?;
            self.delete_templates_of(&class.meta.name).await?;
            Ok(((), TICK))
        };
        self.clean_ups.get(&class.meta.uid, clean_up).await?;
        let mut meta = class.meta.clone();
        meta.remove_finalizer(keys::FINALIZER);
        self.write(&class.meta, Patch::new().metadata(&class.meta, &meta), false).await.map(drop)
    }
}

async fn restamp(class: &NodeClass, hash: &str, leader: &dyn Leader) -> Result<(), Problem> {
    let claims = leader.claims();
    let outdated = claims_of(&claims, class).filter_map(|it| Some((it, hash::restamp(it, hash)?)));
    let outdated: Vec<(&Arc<Claim>, Labels)> = outdated.collect();
    let mut outcome = Ok(());
    for (claim, annotations) in outdated {
        if let Err(error) = leader.annotate(claim, &annotations).await {
            let name = &claim.meta.name;
            outcome = Err(Problem::Unknown(format!("cannot update the hash of {name}: {error}")));
        }
    }
    outcome
}
