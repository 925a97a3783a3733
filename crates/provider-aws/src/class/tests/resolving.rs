//! Selectors, conditions, instance profiles and drift.

use std::{collections::BTreeSet, sync::Arc};

use cloudprovider::{Error, Leader, async_trait};
use lifecycle_api::{Claim, NodeClass};
use lifecycle_core::Labels;
use serde_json::{Value, from_value, json};
use testbed::aws::{Fault, NODE_ROLE, Reservation};

use super::{class, context, merge};
use crate::{
    class::{Classes, Placement, Spec, Status, keys},
    tests::Site,
};

/// Gives `class` the status that the reconciler would.
async fn reconcile(classes: &Classes, class: &mut NodeClass) -> Status {
    let status = classes.wanted_status(class, Spec::read(&class.spec), true).await;
    class.status = from_value(json!(status)).unwrap();
    status
}

/// Ready's status, and the reasons of the other conditions that are not True.
fn verdict(status: &Status) -> String {
    let open = status.conditions.as_slice().iter().filter(|it| !it.is_true() && it.kind != "Ready");
    let reasons = BTreeSet::from_iter(open.filter_map(|it| it.reason.as_deref()));
    format!(
        "{:?} {}",
        status.conditions.get("Ready").unwrap().status,
        Vec::from_iter(reasons).join(" ")
    )
}

fn ids(list: &Value) -> String {
    Vec::from_iter(list.as_array().into_iter().flatten().flat_map(|it| it["id"].as_str())).join(" ")
}

struct View(Vec<NodeClass>, Vec<Claim>);

#[async_trait]
impl Leader for View {
    fn cluster_id(&self) -> &str {
        "ours"
    }

    fn classes(&self) -> Vec<Arc<NodeClass>> {
        self.0.iter().cloned().map(Arc::new).collect()
    }

    fn claims(&self) -> Vec<Arc<Claim>> {
        self.1.iter().cloned().map(Arc::new).collect()
    }

    async fn changed(&self) {}

    async fn annotate(&self, _: &Arc<Claim>, _: &Labels) -> Result<(), Error> {
        Err(Error::other("it is only read"))
    }
}

fn claim(meta: Value) -> Claim {
    let class = json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"});
    let launched = json!({"type": "Launched", "status": "True"});
    from_value(json!({
        "apiVersion": "karpenter.sh/v1", "metadata": meta,
        "spec": {"nodeClassRef": class, "requirements": []}, "status": {"conditions": [launched]},
    }))
    .unwrap()
}

#[tokio::test]
async fn terms_are_alternatives_and_their_fields_must_all_match() {
    let site = Site::start().await;
    let image = {
        let mut account = site.account();
        account.subnets[1].tags.insert("tier".into(), "private".into());
        account.subnets[3].tags.insert("tier".into(), "public".into());
        account.subnets[3].free_addresses += 1;
        let image = account.images[0].id.clone();
        account.parameters.insert("/aws/service/own".into(), image.clone());
        // Anybody can publish a newer image under a well-known name.
        let mut impostor = account.images[0].clone();
        (impostor.id, impostor.owner) = ("ami-bad".into(), "999999999999".into());
        impostor.created = jiff::Timestamp::now();
        account.images.push(impostor);
        image
    };
    let subnets = |terms: Value| (json!({"subnetSelectorTerms": terms}), "subnets");
    let groups = |terms: Value| (json!({"securityGroupSelectorTerms": terms}), "securityGroups");
    let images = |terms: Value| (json!({"amiFamily": "AL2023", "amiSelectorTerms": terms}), "amis");
    let name = "amazon-eks-node-al2023-x86_64-standard-*";
    let classes = site.provider().classes;
    for ((patch, list), expected) in [
        (subnets(json!([{"tags": {"tier": "*"}}])), "subnet-0f subnet-0b"),
        (subnets(json!([{"tags": {"tier": "*", "karpenter.sh/discovery": "*"}}])), "subnet-0b"),
        (
            subnets(json!([{"tags": {"tier": "private"}}, {"tags": {"tier": "pub*"}}])),
            "subnet-0f subnet-0b",
        ),
        (
            subnets(
                json!([{"id": "subnet-0b"}, {"id": "subnet-09"}, {"tags": {"tier": "private"}}]),
            ),
            "subnet-0b",
        ),
        (groups(json!([{"name": "default"}, {"id": "sg-0a"}, {"name": "nodes"}])), "sg-0a sg-0f"),
        (images(json!([{"name": name}])), &image),
        (images(json!([{"name": name, "owner": "999999999999"}])), "ami-bad"),
        (
            images(
                json!([{"ssmParameter": "/aws/service/own"}, {"ssmParameter": "/aws/service/no"}]),
            ),
            &image,
        ),
        (images(json!([{"id": image}, {"id": "ami-bad"}])), "ami-bad"),
    ] {
        let status = reconcile(&classes, &mut class(patch.clone())).await;
        assert_eq!(
            (verdict(&status).as_str(), ids(&json!(status)[list]).as_str()),
            ("True ", expected),
            "{patch}"
        );
    }
}

#[tokio::test]
async fn conditions_say_what_is_wrong() {
    let site = Site::start().await;
    let alias = |alias: &str| json!({"amiSelectorTerms": [{"alias": alias}]});
    let bottlerocket = |user_data: &str| {
        let mut patch = alias("bottlerocket@v1.50.0");
        merge(&mut patch, &json!({"userData": user_data}));
        patch
    };
    let classes = site.provider().classes;
    for (patch, expected, part) in [
        (
            json!({"subnetSelectorTerms": [{"id": "subnet-9"}]}),
            "False SubnetsNotFound",
            "subnetSelectorTerms",
        ),
        (
            json!({"securityGroupSelectorTerms": [{"name": "no"}]}),
            "False SecurityGroupsNotFound",
            "securityGroup",
        ),
        (alias("al2023@v19990101"), "False AMINotFound", "for 1.34"),
        (
            alias("windows2022@latest"),
            "False AwaitingReconciliation Unsupported",
            "windows2022@latest",
        ),
        (
            json!({"userData": "#".repeat(16_000)}),
            "False UserDataSizeLimitExceeded",
            "EC2 takes 16384",
        ),
        (bottlerocket("a = 1\nsecret = "), "False InvalidUserData", "line 2"),
        (bottlerocket("[settings.kubernetes]\nnew = 1"), "True UnknownSettings", ""),
        (json!({"capacityReservationSelectorTerms": [{"id": "cr-9"}]}), "True ", ""),
    ] {
        let status = reconcile(&classes, &mut class(patch)).await;
        let message = status.conditions.get("Ready").unwrap().message.clone().unwrap();
        assert_eq!(verdict(&status), expected, "{message}");
        assert!(message.contains(part) && !message.contains("secret"), "{message}");
    }
    site.account().roles.clear();
    let mut other = class(json!({}));
    other.meta.uid = "c2".into();
    assert_eq!(verdict(&reconcile(&classes, &mut other).await), "False RoleNotUsable");
}

#[tokio::test]
async fn an_outage_changes_no_status_and_an_idle_class_makes_no_calls() {
    let site = Site::start().await;
    let (classes, mut class) = (site.provider().classes, class(json!({})));
    let first = reconcile(&classes, &mut class).await;
    assert_eq!((verdict(&first).as_str(), first.amis.len()), ("True ", 5));
    let calls = site.account().calls.len();
    assert_eq!(reconcile(&classes, &mut class).await, first);
    assert_eq!(site.account().calls.len(), calls);

    // One refused parameter must not pass for a release that lacks an image.
    for action in ["GetParameter", "DescribeSubnets", "GetInstanceProfile", "DescribeCluster"] {
        site.fail(action, 1, Fault::Deny);
        assert_eq!(reconcile(&site.provider().classes, &mut class).await, first, "{action}");
    }
    site.fail("DescribeSubnets", 1, Fault::Deny);
    class.meta.generation += 1;
    let status = reconcile(&site.provider().classes, &mut class).await;
    assert_eq!(
        (verdict(&status).as_str(), status.subnets),
        ("Unknown ResolutionFailed", first.subnets)
    );
}

#[tokio::test]
async fn a_profile_is_made_once_and_deleted_when_nothing_has_it() {
    let site = Site::start().await;
    site.account().roles.insert("second".into());
    site.account().passable_roles.insert("second".into());
    let profiles = || Vec::from_iter(site.account().profiles.iter().map(|it| it.name.clone()));
    site.fail("CreateInstanceProfile", 1, Fault::LostReply);
    site.fail("AddRoleToInstanceProfile", 1, Fault::LostReply);
    let made = async |class: &mut NodeClass| {
        reconcile(&site.provider().classes, class).await.instance_profile.unwrap()
    };
    let first = made(&mut class(json!({}))).await;
    let mut class = class(json!({"role": format!("path/{NODE_ROLE}")}));
    assert_eq!(made(&mut class).await, first, "after a crash before the status was written");
    class.spec["role"] = "second".into();
    let second = made(&mut class).await;
    assert_eq!(profiles(), ["existing", &first, &second]);

    let (classes, mut unused) = (site.provider().classes, BTreeSet::new());
    let old = claim(json!({"annotations": {keys::PROFILE: first}}));
    for (claims, left) in [(vec![old], 3), (vec![claim(json!({}))], 3), (vec![], 2)] {
        let view = View(vec![class.clone()], claims);
        classes.delete_unused_profiles(&view, &mut unused).await.unwrap();
        assert_eq!(profiles().len(), 3);
        classes.delete_unused_profiles(&view, &mut unused).await.unwrap();
        assert_eq!(profiles().len(), left);
    }
    assert_eq!(profiles(), ["existing", &second]);

    let mut borrower = super::class(json!({"role": null, "instanceProfile": second}));
    borrower.meta.uid = "c2".into();
    classes.delete_profiles_of(&class, &View(vec![class.clone(), borrower], vec![])).await.unwrap();
    assert_eq!(profiles(), ["existing", &second]);
    classes.delete_profiles_of(&class, &View(vec![class.clone()], vec![])).await.unwrap();
    assert_eq!(profiles(), ["existing"]);
}

#[tokio::test]
async fn a_profile_in_the_status_is_kept() {
    let site = Site::start().await;
    let mut class = class(json!({}));
    class.status.fields.insert("instanceProfile".into(), "existing".into());
    let status = reconcile(&site.provider().classes, &mut class).await;
    assert_eq!(
        (status.instance_profile.as_deref(), site.account().profiles.len()),
        (Some("existing"), 1)
    );
}

#[tokio::test]
async fn drift_compares_the_instance_with_the_status() {
    let site = Site::start().await;
    site.account().reservations.push(Reservation {
        id: "cr-0a".into(),
        instance_type: "m5.large".into(),
        zone: "us-west-2a".into(),
        count: 1,
        ends: None,
        tags: Default::default(),
    });
    let mut class = class(json!({"capacityReservationSelectorTerms": [{"id": "cr-0a"}]}));
    reconcile(&site.provider().classes, &mut class).await;
    class.meta.annotations = Labels::from_iter([(keys::HASH, "1"), (keys::HASH_VERSION, "v5")]);
    let [standard, arm] = [0, 1].map(|at| site.account().images[at].id.clone());
    // Another process follows the status, and not a release that it has seen sooner.
    site.account().publish("al2023@v20260202");
    let classes = site.provider().classes;

    let (subnet_id, security_group_ids) = ("subnet-0a".into(), vec!["sg-0a".into()]);
    let good =
        Placement { subnet_id, security_group_ids, image_id: standard, reservation_id: None };
    let with = |change: &dyn Fn(&mut Placement)| {
        let mut it = good.clone();
        change(&mut it);
        it
    };
    let reserved = |id: &str| with(&|it| it.reservation_id = Some(id.into()));
    let labels = json!({"node.kubernetes.io/instance-type": "m5.large"});
    let hash =
        |version: &str| json!({"annotations": {keys::HASH: "2", keys::HASH_VERSION: version}});
    let of_type = |kind: &str| json!({"labels": {"karpenter.sh/capacity-type": kind}});
    for (patch, instance, expected) in [
        (json!({}), good.clone(), None),
        (json!({}), Placement::default(), None),
        (hash("v5"), good.clone(), Some("NodeClassDrift")),
        (hash("v4"), good.clone(), None),
        (json!({}), with(&|it| it.image_id = arm.clone()), Some("AMIDrift")),
        (json!({}), with(&|it| it.subnet_id = "subnet-0f".into()), Some("SubnetDrift")),
        (
            json!({}),
            with(&|it| it.security_group_ids.push("sg-0f".into())),
            Some("SecurityGroupDrift"),
        ),
        (of_type("reserved"), reserved("cr-0a"), None),
        (of_type("reserved"), reserved("cr-0b"), Some("CapacityReservationDrift")),
        (of_type("on-demand"), reserved("cr-0b"), None),
    ] {
        let mut meta = json!({"labels": labels});
        merge(&mut meta, &patch);
        let reason = classes.drift(&context(&class), &claim(meta), &instance).await.unwrap();
        assert_eq!(reason, expected, "{patch} {instance:?}");
    }
    // An edit counts before the reconciler has seen it, unless it is of a selector.
    let computed = crate::class::hash::compute(&Spec::read(&class.spec).unwrap(), "c2ltdWxhdGVk");
    class.meta.annotations.set(keys::COMPUTED_HASH, format!("1/{computed}"));
    class.meta.generation += 1;
    let stamped = claim(json!({"labels": labels, "annotations": class.meta.annotations}));
    class.spec["amiSelectorTerms"] = json!([{"alias": "al2023@v20260101"}]);
    assert_eq!(classes.drift(&context(&class), &stamped, &good).await.unwrap(), None);
    class.spec["userData"] = "ls".into();
    assert_eq!(
        classes.drift(&context(&class), &stamped, &good).await.unwrap(),
        Some("NodeClassDrift")
    );
    // A selector that finds nothing is an error, and replaces no node.
    class.spec["subnetSelectorTerms"] = json!([{"id": "subnet-9"}]);
    let outcome = classes.drift(&context(&class), &claim(json!({"labels": labels})), &good).await;
    assert!(matches!(outcome, Err(Error::ClassNotReady(_))), "{outcome:?}");
}
