//! Starts the control plane and Joiner, applies the example, and cleans up.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use cloudprovider::{
    CloudProvider,
    kwok::{Kwok, KwokOptions},
};
use cluster_state::View;
use controllers::{
    Controller, Operator, Settings,
    cli::{BUILT_IN, class_crds},
};
use futures::future::OptionFuture;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Node};
use kube::api::{Api, DeleteParams, ListParams, Patch, PatchParams};
use lifecycle_api::{Pod, Stage, all_crds, v1::NodeClaim};
use testbed::ControlPlane;
use tokio::time::timeout;

use crate::{
    Args, Provider,
    aws::{self, Account},
    progress::{Reporter, counted, settled_price},
};

const EXAMPLE: &str = include_str!("example.yaml");
const TIMEOUT: Duration = Duration::from_mins(3);
/// What `--once` scales the example down to, and how many of its pods the largest node holds.
const FEWER: usize = 21;
const PODS_PER_NODE: usize = 7;

pub(crate) async fn run(args: &Args) -> Result<()> {
    let is_aws = args.provider == Provider::Aws;
    ensure!(is_aws || args.node_class.is_none(), "--node-class needs --provider aws");
    ensure!(
        !is_aws || args.kwok_pod_start_delay.is_zero(),
        "--kwok-pod-start-delay needs --provider kwok"
    );
    let class = args.node_class.as_deref().map(aws::read_class).transpose()?;
    println!("Starting etcd, the API server, the controller manager and the scheduler...");
    let all_crds = all_crds().into_iter().chain(class_crds(BUILT_IN));
    let plane =
        ControlPlane::builder().controller_manager().scheduler().crds(all_crds).start().await?;
    let account = if is_aws { Some(Account::start(&plane, class).await?) } else { None };
    let provider: Arc<dyn CloudProvider> = match &account {
        Some(account) => Arc::new(account.provider(&plane)?),
        None => Arc::new(Kwok::connect(plane.client(), KwokOptions::default()).await?),
    };
    let builder = Operator::builder(plane.client()).controllers(Controller::ALL.iter().copied());
    // The Leases tell `joiner status` that the controllers run.
    let builder = builder.leader_election(plane.client(), "kube-system", None);
    let mut settings = Settings::default();
    settings.kwok_pod_start_delay = args.kwok_pod_start_delay;
    let joiner = builder.settings(settings).provider(provider).build().await?;
    let reporter = Reporter::new(joiner.cluster(), account.as_ref().map(|it| &it.aws));
    tokio::select! {
        outcome = joiner.run(std::future::pending()) => Ok(outcome?),
        outcome = show(&plane, account.as_ref(), reporter, args.once) => outcome,
        Some(outcome) = OptionFuture::from(account.as_ref().map(Account::boot_failure)) => outcome,
    }
}

async fn show(
    plane: &ControlPlane,
    account: Option<&Account>,
    mut reporter: Reporter<'_>,
    once: bool,
) -> Result<()> {
    println!("Applying the NodePool `default` and the Deployment `web`...\n");
    if let Some(account) = account {
        account.apply(plane).await?;
        plane
            .apply(EXAMPLE.rsplit("---\n").next().context("the example has no Deployment")?)
            .await?;
    } else {
        plane.apply(EXAMPLE).await?;
    }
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
        + Api::<Node>::all(plane.client()).list(&all).await?.items.len()
        + account.map_or(0, |it| it.aws.instances().len());
    ensure!(left == 0, "{left} claims, Nodes and instances are left");
    println!("Nothing is left.");
    Ok(())
}
