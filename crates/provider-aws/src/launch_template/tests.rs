//! Templates in the simulated account.

use std::time::Duration;

use cloudprovider::{CloudProvider, CreateRequest, OfferingId};
use lifecycle_api::{ApiVersion, Claim, ClaimSpec};
use lifecycle_core::Meta;
use serde_json::{Value, json};
use testbed::aws::{Account, Fault};

use super::{IDLE, LaunchPlan};
use crate::{
    Aws,
    class::tests::{class, context},
    tests::Site,
};

/// The plan for spot instances of `types` in the first zone, from the class with this `patch`.
async fn plan(aws: &Aws, patch: Value, types: &[&str]) -> LaunchPlan {
    let context = context(&class(patch));
    let catalogue = aws.instance_types(&context).await.unwrap();
    let ids = Vec::from_iter(types.iter().map(|it| OfferingId::new(it, "us-west-2a", "spot")));
    let choice = catalogue.choices().find(|it| it.id() == ids[0]).unwrap();
    let claim = Claim::new(ApiVersion::V1, Meta::named("a"), ClaimSpec::default());
    let request = CreateRequest::new(context, claim, choice);
    aws.classes.launch_plan(&request, &Vec::from_iter(&ids)).await.unwrap()
}

#[tokio::test]
async fn every_field_of_the_class_reaches_the_template() {
    let site = Site::start().await;
    site.account().cluster.service_cidr = "fd00::/108".into();
    let ebs = json!({
        "volumeSize": "100G", "volumeType": "io2", "iops": 4000, "throughput": 0, "encrypted": true,
        "kmsKeyID": "key", "snapshotID": "snap-1", "volumeInitializationRate": 100, "deleteOnTermination": false,
    });
    let interface =
        |device, kind| json!({"networkCardIndex": 0, "deviceIndex": device, "interfaceType": kind});
    let patch = json!({
        "role": null, "instanceProfile": "existing", "tags": {"team": "a&b"}, "context": "ctx",
        "blockDeviceMappings": [{"deviceName": "/dev/xvda", "ebs": ebs}],
        "networkInterfaces": [interface(0, "interface"), interface(1, "efa-only")],
        "associatePublicIPAddress": false, "ipPrefixCount": 2, "connectionTracking": {"udpTimeout": 30},
        "detailedMonitoring": true, "metadataOptions": {"httpPutResponseHopLimit": 2},
        "cpuOptions": {"nestedVirtualization": "disabled"},
    });
    let plan = plan(&site.provider(), patch, &["m5.large"]).await;
    let template = site.account().templates[0].clone();
    assert_eq!((plan.context.as_deref(), &plan.tags), (Some("ctx"), &template.tags));
    assert_eq!(template.tags["team"], "a&b");
    let mut data = template.data.as_object().unwrap().clone();
    let tagged = data.remove("TagSpecification").unwrap();
    assert_eq!(
        [&tagged[0]["ResourceType"], &tagged[1]["ResourceType"]],
        ["network-interface", "spot-instances-request"]
    );
    data.remove("UserData").unwrap();
    let expected = json!({
        "ImageId": site.account().images[0].id,
        "IamInstanceProfile": {"Name": "existing"},
        "BlockDeviceMapping": [{"DeviceName": "/dev/xvda", "Ebs": {
            "VolumeSize": 94, "VolumeType": "io2", "Iops": 4000, "Encrypted": true, "KmsKeyId": "key",
            "SnapshotId": "snap-1", "VolumeInitializationRate": 100, "DeleteOnTermination": false,
        }}],
        "NetworkInterface": [
            {
                "NetworkCardIndex": 0, "DeviceIndex": 0, "InterfaceType": "interface", "SecurityGroupId": ["sg-0a"],
                "AssociatePublicIpAddress": false, "Ipv6PrefixCount": 2, "Ipv6AddressCount": 1, "PrimaryIpv6": true,
                "ConnectionTrackingSpecification": {"UdpTimeout": 30},
            },
            {"NetworkCardIndex": 0, "DeviceIndex": 1, "InterfaceType": "efa-only", "SecurityGroupId": ["sg-0a"]},
        ],
        "MetadataOptions": {
            "HttpEndpoint": "enabled", "HttpProtocolIpv6": "disabled", "HttpPutResponseHopLimit": 2,
            "HttpTokens": "required", "InstanceMetadataTags": "disabled",
        },
        "Monitoring": {"Enabled": true},
        "CpuOptions": {"NestedVirtualization": "disabled"},
        "EnclaveOptions": {"Enabled": false},
        "Placement": {"Tenancy": "default"},
        "CapacityReservationSpecification": {"CapacityReservationPreference": "none"},
    });
    assert_eq!(json!(data), expected);
}

#[tokio::test]
async fn types_share_a_template_if_their_image_and_pods_agree() {
    let site = Site::start().await;
    site.account().instance_types = Account::default().instance_types;
    site.fail("CreateLaunchTemplate", 1, Fault::LostReply);
    let aws = site.provider();
    let types = ["m5.large", "m5.xlarge", "c5.large", "m6g.large", "g4dn.xlarge"];
    let (first, again) = tokio::join!(plan(&aws, json!({}), &types), plan(&aws, json!({}), &types));
    assert_eq!(Vec::from_iter(first.templates.iter().map(|it| it.overrides.len())), [2, 1, 1, 1]);
    let alone = plan(&aws, json!({}), &["c5.large"]).await;
    assert_eq!([&again.templates[0].name, &alone.templates[0].name], [&first.templates[0].name; 2]);
    assert_eq!(site.account().templates.len(), 4);
    assert_eq!(site.calls("CreateLaunchTemplate").len(), 6, "two repeat the lost reply");
}

#[tokio::test]
async fn launches_spread_over_the_subnets_of_a_zone() {
    let site = Site::start().await;
    site.account().subnets[3].free_addresses += 10;
    let (aws, patch) = (
        site.provider(),
        json!({"subnetSelectorTerms": [{"id": "subnet-0a"}, {"id": "subnet-0f"}]}),
    );
    let launch = async || {
        let plan = plan(&aws, patch.clone(), &["m5.large"]).await;
        let used = plan.templates[0].overrides[0].clone();
        aws.classes.launched(&plan, &used.offering);
        used.subnet_id
    };
    assert_eq!([launch().await, launch().await], ["subnet-0f", "subnet-0a"]);
    let (both, one) = (
        plan(&aws, patch.clone(), &["m5.large"]).await,
        plan(&aws, json!({}), &["m5.large"]).await,
    );
    assert!(aws.classes.subnet_is_full(&both, "subnet-0f"));
    assert_eq!([launch().await, launch().await], ["subnet-0a", "subnet-0a"]);
    assert!(!aws.classes.subnet_is_full(&one, "subnet-0a"));
    assert!(!aws.classes.subnet_is_full(&both, "subnet-0a"));
}

#[tokio::test]
async fn only_this_clusters_idle_templates_are_deleted() {
    let site = Site::start().await;
    let aws = site.provider();
    let used = plan(&aws, json!({}), &["m5.large"]).await.templates.remove(0).name;
    let mut old = site.account().templates.remove(0);
    let created = std::mem::replace(&mut old.created, jiff::Timestamp::UNIX_EPOCH);
    let names = [
        &used,
        "karpenter.k8s.aws/new",
        "karpenter.k8s.aws/other",
        "own",
        "karpenter.k8s.aws/idle",
    ];
    let mut all = names.map(|name| testbed::aws::Template {
        name: name.into(),
        id: format!("lt-{name}"),
        ..old.clone()
    });
    all[1].created = created;
    all[2].tags.insert("eks:eks-cluster-name".into(), "other".into());
    site.account().templates = all.into();
    let left = || Vec::from_iter(site.account().templates.iter().map(|it| it.name.clone()));

    aws.classes.delete_idle_templates(IDLE).await.unwrap();
    assert_eq!(left(), names[..4]);
    aws.classes.delete_templates_of("another-class").await.unwrap();
    assert_eq!(left(), names[..4]);
    aws.classes.delete_idle_templates(Duration::ZERO).await.unwrap();
    assert_eq!(left(), names[2..4]);
    plan(&aws, json!({}), &["m5.large"]).await;
    assert_eq!(left().last(), Some(&used));
}
