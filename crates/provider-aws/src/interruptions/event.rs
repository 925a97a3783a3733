//! Reads the events that EventBridge puts in the queue.

use std::time::Duration;

use cloudprovider::InterruptionKind::{self, Maintenance, ReservationEnding, Spot, Stopped};
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use serde_json::Value;

use super::Notice;
use crate::instances::is_instance_id;

/// How long after its warning EC2 takes an instance.
const WARNING: Duration = Duration::from_mins(2);

/// The notices in a message. Anything else, such as a rebalance recommendation, has none.
pub(super) fn notices(body: &str, now: Timestamp) -> Result<Vec<Notice>, serde_json::Error> {
    let event: Value = serde_json::from_str(body)?;
    let text = |pointer| event.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let sent = text("/time").parse().map_or(now, |it: Timestamp| it.min(now));
    let warned = sent.checked_add(WARNING).unwrap_or(now);
    let one = vec![text("/detail/instance-id")];
    let (ids, kind, deadline): (_, InterruptionKind, _) =
        match (text("/version"), text("/source"), text("/detail-type")) {
            ("0", "aws.ec2", "EC2 Spot Instance Interruption Warning") => (one, Spot, warned),
            ("0", "aws.ec2", "EC2 Capacity Reservation Instance Interruption Warning") => {
                (one, ReservationEnding, warned)
            }
            ("0", "aws.ec2", "EC2 Instance State-change Notification")
                if ["stopping", "stopped", "shutting-down", "terminated"]
                    .contains(&text("/detail/state")) =>
            {
                (one, Stopped, now)
            }
            ("0", "aws.health", "AWS Health Event")
                if text("/detail/service") == "EC2"
                    && text("/detail/eventTypeCategory") == "scheduledChange"
                    && text("/detail/statusCode") != "closed" =>
            {
                let entities = event["detail"]["affectedEntities"].as_array().into_iter().flatten();
                let open = entities.filter(|it| it["status"] != "RESOLVED");
                let start = DateTimeParser::new().relaxed_weekday(true);
                let start = start.parse_timestamp(text("/detail/startTime")).unwrap_or(warned);
                let ids = open.filter_map(|it| it["entityValue"].as_str());
                (ids.collect(), Maintenance, start.max(warned))
            }
            _ => return Ok(Vec::new()),
        };
    let ids = ids.into_iter().filter(|id| is_instance_id(id));
    Ok(ids.map(|id| Notice { instance_id: id.into(), kind, deadline }).collect())
}

#[test]
fn only_the_events_that_end_an_instance_are_notices() {
    use serde_json::json;

    let id = "i-0123456789abcdef0";
    let state = |state| json!({ "instance-id": id, "state": state });
    let health = |category, status| {
        json!({ "service": "EC2", "eventTypeCategory": category, "statusCode": status,
            "startTime": "Sat, 02 Jan 2027 09:00:00 GMT",
            "affectedEntities": [{ "entityValue": "vol-01234567" }, { "entityValue": id }] })
    };
    let (spot, change) =
        ("EC2 Spot Instance Interruption Warning", "EC2 Instance State-change Notification");
    for (source, kind, detail, expected) in [
        ("aws.ec2", spot, state(""), Some((Spot, "01T12:02"))),
        ("other", spot, state(""), None),
        ("aws.ec2", spot, json!({ "instance-id": "i-*" }), None),
        ("aws.ec2", "EC2 Instance Rebalance Recommendation", state(""), None),
        ("aws.ec2", change, state("running"), None),
        ("aws.ec2", change, state("stopping"), Some((Stopped, "01T12:01"))),
        ("aws.health", "AWS Health Event", health("issue", "open"), None),
        ("aws.health", "AWS Health Event", health("scheduledChange", "closed"), None),
        (
            "aws.health",
            "AWS Health Event",
            health("scheduledChange", "upcoming"),
            Some((Maintenance, "02T09:00")),
        ),
    ] {
        let at = |time| format!("2027-01-{time}:00Z").parse::<Timestamp>().unwrap();
        let event = json!({ "version": "0", "source": source, "detail-type": kind,
            "time": at("01T12:00"), "detail": detail });
        let expected = expected.map(|(kind, time)| Notice {
            instance_id: id.into(),
            kind,
            deadline: at(time),
        });
        let found = notices(&event.to_string(), at("01T12:01")).unwrap();
        assert_eq!(found, Vec::from_iter(expected), "{event}");
    }
}
