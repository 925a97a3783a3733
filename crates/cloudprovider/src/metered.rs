//! Karpenter's provider metrics for any provider.

use std::sync::Arc;

use async_trait::async_trait;
use lifecycle_api::Claim;
use tokio::time::Instant;

use crate::{
    Catalogue, CloudProvider, CreateRequest, Error, Instance, InstanceRef, Interruption,
    InterruptionMessage, LaunchContext, Leader, NodeGroups, ProviderInfo, RegistrationHook,
};

const DURATION: &str = "karpenter_cloudprovider_duration_seconds";
const ERRORS: &str = "karpenter_cloudprovider_errors_total";

/// A provider whose calls are recorded in `karpenter_cloudprovider_duration_seconds` and
/// `karpenter_cloudprovider_errors_total`, through the [`metrics`] facade.
#[derive(Clone)]
pub struct Metered {
    provider: Arc<dyn CloudProvider>,
    name: Arc<str>,
    controller: &'static str,
}

impl Metered {
    /// Records the calls that `controller` makes to `provider`.
    pub fn new(provider: Arc<dyn CloudProvider>, controller: &'static str) -> Self {
        metrics::describe_histogram!(DURATION, "How long calls to the provider took.");
        metrics::describe_counter!(ERRORS, "Calls to the provider that answered with an error.");
        Self { name: provider.info().name.into(), provider, controller }
    }

    async fn record<T>(
        &self,
        method: &'static str,
        call: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let began = Instant::now();
        let result = call.await;
        let mut labels = vec![
            metrics::Label::new("controller", self.controller),
            metrics::Label::new("method", method),
            metrics::Label::new("provider", self.name.clone()),
        ];
        metrics::histogram!(DURATION, labels.clone()).record(began.elapsed());
        if let Err(error) = &result {
            let name = match error {
                Error::NotFound => "NodeClaimNotFoundError",
                _ if error.is_shortage() => "InsufficientCapacityError",
                Error::ClassNotReady(_) => "NodeClassNotReadyError",
                Error::Throttled { .. } => "ThrottledError",
                _ => "",
            };
            labels.push(metrics::Label::new("error", name));
            metrics::counter!(ERRORS, labels).increment(1);
        }
        result
    }
}

#[async_trait]
impl CloudProvider for Metered {
    fn info(&self) -> ProviderInfo {
        self.provider.info()
    }

    async fn instance_types(&self, template: &LaunchContext) -> Result<Catalogue, Error> {
        self.record("GetInstanceTypes", self.provider.instance_types(template)).await
    }

    async fn create(&self, request: &CreateRequest) -> Result<Instance, Error> {
        self.record("Create", self.provider.create(request)).await
    }

    async fn get(&self, wanted: &InstanceRef) -> Result<Instance, Error> {
        self.record("Get", self.provider.get(wanted)).await
    }

    async fn list(&self, cluster_id: &str) -> Result<Vec<Instance>, Error> {
        self.record("List", self.provider.list(cluster_id)).await
    }

    async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error> {
        self.record("Delete", self.provider.delete(wanted)).await
    }

    async fn drift(
        &self,
        template: &LaunchContext,
        claim: &Claim,
    ) -> Result<Option<String>, Error> {
        self.record("IsDrifted", self.provider.drift(template, claim)).await
    }

    async fn interruptions(&self, cluster_id: &str) -> Result<Vec<Interruption>, Error> {
        self.record("Interruptions", self.provider.interruptions(cluster_id)).await
    }

    async fn receive_interruptions(
        &self,
        cluster_id: &str,
    ) -> Result<Vec<InterruptionMessage>, Error> {
        self.record("ReceiveInterruptions", self.provider.receive_interruptions(cluster_id)).await
    }

    async fn acknowledge_interruption(&self, receipt: &str) -> Result<(), Error> {
        let call = self.provider.acknowledge_interruption(receipt);
        self.record("AcknowledgeInterruption", call).await
    }

    async fn run_on_leader(&self, leader: &dyn Leader) -> Result<(), Error> {
        self.provider.run_on_leader(leader).await
    }

    fn launch_annotations(&self, template: &LaunchContext) -> lifecycle_core::Labels {
        self.provider.launch_annotations(template)
    }

    fn registration_hooks(&self) -> Vec<Arc<dyn RegistrationHook>> {
        self.provider.registration_hooks()
    }

    fn node_groups(&self) -> Option<&dyn NodeGroups> {
        self.provider.node_groups()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake::{Fake, Method};

    #[tokio::test]
    async fn calls_and_errors_are_recorded_under_karpenters_names() {
        let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
        let _installed = metrics::set_default_local_recorder(&recorder);
        let cloud = Fake::new();
        let metered = Metered::new(Arc::new(cloud.clone()), "gc");
        cloud.fail(Method::List, Error::other("down"));
        metered.list("c").await.unwrap_err();
        metered.list("c").await.unwrap();
        cloud.fail(Method::Get, Error::Throttled { retry_after: None });
        metered.get(&InstanceRef::new("c", None, Some("u"))).await.unwrap_err();
        metered.get(&InstanceRef::new("c", None, Some("u"))).await.unwrap_err();

        let text = recorder.handle().render();
        let of = |method| format!(r#"controller="gc",method="{method}",provider="fake""#);
        for line in [
            format!("{DURATION}_count{{{}}} 2", of("List")),
            format!(r#"{ERRORS}{{{},error=""}} 1"#, of("List")),
            format!(r#"{ERRORS}{{{},error="NodeClaimNotFoundError"}} 1"#, of("Get")),
            format!(r#"{ERRORS}{{{},error="ThrottledError"}} 1"#, of("Get")),
        ] {
            assert!(text.contains(&line), "{line} is not in {text}");
        }
    }
}
