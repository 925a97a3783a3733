//! The catalogue of the simulated account.

use cloudprovider::{Catalogue, CloudProvider, LaunchContext};
use lifecycle_api::{ApiVersion, Pool};
use lifecycle_core::{Meta, Operator, Quantity, RequirementSpec};
use serde_json::{Value, json};
use testbed::aws::{Account, Fault, Reservation};

use crate::{
    class::{
        keys,
        tests::{class, context},
    },
    tests::Site,
};

async fn with_all_types() -> Site {
    let site = Site::start().await;
    site.account().instance_types = Account::default().instance_types;
    site
}

/// The offerings of a type that are available, and how many it has in all.
fn available(catalogue: &Catalogue, name: &str) -> (Vec<String>, usize) {
    let all = &catalogue.get(name).unwrap().offerings;
    let open = all.iter().filter(|it| it.is_in_stock());
    (open.map(|it| format!("{} {}", it.zone, it.capacity_type)).collect(), all.len())
}

#[tokio::test]
async fn allocatable_follows_the_class() {
    let site = with_all_types().await;
    let aws = site.provider();
    let kubelet = |settings: Value| json!({"kubelet": settings});
    let bottlerocket = |kubelet: Value| json!({"amiSelectorTerms": [{"alias": "bottlerocket@latest"}], "kubelet": kubelet});
    let disk =
        |device: &str, size: &str| json!({"deviceName": device, "ebs": {"volumeSize": size}});
    let disks = json!([disk("/dev/xvda", "100Gi"), disk("/dev/xvdb", "50Gi")]);
    let reserved = json!({
        "kubeReserved": {"cpu": "200m", "pid": "9"}, "systemReserved": {"cpu": "100m", "memory": "1Gi"},
        "evictionHard": {"memory.available": "500Mi", "nodefs.available": "100%"},
    });
    // The first five are in Karpenter's published table of instance types.
    for (name, patch, expected) in [
        ("m5.large", json!({}), "1930m 6903Mi 17Gi 29"),
        ("m6g.large", json!({}), "1930m 6844Mi 17Gi 29"),
        ("t3.small", json!({}), "1930m 1418Mi 17Gi 11"),
        ("c5.4xlarge", json!({}), "15890m 27381Mi 17Gi 234"),
        ("m5.metal", json!({}), "95690m 355262Mi 17Gi 737"),
        ("m5.large", kubelet(json!({"maxPods": 110})), "1930m 6903Mi 17Gi 110"),
        ("m5.large", kubelet(json!({"podsPerCore": 4})), "1930m 6903Mi 17Gi 8"),
        (
            "m5.large",
            bottlerocket(json!({"maxPods": 110, "podsPerCore": 4})),
            "1930m 6012Mi 17Gi 110",
        ),
        ("t3.small", bottlerocket(json!({"maxPods": 250})), "1930m 0 17Gi 250"),
        ("m5.large", kubelet(reserved), "1700m 5479Mi 19Gi 29"),
        ("m5.large", json!({"blockDeviceMappings": disks}), "1930m 6903Mi 89Gi 29"),
        (
            "m5.large",
            json!({"blockDeviceMappings": disks, "amiFamily": "Custom"}),
            "1930m 6903Mi 44Gi 29",
        ),
        ("m5.large", json!({"instanceStorePolicy": "RAID0"}), "1930m 6903Mi 17Gi 29"),
        ("m5d.large", json!({"instanceStorePolicy": "RAID0"}), "1930m 6903Mi 66426258176 29"),
    ] {
        let catalogue = aws.instance_types(&context(&class(patch.clone()))).await.unwrap();
        let left = catalogue.get(name).unwrap().allocatable();
        let left = ["cpu", "memory", "ephemeral-storage", "pods"].map(|it| left.amount(it));
        let expected =
            Vec::from_iter(expected.split(' ').map(|it| it.parse::<Quantity>().unwrap()));
        assert_eq!(left[..], expected, "{name} {patch}");
    }
    assert_eq!(site.calls("DescribeInstanceTypes").len(), 3, "one listing, in pages of 50");
}

#[tokio::test]
async fn the_default_class_has_every_zone_and_needs_no_cluster() {
    let site = with_all_types().await;
    let catalogue = site.provider().instance_types(&LaunchContext::default()).await.unwrap();
    let mut actions = Vec::from_iter(site.account().calls.iter().map(|it| it.action.clone()));
    actions.retain(|it| !it.starts_with("DescribeInstanceType") && it != "GetProducts");
    actions.dedup();
    assert_eq!(actions, ["DescribeSpotPriceHistory"]);
    assert_eq!(cloudprovider::checked::catalogue(&catalogue).rejected(), []);

    let gpu = catalogue.get("g4dn.xlarge").unwrap();
    let labels = gpu
        .labels
        .iter()
        .map(|(key, it)| format!("{}={it}", key.trim_start_matches(keys::INSTANCE)));
    assert_eq!(
        Vec::from_iter(labels).join(" "),
        "capability-flex=false category=g cpu=4 cpu-manufacturer=intel \
         cpu-sustained-clock-speed-mhz=3100 ebs-bandwidth=4750 encryption-in-transit-supported=false \
         family=g4dn generation=4 gpu-count=1 gpu-manufacturer=nvidia gpu-memory=16384 gpu-name=t4 \
         hypervisor=nitro local-nvme=125 memory=16384 network-bandwidth=1250 size=xlarge \
         kubernetes.io/arch=amd64 kubernetes.io/os=linux topology.kubernetes.io/region=us-west-2"
    );
    assert_eq!(gpu.capacity.amount("nvidia.com/gpu"), Quantity::whole(1));
    let neuron = catalogue.get("inf2.xlarge").unwrap();
    assert_eq!(neuron.capacity.amount("aws.amazon.com/neuroncore"), Quantity::whole(2));
    assert_eq!(neuron.labels.get(keys::ACCELERATOR_COUNT), Some("1"));
    let in_one_zone = ["us-west-2a on-demand", "us-west-2a spot"].map(String::from);
    assert_eq!(available(&catalogue, "inf2.xlarge"), (in_one_zone.into(), 6));
    let prices =
        catalogue.get("m5.xlarge").unwrap().offerings.iter().map(|it| format!("{:.3}", it.price));
    assert_eq!(Vec::from_iter(prices), ["0.192", "0.058", "0.192", "0.067", "0.192", "0.077"]);
    assert_eq!(available(&catalogue, "m5.metal").0.len(), 6);
}

#[tokio::test]
async fn what_a_class_cannot_launch_stays_listed() {
    let site = with_all_types().await;
    let (aws, image) = (site.provider(), site.account().images[0].id.clone());
    let one_zone = json!({"subnetSelectorTerms": [{"id": "subnet-0b"}]});
    let only_amd64 = json!({"amiFamily": "AL2023", "amiSelectorTerms": [{"id": image}]});
    let interface = |device| json!({"networkCardIndex": 0, "deviceIndex": device, "interfaceType": "interface"});
    let interfaces = json!({"networkInterfaces": [interface(0), interface(3)]});
    let tracking = json!({"connectionTracking": {"udpTimeout": 30}});
    for (patch, name, expected) in [
        (&one_zone, "m5.large", (2, 2)),
        (&one_zone, "inf2.xlarge", (0, 2)),
        (&only_amd64, "m5.large", (6, 6)),
        (&only_amd64, "m6g.large", (0, 6)),
        (&interfaces, "m5.large", (0, 6)),
        (&interfaces, "m5.xlarge", (6, 6)),
        (&tracking, "m5.large", (6, 6)),
        (&tracking, "m5.metal", (0, 6)),
        (&json!({"cpuOptions": {"nestedVirtualization": "enabled"}}), "m5.large", (0, 6)),
    ] {
        let catalogue = aws.instance_types(&context(&class(patch.clone()))).await.unwrap();
        let (open, all) = available(&catalogue, name);
        assert_eq!((open.len(), all), expected, "{name} {patch}");
    }
}

#[tokio::test]
async fn classes_share_a_catalogue_unless_a_pool_is_dedicated() {
    let site = Site::start().await;
    let (aws, mut other) = (site.provider(), class(json!({"userData": "ls", "tags": {"a": "b"}})));
    other.meta.name = "other".into();
    let first = aws.instance_types(&context(&class(json!({})))).await.unwrap();
    for (allowed, expected) in
        [(&["dedicated", "default"][..], "default"), (&["dedicated"], "dedicated")]
    {
        let (mut context, mut pool) =
            (context(&other), Pool::new(ApiVersion::V1, Meta::named("p")));
        pool.template.requirements =
            vec![RequirementSpec::new(keys::TENANCY, Operator::In, allowed.to_vec())];
        context.pool = Some(pool.into());
        let catalogue = aws.instance_types(&context).await.unwrap();
        let labels = &catalogue.types()[0].offerings[0].labels;
        assert_eq!(json!(labels), json!({keys::TENANCY: expected, keys::ZONE_ID: "usw2-az2"}));
        assert_eq!(std::ptr::eq(catalogue.types(), first.types()), expected == "default");
    }
}

#[tokio::test]
async fn a_provisioners_kubelet_settings_are_refused() {
    let (site, mut pool) = (Site::start().await, Pool::new(ApiVersion::V1Alpha5, Meta::named("p")));
    pool.template.kubelet = serde_json::from_value(json!({"maxPods": 4})).unwrap();
    let context = LaunchContext::new("ours", Some(pool.into()), None);
    let error = site.provider().instance_types(&context).await.unwrap_err();
    assert!(error.to_string().contains("only the EC2NodeClass"), "{error}");
}

#[tokio::test]
async fn without_either_kind_of_price_all_are_by_size() {
    let site = Site::start().await;
    for action in ["GetProducts", "DescribeSpotPriceHistory"] {
        site.fail(action, 1, Fault::Deny);
        let catalogue = site.provider().instance_types(&LaunchContext::default()).await.unwrap();
        assert!(catalogue.missing_prices().unwrap().contains(action));
        let first = catalogue.suitable(&Default::default(), &Default::default())[0];
        assert_eq!(first.offering.capacity_type, "spot");
        let size = |it: &cloudprovider::InstanceType| lifecycle_api::price_by_size(&it.capacity);
        let is_by_size =
            |it: lifecycle_api::Choice| (it.offering.price - size(it.instance_type)).abs() < 1e-6;
        assert!(
            catalogue.choices().all(is_by_size)
                && catalogue.choices().all(|it| it.offering.available)
        );
    }
}

#[tokio::test]
async fn a_reservation_is_stock_until_it_is_used() {
    let site = Site::start().await;
    let reservation = |id: &str, count, team: &str| Reservation {
        id: id.into(),
        instance_type: "m5.large".into(),
        zone: "us-west-2b".into(),
        count,
        ends: None,
        tags: [("team".into(), team.into())].into(),
    };
    site.account().reservations = vec![
        reservation("cr-0a", 2, "a"),
        reservation("cr-0b", 5, "a"),
        reservation("cr-0c", 9, "b"),
    ];
    let class = class(
        json!({"capacityReservationSelectorTerms": [{"tags": {"team": "a"}}, {"id": "cr-0a"}]}),
    );
    let aws = site.provider();
    let stock = async || {
        let catalogue = aws.instance_types(&context(&class)).await.unwrap();
        let reserved = catalogue.choices().filter(|it| it.offering.capacity_type == "reserved");
        Vec::from_iter(reserved.map(|it| {
            assert!(it.offering.price < 1e-6 && it.offering.available);
            format!("{} {:?}", it.label(keys::RESERVATION_ID).unwrap(), it.offering.remaining)
        }))
    };
    assert_eq!(stock().await, ["cr-0a Some(2)", "cr-0b Some(5)"]);
    aws.classes.take("subnet-0b", 1, Some("cr-0a"));
    assert_eq!(stock().await, ["cr-0a Some(1)", "cr-0b Some(5)"]);
}
