//! The provider against the simulated account.

mod instances;
mod interruptions;
mod launch;

use std::{sync::Arc, time::Duration};

use cloudprovider::{
    CloudProvider, CreateRequest, Instance, InstanceRef, LaunchContext, conformance::Suite,
};
use lifecycle_api::{ApiVersion, Claim, ClaimSpec, NodeClass};
use lifecycle_core::Meta;
use serde_json::json;
use testbed::aws::{Aws as Account, CLUSTER, NODE_ROLE};

use crate::{Aws, Settings, client::local_config};

const PATIENCE: Duration = Duration::from_mins(1);

/// An account with a few instance types. It fails the test if it got a request that was wrong.
pub(crate) struct Site(Account);

impl Site {
    pub(crate) async fn start() -> Self {
        let account = Account::start().await.unwrap();
        let kept = ["c5.large", "m5.large", "m5.metal"];
        account.account().instance_types.retain(|it| kept.contains(&it.name.as_str()));
        Self(account)
    }

    /// A new process's provider.
    pub(crate) fn provider(&self) -> Aws {
        let settings = ["--cluster-name", CLUSTER];
        Aws::new(local_config(&self.url()), None, &Settings::parse(&settings).unwrap()).unwrap()
    }
}

impl std::ops::Deref for Site {
    type Target = Account;

    fn deref(&self) -> &Account {
        &self.0
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || self.mistakes().is_empty(), "{:?}", self.mistakes());
    }
}

pub(crate) fn class() -> NodeClass {
    let terms = json!([{ "tags": { "karpenter.sh/discovery": CLUSTER } }]);
    let spec = json!({
        "role": NODE_ROLE,
        "amiSelectorTerms": [{ "alias": "al2023@latest" }],
        "subnetSelectorTerms": terms,
        "securityGroupSelectorTerms": terms,
    });
    NodeClass::new("default", spec)
}

/// Asks for any offering of `capacity_type`, the cheapest first.
async fn request(aws: &Aws, uid: &str, capacity_type: &str) -> CreateRequest {
    let context = LaunchContext::new("ours", None, Some(Arc::new(class())));
    let catalogue = aws.instance_types(&context).await.unwrap();
    let mut choices = catalogue.suitable(&Default::default(), &Default::default());
    choices.retain(|it| it.offering.capacity_type == capacity_type);
    let mut meta = Meta::named(uid);
    meta.uid = uid.into();
    let claim = Claim::new(ApiVersion::V1, meta, ClaimSpec::default());
    CreateRequest::new(context, claim, choices.remove(0)).with_alternatives(choices)
}

async fn launch(aws: &Aws, uid: &str) -> Instance {
    aws.create(&request(aws, uid, "spot").await).await.unwrap()
}

fn named(instance: &Instance) -> InstanceRef {
    InstanceRef::new("ours", Some(&instance.provider_id), instance.claim_uid.as_deref())
}

fn id(instance: &Instance) -> &str {
    instance.provider_id.rsplit('/').next().unwrap()
}

#[tokio::test]
async fn it_conforms_while_new_instances_are_not_visible() {
    let site = Site::start().await;
    site.account().visibility_delay = Duration::from_millis(300);
    let report =
        Suite::new(Arc::new(site.provider())).class(class()).patience(PATIENCE).run().await;
    assert!(report.passed() && report.warnings.is_empty(), "{report}");
    assert_eq!((site.instances().len(), site.account().instances.len()), (0, 2));
}
