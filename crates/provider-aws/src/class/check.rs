//! Reads the spec of a class, and names everything in it that is not valid or not supported.

use lifecycle_api::{ClaimSpec, keys::NODE_POOL, parse_duration};
use lifecycle_core::{Labels, Quantity, text::first_few};
use serde_json::Value;

use super::{
    Problem, keys,
    spec::{Disk, Kubelet, Spec, Volume},
};

/// The size of a family's default disk.
pub(crate) const DISK_SIZE: Quantity = Quantity::whole(20 << 30).binary();
const RESERVABLE: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pid"];
const SIGNALS: [&str; 6] = [
    "memory.available",
    "nodefs.available",
    "nodefs.inodesFree",
    "imagefs.available",
    "imagefs.inodesFree",
    "pid.available",
];

/// The kind of image, which decides the user data and the disks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    Al2023,
    Bottlerocket,
    Custom,
}

impl Family {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Al2023 => "AL2023",
            Self::Bottlerocket => "Bottlerocket",
            Self::Custom => "Custom",
        }
    }

    /// The device that holds a node's ephemeral storage.
    pub(crate) fn data_device(self) -> Option<&'static str> {
        match self {
            Self::Al2023 => Some("/dev/xvda"),
            Self::Bottlerocket => Some("/dev/xvdb"),
            Self::Custom => None,
        }
    }
}

/// A threshold of eviction, which is a quantity or a percentage of `capacity`.
pub(crate) fn threshold(text: &str, capacity: Quantity) -> Option<Quantity> {
    let Some(percent) = text.strip_suffix('%') else { return amount(text) };
    let percent = percent.parse::<f64>().ok().filter(|it| (0.0..=100.0).contains(it))?;
    // The kubelet reads 100% as turning the threshold off.
    Some(Quantity::whole((capacity.as_f64() / 100.0 * (percent % 100.0)).ceil() as i64))
}

fn amount(text: &str) -> Option<Quantity> {
    text.parse().ok().filter(|it| *it >= Quantity::ZERO)
}

/// Refuses the kubelet settings of a Provisioner or a Machine, which would not reach the node.
pub(crate) fn check_node(node: &ClaimSpec) -> Result<(), Problem> {
    if node.kubelet.as_ref().is_none_or(|it| it.0.is_empty()) {
        return Ok(());
    }
    Err(Problem::unusable("Unsupported", "on AWS, only the EC2NodeClass may have kubelet settings"))
}

/// `text`, unless it is absent or empty.
pub(crate) fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|it| !it.is_empty())
}

pub(super) fn has_tags(tags: &Option<Labels>) -> bool {
    tags.as_ref().is_some_and(|it| !it.is_empty())
}

impl Spec {
    /// Fails unless all of `spec` is understood and can be used.
    pub(crate) fn read(spec: &Value) -> Result<Self, Problem> {
        let mut unsupported = Vec::new();
        let mut note = |path: serde_ignored::Path<'_>| {
            unsupported.push(format!("spec.{}", path.to_string().replace("?.", "")));
        };
        let read =
            serde_path_to_error::deserialize(serde_ignored::Deserializer::new(spec, &mut note));
        let spec: Self = read.map_err(|error| {
            let path = format!("spec.{}", error.path());
            let path = path.trim_end_matches('.');
            Problem::unusable("InvalidSpec", format!("{path}: {}", error.inner()))
        })?;
        unsupported.extend(spec.unsupported());
        if !unsupported.is_empty() {
            let message = format!("Joiner does not support {}", first_few(&unsupported, 10));
            return Err(Problem::unusable("Unsupported", message));
        }
        let mut mistakes = spec.mistakes();
        mistakes.extend(spec.kubelet.iter().flat_map(Kubelet::mistakes));
        if mistakes.is_empty() {
            return Ok(spec);
        }
        Err(Problem::unusable("InvalidSpec", mistakes.join("; ")))
    }

    fn alias_text(&self) -> Option<&str> {
        self.ami_selector_terms.iter().find_map(|it| given(&it.alias))
    }

    /// The family and the release of its alias.
    pub(crate) fn alias(&self) -> Option<(Family, &str)> {
        match self.alias_text()?.split_once('@').filter(|(_, release)| !release.is_empty())? {
            ("al2023", release) => Some((Family::Al2023, release)),
            ("bottlerocket", release) => Some((Family::Bottlerocket, release)),
            _ => None,
        }
    }

    fn stated_family(&self) -> Option<Family> {
        let all = [Family::Al2023, Family::Bottlerocket, Family::Custom];
        all.into_iter().find(|it| Some(it.name()) == self.ami_family.as_deref())
    }

    /// The default class, which has neither an alias nor a family, is AL2023.
    pub(crate) fn family(&self) -> Family {
        self.stated_family().or(self.alias().map(|it| it.0)).unwrap_or(Family::Al2023)
    }

    pub(crate) fn uses_instance_store(&self) -> bool {
        self.instance_store_policy.is_some()
    }

    /// Its disks, or else those of its family.
    pub(crate) fn disks(&self) -> Vec<Disk> {
        if let Some(own) = self.block_device_mappings.as_ref().filter(|it| !it.is_empty()) {
            return own.clone();
        }
        let disk = |(device, size): (&str, Quantity)| {
            let (encrypted, volume_type) = (Some(true), Some("gp3".into()));
            let ebs =
                Volume { encrypted, volume_type, volume_size: Some(size), ..Volume::default() };
            Disk { device_name: Some(device.into()), ebs: Some(ebs), root_volume: None }
        };
        let is_split = self.family() == Family::Bottlerocket;
        let system = is_split.then_some(("/dev/xvda", Quantity::whole(4 << 30)));
        let data = self.family().data_device().map(|device| (device, DISK_SIZE));
        system.into_iter().chain(data).map(disk).collect()
    }

    fn unsupported(&self) -> impl Iterator<Item = String> {
        let family = self.ami_family.as_ref().filter(|_| self.stated_family().is_none());
        let alias = self.alias_text().filter(|_| self.alias().is_none());
        let policy = self.instance_store_policy.as_ref().filter(|it| *it != "RAID0");
        let interfaces = self.network_interfaces.iter().flatten();
        let interface = interfaces.map(|it| it.interface_type.as_str());
        let interface = interface.into_iter().find(|it| !["interface", "efa-only"].contains(it));
        let all = [
            self.placement_group_selector.as_ref().map(|_| "spec.placementGroupSelector".into()),
            family.map(|it| format!("the amiFamily {it}")),
            alias.map(|it| format!("the alias {it}")),
            policy.map(|it| format!("the instanceStorePolicy {it}")),
            interface.map(|it| format!("the interfaceType {it}")),
        ];
        all.into_iter().flatten()
    }

    /// A term without a filter would select everything in the account.
    fn mistakes(&self) -> Vec<String> {
        fn all_have<T>(terms: &[T], has_filter: impl Fn(&T) -> bool) -> bool {
            !terms.is_empty() && terms.iter().all(has_filter)
        }
        let any = |texts: &[&Option<String>]| texts.iter().any(|it| given(it).is_some());
        let (images, alias) = (&self.ami_selector_terms, self.alias().map(|it| it.0));
        let mut reservations = self.capacity_reservation_selector_terms.iter().flatten();
        let disks = self.block_device_mappings.as_deref().unwrap_or_default();
        let has_size = |it: &Volume| it.volume_size.is_some() || it.snapshot_id.is_some();
        let interfaces = self.network_interfaces.as_deref().unwrap_or_default();
        let mut primary = interfaces.iter().filter(|it| !it.is_efa_only());
        let rules = [
            (
                all_have(&self.subnet_selector_terms, |it| any(&[&it.id]) || has_tags(&it.tags)),
                "subnetSelectorTerms needs terms that each have an id or tags",
            ),
            (
                all_have(&self.security_group_selector_terms, |it| {
                    any(&[&it.id, &it.name]) || has_tags(&it.tags)
                }),
                "securityGroupSelectorTerms needs terms that each have an id, a name or tags",
            ),
            (
                all_have(images, |it| {
                    any(&[&it.alias, &it.id, &it.name, &it.ssm_parameter]) || has_tags(&it.tags)
                }),
                "amiSelectorTerms needs terms that each have an alias, an id, a name, an \
                 ssmParameter or tags",
            ),
            (
                reservations
                    .all(|it| any(&[&it.id, &it.instance_match_criteria]) || has_tags(&it.tags)),
                "each of capacityReservationSelectorTerms needs an id, tags or instanceMatchCriteria",
            ),
            (
                images.iter().all(|it| {
                    let is_search = any(&[&it.name, &it.owner]) || has_tags(&it.tags);
                    let is_exact = [any(&[&it.alias]), any(&[&it.id])];
                    is_exact != [true; 2] && !(is_search && is_exact.contains(&true))
                }),
                "a term of amiSelectorTerms that has an alias or an id may have nothing else",
            ),
            (
                alias.is_none() || images.len() == 1,
                "an alias must be the only one of amiSelectorTerms",
            ),
            (alias.is_some() || self.ami_family.is_some(), "amiFamily is needed without an alias"),
            (
                alias.is_none_or(|it| [it, Family::Custom].contains(&self.family())),
                "amiFamily must be Custom or the family of the alias",
            ),
            (
                any(&[&self.role]) != any(&[&self.instance_profile]),
                "exactly one of role and instanceProfile is needed",
            ),
            (
                disks.iter().filter(|it| it.root_volume == Some(true)).count() < 2,
                "only one of blockDeviceMappings may be the rootVolume",
            ),
            (
                disks.iter().filter_map(|it| it.ebs.as_ref()).all(has_size),
                "each ebs of blockDeviceMappings needs a volumeSize or a snapshotID",
            ),
            (
                interfaces.is_empty()
                    || primary.any(|it| (it.network_card_index, it.device_index) == (0, 0)),
                "networkInterfaces needs the interfaceType interface on card 0, device 0",
            ),
        ];
        let broken = rules.into_iter().filter(|(holds, _)| !holds).map(|(_, rule)| rule.into());
        let own = ["", NODE_POOL, "karpenter.sh/nodeclaim", keys::CLUSTER_NAME, keys::NODE_CLASS];
        let tags = self.tags.iter().flat_map(|it| it.keys());
        let tags = tags.filter(|key| own.contains(key) || key.starts_with(keys::OWNER_PREFIX));
        broken.chain(tags.map(|key| format!("tags may not have the key {key:?}"))).collect()
    }
}

impl Kubelet {
    /// A kubelet does not start with any of these.
    fn mistakes(&self) -> Vec<String> {
        type IsValid = fn(&str) -> bool;
        let is_amount: IsValid = |it| amount(it).is_some();
        let is_threshold: IsValid = |it| threshold(it, Quantity::ZERO).is_some();
        let is_duration: IsValid = |it| parse_duration(it).is_ok();
        let maps = [
            ("systemReserved", &self.system_reserved, &RESERVABLE[..], is_amount),
            ("kubeReserved", &self.kube_reserved, &RESERVABLE[..], is_amount),
            ("evictionHard", &self.eviction_hard, &SIGNALS[..], is_threshold),
            ("evictionSoft", &self.eviction_soft, &SIGNALS[..], is_threshold),
            (
                "evictionSoftGracePeriod",
                &self.eviction_soft_grace_period,
                &SIGNALS[..],
                is_duration,
            ),
        ];
        let mut all = Vec::new();
        for (field, map, keys, is_valid) in maps {
            for (key, value) in map.iter().flat_map(|it| it.iter()) {
                if !keys.contains(&key) {
                    all.push(format!("kubelet.{field} has {key:?}; use {}", keys.join(", ")));
                } else if !is_valid(value) {
                    all.push(format!("kubelet.{field} cannot have {value:?} for {key}"));
                }
            }
        }
        let soft = self.eviction_soft.iter().flat_map(|it| it.keys());
        if !soft.eq(self.eviction_soft_grace_period.iter().flat_map(|it| it.keys())) {
            all.push("kubelet.evictionSoft and evictionSoftGracePeriod need the same keys".into());
        }
        let percents =
            self.image_gc_low_threshold_percent.zip(self.image_gc_high_threshold_percent);
        if percents.is_some_and(|(low, high)| low >= high) {
            all.push("kubelet.imageGCHighThresholdPercent must be above the low one".into());
        }
        all
    }
}
