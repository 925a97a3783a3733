//! What the sandbox does, from start to end.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use cloudprovider::kwok::{Kwok, KwokOptions};
use controllers::{Controller, Operator};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Node};
use kube::api::{Api, DeleteParams, ListParams};
use lifecycle_api::{ApiVersion, class_crds, crds, v1::NodeClaim};
use testbed::ControlPlane;
use tokio::time::timeout;

use crate::progress::{Progress, Reporter};

const EXAMPLE: &str = include_str!("example.yaml");
const PATIENCE: Duration = Duration::from_mins(3);

pub(crate) async fn run(once: bool) -> Result<()> {
    println!("Starting etcd, the API server, the controller manager and the scheduler...");
    let all_crds = ApiVersion::ALL.iter().flat_map(|version| crds(*version)).chain(class_crds());
    let plane =
        ControlPlane::builder().controller_manager().scheduler().crds(all_crds).start().await?;
    let kwok = Kwok::connect(plane.client(), KwokOptions::default()).await?;
    let builder = Operator::builder(plane.client()).controllers(Controller::ALL.iter().copied());
    let joiner = builder.provider(Arc::new(kwok)).build().await?;
    let reporter = Reporter::new(joiner.cluster());
    tokio::select! {
        outcome = joiner.run(std::future::pending()) => Ok(outcome?),
        outcome = show(&plane, reporter, once) => outcome,
    }
}

async fn show(plane: &ControlPlane, mut reporter: Reporter, once: bool) -> Result<()> {
    println!("Applying the NodePool `default` and the Deployment `web`...");
    plane.apply(EXAMPLE).await?;
    let deployments = Api::<Deployment>::default_namespaced(plane.client());
    let wanted =
        deployments.get("web").await?.spec.and_then(|spec| spec.replicas).unwrap_or(1) as usize;
    let is_up = |now: &Progress| {
        now.running == wanted && now.initialized == now.claims && now.counted == now.claims
    };
    timeout(PATIENCE, reporter.until(is_up))
        .await
        .context("the example did not come up; try --log-level info")?;

    let kubectl = plane.kubectl().display();
    println!("\nIn another terminal:\n");
    println!("  export KUBECONFIG='{}'", plane.kubeconfig().display());
    println!("  alias kubectl=\"'{kubectl}'\"");
    println!("  kubectl get nodepools,nodeclaims");
    println!("  kubectl scale deployment web --replicas 500\n");
    if !once {
        println!("Ctrl-C stops the sandbox and removes all of it.");
        reporter.until(|_| false).await;
        return Ok(());
    }

    println!("Deleting the Deployment and the claims...");
    let (claims, all) = (Api::<NodeClaim>::all(plane.client()), ListParams::default());
    let remove = async {
        deployments.delete("web", &DeleteParams::default()).await?;
        // Pods that were still there would get new nodes.
        reporter.until(|now| now.pods == 0).await;
        claims.delete_collection(&DeleteParams::default(), &all).await?;
        reporter.until(|now| now.claims + now.nodes + now.counted == 0).await;
        anyhow::Ok(())
    };
    timeout(PATIENCE, remove).await.context("the example did not go; try --log-level info")??;
    let left = claims.list(&all).await?.items.len()
        + Api::<Node>::all(plane.client()).list(&all).await?.items.len();
    ensure!(left == 0, "{left} claims and Nodes are left");
    println!("Nothing is left.");
    Ok(())
}
