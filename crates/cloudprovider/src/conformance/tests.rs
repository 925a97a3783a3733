use std::{sync::Arc, time::Duration};

use async_trait::async_trait;

use super::*;
use crate::{
    Catalogue, CreateRequest, Error, Instance, InstanceRef, LaunchContext, ProviderInfo,
    fake::{Fake, Method},
};

/// A provider that breaks one rule.
struct Broken(Fake, Rule);

impl Broken {
    /// `wanted` without the ID that this provider fails to check.
    fn without_checked_id(&self, wanted: &InstanceRef) -> Result<InstanceRef, Error> {
        let mut wanted = wanted.clone();
        match self.1 {
            Rule::OtherClaims if wanted.provider_id.is_some() => wanted.claim_uid = None,
            Rule::OtherClusters => {
                let owner = self.0.instances().pop().and_then(|instance| instance.cluster_id);
                wanted.cluster_id = owner.unwrap_or_default();
            }
            Rule::TypedErrors => self.info().check(&wanted).map_err(|_| Error::NotFound)?,
            _ => {}
        }
        Ok(wanted)
    }
}

#[async_trait]
impl CloudProvider for Broken {
    fn info(&self) -> ProviderInfo {
        let name = if self.1 == Rule::Info { "My Cloud" } else { "broken" };
        ProviderInfo { name: name.into(), ..self.0.info() }
    }

    async fn instance_types(&self, template: &LaunchContext) -> Result<Catalogue, Error> {
        let mut types = self.0.instance_types(template).await?.types().to_vec();
        if self.1 == Rule::InstanceTypes {
            types[1].offerings[0].price = f64::NAN;
        }
        Ok(Catalogue::new(types))
    }

    async fn create(&self, request: &CreateRequest) -> Result<Instance, Error> {
        let mut instance = self.0.create(request).await?;
        match self.1 {
            Rule::Create => instance.claim_uid = None,
            Rule::Idempotence
                if self.0.calls().iter().filter(|c| c.request.is_some()).count() == 2 =>
            {
                instance.provider_id += "-again";
                self.0.insert(instance.clone());
            }
            _ => {}
        }
        Ok(instance)
    }

    async fn get(&self, wanted: &InstanceRef) -> Result<Instance, Error> {
        self.0.get(&self.without_checked_id(wanted)?).await
    }

    async fn list(&self, cluster_id: &str) -> Result<Vec<Instance>, Error> {
        if self.1 == Rule::GetAndList { Ok(Vec::new()) } else { self.0.list(cluster_id).await }
    }

    async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error> {
        self.0.delete(&self.without_checked_id(wanted)?).await
    }
}

#[tokio::test(start_paused = true)]
async fn each_broken_provider_fails_its_own_rule_only() {
    for rule in Rule::ALL {
        let cloud = Fake::new();
        if rule == Rule::Delete {
            cloud.set_deletion_time(Duration::MAX);
        }
        let report = check(Arc::new(Broken(cloud.clone(), rule))).await;
        assert_eq!(report.failed(), [rule], "{report}");
        assert!(!report.passed());
        assert_eq!(cloud.instances().is_empty(), rule != Rule::Delete, "{report}");
        assert_eq!(report.left_behind.is_empty(), rule != Rule::Delete, "{report}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_cloud_that_is_short_of_its_cheapest_offering_passes() {
    let cloud = Fake::new();
    cloud.set_delay(Method::Create, Duration::from_secs(40));
    cloud.set_deletion_time(Duration::from_secs(90));
    cloud.fail(Method::Create, Error::InsufficientCapacity("sold out".into()));
    cloud.fail(Method::Create, Error::Throttled { retry_after: Some(Duration::from_secs(9)) });
    let report = check(Arc::new(cloud.clone())).await;
    assert!(report.passed(), "{report}");
    assert_eq!(cloud.instances(), []);
}

#[tokio::test(start_paused = true)]
async fn what_a_failed_create_made_is_removed() {
    let cloud = Fake::new();
    cloud.fail_after_effect(Method::Create, Error::other("connection reset"));
    let report = check(Arc::new(cloud.clone())).await;
    assert_eq!(report.failed(), [Rule::Create], "{report}");
    assert!(report.to_string().contains("connection reset"));
    assert_eq!(cloud.instances(), []);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_hangs_fails_its_rule() {
    let cloud = Fake::new();
    cloud.set_delay(Method::List, Duration::from_hours(24));
    let report = check(Arc::new(cloud.clone())).await;
    assert_eq!(report.failed(), [Rule::GetAndList], "{report}");
    assert_eq!(cloud.instances(), []);
}

#[tokio::test(start_paused = true)]
async fn a_run_that_is_stopped_or_dropped_cleans_up() {
    let cloud = Fake::new();
    cloud.set_delay(Method::Create, Duration::from_secs(10));
    let suite = Suite::new(Arc::new(cloud.clone()));
    let report = suite.clone().run_until(tokio::time::sleep(Duration::from_secs(5))).await;
    assert!(!report.passed() && report.failed().is_empty(), "{report}");
    assert_eq!(cloud.instances(), []);

    tokio::time::timeout(Duration::from_secs(15), suite.run()).await.unwrap_err();
    assert_eq!(cloud.instances().len(), 1);
    // Paused time moves only once the clean-up has nothing left to do.
    tokio::time::sleep(Duration::from_mins(1)).await;
    assert_eq!(cloud.instances(), []);
}

fn cloud_that(change: impl FnOnce(&mut ProviderInfo)) -> Fake {
    let mut info = Fake::new().info();
    change(&mut info);
    Fake::new().with_info(info)
}

#[tokio::test(start_paused = true)]
async fn a_provider_may_launch_an_alternative() {
    let cloud = cloud_that(|it| it.max_types_per_create = 2);
    cloud.set_sold_out(vec![crate::OfferingId::new("small", "zone-a", "spot")]);
    let report = check(Arc::new(cloud.clone())).await;
    assert!(report.passed(), "{report}");
    let mut asked = cloud.calls().into_iter().filter_map(|it| it.request);
    assert!(asked.all(|it| it.offering.zone == "zone-a" && !it.alternatives.is_empty()));
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_shows_late_is_not_left_behind() {
    for is_reply_lost in [false, true] {
        let cloud = cloud_that(|it| it.visibility_delay = Duration::from_mins(4));
        if is_reply_lost {
            cloud.fail_after_effect(Method::Create, Error::other("connection reset"));
        }
        let report = check(Arc::new(cloud.clone())).await;
        assert_eq!(report.passed(), !is_reply_lost, "{report}");
        assert_eq!(cloud.instances(), []);
    }
}
