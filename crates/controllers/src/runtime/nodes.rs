//! Brings the cached Nodes of a few claims up to date, without listing all Nodes if it can.

use std::{collections::BTreeSet, sync::Arc};

use cluster_state::Kind;
use futures::future::try_join_all;
use lifecycle_api::Claim;

use super::Context;
use crate::Error;

/// For more claims than this, one listing replaces the get requests.
const MAX_GETS: usize = 20;

impl Context {
    /// Makes the cache show the claim's Node as the API server has it now, or that it has none.
    pub(crate) async fn refresh_nodes_of(&self, claim: &Claim) -> Result<(), Error> {
        if !self.get_nodes_of(claim).await? {
            self.watches.refresh(Kind::Node).await?;
        }
        Ok(())
    }

    /// Refreshes the Nodes of several claims, with one listing at most.
    pub(crate) async fn refresh_nodes_of_all(&self, claims: &[Arc<Claim>]) -> Result<(), Error> {
        let mut gets = Vec::new();
        for claim in claims {
            gets.push(self.get_nodes_of(claim));
        }
        if gets.len() > MAX_GETS || try_join_all(gets).await?.contains(&false) {
            self.watches.refresh(Kind::Node).await?;
        }
        Ok(())
    }

    /// Gets the claim's Nodes by name. Returns false if only a listing can tell which Node has the
    /// claim's provider ID.
    async fn get_nodes_of(&self, claim: &Claim) -> Result<bool, Error> {
        let cached_names = || -> BTreeSet<String> {
            self.cluster.view().nodes_of(claim).map(|node| node.meta.name.clone()).collect()
        };
        let mut names = cached_names();
        names.extend(Some(claim.status.node_name.clone()).filter(|name| !name.is_empty()));
        for name in &names {
            let cached = self.cluster.view().node(name).cloned();
            match self.api.read_node(name).await {
                Ok(_) => {}
                Err(error) if error.code() == Some(404) => {
                    if let Some(node) = cached {
                        self.cluster.observe_gone(Kind::Node, &node.meta);
                    }
                    return Ok(false);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(!names.is_empty() && names.is_subset(&cached_names()))
    }
}
