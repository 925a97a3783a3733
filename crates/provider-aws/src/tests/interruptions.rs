//! The queue and the status checks.

use cloudprovider::InterruptionKind::{FailedCheck, Maintenance, ReservationEnding, Spot, Stopped};
use jiff::{SignedDuration, Timestamp};
use testbed::aws::{Fault, Notice, State};

use super::*;

async fn running(site: &Site, aws: &Aws, uid: &str) -> Instance {
    let made = launch(aws, uid).await;
    site.account().set_state(id(&made), State::Running);
    made
}

#[tokio::test]
async fn a_message_stays_in_the_queue_until_it_is_understood_and_acknowledged() {
    let site = Site::start().await;
    let aws = site.provider();
    let made = running(&site, &aws, "a").await;
    {
        let mut account = site.account();
        account.send("not JSON");
        account.notify("i-0123456789abcdef0", Notice::SpotInterruption);
        account.notify(id(&made), Notice::Rebalance);
        account.notify(id(&made), Notice::SpotInterruption);
        account.notify(id(&made), Notice::ReservationInterruption);
        account.notify(id(&made), Notice::ScheduledChange);
        account.set_state(id(&made), State::Terminated);
    }
    let sent = site.account().queued().len();
    let messages = aws.receive_interruptions("ours").await.unwrap();
    let notices = Vec::from_iter(messages.iter().flat_map(|it| &it.notices));
    assert_eq!(
        Vec::from_iter(notices.iter().map(|it| it.kind)),
        [Spot, ReservationEnding, Maintenance, Stopped]
    );
    assert!(notices.iter().all(|it| it.provider_id == made.provider_id));
    assert_eq!(site.account().queued().len(), sent);

    for message in &messages {
        aws.acknowledge_interruption(&message.receipt).await.unwrap();
    }
    // That instance may only be too new for EC2 to show.
    let [left] = &site.account().queued()[..] else { panic!("not one") };
    assert!(left.contains("i-0123456789abcdef0"), "{left}");
}

#[tokio::test]
async fn scheduled_events_and_failed_checks_are_polled_once_a_minute() {
    let site = Site::start().await;
    let aws = site.provider();
    let [retiring, failed] = [running(&site, &aws, "a").await, running(&site, &aws, "b").await];
    let (now, hour) = (Timestamp::now(), SignedDuration::from_hours(1));
    site.account().instance(id(&retiring)).unwrap().scheduled_event =
        Some(("instance-retirement".into(), now + hour));
    site.account().instance(id(&failed)).unwrap().failed_check =
        Some(("system".into(), now - hour));
    for _ in 0..2 {
        let found = aws.interruptions("ours").await.unwrap();
        let found = Vec::from_iter(found.iter().map(|it| (&it.provider_id, it.kind)));
        assert_eq!(
            found,
            [(&failed.provider_id, FailedCheck), (&retiring.provider_id, Maintenance)]
        );
    }
    assert_eq!(site.calls("DescribeInstanceStatus").len(), 3);

    // An outage must not withdraw the notices.
    site.fail("DescribeInstanceStatus", 1, Fault::Deny);
    site.fail("DescribeInstanceStatus", 9, Fault::Error(503, "Unavailable"));
    assert_eq!(site.provider().interruptions("ours").await.unwrap(), []);
    assert!(site.provider().interruptions("ours").await.is_err());
}
