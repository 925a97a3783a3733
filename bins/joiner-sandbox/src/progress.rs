//! Shows the sandbox's cluster as `joiner status --watch` would.

use std::time::Duration;

use cluster_state::{Cluster, View};
use controllers::inspect::{Screen, Status};
use tokio::time::sleep;

pub(crate) struct Reporter {
    cluster: Cluster,
    screen: Screen,
}

impl Reporter {
    pub(crate) fn new(cluster: Cluster) -> Self {
        Self { cluster, screen: Screen::default() }
    }

    /// Reports until `is_done` holds.
    pub(crate) async fn until(&mut self, is_done: impl Fn(&View) -> bool) -> std::io::Result<()> {
        loop {
            let (status, is_done) = {
                let view = self.cluster.view();
                (Status::of(&view), is_done(&view))
            };
            self.screen.show(&status)?;
            if is_done {
                self.screen.keep();
                return Ok(());
            }
            sleep(Duration::from_millis(500)).await;
        }
    }
}

/// How many nodes the pools' statuses count.
pub(crate) fn counted(view: &View) -> usize {
    view.pools().map(|pool| pool.status.nodes as usize).sum()
}
