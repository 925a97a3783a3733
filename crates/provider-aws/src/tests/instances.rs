//! Get, list and delete.

use cloudprovider::{Error, InstanceState};
use futures::future::join_all;
use testbed::aws::{Fault, State};

use super::*;
use crate::tags;

#[tokio::test]
async fn describes_and_terminations_are_batched_and_one_bad_id_fails_no_other() {
    let site = Site::start().await;
    let aws = site.provider();
    let uids = Vec::from_iter((0..12).map(|it| it.to_string()));
    let made = join_all(uids.iter().map(|uid| launch(&aws, uid))).await;
    site.account().page_size = 5;
    assert_eq!(aws.list("ours").await.unwrap().len(), 12);
    assert_eq!(site.calls("DescribeInstances").len(), 3);

    let mut wanted = Vec::from_iter(made.iter().map(named));
    wanted[0].provider_id = Some(format!("aws:///{}/i-0123456789abcdef0", made[0].zone));
    (site.account().page_size, site.account().calls) = (50, Vec::new());
    let outcomes = join_all(wanted[..9].iter().map(|it| aws.delete(it))).await;
    assert!(matches!(outcomes[0], Err(Error::NotFound)) && outcomes[1..].iter().all(Result::is_ok));
    let counts = ["DescribeInstances", "TerminateInstances"].map(|it| site.calls(it).len());
    assert_eq!(counts, [2, 1]);

    site.fail("TerminateInstances", 2, Fault::Error(400, "OperationNotPermitted"));
    let outcomes = join_all(wanted[9..].iter().map(|it| aws.delete(it))).await;
    assert_eq!(outcomes.iter().filter(|it| it.is_err()).count(), 1, "{outcomes:?}");
    let is_up = |it: &&testbed::aws::Instance| matches!(it.state, State::Pending | State::Running);
    assert_eq!(site.instances().iter().filter(is_up).count(), 2);
}

#[tokio::test]
async fn only_a_terminated_instance_is_gone() {
    let site = Site::start().await;
    site.account().shutdown_time = Duration::from_hours(1);
    let aws = site.provider();
    let made = launch(&aws, "a").await;
    for (state, expected) in [
        (State::Stopped, Some(InstanceState::Unknown)),
        (State::ShuttingDown, Some(InstanceState::Terminating)),
        (State::Terminated, None),
    ] {
        site.account().set_state(id(&made), state);
        let listed = aws.list("ours").await.unwrap().pop();
        let found =
            aws.get(&named(&made)).await.inspect_err(|it| assert!(matches!(it, Error::NotFound)));
        assert_eq!([found.ok(), listed].map(|it| it.map(|it| it.state)), [expected; 2]);
    }

    let elsewhere =
        ["aws:///eu-west-1a/i-0123456789abcdef0", "aws:///us-west-2a/0a/fargate-ip-10-0-0-1"];
    for id in elsewhere {
        let outcome = aws.get(&InstanceRef::new("ours", Some(id), None)).await;
        assert!(matches!(outcome, Err(Error::Other(_))), "{id}: {outcome:?}");
    }
    site.fail("DescribeInstances", 2, Fault::Deny);
    assert!(matches!(aws.get(&named(&made)).await, Err(Error::Other(_))));
    assert!(aws.list("ours").await.is_err());
}

#[tokio::test]
async fn karpenters_instances_are_adopted_and_no_others() {
    let site = Site::start().await;
    let aws = site.provider();
    let [theirs, managed] = [launch(&aws, "a").await, launch(&aws, "b").await];
    for instance in &mut site.account().instances {
        instance.tags.retain(|key, _| !key.starts_with("joiner/"));
    }
    site.account().instance(id(&managed)).unwrap().tags.remove(tags::POOL);

    let [listed] = &aws.list("ours").await.unwrap()[..] else { panic!("not one") };
    assert_eq!((&listed.provider_id, &listed.cluster_id), (&theirs.provider_id, &None));
    let refusal = aws.delete(&named(&managed)).await.unwrap_err().to_string();
    assert!(refusal.contains("left alone"), "{refusal}");
    aws.delete(&named(&theirs)).await.unwrap();
    let [call] = &site.calls("TerminateInstances")[..] else { panic!("not one") };
    assert_eq!(call.input["InstanceId"], json!([id(&theirs)]));
}
