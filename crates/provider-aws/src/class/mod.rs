//! EC2NodeClasses: their spec, what their selectors find, their status and their drift.

mod cached;
mod check;
mod cluster;
mod drift;
mod hash;
mod images;
pub(crate) mod keys;
mod problem;
mod profiles;
mod reconcile;
mod selectors;
pub(crate) mod spec;
mod status;
#[cfg(test)]
pub(crate) mod tests;

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use cloudprovider::{Call, Grant, LaunchContext, Reach};
use lifecycle_api::{Claim, NodeClass};
use lifecycle_core::Labels;

pub use self::spec::{EC2NodeClass, class_crd};
pub(crate) use self::{
    cached::Cached,
    check::{DISK_SIZE, Family, check_node, given, threshold},
    cluster::Cluster,
    drift::Placement,
    images::architecture,
    problem::{Problem, unless_done},
    selectors::Counted,
    spec::Spec,
    status::{Image, Reservation, Status, Subnet, image_for},
};
use self::{
    selectors::uncounted,
    spec::{GroupTerm, ImageTerm, ReservationTerm, SubnetTerm},
    status::SecurityGroup,
};
use crate::{catalogue::Catalogues, client::Client, launch_template::Templates};

/// The rights that classes need in Kubernetes. The reconciler runs with the controller that creates.
pub(crate) const GRANTS: &[Grant] = &[
    Grant::new(Call::Create, Reach::Cluster, "ec2nodeclasses.karpenter.k8s.aws", &["patch"]),
    Grant::new(Call::Create, Reach::Cluster, "ec2nodeclasses/status.karpenter.k8s.aws", &["patch"]),
    Grant::new(Call::Create, Reach::Namespace("kube-system"), "services", &["get"])
        .named("kube-dns"),
];

/// The provider's flags that concern classes.
#[derive(Debug, Clone)]
pub(crate) struct ClassSettings {
    /// It may be empty where only the catalogue is asked for.
    pub(crate) cluster_name: String,
    pub(crate) cluster_endpoint: Option<String>,
    pub(crate) cluster_ca_bundle: Option<String>,
    pub(crate) isolated_vpc: bool,
    pub(crate) eks_control_plane: bool,
    /// A fraction, despite Karpenter's name for it.
    pub(crate) vm_memory_overhead_percent: f64,
    pub(crate) reserved_enis: u32,
    /// Without it, on-demand instances use any open reservation, and classes select none.
    pub(crate) reserved_capacity: bool,
    pub(crate) ami_refresh_interval: Duration,
    pub(crate) subnet_refresh_interval: Duration,
}

impl Default for ClassSettings {
    fn default() -> Self {
        Self {
            cluster_name: String::new(),
            cluster_endpoint: None,
            cluster_ca_bundle: None,
            isolated_vpc: false,
            eks_control_plane: false,
            vm_memory_overhead_percent: 0.075,
            reserved_enis: 0,
            reserved_capacity: true,
            ami_refresh_interval: Duration::from_mins(5),
            subnet_refresh_interval: Duration::from_mins(2),
        }
    }
}

/// All that the provider knows about classes. Classes that have the same selector share its answer.
pub(crate) struct Classes {
    pub(crate) client: Arc<Client>,
    pub(crate) settings: ClassSettings,
    pub(crate) catalogues: Catalogues,
    pub(crate) templates: Templates,
    kube: Option<kube::Client>,
    described: Cached<(), Arc<cluster::Described>>,
    version: Cached<(), String>,
    dns: Cached<(), Option<IpAddr>>,
    subnets: Cached<Vec<SubnetTerm>, Vec<Counted<Subnet>>>,
    groups: Cached<Vec<GroupTerm>, Vec<SecurityGroup>>,
    stock: Cached<Vec<ReservationTerm>, Vec<Counted<Reservation>>>,
    /// By the name of the release's first parameter.
    releases: Cached<String, Vec<(String, images::Variant)>>,
    /// By the terms, and the IDs of their alias.
    images: Cached<(Vec<ImageTerm>, Vec<String>), Vec<Image>>,
    /// By the class's name, its UID and its role.
    profiles: Cached<[String; 3], String>,
    /// By the class's UID.
    clean_ups: Cached<String, ()>,
}

fn claims_of<'a>(
    claims: &'a [Arc<Claim>],
    class: &'a NodeClass,
) -> impl Iterator<Item = &'a Arc<Claim>> {
    claims.iter().filter(|it| it.spec.class.as_ref().is_some_and(|it| it.name == class.meta.name))
}

impl Classes {
    pub(crate) fn new(
        client: Arc<Client>,
        kube: Option<kube::Client>,
        settings: ClassSettings,
    ) -> Self {
        Self {
            client,
            settings,
            kube,
            catalogues: Catalogues::default(),
            templates: Templates::default(),
            described: Cached::default(),
            version: Cached::default(),
            dns: Cached::default(),
            subnets: Cached::default(),
            groups: Cached::default(),
            stock: Cached::default(),
            releases: Cached::default(),
            images: Cached::default(),
            profiles: Cached::default(),
            clean_ups: Cached::default(),
        }
    }

    /// The class's status, if that is about its present spec. All processes then agree on it.
    fn current_status(class: &NodeClass) -> Option<Status> {
        let status = status::is_current(class).then(|| Status::of(class))?;
        let sizes = [status.subnets.len(), status.security_groups.len(), status.amis.len()];
        (!sizes.contains(&0)).then_some(status)
    }

    /// The subnets, security groups and images of a class. This changes nothing in AWS.
    pub(crate) async fn found(&self, class: &NodeClass, spec: &Spec) -> Result<Status, Problem> {
        if let Some(status) = Self::current_status(class) {
            return Ok(status);
        }
        // An alias needs a cluster's version. Without any images, every type is taken to have one.
        let can_resolve = spec.alias().is_none() || self.has_cluster();
        Ok(Status {
            subnets: uncounted(self.subnets(spec).await?),
            security_groups: self.groups(spec).await?,
            amis: if can_resolve { self.images(spec).await? } else { Vec::new() },
            ..Status::default()
        })
    }

    /// The instance profile for a launch, which is made if the reconciler has not done that yet.
    pub(crate) async fn launch_profile(
        &self,
        class: &NodeClass,
        spec: &Spec,
    ) -> Result<String, Problem> {
        match Self::current_status(class).and_then(|it| it.instance_profile) {
            Some(name) => Ok(name),
            None => self.profile(class, spec).await,
        }
    }

    /// The tags of everything that is made for a class.
    pub(crate) fn tags(&self, class: &str, spec: &Spec) -> BTreeMap<String, String> {
        let cluster = self.settings.cluster_name.as_str();
        let owner = format!("{}{cluster}", keys::OWNER_PREFIX);
        let own = [(&*owner, "owned"), (keys::CLUSTER_NAME, cluster), (keys::NODE_CLASS, class)];
        let all = spec.tags.iter().flat_map(|it| it.iter()).chain(own);
        all.map(|(key, value)| (key.into(), value.into())).collect()
    }

    /// The class's hash and profile, as far as they are known without a call.
    pub(crate) fn launch_annotations(&self, context: &LaunchContext) -> Labels {
        let Some(class) = &context.class else { return Labels::new() };
        let hash = hash::of_current_spec(class).map(String::from).or_else(|| {
            let computed = hash::compute(&Spec::read(&class.spec).ok()?, &self.known_ca_bundle()?);
            Some(hash::wanted(class, &computed).into())
        });
        let mut annotations = hash.as_deref().map(hash::annotations).unwrap_or_default();
        if let Some(profile) = Self::current_status(class).and_then(|it| it.instance_profile) {
            annotations.set(keys::PROFILE, profile);
        }
        annotations
    }
}
