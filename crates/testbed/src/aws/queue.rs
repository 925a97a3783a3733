//! The interruption queue, and the events that EventBridge sends to it.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{
    ACCOUNT, Account, QUEUE, REGION,
    account::has_passed,
    refusal::{Answer, Refusal},
    shape::Input,
};

const RETENTION: Duration = Duration::from_mins(5);

/// An event about one instance. It changes nothing else.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    /// The warning two minutes before a spot instance ends.
    SpotInterruption,
    /// A recommendation to rebalance.
    Rebalance,
    /// The warning two minutes before an interruptible reservation is taken back.
    ReservationInterruption,
    /// AWS Health's notice of a retirement in two weeks.
    ScheduledChange,
}

#[derive(Debug)]
pub(super) struct Message {
    id: String,
    body: String,
    sent: Timestamp,
    /// When it was last received, and for how long that hides it.
    hidden: (Timestamp, Duration),
    receipts: u32,
}

impl Message {
    fn receipt(&self) -> String {
        format!("{}+/={}", self.id, self.receipts)
    }
}

impl Account {
    /// Puts any text into the queue.
    pub fn send(&mut self, body: impl Into<String>) {
        let (id, sent) = (self.new_id("message"), Timestamp::now());
        self.messages.push(Message {
            id,
            body: body.into(),
            sent,
            hidden: (sent, Duration::ZERO),
            receipts: 0,
        });
    }

    /// The messages that have not been deleted, hidden or not.
    pub fn queued(&self) -> Vec<String> {
        self.messages.iter().map(|it| it.body.clone()).collect()
    }

    /// Sends an event about the instance `id` to the queue.
    pub fn notify(&mut self, id: &str, notice: Notice) {
        let ending = json!({"instance-id": id, "instance-action": "terminate"});
        let (source, kind, detail) = match notice {
            Notice::SpotInterruption => {
                ("aws.ec2", "EC2 Spot Instance Interruption Warning", ending)
            }
            Notice::ReservationInterruption => {
                ("aws.ec2", "EC2 Capacity Reservation Instance Interruption Warning", ending)
            }
            Notice::Rebalance => {
                ("aws.ec2", "EC2 Instance Rebalance Recommendation", json!({"instance-id": id}))
            }
            Notice::ScheduledChange => {
                let start = Timestamp::now() + SignedDuration::from_hours(14 * 24);
                let detail = json!({
                    "service": "EC2", "eventTypeCategory": "scheduledChange",
                    "eventTypeCode": "AWS_EC2_INSTANCE_RETIREMENT_SCHEDULED",
                    "startTime": start.strftime("%a, %d %b %Y %H:%M:%S GMT").to_string(),
                    "affectedEntities": [{"entityValue": id}],
                });
                ("aws.health", "AWS Health Event", detail)
            }
        };
        self.emit(source, kind, id, &detail);
    }

    pub(super) fn emit(&mut self, source: &str, kind: &str, instance: &str, detail: &Value) {
        let event = json!({
            "version": "0", "id": self.new_id("event"), "detail-type": kind, "source": source,
            "account": ACCOUNT, "region": REGION, "time": format!("{:.0}", Timestamp::now()),
            "resources": [format!("arn:aws:ec2:{REGION}:{ACCOUNT}:instance/{instance}")], "detail": detail,
        });
        self.send(event.to_string());
    }
}

pub(super) fn perform(account: &mut Account, action: &str, input: &Value) -> Answer {
    // SDKs send to their endpoint whatever this says. One that does not must still stay on loopback.
    let url = format!("{}/{ACCOUNT}/{QUEUE}", account.url);
    match action {
        "GetQueueUrl" if input["QueueName"] == QUEUE => Ok(json!({"QueueUrl": url})),
        "ReceiveMessage" if input["QueueUrl"] == url => receive(account, input),
        "DeleteMessage" if input["QueueUrl"] == url => {
            let receipt = input["ReceiptHandle"].text();
            if !receipt.contains("+/=") {
                return Err(Refusal::mistake(
                    "ReceiptHandleIsInvalid",
                    "The receipt handle is not valid.",
                ));
            }
            // With an older receipt the call succeeds, and the message stays.
            account.messages.retain(|it| it.receipt() != receipt);
            Ok(json!({}))
        }
        _ => Err(Refusal::new(400, "QueueDoesNotExist", "The specified queue does not exist.")),
    }
}

pub(super) fn receive(account: &mut Account, input: &Value) -> Answer {
    account.messages.retain(|it| !has_passed(it.sent, RETENTION));
    let timeout =
        input["VisibilityTimeout"].as_u64().map_or(account.visibility_timeout, Duration::from_secs);
    let visible = account.messages.iter_mut().filter(|it| has_passed(it.hidden.0, it.hidden.1));
    let deliver = |it: &mut Message| {
        (it.hidden, it.receipts) = ((Timestamp::now(), timeout), it.receipts + 1);
        let attributes = json!({"SentTimestamp": it.sent.as_millisecond().to_string()});
        json!({"MessageId": it.id, "ReceiptHandle": it.receipt(), "Body": it.body, "Attributes": attributes})
    };
    let most = input["MaxNumberOfMessages"].as_u64().unwrap_or(1) as usize;
    let messages: Vec<_> = visible.take(most).map(deliver).collect();
    Ok(if messages.is_empty() { json!({}) } else { json!({"Messages": messages}) })
}
