//! CreateFleet and its faults.

use cloudprovider::{Error, OfferingId};
use futures::future::join_all;
use jiff::Timestamp;
use testbed::{
    aws::{Fault, Shortage, Subnet, ZONES},
    eventually,
};

use super::*;

const FLEET: &str = "CreateFleet";

#[tokio::test]
async fn ec2_chooses_among_the_offerings_and_names_those_that_are_sold_out() {
    let site = Site::start().await;
    let aws = site.provider();
    let shortage = Shortage { instance_type: Some("c5.large".into()), ..Shortage::default() };
    site.account().shortages.push(shortage);
    let made = launch(&aws, "a").await;
    let [actual] = &site.instances()[..] else { panic!("not one") };
    assert_eq!((&made.provider_id, &*made.instance_type), (&actual.provider_id(), "m5.large"));
    assert_eq!((made.image_id.as_ref(), actual.is_spot), (Some(&actual.image), true));
    assert!(
        !made.sold_out.is_empty() && made.sold_out.iter().all(|it| it.instance_type == "c5.large")
    );
    let input = &site.calls(FLEET)[0].input;
    assert_eq!(input["SpotOptions"]["AllocationStrategy"], "price-capacity-optimized");
    assert!(!input.to_string().contains("m5.metal"), "{input}");

    // On demand, Joiner's own order decides, whatever EC2 charges.
    site.account().shortages.clear();
    let mut asked = request(&aws, "b", "on-demand").await;
    let dearer = OfferingId::new("m5.large", ZONES[2].0, "on-demand");
    let other = asked.alternatives.iter_mut().find(|it| it.offering == dearer).unwrap();
    std::mem::swap(&mut other.offering, &mut asked.offering);
    assert_eq!(aws.create(&asked).await.unwrap().offering(), dearer);
}

#[tokio::test]
async fn each_failure_says_whether_an_instance_may_exist_and_is_not_replayed() {
    let site = Site::start().await;
    let aws = site.provider();
    let faults = [
        (Fault::FleetError("InsufficientInstanceCapacity"), 1, "sold out: 6"),
        (Fault::FleetError("VcpuLimitExceeded"), 1, "sold out: 6"),
        (Fault::FleetError("AuthFailure.ServiceLinkedRoleCreationNotPermitted"), 1, "sold out: 1"),
        (Fault::Error(400, "MaxFleetCountExceeded"), 1, "sold out: 1"),
        (Fault::FleetError("RequestLimitExceeded"), 1, "throttled"),
        (Fault::FleetError("InvalidAMIID.NotFound"), 1, "refused"),
        (Fault::FleetError("InvalidLaunchTemplateName.NotFoundException"), 1, "launched"),
        (Fault::Deny, 1, "refused"),
        (Fault::Throttle, 1, "launched"),
        (Fault::Throttle, 9, "throttled"),
        (Fault::Error(500, "InternalError"), 1, "launched"),
        (Fault::LostRequest, 1, "launched"),
        (Fault::LostReply, 1, "launched"),
        (Fault::LostReply, 9, "unknown"),
    ];
    for (index, (fault, times, expected)) in faults.into_iter().enumerate() {
        let asked = request(&aws, &index.to_string(), "spot").await;
        site.fail(FLEET, times, fault.clone());
        let outcome = match aws.create(&asked).await {
            Ok(_) => "launched".into(),
            Err(Error::SoldOut(offerings, _)) => format!("sold out: {}", offerings.len()),
            Err(Error::Throttled { .. }) => "throttled".into(),
            Err(Error::Refused(_)) => "refused".into(),
            Err(Error::Other(_)) => "unknown".into(),
            Err(error) => error.to_string(),
        };
        let made = site.instances().len() - index;
        let exists = ["launched", "unknown"].contains(&expected);
        assert_eq!((&*outcome, made), (expected, exists.into()), "{fault:?}");

        site.heal();
        aws.create(&asked).await.unwrap();
        assert_eq!(site.instances().len(), index + 1, "{fault:?}");
    }
}

#[tokio::test]
async fn a_refusal_after_a_lost_reply_leaves_the_outcome_unknown() {
    let site = Site::start().await;
    let aws = site.provider();
    site.fail(FLEET, 1, Fault::LostReply);
    site.fail(FLEET, 1, Fault::Deny);
    let outcome = aws.create(&request(&aws, "a", "spot").await).await;
    assert!(matches!(outcome, Err(Error::Other(_))), "{outcome:?}");
    assert_eq!(site.instances().len(), 1);
}

#[tokio::test]
async fn a_failure_before_the_fleet_request_is_not_waited_out() {
    let site = Site::start().await;
    let aws = site.provider();
    let asked = request(&aws, "a", "spot").await;
    site.fail("CreateLaunchTemplate", 99, Fault::Error(500, "InternalError"));
    let outcome = aws.create(&asked).await;
    assert!(matches!(outcome, Err(Error::Refused(_))), "{outcome:?}");
    assert_eq!(site.calls(FLEET), []);
}

#[tokio::test]
async fn a_new_process_finds_the_instance_by_its_token_and_later_by_its_tag() {
    let site = Site::start().await;
    site.account().visibility_delay = Duration::from_hours(1);
    let first = site.provider();
    let mut asked = request(&first, "a", "spot").await;
    site.fail(FLEET, 1, Fault::SlowReply(PATIENCE));
    tokio::select! {
        outcome = first.create(&asked) => panic!("{outcome:?}"),
        seen = eventually("the launch", PATIENCE, async || !site.instances().is_empty()) => seen.unwrap(),
    }
    asked.previous_attempt = Some(Timestamp::now());
    let replayed = site.provider().create(&asked).await.unwrap();

    site.account().visibility_delay = Duration::ZERO;
    let mut other = request(&first, "a", "on-demand").await;
    other.previous_attempt = asked.previous_attempt;
    let found = site.provider().create(&other).await.unwrap();
    let [only] = &site.instances()[..] else { panic!("{:?}", site.instances()) };
    assert_eq!([replayed.provider_id, found.provider_id], [only.provider_id(), only.provider_id()]);
    assert_eq!(found.capacity_type, "spot");
}

#[tokio::test]
async fn a_deleted_template_and_a_full_subnet_are_got_past() {
    let site = Site::start().await;
    let zone = ZONES[0].0;
    let roomy = site.account().subnets.iter().find(|it| it.zone == zone).cloned().unwrap();
    let spare =
        Subnet { id: "subnet-0000000000000000f".into(), free_addresses: 2, ..roomy.clone() };
    site.account().subnets.push(spare.clone());
    let aws = site.provider();
    let in_zone = async |uid| {
        let mut asked = request(&aws, uid, "spot").await;
        asked.alternatives.retain(|it| it.offering.zone == zone);
        aws.create(&asked).await
    };
    let fill = |id: &str| {
        site.account().subnets.iter_mut().find(|it| it.id == id).unwrap().free_addresses = 0;
    };
    in_zone("a").await.unwrap();
    site.account().templates.clear();
    fill(&roomy.id);
    in_zone("b").await.unwrap();
    assert_eq!(
        Vec::from_iter(site.instances().into_iter().map(|it| it.subnet)),
        [roomy.id, spare.id.clone()]
    );

    fill(&spare.id);
    let refusal = in_zone("c").await.unwrap_err();
    assert!(matches!(&refusal, Error::Refused(it) if it.contains("FreeAddresses")), "{refusal}");
    let other = Subnet { id: "subnet-0000000000000000e".into(), free_addresses: 99, ..spare };
    let mut with_room = class();
    with_room.spec["subnetSelectorTerms"] = json!([{"id": other.id}]);
    site.account().subnets.push(other);
    for (class, has_zone) in [(class(), false), (with_room, true)] {
        let context = LaunchContext::new("ours", None, Some(Arc::new(class)));
        let catalogue = aws.instance_types(&context).await.unwrap();
        let mut open = catalogue.choices().filter(|it| it.offering.is_in_stock());
        assert_eq!(open.any(|it| it.offering.zone == zone), has_zone);
    }
    let elsewhere = aws.create(&request(&aws, "d", "spot").await).await.unwrap();
    assert!(elsewhere.zone != zone && elsewhere.sold_out.is_empty(), "{elsewhere:?}");
}

#[tokio::test]
async fn launches_beyond_the_burst_wait_their_turn_and_cost_one_call_each() {
    let site = Site::start().await;
    site.account().has_rate_limits = false;
    let (aws, began) = (site.provider(), std::time::Instant::now());
    let uids = Vec::from_iter((0..60).map(|it| it.to_string()));
    join_all(uids.iter().map(|uid| launch(&aws, uid))).await;
    // EC2 takes fifty at once, and then five each second.
    assert!(began.elapsed() >= Duration::from_secs(2));
    let counts =
        [FLEET, "CreateLaunchTemplate", "DescribeInstances"].map(|it| site.calls(it).len());
    assert_eq!((site.instances().len(), counts), (60, [60, 1, 0]));
}
