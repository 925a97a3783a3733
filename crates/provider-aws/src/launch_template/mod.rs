//! Launch templates, which are named after their content, made on demand and deleted when idle.

mod data;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use cloudprovider::{CreateRequest, Error, OfferingId, digest::digest};
use jiff::Timestamp;
use lifecycle_api::keys::{CAPACITY_TYPE, NODE_POOL};
use lifecycle_core::Labels;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use self::data::Launch;
use crate::{
    catalogue::tenancy,
    class::{
        Classes, Counted, Problem, Reservation, Spec, Subnet, check_node, image_for, keys,
        unless_done,
    },
    client::{AwsError, filter, tag_list},
    user_data::Node,
};

/// A template is deleted once it has not been used for this long.
pub(crate) const IDLE: Duration = Duration::from_mins(10);
/// The stock IAM policy wants the tag of a pool on everything. No pool can have this name.
const NO_POOL: &str = "_none";

/// All that a fleet request needs from the class.
#[derive(Debug, Clone)]
pub(crate) struct LaunchPlan {
    /// The tags that do not depend on the claim.
    pub(crate) tags: BTreeMap<String, String>,
    pub(crate) context: Option<String>,
    /// For the claim.
    pub(crate) annotations: Labels,
    pub(crate) templates: Vec<Template>,
    /// All that the class selects.
    subnets: Vec<Subnet>,
}

#[derive(Debug, Clone)]
pub(crate) struct Template {
    pub(crate) name: String,
    pub(crate) image_id: String,
    pub(crate) reservation: Option<Reservation>,
    pub(crate) overrides: Vec<Override>,
    /// Also an estimate of the addresses that its instance will take.
    max_pods: i64,
    efas: i64,
}

#[derive(Debug, Clone)]
pub(crate) struct Override {
    pub(crate) offering: OfferingId,
    pub(crate) subnet_id: String,
}

/// The templates that this process knows to exist.
#[derive(Default)]
pub(crate) struct Templates {
    last_used: Mutex<HashMap<String, Instant>>,
    /// Keeps the launches of one burst from all making the same template.
    making: tokio::sync::Mutex<()>,
}

impl Templates {
    /// Whether it is known. If so, it counts as used.
    fn touch(&self, name: &str) -> bool {
        self.last_used.lock().get_mut(name).map(|at| *at = Instant::now()).is_some()
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TemplateItem {
    launch_template_name: String,
    create_time: Timestamp,
}

/// The subnet in `zone` that has the most free addresses.
fn roomiest<'a>(all: &'a [Subnet], counts: &[Counted<Subnet>], zone: &str) -> Option<&'a Subnet> {
    let free =
        |it: &&Subnet| counts.iter().find(|held| held.it.id == it.id).map_or(0, |it| it.free);
    all.iter().rev().filter(|it| it.zone == zone).max_by_key(free)
}

impl Classes {
    /// Makes the templates for those of `offerings` that the class can launch. After any error,
    /// nothing has been launched.
    pub(crate) async fn launch_plan(
        &self,
        request: &CreateRequest,
        offerings: &[&OfferingId],
    ) -> Result<LaunchPlan, Error> {
        let plan = self.plan(request, offerings).await.map_err(Problem::into_refusal)?;
        if plan.templates.is_empty() {
            let all = offerings.iter().map(|it| (*it).clone()).collect();
            let cause = "the class has no subnet, image or reservation for the offering";
            return Err(Error::SoldOut(all, cause.into()));
        }
        Ok(plan)
    }

    async fn plan(
        &self,
        request: &CreateRequest,
        offerings: &[&OfferingId],
    ) -> Result<LaunchPlan, Problem> {
        let Some(class) = &request.template.class else {
            return Err(Problem::Unknown("the claim needs an EC2NodeClass".into()));
        };
        check_node(&request.claim.spec)?;
        let spec = &Spec::read(&class.spec)?;
        let found = &self.found(class, spec).await?;
        let (region, cluster) = (self.region().await?, &self.cluster(spec.family()).await?);
        let profile = &self.launch_profile(class, spec).await?;
        let counts = self.subnets(spec).await.unwrap_or_default();
        let is_reserved = offerings.iter().any(|it| it.capacity_type == "reserved");
        let stock = if is_reserved { self.stock(spec).await? } else { Vec::new() };
        let requests = &request.claim.spec.requests;

        let mut templates: Vec<Template> = Vec::new();
        for &offering in offerings {
            let Some(hardware) = region.get(&offering.instance_type) else { continue };
            let Some(image) = image_for(&found.amis, &hardware.labels) else { continue };
            let Some(subnet) = roomiest(&found.subnets, &counts, &offering.zone) else { continue };
            let mut reservations = stock.iter().map(|counted| &counted.it);
            let reservation =
                reservations.find(|it| Some(&it.id) == offering.reservation_id.as_ref());
            // A fleet has one market, which follows from the kind of reservation.
            let market = |it: Option<&Reservation>| it.map(|it| (it.is_block(), it.interruptible));
            if reservation.is_some() != is_reserved
                || templates.iter().any(|it| market(it.reservation.as_ref()) != market(reservation))
            {
                continue;
            }
            let max_pods = hardware.pods(spec, self.settings.reserved_enis);
            let efas = if requests.contains(keys::EFA) { hardware.efas(spec) } else { 0 };
            let own = (&image.id, reservation, max_pods, efas);
            let is_alike = |it: &&mut Template| {
                (&it.image_id, it.reservation.as_ref(), it.max_pods, it.efas) == own
            };
            let new = Override { offering: offering.clone(), subnet_id: subnet.id.clone() };
            match templates.iter_mut().find(is_alike) {
                Some(template) => template.overrides.push(new),
                None => templates.push(Template {
                    name: String::new(),
                    image_id: image.id.clone(),
                    reservation: reservation.cloned(),
                    overrides: vec![new],
                    max_pods,
                    efas,
                }),
            }
        }

        let mut tags = self.tags(&class.meta.name, spec);
        tags.insert(NODE_POOL.into(), request.claim.pool_name().unwrap_or(NO_POOL).into());
        let (mut labels, taints) = (request.register_labels.clone(), &request.register_taints);
        let capacity_type = request.offering.capacity_type.as_str();
        labels.set(CAPACITY_TYPE, capacity_type);
        for template in &mut templates {
            let image = found.amis.iter().find(|it| it.id == template.image_id);
            let image_name = image.and_then(|it| it.name.as_deref()).unwrap_or_default();
            let max_pods = template.max_pods;
            let launch = Launch {
                node: Node { spec, cluster, labels: &labels, taints, max_pods, image_name },
                template,
                found,
                profile,
                tags: &tags,
                capacity_type,
                tenancy: tenancy(&request.template),
                has_enclave: requests.contains("eks.amazonaws.com/nip-slots"),
                region: self.client.region(),
                targets_reservations: self.settings.reserved_capacity,
            };
            let data = launch.data()?;
            template.name = self.ensure_template(data, &tags).await?;
        }
        let mut annotations = self.launch_annotations(&request.template);
        annotations.set(keys::PROFILE, profile.as_str());
        let (context, subnets) = (spec.context.clone(), found.subnets.clone());
        Ok(LaunchPlan { tags, context, annotations, templates, subnets })
    }

    async fn ensure_template(
        &self,
        data: Value,
        tags: &BTreeMap<String, String>,
    ) -> Result<String, AwsError> {
        // The data has the tags too, so clusters and pools never share a name.
        let name = format!("{}{}", keys::PREFIX, digest(&data.to_string()));
        if self.templates.touch(&name) {
            return Ok(name);
        }
        let _turn = self.templates.making.lock().await;
        if !self.templates.touch(&name) {
            let tags = json!([{"ResourceType": "launch-template", "Tag": tag_list(tags)}]);
            let input = json!({"LaunchTemplateName": name, "LaunchTemplateData": data, "TagSpecification": tags});
            let create = || self.client.ec2("CreateLaunchTemplate", &input);
            unless_done("InvalidLaunchTemplateName.AlreadyExistsException", create).await?;
            self.templates.last_used.lock().insert(name.clone(), Instant::now());
        }
        Ok(name)
    }

    /// Has the next plan make these templates again, because EC2 has not found one.
    pub(crate) fn forget_templates(&self, plan: &LaunchPlan) {
        let is_kept = |name: &String| plan.templates.iter().all(|it| it.name != *name);
        self.templates.last_used.lock().retain(|name, _| is_kept(name));
    }

    /// Has the next plan avoid the subnet, and says whether the class has another in its zone.
    pub(crate) fn subnet_is_full(&self, plan: &LaunchPlan, subnet_id: &str) -> bool {
        self.avoid_subnet(subnet_id, &plan.subnets)
    }

    /// Counts the addresses and the reservation that an instance of `offering` has taken.
    pub(crate) fn launched(&self, plan: &LaunchPlan, offering: &OfferingId) {
        for template in &plan.templates {
            for used in template.overrides.iter().filter(|it| it.offering == *offering) {
                self.take(&used.subnet_id, template.max_pods, offering.reservation_id.as_deref());
            }
        }
    }

    /// The templates that Joiner or Karpenter has made for this cluster, or for one class of it.
    async fn list_templates(&self, class: Option<&str>) -> Result<Vec<TemplateItem>, AwsError> {
        let tag = |key, value| filter(&format!("tag:{key}"), [value]);
        let cluster = tag(keys::CLUSTER_NAME, self.settings.cluster_name.as_str());
        // A managed node group's templates have the cluster's tag too.
        let class = match class {
            Some(name) => tag(keys::NODE_CLASS, name),
            None => filter("tag-key", [keys::NODE_CLASS]),
        };
        let input = json!({"Filter": [cluster, class], "MaxResults": 200});
        let mut all: Vec<TemplateItem> = self.client.list("DescribeLaunchTemplates", input).await?;
        all.retain(|it| it.launch_template_name.starts_with(keys::PREFIX));
        Ok(all)
    }

    /// Instances do not need their template once they are launched.
    async fn delete_templates(&self, all: Vec<TemplateItem>) -> Result<(), AwsError> {
        let mut outcome = Ok(());
        for TemplateItem { launch_template_name: name, .. } in all {
            let input = json!({"LaunchTemplateName": name});
            let delete = || self.client.ec2("DeleteLaunchTemplate", &input);
            outcome = unless_done("InvalidLaunchTemplateName.NotFoundException", delete)
                .await
                .and(outcome);
            self.templates.last_used.lock().remove(&name);
        }
        outcome
    }

    pub(crate) async fn delete_templates_of(&self, class: &str) -> Result<(), AwsError> {
        self.delete_templates(self.list_templates(Some(class)).await?).await
    }

    /// Deletes the templates that were neither made nor used within `idle`.
    pub(crate) async fn delete_idle_templates(&self, idle: Duration) -> Result<(), AwsError> {
        let mut all = self.list_templates(None).await?;
        {
            let (mut used, now) = (self.templates.last_used.lock(), Timestamp::now());
            used.retain(|_, at| at.elapsed() < idle);
            all.retain(|it| {
                let age =
                    Duration::try_from(now.duration_since(it.create_time)).unwrap_or_default();
                age >= idle && !used.contains_key(&it.launch_template_name)
            });
        }
        self.delete_templates(all).await
    }
}
