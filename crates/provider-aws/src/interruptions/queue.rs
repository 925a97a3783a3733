//! Receives and deletes the messages of the SQS queue.

use std::time::Duration;

use cloudprovider::{Error, Interruption, InterruptionMessage};
use futures::future::{join_all, try_join_all};
use jiff::Timestamp;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep_until},
};

use super::{Notice, event};
use crate::{Aws, client::AwsError};

/// SQS's longest wait for a message, and how long one stays hidden unless it is deleted.
const SECONDS: u32 = 20;
const BATCH: usize = 10;
const GATHER: Duration = Duration::from_secs(1);

pub(crate) struct Queue {
    name: String,
    url: OnceCell<String>,
}

impl Queue {
    pub(crate) fn new(name: &str) -> Self {
        Self { name: name.into(), url: OnceCell::new() }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Message {
    receipt_handle: String,
    #[serde(default)]
    body: String,
}

impl Aws {
    /// `None` if the queue is turned off.
    pub(crate) async fn find_queue(&self) -> Result<Option<&String>, AwsError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Reply {
            queue_url: String,
        }
        let Some(Queue { name, url }) = &self.queue else { return Ok(None) };
        let look_up = || async {
            let reply = self.client.sqs("GetQueueUrl", &json!({ "QueueName": name })).await;
            reply.map(|it: Reply| it.queue_url)
        };
        url.get_or_try_init(look_up).await.map(Some)
    }

    async fn queue_url(&self) -> Result<&String, Error> {
        self.find_queue().await?.ok_or_else(|| Error::other("the interruption queue is off"))
    }

    pub(crate) async fn receive(&self) -> Result<Vec<InterruptionMessage>, Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Reply {
            messages: Option<Vec<Message>>,
        }
        let input = json!({
            "QueueUrl": self.queue_url().await?,
            "MaxNumberOfMessages": BATCH,
            "WaitTimeSeconds": SECONDS,
            "VisibilityTimeout": SECONDS,
        });
        let began = Instant::now();
        let reply: Reply = self.client.sqs("ReceiveMessage", &input).await?;
        let messages = reply.messages.into_iter().flatten().map(|it| self.read_message(it));
        let messages = join_all(messages).await;
        // Each launch causes two messages of no interest, which are cheaper to receive together.
        let is_dull = |it: &InterruptionMessage| it.notices.is_empty();
        if (1..BATCH).contains(&messages.len()) && messages.iter().flatten().all(is_dull) {
            sleep_until(began + GATHER).await;
        }
        Ok(messages.into_iter().flatten().collect())
    }

    /// `None` leaves the message in the queue, because the zone of its instance is not known yet.
    async fn read_message(&self, message: Message) -> Option<InterruptionMessage> {
        let notices = event::notices(&message.body, Timestamp::now()).unwrap_or_else(|error| {
            tracing::warn!("a message in the interruption queue is not JSON: {error}");
            Vec::new()
        });
        let found = try_join_all(notices.iter().map(|it| self.with_provider_id(it))).await;
        let found = found.inspect_err(|error| tracing::warn!("{error}")).ok()?;
        let found: Vec<_> = found.into_iter().flatten().collect();
        (notices.is_empty() || !found.is_empty())
            .then(|| InterruptionMessage::new(message.receipt_handle, found))
    }

    async fn with_provider_id(&self, notice: &Notice) -> Result<Option<Interruption>, AwsError> {
        let instance = self.instances.recall("", &notice.instance_id).await?;
        Ok(instance.map(|it| notice.in_zone(it.zone())))
    }

    pub(crate) async fn acknowledge(&self, receipt: &str) -> Result<(), Error> {
        let input = json!({ "QueueUrl": self.queue_url().await?, "ReceiptHandle": receipt });
        Ok(self.client.sqs::<IgnoredAny>("DeleteMessage", &input).await.map(drop)?)
    }
}
