//! EC2 as `--provider aws`.

use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use cloudprovider::{
    CloudProvider,
    definition::{ProviderDef, ProviderFlags, Startup},
};

use crate::{
    Aws, Settings, class,
    client::{AwsError, load_config},
};

/// The provider of EC2 instances.
pub static DEF: ProviderDef =
    ProviderDef::new::<Settings>("aws", "EC2 instances, from EC2NodeClasses", class::class_crd)
        .with_grants(class::GRANTS);

#[async_trait]
impl ProviderFlags for Settings {
    fn check(&self) -> Result<()> {
        self.validate()
    }

    fn check_for_catalogue(&self) -> Result<()> {
        Ok(())
    }

    async fn start(&self, startup: &Startup) -> Result<Arc<dyn CloudProvider>> {
        let mut settings = self.clone();
        settings.ignores_reservations = !startup.uses_reservations;
        let aws = Aws::new(load_config().await, startup.client.clone(), &settings)?;
        if !startup.is_for_catalogue {
            // A pod with wrong credentials then never becomes ready, and takes no Lease.
            aws.instances.list().await.context("cannot use EC2")?;
            aws.find_queue().await.with_context(|| {
                format!(
                    "cannot use the queue {:?}, without which spot nodes stop undrained; name another with \
                     --interruption-queue, or pass `off` if something else drains them",
                    self.queue().unwrap_or_default()
                )
            })?;
        }
        Ok(Arc::new(aws))
    }

    fn is_outage(&self, error: &anyhow::Error) -> bool {
        error.downcast_ref().is_some_and(AwsError::is_outage)
    }
}
