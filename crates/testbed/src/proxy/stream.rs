//! Relays an open watch until the test interrupts it.

use std::mem;

use futures::stream;
use http::{header, response::Parts};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame};
use kube::client::Body;
use tokio::sync::mpsc::UnboundedReceiver;

use super::{
    fault::RuleState,
    reply::{self, ReplyBody},
};
use crate::error::BoxError;

#[derive(Clone)]
pub(super) enum Interrupt {
    Silence(RuleState),
    Cut,
    Expire,
}

pub(super) fn relay(
    head: &Parts,
    body: Body,
    interrupts: UnboundedReceiver<Interrupt>,
) -> ReplyBody {
    let is_protobuf = head
        .headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|it| it.as_bytes().starts_with(b"application/vnd.kubernetes.protobuf"));
    let watch = Watch {
        body,
        interrupts,
        is_protobuf,
        partial: Vec::new(),
        silences: Vec::new(),
        ended: false,
    };
    let frames = stream::try_unfold(watch, |mut watch| async move {
        Ok::<_, BoxError>(watch.next().await?.map(|bytes| (Frame::data(bytes), watch)))
    });
    StreamBody::new(frames).boxed_unsync()
}

struct Watch {
    body: Body,
    interrupts: UnboundedReceiver<Interrupt>,
    is_protobuf: bool,
    /// The start of an event, kept back so that an injected event never lands inside another.
    partial: Vec<u8>,
    silences: Vec<RuleState>,
    ended: bool,
}

impl Watch {
    async fn next(&mut self) -> Result<Option<Bytes>, BoxError> {
        while !self.ended {
            // A silent watch does not read from the server, so it hides a closed connection too.
            let read = async {
                while let Some(rule_state) = self.silences.last() {
                    rule_state.ending().await;
                    self.silences.pop();
                }
                self.body.frame().await
            };
            tokio::select! {
                biased;
                Some(interrupt) = self.interrupts.recv() => match interrupt {
                    Interrupt::Silence(rule_state) => self.silences.push(rule_state),
                    Interrupt::Cut => return Err("the watch was cut".into()),
                    Interrupt::Expire => {
                        self.ended = true;
                        let event =
                            if self.is_protobuf { reply::expired_frame } else { reply::expired_event };
                        return Ok(Some(event()));
                    }
                },
                frame = read => {
                    let Some(frame) = frame else { break };
                    let data = frame?.into_data().unwrap_or_default();
                    if let Some(events) = self.whole_events(data) {
                        return Ok(Some(events));
                    }
                }
            }
        }
        Ok(None)
    }

    fn whole_events(&mut self, data: Bytes) -> Option<Bytes> {
        self.partial.extend_from_slice(&data);
        let whole = match self.is_protobuf {
            true => length_of_whole_frames(&self.partial),
            false => self.partial.iter().rposition(|&byte| byte == b'\n')? + 1,
        };
        let rest = self.partial.split_off(whole);
        Some(mem::replace(&mut self.partial, rest).into()).filter(|_| whole > 0)
    }
}

/// In protobuf, each event follows its length.
fn length_of_whole_frames(bytes: &[u8]) -> usize {
    let mut rest = bytes;
    while let Some((length, frame)) = rest.split_first_chunk()
        && let Some(after) = frame.get(u32::from_be_bytes(*length) as usize..)
    {
        rest = after;
    }
    bytes.len() - rest.len()
}
