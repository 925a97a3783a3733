//! Gets each pool's instance types from a provider or from a fixed catalogue.

use std::sync::Arc;

use anyhow::{Context, Result};
use cloudprovider::{CloudProvider, LaunchContext, checked::Checked};
use controllers::cli::{ProviderArgs, read_classes};
use lifecycle_api::{Catalogue, NodeClass, Pool};

use crate::Args;

/// Where the pools' instance types come from.
pub(crate) enum Source {
    Provider(Box<Checked>),
    Fixed(Catalogue),
}

impl Source {
    pub(crate) async fn provider(args: &Args, provider: &ProviderArgs) -> Result<Checked> {
        Ok(Checked::new(provider.start_for_catalogue(&args.cluster_id).await?)?)
    }

    /// The running cluster's node classes, on which a provider's instance types depend.
    pub(crate) async fn live_classes(&self, args: &Args) -> Result<Vec<Arc<NodeClass>>> {
        match self {
            Self::Provider(it) if args.cluster && it.info().has_class_objects => {
                Ok(read_classes(args.connection.connect().await?, &it.info().class_kind).await?)
            }
            _ => Ok(Vec::new()),
        }
    }

    pub(crate) async fn catalogue(
        &self,
        args: &Args,
        pool: &Arc<Pool>,
        classes: &[Arc<NodeClass>],
    ) -> Result<Catalogue> {
        let catalogue = match self {
            Self::Fixed(catalogue) => catalogue.clone(),
            Self::Provider(provider) => {
                let named = pool.template.class.as_ref();
                let class =
                    named.and_then(|named| classes.iter().find(|it| it.meta.name == named.name));
                let launch =
                    LaunchContext::new(&args.cluster_id, Some(pool.clone()), class.cloned());
                let answer = provider.instance_types(&launch).await;
                answer.with_context(|| {
                    format!("cannot get the instance types of the pool {}", pool.meta.name)
                })?
            }
        };
        Ok(pool
            .template
            .kubelet
            .as_ref()
            .map_or(catalogue.clone(), |it| catalogue.with_kubelet(it)))
    }
}
