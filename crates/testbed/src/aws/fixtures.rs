//! What an account has at the start, and what a class needs besides.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::{
    ACCOUNT, Account, CLUSTER, Cluster, Image, InstanceType, NODE_ROLE, Profile, Reservation,
    SecurityGroup, Subnet, Tags, VERSION, ZONES, shape::Input,
};

/// Name, manufacturer, GiB of memory for each vCPU, and the price of two vCPUs.
const FAMILIES: [(&str, &str, u64, f64); 16] = [
    ("c5", "Intel", 2, 0.085),
    ("m5", "Intel", 4, 0.096),
    ("r5", "Intel", 8, 0.126),
    ("m5d", "Intel", 4, 0.113),
    ("c6i", "Intel", 2, 0.085),
    ("m6i", "Intel", 4, 0.096),
    ("r6i", "Intel", 8, 0.126),
    ("c6a", "AMD", 2, 0.0765),
    ("m6a", "AMD", 4, 0.0864),
    ("r6a", "AMD", 8, 0.1134),
    ("c6g", "AWS", 2, 0.068),
    ("m6g", "AWS", 4, 0.077),
    ("r6g", "AWS", 8, 0.1008),
    ("c7g", "AWS", 2, 0.0725),
    ("m7g", "AWS", 4, 0.0816),
    ("r7g", "AWS", 8, 0.1071),
];
/// Name, vCPUs, network interfaces, and the addresses of each.
const SIZES: [(&str, u32, (u32, u32)); 7] = [
    ("large", 2, (3, 10)),
    ("xlarge", 4, (4, 15)),
    ("2xlarge", 8, (4, 15)),
    ("4xlarge", 16, (8, 30)),
    ("8xlarge", 32, (8, 30)),
    ("12xlarge", 48, (8, 30)),
    ("16xlarge", 64, (15, 50)),
];

impl InstanceType {
    /// A type from Intel without devices, which every zone offers.
    pub fn new(name: &str, cpus: u32, memory: u64, interfaces: (u32, u32), price: f64) -> Self {
        Self {
            name: name.into(),
            architecture: "x86_64".into(),
            manufacturer: "Intel".into(),
            cpus,
            memory,
            interfaces,
            gpus: 0,
            neurons: 0,
            local_storage: 0,
            price,
            zones: ZONES.map(|zone| zone.0.into()).into(),
        }
    }
}

fn instance_types() -> Vec<InstanceType> {
    let mut all = Vec::new();
    for (family, manufacturer, ratio, price) in FAMILIES {
        for (size, cpus, interfaces) in SIZES {
            let (memory, price) = (u64::from(cpus) * ratio * 1024, price * f64::from(cpus / 2));
            all.push(InstanceType {
                architecture: if manufacturer == "AWS" { "arm64" } else { "x86_64" }.into(),
                manufacturer: manufacturer.into(),
                local_storage: if family == "m5d" { cpus * 75 / 2 } else { 0 },
                ..InstanceType::new(&format!("{family}.{size}"), cpus, memory, interfaces, price)
            });
        }
    }
    all.extend([
        InstanceType::new("t3.small", 2, 2048, (3, 4), 0.0208),
        InstanceType::new("t3.medium", 2, 4096, (3, 6), 0.0416),
        InstanceType::new("t3.large", 2, 8192, (3, 12), 0.0832),
        InstanceType::new("m5.metal", 96, 393_216, (15, 50), 4.608),
        InstanceType {
            gpus: 1,
            local_storage: 125,
            ..InstanceType::new("g4dn.xlarge", 4, 16_384, (3, 10), 0.526)
        },
        InstanceType {
            neurons: 1,
            zones: vec![ZONES[0].0.into()],
            ..InstanceType::new("inf2.xlarge", 4, 16_384, (4, 15), 0.7582)
        },
    ]);
    all
}

impl Default for Account {
    fn default() -> Self {
        let discovery = Tags::from([("karpenter.sh/discovery".into(), CLUSTER.into())]);
        let subnet = |id: &str, zone: usize, tags: &Tags| Subnet {
            id: id.into(),
            zone: ZONES[zone].0.into(),
            free_addresses: 100_000,
            tags: tags.clone(),
        };
        let group = |id: &str, name: &str, tags: &Tags| SecurityGroup {
            id: id.into(),
            name: name.into(),
            tags: tags.clone(),
        };
        let mut account = Self {
            cluster: Cluster {
                endpoint: "https://127.0.0.1:1".into(),
                certificate_authority: "c2ltdWxhdGVk".into(),
                service_cidr: "10.0.0.0/24".into(),
            },
            subnets: vec![
                subnet("subnet-0a", 0, &discovery),
                subnet("subnet-0b", 1, &discovery),
                subnet("subnet-0c", 2, &discovery),
                subnet("subnet-0f", 0, &Tags::new()),
            ],
            security_groups: vec![
                group("sg-0a", "nodes", &discovery),
                group("sg-0f", "default", &Tags::new()),
            ],
            images: Vec::new(),
            parameters: Tags::new(),
            instance_types: instance_types(),
            reservations: Vec::new(),
            roles: [NODE_ROLE.into()].into(),
            passable_roles: [NODE_ROLE.into()].into(),
            profiles: vec![profile("existing")],
            templates: Vec::new(),
            instances: Vec::new(),
            shortages: Vec::new(),
            calls: Vec::new(),
            visibility_delay: Duration::ZERO,
            profile_delay: Duration::ZERO,
            boot_time: Duration::from_millis(100),
            shutdown_time: Duration::from_millis(100),
            visibility_timeout: Duration::from_secs(30),
            heartbeat: Some(Duration::from_secs(10)),
            page_size: 50,
            has_rate_limits: true,
            replays_failures: true,
            url: String::new(),
            faults: Vec::new(),
            messages: Vec::new(),
            tokens: Default::default(),
            buckets: Default::default(),
            serial: 0,
        };
        account.publish("al2023@v20260101");
        account.publish("bottlerocket@v1.50.0");
        account
    }
}

fn profile(name: &str) -> Profile {
    Profile {
        name: name.into(),
        path: "/".into(),
        role: Some(NODE_ROLE.into()),
        created: Timestamp::UNIX_EPOCH,
        tags: Tags::new(),
    }
}

impl Account {
    /// Adds the images and parameters of a release, such as `al2023@v20260202` or
    /// `bottlerocket@v1.51.0`, and makes it the latest.
    pub fn publish(&mut self, alias: &str) {
        let (family, version) = alias.split_once('@').unwrap_or_default();
        let variants: &[(&str, &str)] = match family {
            "al2023" => &[
                ("x86_64", "standard"),
                ("arm64", "standard"),
                ("x86_64", "nvidia"),
                ("arm64", "nvidia"),
                ("x86_64", "neuron"),
            ],
            "bottlerocket" => {
                &[("x86_64", ""), ("arm64", ""), ("x86_64", "-nvidia"), ("arm64", "-nvidia")]
            }
            _ => &[],
        };
        for (architecture, variant) in variants {
            let (name, folder, releases);
            if family == "al2023" {
                name =
                    format!("amazon-eks-node-al2023-{architecture}-{variant}-{VERSION}-{version}");
                folder = format!(
                    "eks/optimized-ami/{VERSION}/amazon-linux-2023/{architecture}/{variant}"
                );
                releases = ["recommended", &name];
            } else {
                name = format!(
                    "bottlerocket-aws-k8s-{VERSION}{variant}-{}-{version}",
                    architecture.replace("arm64", "aarch64")
                );
                folder = format!("bottlerocket/aws-k8s-{VERSION}{variant}/{architecture}");
                releases = ["latest", version.trim_start_matches('v')];
            }
            let id = self.new_id("ami");
            self.add_image(&id, &name, architecture, "amazon", Tags::new());
            self.parameters.extend(
                releases.map(|it| (format!("/aws/service/{folder}/{it}/image_id"), id.clone())),
            );
        }
    }

    /// Each image is an hour newer than the last.
    fn add_image(&mut self, id: &str, name: &str, architecture: &str, owner: &str, tags: Tags) {
        let created = Timestamp::constant(1_700_000_000, 0)
            + SignedDuration::from_hours(self.images.len() as i64);
        let (id, name, architecture, owner) =
            (id.into(), name.into(), architecture.into(), owner.into());
        self.images.push(Image { id, name, architecture, owner, created, deprecated: None, tags });
    }

    /// Replaces the subnets and security groups with ones that the `spec` of an EC2NodeClass
    /// selects, and adds its role or profile, its images and its reservations.
    pub fn provide_for(&mut self, spec: &Value) {
        let terms = |kind: &str| spec[format!("{kind}SelectorTerms")].items();
        let example = |pattern: &Value| pattern.text().replace(['*', '?'], "x");
        let tags = |term: &Value| -> Tags {
            term["tags"]
                .as_object()
                .into_iter()
                .flatten()
                .map(|(key, it)| (key.clone(), example(it)))
                .collect()
        };
        let id = |account: &mut Self, term: &Value, prefix| {
            term["id"].as_str().map_or_else(|| account.new_id(prefix), Into::into)
        };
        (self.subnets, self.security_groups) = (Vec::new(), Vec::new());
        for term in terms("subnet") {
            for _ in 0..if term["id"].is_null() { ZONES.len() } else { 1 } {
                let (id, zone) =
                    (id(self, term, "subnet"), ZONES[self.subnets.len() % ZONES.len()].0.into());
                self.subnets.push(Subnet { id, zone, free_addresses: 100_000, tags: tags(term) });
            }
        }
        for term in terms("securityGroup") {
            let id = id(self, term, "sg");
            let name = if term["name"].is_null() { id.clone() } else { example(&term["name"]) };
            self.security_groups.push(SecurityGroup { id, name, tags: tags(term) });
        }
        for term in terms("ami") {
            match term["alias"].as_str() {
                Some(alias) if alias.ends_with("@latest") => {}
                Some(alias) => self.publish(alias),
                None => {
                    let (id, name) = (id(self, term, "ami"), example(&term["name"]));
                    let architecture = if name.contains("arm64") || name.contains("aarch64") {
                        "arm64"
                    } else {
                        "x86_64"
                    };
                    let owner =
                        term["owner"].as_str().filter(|it| *it != "self").unwrap_or(ACCOUNT);
                    self.add_image(
                        &id,
                        if name.is_empty() { &id } else { &name },
                        architecture,
                        owner,
                        tags(term),
                    );
                    self.parameters
                        .extend(term["ssmParameter"].as_str().map(|name| (name.into(), id)));
                }
            }
        }
        for term in terms("capacityReservation") {
            let (id, instance_type, zone) =
                (id(self, term, "cr"), "m5.2xlarge".into(), ZONES[0].0.into());
            self.reservations.push(Reservation {
                id,
                instance_type,
                zone,
                count: 2,
                ends: None,
                tags: tags(term),
            });
        }
        if let Some(role) = spec["role"].as_str().and_then(|it| it.rsplit('/').next()) {
            self.roles.insert(role.into());
            self.passable_roles.insert(role.into());
        }
        self.profiles.extend(spec["instanceProfile"].as_str().map(profile));
    }
}
