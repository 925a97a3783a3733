//! The room that claims keep for CapacityBuffers. Provisioning stores it on each claim, so that
//! disruption needs to read neither the buffers nor their templates.

use std::{collections::BTreeMap, time::Duration};

use lifecycle_api::{CapacityBuffer, Claim, keys};
use lifecycle_core::{Meta, text::first_few};

use super::planned_pods;
use crate::{
    Settings,
    runtime::{Snapshot, age},
    store::Record,
};

/// No UID starts like this.
const ID_PREFIX: &str = "room-";

/// The annotation `joiner/buffer-room`: a number of pods for each buffer's `namespace/name`.
pub(crate) type Room = BTreeMap<String, usize>;

const ROOM: Record<Room> = Record::new(keys::BUFFER_ROOM);

pub(crate) fn holds_room(claim: &Claim) -> bool {
    claim.meta.annotations.contains(keys::BUFFER_ROOM)
}

pub(crate) fn room_of(claim: &Claim) -> Room {
    ROOM.on(&claim.meta).ok().unwrap_or_default()
}

pub(crate) fn store_room(claim: &mut Meta, room: &Room) {
    ROOM.set(claim, Some(room).filter(|it| !it.is_empty()));
}

/// For how many pods the claim's node kept room when cheaper nodes were bought for that.
pub(crate) fn moved_room(claim: &Claim) -> Option<usize> {
    claim.meta.annotations.get(keys::ROOM_MOVED)?.parse().ok()
}

/// Why the claim's node is not removed to save money, if buffers are the reason.
pub(crate) fn hold(claim: &Claim) -> Option<String> {
    holds_room(claim).then(|| {
        let names: Vec<_> = room_of(claim).into_keys().collect();
        format!("it keeps room for the CapacityBuffer {}", first_few(&names, 3))
    })
}

/// What stands for all of a buffer's pods in `joiner/planned-pods` and in a pool's back-off. It is
/// as long as a pod's ID.
pub(crate) fn id_of(buffer: &CapacityBuffer) -> String {
    format!("{ID_PREFIX}{:-<8.8}", buffer.meta.uid)
}

/// Whether the claim was made for buffers, and has not been judged yet.
pub(crate) fn outcome_pending(claim: &Claim) -> bool {
    planned_pods::of(claim).any(|id| id.starts_with(ID_PREFIX))
}

/// How long new room must last to count as a success. It outlasts the time for which a new Node's
/// undeclared taints are overlooked.
pub(crate) fn outcome_period(settings: &Settings) -> Duration {
    settings.scheduling_timeout.saturating_mul(2)
}

/// The IDs of the buffers whose room is missing or new. Their failures are not forgotten yet.
pub(crate) fn waiting(at: Snapshot<'_>) -> Vec<String> {
    let waiting = at.view.all::<CapacityBuffer>().filter(|it| {
        let since = it.status.conditions.true_since(CapacityBuffer::PROVISIONED);
        since.is_none_or(|since| age(since, at.now) < outcome_period(at.settings))
    });
    waiting.map(|it| id_of(it)).collect()
}
