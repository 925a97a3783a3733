//! Starts the control plane and Joiner, applies the example, and cleans up.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use cloudprovider::kwok::{Kwok, KwokOptions};
use cluster_state::View;
use controllers::{
    Controller, Operator, Settings,
    cli::{BUILT_IN, class_crds},
};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Node};
use kube::api::{Api, DeleteParams, ListParams, Patch, PatchParams};
use lifecycle_api::{Pod, Stage, all_crds, v1::NodeClaim};
use testbed::ControlPlane;
use tokio::time::timeout;

use crate::progress::{Reporter, counted, settled_price};

const EXAMPLE: &str = include_str!("example.yaml");
const TIMEOUT: Duration = Duration::from_mins(3);
/// What `--once` scales the example down to, and how many of its pods the largest node holds.
const FEWER: usize = 21;
const PODS_PER_NODE: usize = 7;

pub(crate) async fn run(once: bool, pod_start: Duration) -> Result<()> {
    println!("Starting etcd, the API server, the controller manager and the scheduler...");
    let all_crds = all_crds().into_iter().chain(class_crds(BUILT_IN));
    let plane =
        ControlPlane::builder().controller_manager().scheduler().crds(all_crds).start().await?;
    let kwok = Kwok::connect(plane.client(), KwokOptions::default()).await?;
    let builder = Operator::builder(plane.client()).controllers(Controller::ALL.iter().copied());
    // The Leases tell `joiner status` that the controllers run.
    let builder = builder.leader_election(plane.client(), "kube-system", None);
    let mut settings = Settings::default();
    settings.kwok_pod_start_delay = pod_start;
    let joiner = builder.settings(settings).provider(Arc::new(kwok)).build().await?;
    let reporter = Reporter::new(joiner.cluster());
    tokio::select! {
        outcome = joiner.run(std::future::pending()) => Ok(outcome?),
        outcome = show(&plane, reporter, once) => outcome,
    }
}

async fn show(plane: &ControlPlane, mut reporter: Reporter, once: bool) -> Result<()> {
    println!("Applying the NodePool `default` and the Deployment `web`...\n");
    plane.apply(EXAMPLE).await?;
    let deployments = Api::<Deployment>::default_namespaced(plane.client());
    let wanted =
        deployments.get("web").await?.spec.and_then(|spec| spec.replicas).unwrap_or(1) as usize;
    let is_up = |view: &View| {
        view.all::<Pod>().filter(|pod| pod.status.is_ready).count() == wanted
            && view.claims().all(|claim| claim.has_reached(Stage::Initialized))
            && view.claims().count() == counted(view)
    };
    timeout(TIMEOUT, reporter.until(is_up))
        .await
        .context("the example did not come up; try --log-level info")??;

    let kubectl = plane.kubectl().display();
    println!("In another terminal:\n");
    println!("  export KUBECONFIG='{}'", plane.kubeconfig().display());
    println!("  alias kubectl=\"'{kubectl}'\"");
    println!("  kubectl get nodepools,nodeclaims");
    println!("  kubectl scale deployment web --replicas 500");
    println!("  kubectl scale deployment web --replicas 20\n");
    if !once {
        println!("Ctrl-C stops the sandbox and removes all of it.\n");
        return Ok(reporter.follow().await?);
    }

    println!("Scaling the Deployment down to {FEWER} pods...\n");
    let fewer = serde_json::json!({"spec": {"replicas": FEWER}});
    deployments.patch("web", &PatchParams::default(), &Patch::Merge(fewer)).await?;
    let is_repacked = |view: &View| {
        view.all::<Pod>().filter(|pod| pod.status.is_ready).count() == FEWER
            && view.claims().count() <= FEWER.div_ceil(PODS_PER_NODE)
            && settled_price(view).is_some()
    };
    timeout(TIMEOUT, reporter.until(is_repacked))
        .await
        .context("the example was not consolidated; try --log-level info")??;

    println!("Deleting the Deployment and the claims...\n");
    let (claims, all) = (Api::<NodeClaim>::all(plane.client()), ListParams::default());
    let remove = async {
        deployments.delete("web", &DeleteParams::default()).await?;
        // Wait for the pods to go first, because provisioning would launch new nodes for them.
        reporter.until(|view| view.all::<Pod>().next().is_none()).await?;
        claims.delete_collection(&DeleteParams::default(), &all).await?;
        reporter.until(|view| view.claims().count() + counted(view) == 0).await?;
        anyhow::Ok(())
    };
    timeout(TIMEOUT, remove).await.context("the example did not go; try --log-level info")??;
    let left = claims.list(&all).await?.items.len()
        + Api::<Node>::all(plane.client()).list(&all).await?.items.len();
    ensure!(left == 0, "{left} claims and Nodes are left");
    println!("Nothing is left.");
    Ok(())
}
