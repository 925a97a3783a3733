//! What `joiner status`, `joiner explain`, `joiner history` and `joiner plan --cluster` show.
//! It only reads, and it asks the functions that
//! the controllers decide with.

mod claim;
mod cluster_copy;
mod consolidation;
mod disruption;
mod edit;
mod explain;
mod history;
mod kinds;
mod leases;
mod nodes;
mod optional;
mod pod;
mod pool;
mod savings;
mod screen;
mod status;

use std::{sync::atomic::AtomicBool, time::Duration};

use cluster_state::{Cluster, Kind, Timeouts, Watches};
use futures::{FutureExt, future::select_all};
use lifecycle_core::text::one_line;
use serde::Serialize;

use self::kinds::{FURTHER_KINDS, WORKLOAD_KINDS};
pub use self::{
    cluster_copy::{ClusterCopy, SPOT_LABELS, is_virtual},
    edit::{Edit, EditPreview, EditedPool, Fleet, Hold, Replaced},
    explain::Explanation,
    history::History,
    leases::Report,
    nodes::Nodes,
    pool::{pool_mistakes, requires_undefined_label},
    savings::{Launch, Protection, Size, Standing, Survey, SurveyedNode},
    screen::Screen,
    status::Status,
};
use crate::{
    Error,
    runtime::{Discovery, optional_kinds, whole_versions},
};

/// Something that blocks an object.
#[derive(Debug, Clone, Serialize)]
struct Blocker {
    /// A word for programs, and for grouping.
    reason: &'static str,
    message: String,
    advice: &'static str,
}

impl Blocker {
    fn new(reason: &'static str, message: impl AsRef<str>, advice: &'static str) -> Self {
        Self { reason, message: one_line(message.as_ref(), 1000), advice }
    }

    fn unreadable(meta: &lifecycle_core::Meta) -> Option<Self> {
        let advice = "Fix that field. Until then Joiner leaves the object as it is.";
        meta.unreadable.as_ref().map(|cause| Self::new("Unreadable", cause, advice))
    }
}

/// A duration in its two largest units, such as `4m10s`.
fn span(duration: Duration) -> String {
    let seconds = duration.as_secs();
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}h{}m", seconds / 3600, seconds / 60 % 60),
        _ => format!("{}d{}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// The kinds that the user need not be allowed to read.
fn optional() -> impl Iterator<Item = Kind> {
    optional_kinds::KINDS.into_iter().chain(WORKLOAD_KINDS).chain([Kind::Volume])
}

/// A cache of all that a status or an explanation needs.
pub struct Inspector {
    client: kube::Client,
    cluster: Cluster,
    watches: Watches,
    kinds: Vec<Kind>,
    /// Whether the user has been told that they may not list Leases.
    has_warned: AtomicBool,
}

impl Inspector {
    /// Finds out which API versions the cluster serves. The cache starts empty.
    pub async fn new(client: kube::Client) -> Result<Self, Error> {
        let timeouts = Timeouts::default();
        let installed = Discovery::new(&client, timeouts.request).installed(None).await?;
        let versions = whole_versions(|kind| installed.contains(&kind));
        let mut kinds = crate::Controller::Termination.definition().kinds(&versions);
        kinds.retain(|it| !WORKLOAD_KINDS.contains(it));
        let cluster = Cluster::new(kinds.iter().copied());
        let watches = Watches::new(client.clone(), cluster.clone(), timeouts, None);
        Ok(Self { client, cluster, watches, kinds, has_warned: false.into() })
    }

    /// The cache.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Fills the cache once.
    pub async fn load(&self) -> Result<(), Error> {
        let listings = self.kinds.iter().map(|kind| self.watches.refresh(*kind));
        futures::future::try_join_all(listings).await?;
        for kind in optional() {
            match self.watches.refresh(kind).await {
                // Without the states, a paused pool looks like any other.
                Err(error)
                    if (kind == Kind::PoolState || !optional_kinds::KINDS.contains(&kind))
                        && error.code() == Some(403) =>
                {
                    tracing::warn!("{error}")
                }
                Err(error) if matches!(error.code(), Some(403 | 404)) => tracing::debug!("{error}"),
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Lists the further kinds that provisioning reads. Those that the user may not list stay empty.
    async fn load_for_simulation(&self) -> Result<(), Error> {
        for kind in FURTHER_KINDS.into_iter().filter(|kind| !self.kinds.contains(kind)) {
            match self.watches.refresh(kind).await {
                Err(error) if error.code() == Some(403) => tracing::warn!("{error}"),
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// Keeps the cache current. It returns only if the API server refuses.
    pub async fn follow(&self) -> Error {
        let discovery = Discovery::new(&self.client, Timeouts::default().request);
        let optional = optional().map(|kind| {
            optional_kinds::follow(kind, &self.cluster, &self.watches, &discovery).boxed()
        });
        let required = self.kinds.iter().map(|kind| self.watches.follow(*kind).boxed());
        tokio::select! {
            (error, ..) = select_all(required) => error.into(),
            (never, ..) = select_all(optional) => match never {},
        }
    }
}
