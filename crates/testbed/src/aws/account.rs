//! What the simulated account holds.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use jiff::Timestamp;
use serde_json::Value;

use super::{Call, Fault, ZONES, queue::Message, throttle::Buckets};

/// The tags of a resource.
pub type Tags = BTreeMap<String, String>;

/// The resources, the settings and the history of the simulation.
///
/// The default has a subnet in each zone and one security group, all tagged
/// `karpenter.sh/discovery=sandbox`; one more of each without tags; the releases `al2023@v20260101`
/// and `bottlerocket@v1.50.0`; 118 instance types; and the profile `existing`, which has
/// [`NODE_ROLE`](super::NODE_ROLE).
#[derive(Debug)]
pub struct Account {
    /// What DescribeCluster reports, and what a node's user data must name.
    pub cluster: Cluster,
    /// The subnets.
    pub subnets: Vec<Subnet>,
    /// The security groups.
    pub security_groups: Vec<SecurityGroup>,
    /// The images.
    pub images: Vec<Image>,
    /// SSM's parameters, by name.
    pub parameters: BTreeMap<String, String>,
    /// The instance types.
    pub instance_types: Vec<InstanceType>,
    /// The capacity reservations.
    pub reservations: Vec<Reservation>,
    /// The names of the IAM roles that exist.
    pub roles: BTreeSet<String>,
    /// The names of the roles that the policy lets its holder pass.
    pub passable_roles: BTreeSet<String>,
    /// The instance profiles.
    pub profiles: Vec<Profile>,
    /// The launch templates.
    pub templates: Vec<Template>,
    /// Every instance that was ever launched, oldest first.
    pub instances: Vec<Instance>,
    /// The offerings that CreateFleet cannot launch.
    pub shortages: Vec<Shortage>,
    /// Every request so far.
    pub calls: Vec<Call>,
    /// How long every call but CreateFleet denies that a new instance exists. Zero by default.
    pub visibility_delay: Duration,
    /// How long EC2 denies that a new instance profile exists. Zero by default.
    pub profile_delay: Duration,
    /// How long an instance is `pending`. 100 ms by default.
    pub boot_time: Duration,
    /// How long an instance is `shutting-down`. 100 ms by default.
    pub shutdown_time: Duration,
    /// How long a message that was received stays hidden, unless the request says. 30 s by default.
    pub visibility_timeout: Duration,
    /// How often kubelets renew their Leases, if at all. 10 s by default.
    pub heartbeat: Option<Duration>,
    /// The most items in a page, where the request allows more and names no IDs. 50 by default.
    pub page_size: usize,
    /// Whether EC2's token buckets apply. They do by default.
    pub has_rate_limits: bool,
    /// Whether a client token also repeats an answer without instances. It does by default.
    pub replays_failures: bool,
    pub(super) url: String,
    pub(super) faults: Vec<(String, usize, Fault)>,
    pub(super) messages: Vec<Message>,
    /// The request and the answer of each client token.
    pub(super) tokens: HashMap<String, (Value, Value)>,
    pub(super) buckets: Buckets,
    pub(super) serial: u64,
}

/// The EKS cluster.
#[derive(Debug, Clone, PartialEq)]
pub struct Cluster {
    /// The URL of its API server.
    pub endpoint: String,
    /// Its certificate authority, as PEM in base64.
    pub certificate_authority: String,
    /// The range of its Services' addresses.
    pub service_cidr: String,
}

/// A subnet.
#[derive(Debug, Clone, PartialEq)]
pub struct Subnet {
    /// Such as `subnet-0a`.
    pub id: String,
    /// The name of one of the [`ZONES`].
    pub zone: String,
    /// Each instance takes one until it is terminated.
    pub free_addresses: u32,
    /// Its tags.
    pub tags: Tags,
}

/// A security group.
#[derive(Debug, Clone, PartialEq)]
pub struct SecurityGroup {
    /// Such as `sg-0a`.
    pub id: String,
    /// Its name.
    pub name: String,
    /// Its tags.
    pub tags: Tags,
}

/// An image.
#[derive(Debug, Clone, PartialEq)]
pub struct Image {
    /// Such as `ami-0a`.
    pub id: String,
    /// Its name. That of an AL2023 or Bottlerocket image decides which user data it boots from.
    pub name: String,
    /// `x86_64` or `arm64`.
    pub architecture: String,
    /// `amazon`, or an account's ID.
    pub owner: String,
    /// When it was made.
    pub created: Timestamp,
    /// When it is or was deprecated.
    pub deprecated: Option<Timestamp>,
    /// Its tags.
    pub tags: Tags,
}

/// An instance type, with its price.
#[derive(Debug, Clone, PartialEq)]
pub struct InstanceType {
    /// Such as `m5.large`.
    pub name: String,
    /// `x86_64` or `arm64`.
    pub architecture: String,
    /// `Intel`, `AMD` or `AWS`.
    pub manufacturer: String,
    /// The number of vCPUs.
    pub cpus: u32,
    /// The memory in MiB.
    pub memory: u64,
    /// The most network interfaces, and the most IPv4 addresses of each.
    pub interfaces: (u32, u32),
    /// The number of NVIDIA T4 GPUs.
    pub gpus: u32,
    /// The number of Inferentia2 devices.
    pub neurons: u32,
    /// The size of its NVMe instance store in GB.
    pub local_storage: u32,
    /// The on-demand price per hour. Spot costs 30%, 35% and 40% of it in the three zones.
    pub price: f64,
    /// The names of the zones that offer it.
    pub zones: Vec<String>,
}

/// A targeted capacity reservation.
#[derive(Debug, Clone, PartialEq)]
pub struct Reservation {
    /// Such as `cr-0a`.
    pub id: String,
    /// Its instance type.
    pub instance_type: String,
    /// The name of its zone.
    pub zone: String,
    /// How many instances it holds.
    pub count: usize,
    /// When it expires. Its instances then run on as on-demand ones.
    pub ends: Option<Timestamp>,
    /// Its tags.
    pub tags: Tags,
}

/// An instance profile.
#[derive(Debug, Clone, PartialEq)]
pub struct Profile {
    /// Its name.
    pub name: String,
    /// Its path, such as `/`.
    pub path: String,
    /// The name of its role.
    pub role: Option<String>,
    /// When it was made.
    pub created: Timestamp,
    /// Its tags.
    pub tags: Tags,
}

/// A launch template. It has one version.
#[derive(Debug, Clone, PartialEq)]
pub struct Template {
    /// Such as `lt-0a`.
    pub id: String,
    /// Its name.
    pub name: String,
    /// Its `LaunchTemplateData`, in the form of [`Call::input`].
    pub data: Value,
    /// When it was made.
    pub created: Timestamp,
    /// Its tags.
    pub tags: Tags,
}

/// Where an instance is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "these are EC2's own states")]
pub enum State {
    Pending,
    Running,
    ShuttingDown,
    Terminated,
    Stopping,
    Stopped,
}

/// An instance.
#[derive(Debug, Clone, PartialEq)]
pub struct Instance {
    /// Such as `i-0a`.
    pub id: String,
    /// Its private DNS name, which is also the name of its Node.
    pub name: String,
    /// Its instance type.
    pub instance_type: String,
    /// The name of its zone.
    pub zone: String,
    /// The ID of its subnet.
    pub subnet: String,
    /// The ID of its image.
    pub image: String,
    /// The IDs of its security groups.
    pub security_groups: Vec<String>,
    /// Whether it is a spot instance.
    pub is_spot: bool,
    /// The ID of the reservation that it runs in.
    pub reservation: Option<String>,
    /// The `LaunchTemplateData` that it was launched from.
    pub template: Value,
    /// Its tags.
    pub tags: Tags,
    /// Its state. [`Account::set_state`] also tells the queue.
    pub state: State,
    /// When it was launched.
    pub launched: Timestamp,
    /// When it entered its state.
    pub changed: Timestamp,
    /// The code of a scheduled event, such as `instance-retirement`, and its start.
    pub scheduled_event: Option<(String, Timestamp)>,
    /// Which check has failed, `instance` or `system`, and since when.
    pub failed_check: Option<(String, Timestamp)>,
    /// Why its kubelet did not register.
    pub boot_error: Option<String>,
}

/// Offerings that cannot be launched. `None` matches any.
#[derive(Debug, Clone, PartialEq)]
pub struct Shortage {
    /// The instance type.
    pub instance_type: Option<String>,
    /// The name of the zone.
    pub zone: Option<String>,
    /// Spot, or on-demand.
    pub is_spot: Option<bool>,
    /// The code in CreateFleet's `Errors`. `InsufficientInstanceCapacity` by default.
    pub code: String,
}

impl Default for Shortage {
    fn default() -> Self {
        let code = "InsufficientInstanceCapacity".into();
        Self { instance_type: None, zone: None, is_spot: None, code }
    }
}

impl Account {
    /// The instance with this ID.
    pub fn instance(&mut self, id: &str) -> Option<&mut Instance> {
        self.instances.iter_mut().find(|it| it.id == id)
    }

    pub(super) fn instance_type(&self, name: &str) -> Option<&InstanceType> {
        self.instance_types.iter().find(|it| it.name == name)
    }

    pub(super) fn image(&self, id: &str) -> Option<&Image> {
        self.images.iter().find(|it| it.id == id)
    }

    pub(super) fn new_id(&mut self, prefix: &str) -> String {
        self.serial += 1;
        format!("{prefix}-{:017x}", self.serial)
    }
}

impl Instance {
    /// As its Node has it.
    pub fn provider_id(&self) -> String {
        format!("aws:///{}/{}", self.zone, self.id)
    }

    /// Whether it is anything but terminated.
    pub fn is_alive(&self) -> bool {
        self.state != State::Terminated
    }
}

impl Reservation {
    pub(super) fn is_active(&self) -> bool {
        self.ends.is_none_or(|end| end > Timestamp::now())
    }

    pub(super) fn available(&self, instances: &[Instance]) -> usize {
        let is_inside = |it: &&Instance| it.is_alive() && it.reservation.as_ref() == Some(&self.id);
        self.count.saturating_sub(instances.iter().filter(is_inside).count())
    }
}

pub(super) fn zone_id(name: &str) -> Option<&'static str> {
    ZONES.iter().find(|zone| zone.0 == name).map(|zone| zone.1)
}

/// Whether `period` has passed since `start`.
pub(super) fn has_passed(start: Timestamp, period: Duration) -> bool {
    Timestamp::now().duration_since(start).as_secs_f64() >= period.as_secs_f64()
}
