//! The kinds that the cache can hold.

use std::{fmt, sync::Arc};

use lifecycle_api::{
    ApiVersion, CapacityBuffer, Claim, DaemonSet, Deployment, DisruptionBudget, Job, Namespace,
    Node, NodeClass, NodeOverlay, Pod, Pool, PoolState, ResourceQuota, Service, StatefulSet,
    storage::{CsiNode, StorageClass, Volume, VolumeAttachment, VolumeClaim},
};
use lifecycle_core::Meta;

/// Where the API serves a kind.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResourceType {
    /// The `apiVersion` of its objects.
    pub api_version: String,
    /// Their kind.
    pub kind: String,
    /// The resource's name in URLs and in RBAC rules.
    pub plural: String,
}

impl ResourceType {
    /// The resource `plural` of `api_version`.
    pub fn new(api_version: &str, kind: &str, plural: &str) -> Self {
        Self { api_version: api_version.into(), kind: kind.into(), plural: plural.into() }
    }

    /// Builds requests for its objects in `namespace`, or in the whole cluster if that is empty.
    pub fn requests(&self, namespace: &str) -> kube::core::Request {
        let root = if self.api_version.contains('/') { "apis" } else { "api" };
        let scope = if namespace.is_empty() { "" } else { "/namespaces/" };
        let Self { api_version, plural, .. } = self;
        kube::core::Request::new(format!("/{root}/{api_version}{scope}{namespace}/{plural}"))
    }
}

/// As kubectl and RBAC messages name it: `nodeclaims.karpenter.sh`.
impl fmt::Display for ResourceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.api_version.split_once('/') {
            Some((group, _)) => write!(f, "{}.{group}", self.plural),
            None => f.write_str(&self.plural),
        }
    }
}

/// A type whose objects are all of one [`Kind`].
pub trait Cached: Sized + 'static {
    /// That kind.
    const KIND: Kind;

    /// `object`, if it is of this type.
    fn of(object: &Object) -> Option<&Arc<Self>>;
}

macro_rules! kinds {
    ($($name:ident = $api_version:literal $kind:literal $plural:literal,)*) => {
        /// A kind of object, with its API version where there are two.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Kind {
            /// NodeClaims or Machines.
            Claim(ApiVersion),
            /// NodePools or Provisioners.
            Pool(ApiVersion),
            $(#[doc = concat!("[`", stringify!($name), "`]s.")] $name,)*
        }

        /// An object of any kind.
        #[derive(Debug, Clone, PartialEq)]
        #[non_exhaustive]
        pub enum Object {
            /// A NodeClaim or a Machine.
            Claim(Arc<Claim>),
            /// A NodePool or a Provisioner.
            Pool(Arc<Pool>),
            $(#[doc = concat!("A [`", stringify!($name), "`].")] $name(Arc<$name>),)*
        }

        $(impl Cached for $name {
            const KIND: Kind = Kind::$name;

            fn of(object: &Object) -> Option<&Arc<Self>> {
                match object {
                    Object::$name(it) => Some(it),
                    _ => None,
                }
            }
        })*

        impl Kind {
            /// Where the API serves it. Node classes are wherever their provider says, which
            /// [`Watches`](crate::Watches) is told; the answer for them is only good for messages.
            pub fn resource_type(self) -> ResourceType {
                let (api_version, kind, plural) = match self {
                    Self::Claim(v) => (v.group_version(), v.claim_kind(), v.claim_plural()),
                    Self::Pool(v) => (v.group_version(), v.pool_kind(), v.pool_plural()),
                    $(Self::$name => ($api_version, $kind, $plural),)*
                };
                ResourceType::new(api_version, kind, plural)
            }

            pub(crate) fn deserialize<'de, D>(self, from: D) -> Result<Object, D::Error>
            where
                D: serde::Deserializer<'de>,
            {
                use serde::Deserialize;
                match self {
                    Self::Claim(_) => Arc::deserialize(from).map(Object::Claim),
                    Self::Pool(_) => Arc::deserialize(from).map(Object::Pool),
                    $(Self::$name => Arc::deserialize(from).map(Object::$name),)*
                }
            }
        }

        impl Object {
            /// Its kind.
            pub fn kind(&self) -> Kind {
                match self {
                    Self::Claim(claim) => Kind::Claim(claim.version),
                    Self::Pool(pool) => Kind::Pool(pool.version),
                    $(Self::$name(_) => Kind::$name,)*
                }
            }

            /// Its metadata.
            pub fn meta(&self) -> &Meta {
                match self {
                    Self::Claim(it) => &it.meta,
                    Self::Pool(it) => &it.meta,
                    $(Self::$name(it) => &it.meta,)*
                }
            }

            pub(crate) fn meta_mut(&mut self) -> &mut Meta {
                match self {
                    Self::Claim(it) => &mut Arc::make_mut(it).meta,
                    Self::Pool(it) => &mut Arc::make_mut(it).meta,
                    $(Self::$name(it) => &mut Arc::make_mut(it).meta,)*
                }
            }
        }
    };
}

kinds! {
    Node = "v1" "Node" "nodes",
    Pod = "v1" "Pod" "pods",
    NodeClass = "" "NodeClass" "nodeclasses",
    DaemonSet = "apps/v1" "DaemonSet" "daemonsets",
    DisruptionBudget = "policy/v1" "PodDisruptionBudget" "poddisruptionbudgets",
    Namespace = "v1" "Namespace" "namespaces",
    VolumeClaim = "v1" "PersistentVolumeClaim" "persistentvolumeclaims",
    Volume = "v1" "PersistentVolume" "persistentvolumes",
    StorageClass = "storage.k8s.io/v1" "StorageClass" "storageclasses",
    CsiNode = "storage.k8s.io/v1" "CSINode" "csinodes",
    VolumeAttachment = "storage.k8s.io/v1" "VolumeAttachment" "volumeattachments",
    NodeOverlay = "karpenter.sh/v1alpha1" "NodeOverlay" "nodeoverlays",
    CapacityBuffer = "autoscaling.x-k8s.io/v1beta1" "CapacityBuffer" "capacitybuffers",
    PoolState = "joiner.internal/v1" "PoolState" "poolstates",
    Deployment = "apps/v1" "Deployment" "deployments",
    StatefulSet = "apps/v1" "StatefulSet" "statefulsets",
    Job = "batch/v1" "Job" "jobs",
    Service = "v1" "Service" "services",
    ResourceQuota = "v1" "ResourceQuota" "resourcequotas",
}
