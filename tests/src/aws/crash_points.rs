//! Stops the controllers after each write, and before and after each call that changes EC2, in
//! the life of a claim, and starts new ones with a new provider.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use aws_credential_types::{Credentials, provider::SharedCredentialsProvider};
use aws_types::region::Region;
use cloudprovider::{
    Catalogue, CloudProvider, CreateRequest, Error, Instance, InstanceRef, LaunchContext,
    ProviderInfo, async_trait, fake::Method,
};
use controllers::{Controller, Operator};
use futures::{StreamExt, stream};
use provider_aws::{Aws, SdkConfig, Settings};
use serde_json::json;
use testbed::{
    Request,
    aws::{ACCESS_KEY, CLUSTER, REGION, SECRET_KEY},
};

use super::{EC2, Eks, class};
use crate::harness::{interceptor::Side, *};

const AT_ONCE: usize = 6;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Point {
    /// After the write that follows so many others. A crash before a write leaves the same state
    /// as one at the point before it.
    Write(usize),
    Call(Method, Side),
}

/// The provider, with a call that hangs.
struct Trapped {
    aws: Aws,
    point: Option<Point>,
    has_hung: AtomicBool,
}

impl Trapped {
    fn new(eks: &Eks, point: Option<Point>) -> Arc<Self> {
        let credentials = Credentials::new(ACCESS_KEY, SECRET_KEY, None, None, "test");
        let config = SdkConfig::builder().region(Region::new(REGION)).endpoint_url(eks.aws.url());
        let config = config.credentials_provider(SharedCredentialsProvider::new(credentials));
        let settings = Settings::parse(&["--cluster-name", CLUSTER]).unwrap();
        let aws = Aws::new(config.build(), None, &settings).unwrap();
        Arc::new(Self { aws, point, has_hung: false.into() })
    }

    async fn pass<T>(&self, method: Method, call: impl Future<Output = T>) -> T {
        self.hang_at(Point::Call(method, Side::Before)).await;
        let outcome = call.await;
        self.hang_at(Point::Call(method, Side::After)).await;
        outcome
    }

    async fn hang_at(&self, point: Point) {
        if self.point == Some(point) {
            self.has_hung.store(true, Ordering::Relaxed);
            std::future::pending().await
        }
    }
}

#[async_trait]
impl CloudProvider for Trapped {
    fn info(&self) -> ProviderInfo {
        let mut info = self.aws.info();
        // A create that may have begun is waited out for this long.
        info.call_timeout = Duration::from_secs(10);
        info
    }

    async fn instance_types(&self, launch: &LaunchContext) -> Result<Catalogue, Error> {
        self.aws.instance_types(launch).await
    }

    async fn create(&self, request: &CreateRequest) -> Result<Instance, Error> {
        self.pass(Method::Create, self.aws.create(request)).await
    }

    async fn get(&self, wanted: &InstanceRef) -> Result<Instance, Error> {
        self.aws.get(wanted).await
    }

    async fn list(&self, cluster_id: &str) -> Result<Vec<Instance>, Error> {
        self.aws.list(cluster_id).await
    }

    async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error> {
        self.pass(Method::Delete, self.aws.delete(wanted)).await
    }
}

fn is_write(request: &Request) -> bool {
    request.is_write() && request.resource != "events"
}

/// Takes the claim `name` through its life. Returns the first process's writes, and whether it crashed.
async fn run(eks: &Eks, name: &str, point: Option<Point>) -> (usize, bool) {
    let (world, proxy) = (&eks.world, eks.world.plane.proxy().await.unwrap());
    let start = async |client, provider: Arc<Trapped>| {
        // Garbage collection would hide a leaked instance.
        let controllers = [Controller::Launch, Controller::Registration, Controller::Termination];
        let builder = Operator::builder(client).controllers(controllers).settings(quick_settings());
        let own = name.to_owned();
        let builder = builder.claim_filter(move |claim| claim.meta.name == own);
        Embedded::start(builder.provider(provider).cluster_id(CLUSTER_ID)).await
    };
    let mut hold = point.and_then(|point| {
        let Point::Write(earlier) = point else { return None };
        Some(proxy.on(is_write).skip(earlier).once().after_forwarding().hold())
    });
    let (provider, mut has_crashed) = (Trapped::new(eks, point), false);
    let processes = async {
        let first = start(proxy.client(), provider.clone()).await;
        while !provider.has_hung.load(Ordering::Relaxed)
            && hold.as_ref().is_none_or(|it| it.hits() == 0)
        {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        drop(first);
        hold.take().into_iter().for_each(testbed::Hold::discard);
        has_crashed = true;
        let _second = start(world.plane.client(), Trapped::new(eks, None)).await;
        std::future::pending().await
    };
    let life = async {
        let claim = world.create(&V1.claim(name, EC2)).await;
        let launched = world.wait_true("nodeclaims", name, "Initialized").await;
        world.delete("nodeclaims", name).await;
        world.wait_gone("nodeclaims", name).await;
        let mut own = eks.aws.account().instances.clone();
        own.retain(|it| it.tags["joiner/claim-uid"] == text(&claim, "/metadata/uid"));
        let own = Vec::from_iter(own.iter().map(|it| (json!(it.provider_id()), it.is_alive())));
        assert_eq!(own, [(launched["status"]["providerID"].clone(), false)], "{point:?}");
    };
    tokio::select! {
        () = processes => {}
        () = life => {}
    }
    (proxy.count(is_write), has_crashed)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn each_claim_gets_one_instance_and_loses_it_wherever_the_controllers_crash() {
    let eks = Eks::on(World::plane().controller_manager()).await;
    eks.aws.account().instance_types.retain(|it| it.name == "m5.large");
    eks.aws.account().visibility_delay = Duration::from_millis(500);
    eks.world
        .create(&with(class(), json!({"spec": {"role": null, "instanceProfile": "existing"}})))
        .await;
    let (writes, _) = run(&eks, "rehearsal", None).await;

    let sides = [Side::Before, Side::After];
    let calls = [Method::Create, Method::Delete].map(|it| sides.map(|side| Point::Call(it, side)));
    let runs = calls.into_iter().flatten().chain((0..writes).map(Point::Write)).enumerate();
    let runs =
        runs.map(async |(index, point)| run(&eks, &format!("c{index}"), Some(point)).await.1);
    let crashed: Vec<_> = stream::iter(runs).buffer_unordered(AT_ONCE).collect().await;
    // A run may join two writes of the rehearsal, and so not come to the last points.
    assert!(crashed.iter().filter(|it| **it).count() >= 10, "{crashed:?}");
    eks.world.wait_none("nodes").await;
    assert_eq!(
        (eks.aws.instances(), eks.aws.account().instances.len()),
        (Vec::new(), crashed.len() + 1)
    );
}
