//! Finds scheduled events and failed checks with DescribeInstanceStatus.

use std::time::Duration;

use cloudprovider::{Interruption, InterruptionKind};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;

use super::Notice;
use crate::client::{AwsError, Client, Items, filter};

/// A check that has failed for less may pass again by itself.
const TOLERATED: Duration = Duration::from_mins(2);
/// How long the pods of an instance that has failed its check get to stop.
const DRAIN: Duration = Duration::from_mins(2);
const EVENTS: &[&str] = &[
    "instance-reboot",
    "instance-retirement",
    "instance-stop",
    "system-maintenance",
    "system-reboot",
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    #[serde(default)]
    instance_status_set: Items<Status>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    instance_id: String,
    availability_zone: String,
    events_set: Items<Event>,
    instance_status: Summary,
    system_status: Summary,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Event {
    description: String,
    not_before: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Summary {
    details: Items<Check>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Check {
    status: String,
    impaired_since: Option<Timestamp>,
}

/// The notices of the whole account, because this call has no filter by tag.
pub(super) async fn poll(client: &Client) -> Result<Vec<Interruption>, AwsError> {
    let mut found = Vec::new();
    // EC2 combines filters with "and".
    for filter in [
        filter("instance-status.status", ["impaired"]),
        filter("system-status.status", ["impaired"]),
        filter("event.code", EVENTS),
    ] {
        let input = json!({ "Filter": [filter], "MaxResults": 1000 });
        let pages: Vec<Page> = client.ec2_pages("DescribeInstanceStatus", input).await?;
        let statuses = pages.into_iter().flat_map(|it| it.instance_status_set);
        for notice in statuses.flat_map(|it| it.notices(Timestamp::now())) {
            let is_same = |it: &Interruption| {
                (&it.provider_id, it.kind) == (&notice.provider_id, notice.kind)
            };
            if !found.iter().any(is_same) {
                found.push(notice);
            }
        }
    }
    Ok(found)
}

impl Status {
    fn notices(&self, now: Timestamp) -> Vec<Interruption> {
        // EC2 goes on listing an event for a week after it.
        let is_over = |it: &Event| {
            ["[Completed]", "[Canceled]"].iter().any(|end| it.description.starts_with(end))
        };
        let start =
            self.events_set.iter().filter(|it| !is_over(it)).filter_map(|it| it.not_before).min();
        let has_failed = |it: &Check| {
            let is_long =
                |since| now.duration_since(since).as_secs_f64() >= TOLERATED.as_secs_f64();
            it.status == "failed" && it.impaired_since.is_some_and(is_long)
        };
        let mut checks =
            self.instance_status.details.iter().chain(self.system_status.details.iter());
        let drained = now.checked_add(DRAIN).ok().filter(|_| checks.any(has_failed));
        let notice = |(kind, deadline): (_, Option<_>)| {
            let notice =
                Notice { instance_id: self.instance_id.clone(), kind, deadline: deadline? };
            Some(notice.in_zone(&self.availability_zone))
        };
        let both =
            [(InterruptionKind::Maintenance, start), (InterruptionKind::FailedCheck, drained)];
        both.into_iter().filter_map(notice).collect()
    }
}

#[test]
fn a_past_event_and_a_short_failure_are_no_notices() {
    let event = |text| {
        format!(
            "<eventsSet><item><description>{text}</description>\
             <notBefore>2027-01-02T00:00:00.000Z</notBefore></item></eventsSet>"
        )
    };
    let check = |status, minute| {
        format!(
            "<systemStatus><details><item><status>{status}</status>\
             <impairedSince>2027-01-01T00:0{minute}:00Z</impairedSince></item></details></systemStatus>"
        )
    };
    for (xml, expected) in [
        (
            event("The instance is running on degraded hardware"),
            Some(InterruptionKind::Maintenance),
        ),
        (event("[Completed] Scheduled reboot"), None),
        (event("[Canceled] Scheduled reboot"), None),
        (check("failed", 3), Some(InterruptionKind::FailedCheck)),
        (check("failed", 4), None),
        (check("initializing", 0), None),
    ] {
        let status: Status = quick_xml::de::from_str(&format!("<item>{xml}</item>")).unwrap();
        let found = status.notices("2027-01-01T00:05:00Z".parse().unwrap());
        assert_eq!(found.first().map(|it| it.kind), expected, "{xml}");
    }
}
