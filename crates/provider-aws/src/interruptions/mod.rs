//! EC2's notices that an instance will stop: from the queue, from status checks, and from the ends
//! of capacity blocks.

mod event;
mod queue;
mod status;

use std::time::Duration;

use cloudprovider::{Error, Interruption, InterruptionKind};
use jiff::Timestamp;
use tokio::{sync::Mutex, time::Instant};

pub(crate) use self::queue::Queue;
use crate::{Aws, client::AwsError, instances::provider_id};

const POLL_INTERVAL: Duration = Duration::from_mins(1);
/// How long until a role that may not describe statuses is tried, and reported, again.
const WHILE_DENIED: Duration = Duration::from_mins(30);
/// EC2 begins to terminate a capacity block's instances this long before the block ends.
const BLOCK_MARGIN: Duration = Duration::from_mins(30);
/// A block is paid for, so its nodes get no more notice than this.
const BLOCK_NOTICE: Duration = Duration::from_mins(10);

/// When the instances of a block that lasts until `end` stop, if it is time to say so.
fn block_deadline(end: Timestamp, now: Timestamp) -> Option<Timestamp> {
    let deadline = end.checked_sub(BLOCK_MARGIN).ok()?;
    (deadline.checked_sub(BLOCK_NOTICE).ok()? <= now).then_some(deadline)
}

/// An interruption of an instance whose zone may not be known.
#[derive(Debug, PartialEq)]
struct Notice {
    instance_id: String,
    kind: InterruptionKind,
    deadline: Timestamp,
}

impl Notice {
    fn in_zone(&self, zone: &str) -> Interruption {
        Interruption::new(provider_id(zone, &self.instance_id), self.kind, self.deadline)
    }
}

/// The last answer of DescribeInstanceStatus, and until when it is used.
pub(crate) type Statuses = Mutex<Option<(Instant, Result<Vec<Interruption>, AwsError>)>>;

impl Aws {
    pub(crate) async fn standing_notices(&self) -> Result<Vec<Interruption>, Error> {
        let mut last = self.statuses.lock().await;
        let polled = match last.take().filter(|it| Instant::now() < it.0) {
            Some(polled) => polled,
            None => match status::poll(&self.client).await {
                // The policies of older releases of Karpenter lack this right.
                Err(error) if error.is("UnauthorizedOperation") => {
                    tracing::warn!("scheduled events and failed checks are not noticed: {error}");
                    (Instant::now() + WHILE_DENIED, Ok(Vec::new()))
                }
                answer => (Instant::now() + POLL_INTERVAL, answer),
            },
        };
        let mut notices = last.insert(polled).1.clone()?;
        for block in self.classes.reservations().iter().filter(|it| it.is_block()) {
            let Some(end) = block.end_time.and_then(|it| block_deadline(it, Timestamp::now()))
            else {
                continue;
            };
            self.instances.refresh().await;
            let inside = self.instances.in_reservation(&block.id).into_iter();
            notices.extend(
                inside.map(|id| Interruption::new(id, InterruptionKind::ReservationEnding, end)),
            );
        }
        Ok(notices)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blocks_nodes_stay_until_forty_minutes_before_its_end() {
        let at = |minutes| Timestamp::UNIX_EPOCH + Duration::from_mins(minutes);
        for (now, deadline) in [(0, None), (1399, None), (1400, Some(1410)), (1420, Some(1410))] {
            assert_eq!(block_deadline(at(1440), at(now)), deadline.map(at), "{now}");
        }
    }
}
