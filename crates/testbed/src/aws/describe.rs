//! EC2's listings of what an account has before it launches anything.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    ACCOUNT, Account, Image, InstanceType, REGION, Reservation, SecurityGroup, Subnet,
    account::zone_id,
    instances, prices,
    refusal::{Answer, Refusal},
    search::{NO_TAGS, Search, require_all, tag_set, time},
    shape::Input,
    templates,
};

pub(super) const VPC: &str = "vpc-0a";
/// The account that owns EKS's images.
const AMAZON: &str = "602401143452";

pub(super) fn perform(account: &Account, action: &str, input: &Value) -> Answer {
    match action {
        "DescribeCapacityReservations" => reservations(account, input),
        "DescribeImages" => images(account, input),
        "DescribeInstances" => instances::describe(account, input),
        "DescribeInstanceStatus" => instances::statuses(account, input),
        "DescribeInstanceTypeOfferings" => offerings(account, input),
        "DescribeInstanceTypes" => instance_types(account, input),
        "DescribeLaunchTemplates" => templates::describe(account, input),
        "DescribePlacementGroups" => {
            let named = [input["GroupId"].texts(), input["GroupName"].texts()].concat();
            require_all("InvalidPlacementGroup.Unknown", &named, |_| false)?;
            Ok(json!({"placementGroupSet": []}))
        }
        "DescribeSecurityGroups" => security_groups(account, input),
        "DescribeSpotPriceHistory" => prices::spot_history(account, input),
        "DescribeSubnets" => subnets(account, input),
        _ => Err(Refusal::mistake("InvalidAction", format!("The action {action} is not valid"))),
    }
}

fn subnets(account: &Account, input: &Value) -> Answer {
    let search = Search {
        set: "subnetSet",
        ids: ("SubnetId", "subnet-id", "InvalidSubnetID.NotFound"),
        filters: &[
            ("availability-zone", "availabilityZone"),
            ("availability-zone-id", "availabilityZoneId"),
            ("state", "state"),
            ("vpc-id", "vpcId"),
        ],
        has_tags: true,
        most: 1000,
    };
    let render = |it: &Subnet| {
        json!({
            "subnetId": it.id, "state": "available", "vpcId": VPC, "ownerId": ACCOUNT,
            "availabilityZone": it.zone, "availabilityZoneId": zone_id(&it.zone),
            "availableIpAddressCount": it.free_addresses, "cidrBlock": "192.168.0.0/16",
            "mapPublicIpOnLaunch": false, "ipv6CidrBlockAssociationSet": [], "tagSet": tag_set(&it.tags),
        })
    };
    search.run(account, input, &account.subnets, |it| Some((&it.id, &it.tags)), render)
}

fn security_groups(account: &Account, input: &Value) -> Answer {
    let search = Search {
        set: "securityGroupInfo",
        ids: ("GroupId", "group-id", "InvalidGroup.NotFound"),
        filters: &[("group-name", "groupName"), ("vpc-id", "vpcId"), ("owner-id", "ownerId")],
        has_tags: true,
        most: 1000,
    };
    let render = |it: &SecurityGroup| {
        json!({
            "groupId": it.id, "groupName": it.name, "vpcId": VPC, "ownerId": ACCOUNT,
            "ipPermissions": [], "tagSet": tag_set(&it.tags),
        })
    };
    search.run(account, input, &account.security_groups, |it| Some((&it.id, &it.tags)), render)
}

fn images(account: &Account, input: &Value) -> Answer {
    let search = Search {
        set: "imagesSet",
        ids: ("ImageId", "image-id", "InvalidAMIID.NotFound"),
        filters: &[
            ("name", "name"),
            ("architecture", "architecture"),
            ("state", "imageState"),
            ("owner-id", "imageOwnerId"),
            ("owner-alias", "imageOwnerAlias"),
        ],
        has_tags: true,
        most: 1000,
    };
    let owner_id =
        |it: &Image| if it.owner == "amazon" { AMAZON.to_owned() } else { it.owner.clone() };
    let owners = input["Owner"].texts();
    let is_shown = |it: &Image| {
        let is_own = it.owner == ACCOUNT;
        let is_owner =
            |name: &&str| *name == it.owner || *name == owner_id(it) || is_own && *name == "self";
        let is_asked_for =
            is_own || input["IncludeDeprecated"] == true || !input["ImageId"].is_null();
        (owners.is_empty() || owners.iter().any(is_owner))
            && (is_asked_for || it.deprecated.is_none_or(|at| at > Timestamp::now()))
    };
    let render = |it: &Image| {
        json!({
            "imageId": it.id, "name": it.name, "imageState": "available", "architecture": it.architecture,
            "imageOwnerId": owner_id(it), "imageOwnerAlias": (it.owner == "amazon").then_some("amazon"),
            "creationDate": time(it.created), "deprecationTime": it.deprecated.map(time),
            "rootDeviceName": "/dev/xvda", "rootDeviceType": "ebs", "virtualizationType": "hvm",
            "tagSet": tag_set(&it.tags),
        })
    };
    search.run(
        account,
        input,
        &account.images,
        |it| is_shown(it).then_some((&it.id, &it.tags)),
        render,
    )
}

fn reservations(account: &Account, input: &Value) -> Answer {
    let search = Search {
        set: "capacityReservationSet",
        ids: ("CapacityReservationId", "", "InvalidCapacityReservationId.NotFound"),
        filters: &[
            ("state", "state"),
            ("owner-id", "ownerId"),
            ("instance-type", "instanceType"),
            ("instance-platform", "instancePlatform"),
            ("availability-zone", "availabilityZone"),
            ("instance-match-criteria", "instanceMatchCriteria"),
        ],
        has_tags: true,
        most: 1000,
    };
    let render = |it: &Reservation| {
        json!({
            "capacityReservationId": it.id, "ownerId": ACCOUNT, "instanceType": it.instance_type,
            "instancePlatform": "Linux/UNIX", "tenancy": "default", "instanceMatchCriteria": "targeted",
            "availabilityZone": it.zone, "availabilityZoneId": zone_id(&it.zone), "reservationType": "default",
            "totalInstanceCount": it.count, "availableInstanceCount": it.available(&account.instances),
            "state": if it.is_active() { "active" } else { "expired" }, "endDate": it.ends.map(time),
            "endDateType": if it.ends.is_some() { "limited" } else { "unlimited" },
            "tagSet": tag_set(&it.tags),
        })
    };
    search.run(account, input, &account.reservations, |it| Some((&it.id, &it.tags)), render)
}

/// Each type with each of its zones.
pub(super) fn all_offerings(account: &Account) -> Vec<(&InstanceType, &str)> {
    account
        .instance_types
        .iter()
        .flat_map(|it| it.zones.iter().map(move |zone| (it, zone.as_str())))
        .collect()
}

fn offerings(account: &Account, input: &Value) -> Answer {
    let search = Search {
        set: "instanceTypeOfferingSet",
        ids: ("", "instance-type", ""),
        filters: &[("location", "location")],
        has_tags: false,
        most: 1000,
    };
    let (kind, mut all) =
        (input["LocationType"].as_str().unwrap_or("region"), all_offerings(account));
    if kind == "region" {
        all.dedup_by(|a, b| a.0.name == b.0.name);
    }
    let render = |(it, zone): &(&InstanceType, &str)| {
        let location = match kind {
            "region" => Some(REGION),
            "availability-zone" => Some(*zone),
            _ => zone_id(zone),
        };
        json!({"instanceType": it.name, "locationType": kind, "location": location})
    };
    search.run(account, input, &all, |it| Some((&it.0.name, &NO_TAGS)), render)
}

fn instance_types(account: &Account, input: &Value) -> Answer {
    let search = Search {
        set: "instanceTypeSet",
        ids: ("InstanceType", "instance-type", "InvalidInstanceType"),
        filters: &[
            ("bare-metal", "bareMetal"),
            ("current-generation", "currentGeneration"),
            ("processor-info.supported-architecture", "processorInfo/supportedArchitectures"),
            ("supported-usage-class", "supportedUsageClasses"),
            ("supported-virtualization-type", "supportedVirtualizationTypes"),
        ],
        has_tags: false,
        most: 100,
    };
    search.run(
        account,
        input,
        &account.instance_types,
        |it| Some((&it.name, &NO_TAGS)),
        instance_type,
    )
}

fn instance_type(it: &InstanceType) -> Value {
    let (is_metal, (interfaces, addresses)) = (it.is_metal(), it.interfaces);
    let gpu = json!({"name": "T4", "manufacturer": "NVIDIA", "count": it.gpus, "memoryInfo": {"sizeInMiB": 16384}});
    let neuron = json!({
        "name": "Inferentia2", "count": it.neurons, "coreInfo": {"count": 2, "version": 2},
        "memoryInfo": {"sizeInMiB": 32768},
    });
    let storage = json!({
        "totalSizeInGB": it.local_storage, "nvmeSupport": "required",
        "disks": [{"sizeInGB": it.local_storage, "count": 1, "type": "ssd"}],
    });
    let card = json!({
        "networkCardIndex": 0, "networkPerformance": "Up to 10 Gigabit", "maximumNetworkInterfaces": interfaces,
        "baselineBandwidthInGbps": (f64::from(it.cpus) * 0.3125).max(0.75), "peakBandwidthInGbps": 10.0,
    });
    json!({
        "instanceType": it.name, "currentGeneration": true, "bareMetal": is_metal,
        "hypervisor": (!is_metal).then_some("nitro"), "burstablePerformanceSupported": it.name.starts_with('t'),
        "supportedUsageClasses": ["on-demand", "spot"], "supportedVirtualizationTypes": ["hvm"],
        "supportedRootDeviceTypes": ["ebs"], "supportedBootModes": ["uefi"],
        "processorInfo": {
            "supportedArchitectures": [it.architecture], "manufacturer": it.manufacturer,
            "sustainedClockSpeedInGhz": 3.1,
        },
        "vCpuInfo": {"defaultVCpus": it.cpus}, "memoryInfo": {"sizeInMiB": it.memory},
        "instanceStorageSupported": it.local_storage > 0,
        "instanceStorageInfo": (it.local_storage > 0).then_some(storage),
        "ebsInfo": {
            "ebsOptimizedSupport": "default", "nvmeSupport": "required",
            "ebsOptimizedInfo": {"baselineBandwidthInMbps": 650, "maximumBandwidthInMbps": 4750},
        },
        "networkInfo": {
            "maximumNetworkInterfaces": interfaces, "maximumNetworkCards": 1, "defaultNetworkCardIndex": 0,
            "networkCards": [card], "ipv4AddressesPerInterface": addresses, "ipv6AddressesPerInterface": addresses,
            "ipv6Supported": true, "enaSupport": "required", "efaSupported": false,
            "encryptionInTransitSupported": false,
        },
        "placementGroupInfo": {"supportedStrategies": ["cluster", "partition", "spread"]},
        "gpuInfo": (it.gpus > 0).then(|| json!({"gpus": [gpu], "totalGpuMemoryInMiB": 16384 * it.gpus})),
        "neuronInfo": (it.neurons > 0).then(|| json!({"neuronDevices": [neuron]})),
    })
}
