//! Reads the API server's protobuf encoding of the built-in kinds.
//!
//! The messages here declare only the fields that the slim structs keep, so prost skips the rest.
//! What is left is written as a short JSON text for [`Kind::decode`]. Defaults and unreadable
//! fields therefore have one implementation for both encodings. A field that is added to a slim
//! struct must be added to its message, and to the generator of the end-to-end test `encodings`.

mod message;
mod meta;
mod node;
mod pod;
mod storage;
mod workload;

use kube::core::Status;
use prost::{Message, bytes::Bytes};
use serde::Serialize;

use crate::{Kind, Object, cause::Cause};

pub(crate) const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";

type ToJson = fn(&[u8]) -> Result<String, Cause>;

fn to_json<M: Message + Default + Serialize>(bytes: &[u8]) -> Result<String, Cause> {
    serde_json::to_string(&M::decode(bytes).map_err(Cause::other)?).map_err(Cause::other)
}

impl Kind {
    /// `None` for a custom resource, which the API server serves only as JSON, and for the kinds that
    /// have few objects beside their pods.
    fn to_json(self) -> Option<ToJson> {
        Some(match self {
            Self::Node => to_json::<node::Node>,
            Self::Pod => to_json::<pod::Pod>,
            Self::DaemonSet => to_json::<workload::DaemonSet>,
            Self::DisruptionBudget => to_json::<workload::Budget>,
            Self::Namespace => to_json::<meta::AnyObject>,
            Self::VolumeClaim => to_json::<storage::VolumeClaim>,
            Self::Volume => to_json::<storage::Volume>,
            Self::StorageClass => to_json::<storage::StorageClass>,
            Self::CsiNode => to_json::<storage::CsiNode>,
            Self::VolumeAttachment => to_json::<storage::VolumeAttachment>,
            Self::Claim(_)
            | Self::Pool(_)
            | Self::NodeClass
            | Self::NodeOverlay
            | Self::CapacityBuffer
            | Self::Deployment
            | Self::StatefulSet
            | Self::Job
            | Self::Service
            | Self::ResourceQuota
            | Self::PoolState => return None,
        })
    }

    pub(crate) fn has_protobuf(self) -> bool {
        self.to_json().is_some()
    }

    /// Like [`decode`](Self::decode), for the body of a reply in protobuf.
    pub fn decode_protobuf(self, reply: Vec<u8>) -> Result<Object, String> {
        let object = unwrap_envelope(reply.into()).and_then(|it| object(self, &it));
        object.map_err(|cause| cause.to_string())
    }
}

pub(crate) fn object(kind: Kind, message: &[u8]) -> Result<Object, Cause> {
    let to_json = kind.to_json().ok_or_else(|| Cause::other("the reply is not JSON"))?;
    kind.decode(&to_json(message)?).map_err(Cause::other)
}

/// The `metadata` of an object of any kind, as JSON.
pub(crate) fn metadata(message: &[u8]) -> Result<String, Cause> {
    to_json::<meta::AnyObject>(message)
}

pub(crate) fn status(message: &[u8]) -> Result<Box<Status>, Cause> {
    serde_json::from_str(&to_json::<meta::Status>(message)?).map_err(Cause::other)
}

/// The message inside a reply, which is a magic number and a `runtime.Unknown`.
pub(crate) fn unwrap_envelope(reply: Bytes) -> Result<Bytes, Cause> {
    #[derive(Message)]
    struct Unknown {
        #[prost(bytes = "bytes", tag = 2)]
        raw: Bytes,
    }
    let rest =
        reply.strip_prefix(b"k8s\0").ok_or_else(|| Cause::other("the reply is not protobuf"));
    Ok(Unknown::decode(reply.slice_ref(rest?)).map_err(Cause::other)?.raw)
}

#[derive(Message)]
pub(crate) struct List {
    #[prost(message, required, tag = 1)]
    pub(crate) metadata: ListMeta,
    #[prost(bytes = "bytes", repeated, tag = 2)]
    pub(crate) items: Vec<Bytes>,
}

#[derive(Message)]
pub(crate) struct ListMeta {
    #[prost(string, optional, tag = 2)]
    pub(crate) resource_version: Option<String>,
    #[prost(string, optional, tag = 3)]
    pub(crate) continue_token: Option<String>,
}

#[derive(Message)]
pub(crate) struct WatchEvent {
    #[prost(string, tag = 1)]
    pub(crate) what: String,
    #[prost(message, required, tag = 2)]
    pub(crate) object: RawExtension,
}

#[derive(Message)]
pub(crate) struct RawExtension {
    /// The object in its envelope.
    #[prost(bytes = "bytes", tag = 1)]
    pub(crate) raw: Bytes,
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn field(tag: u8, content: &[u8]) -> Vec<u8> {
        [&[tag << 3 | 2, content.len() as u8], content].concat()
    }

    /// Go does not check the strings that a client sends in protobuf, and repairs them only in JSON.
    #[test]
    fn text_that_is_not_utf_8_does_not_lose_the_object() {
        let annotation = [field(1, b"note"), field(2, b"caf\xe9")].concat();
        let node = field(1, &[field(1, b"a"), field(12, &annotation)].concat());
        let node = object(Kind::Node, &node).unwrap();
        assert_eq!(node.meta().annotations.get("note"), Some("caf\u{fffd}"));
        assert_eq!(node.meta().unreadable, None);
    }

    /// The tests' API server is too old to send these fields.
    #[test]
    fn a_resize_at_pod_level_counts() {
        let late = |tag: u16, content: &[u8]| {
            let key = tag << 3 | 2;
            [&[key as u8 | 0x80, (key >> 7) as u8, content.len() as u8], content].concat()
        };
        let cpu = |amount: &[u8]| [field(1, b"cpu"), field(2, &field(1, amount))].concat();
        let requests = |amount| field(2, &cpu(amount));
        for (allocated, actual) in [(b"3", b"2"), (b"2", b"3")] {
            let status = [late(19, &cpu(allocated)), late(20, &requests(actual))].concat();
            let spec = late(40, &requests(b"1"));
            let pod = [field(1, &field(1, b"a")), field(2, &spec), field(3, &status)].concat();
            let crate::Object::Pod(pod) = object(Kind::Pod, &pod).unwrap() else { panic!() };
            assert_eq!(pod.spec.requests.amount("cpu").millis(), 3000);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn fields_that_are_not_declared_change_nothing(content in vec(any::<u8>(), 0..100)) {
            let name = field(1, b"a");
            let plain = object(Kind::Pod, &field(1, &name)).unwrap();
            let padded = field(1, &[field(4, &content), name].concat());
            prop_assert_eq!(object(Kind::Pod, &padded).unwrap(), plain);
            let cut = &padded[..padded.len() - 1];
            prop_assert!(object(Kind::Pod, cut).is_err());
        }
    }
}
