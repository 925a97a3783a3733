//! Joiner with Cluster API's own controllers, whose bootstrap data real hosts boot from.

use std::{collections::HashMap, convert::Infallible, fs, path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use hosts::{BUSYBOX, Cluster, Host};
use serde_json::{Value, json};
use testbed::{
    ControlPlane,
    cluster_api::{Controllers, Credentials, Management, Work, files, provider_crds},
};

use super::{
    site::{Site, until},
    workspace,
};

/// A pending pod gets a host, another version replaces that, and deleting the pool leaves nothing.
pub(super) async fn lifecycle(site: &Site, checkout: &Path) -> Result<()> {
    let plane = ControlPlane::builder().controller_manager().crds(Controllers::crds(checkout)?);
    let plane = plane.crds(provider_crds("v1beta2")?).start().await?;
    // Only the sandbox's own hosts can reach its addresses.
    let controllers = Controllers::start(checkout, &plane).await?;
    let management = Management::new(plane.client(), "v1beta2");
    let outcome = tokio::select! {
        outcome = scenario(site, &management, plane.kubeconfig()) => outcome,
        Err(error) = provide(site, &management) => Err(error),
    };
    fs::write(site.sandbox.log("cluster-api"), controllers.log())?;
    outcome
}

/// The infrastructure provider: each TestMachine is a host.
async fn provide(site: &Site, management: &Management) -> Result<Infallible> {
    let mut running = HashMap::new();
    loop {
        for work in management.work().await? {
            match work {
                Work::Start { name, user_data, .. } => {
                    let host = site.cluster.boot(&name).await?;
                    cloud_init(&host, &user_data).await?;
                    management.report_started(&name).await?;
                    running.insert(name, host);
                }
                Work::Stop(name) => {
                    running.remove(&name);
                    management.report_stopped(&name).await?;
                }
            }
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
}

/// Does what cloud-init would with Cluster API's cloud-config.
async fn cloud_init(host: &Host, user_data: &Value) -> Result<()> {
    for (path, content) in files(user_data) {
        let content = content.replace("{{ local_hostname }}", host.name());
        host.run_with(&format!("mkdir -p \"$(dirname '{path}')\"; cat >'{path}'"), &content)
            .await?;
    }
    let commands = user_data["runcmd"].as_array().context("the cloud-config has no commands")?;
    for command in commands {
        host.run(command.as_str().context("a command is no text")?).await?;
    }
    Ok(())
}

async fn add_cluster(site: &Site, management: &Management) -> Result<()> {
    let (cluster, pki) = (&site.cluster, site.cluster.pki());
    let (host, port) = Cluster::ENDPOINT.split_once(':').context("the endpoint has no port")?;
    let credentials = Credentials {
        kubeconfig: &cluster.kubectl(&["config", "view", "--raw", "--flatten"], "").await?,
        certificate: &fs::read_to_string(pki.join("ca.crt"))?,
        key: &fs::read_to_string(pki.join("ca.key"))?,
        endpoint: (host, port.parse()?),
    };
    management.add_cluster(credentials).await?;
    // The template promises more than a host has.
    let size = json!({"cpu": "4", "memory": "8Gi"});
    management.add_template("TestMachineTemplate", "workers", size).await?;
    let arguments = json!([
        {"name": "provider-id", "value": "test://{{ local_hostname }}"},
        {"name": "node-labels", "value": "from-template=yes"},
    ]);
    let join = json!({"joinConfiguration": {"nodeRegistration": {"kubeletExtraArgs": arguments}}});
    management.add_template("KubeadmConfigTemplate", "workers", join).await?;
    management.add_deployment("workers", "KubeadmConfigTemplate").await?;
    Ok(management.make_member("workers").await?)
}

/// Waits until the only pod runs on the Node of the only Machine, and returns that Node.
async fn settled(site: &Site, management: &Management, version: &str) -> Result<Value> {
    until(&format!("the pod to run on a Machine of {version}"), async || {
        let machines = management.list("Machine").await?;
        let pods = site.items("/api/v1/namespaces/default/pods?labelSelector=app%3Dweb").await?;
        let ([machine], [pod]) = (&machines[..], &pods[..]) else {
            bail!("there are {} Machines and {} pods", machines.len(), pods.len());
        };
        let node = machine["status"]["nodeRef"]["name"].as_str().context(machine.to_string())?;
        ensure!(machine["spec"]["version"] == version, "the Machine is the old one");
        ensure!(pod["spec"]["nodeName"] == node && pod["status"]["phase"] == "Running", "{pod}");
        site.cluster.get(&format!("/api/v1/nodes/{node}")).await
    })
    .await
}

async fn scenario(site: &Site, management: &Management, kubeconfig: &Path) -> Result<()> {
    add_cluster(site, management).await?;
    let run = format!(
        "exec joiner run --provider cluster-api --cluster-api-cluster default/prod \
         --cluster-api-provider-id-prefix test:// --cluster-api-kubeconfig {} \
         --disable-leader-election --metrics-port 0 --health-probe-port 0",
        kubeconfig.display()
    );
    let mut joiner = site.spawn("joiner-cluster-api", &run)?;
    let example = |name| fs::read_to_string(workspace().join("examples/cluster-api").join(name));
    let web = example("web.yaml")?.replace("registry.k8s.io/pause:3.10", BUSYBOX);
    let web = format!("{web}      terminationGracePeriodSeconds: 1\n");
    site.cluster
        .kubectl(&["apply", "-f-"], &format!("{}---\n{web}", example("pool.yaml")?))
        .await?;

    let node = settled(site, management, "v1.34.3").await?;
    let name = node["metadata"]["name"].as_str().unwrap_or_default();
    ensure!(node["metadata"]["labels"]["from-template"] == "yes", "{node}");
    let fields = node["metadata"]["managedFields"].as_array().into_iter().flatten();
    let by_kubelet = json!(fields.filter(|it| it["manager"] == "kubelet").collect::<Vec<_>>());
    ensure!(by_kubelet.to_string().contains("f:karpenter.sh/nodepool"), "{by_kubelet}");
    let events = site.items("/api/v1/namespaces/default/events").await?;
    let was_open = |it: &Value| it["reason"] == "UnregisteredTaintMissing";
    ensure!(!events.iter().any(was_open), "{name} registered without its taints");
    until("the Node to correct its type", async || {
        let state =
            site.cluster.get("/apis/joiner.internal/v1/poolstates/nodepool.default").await?;
        let observed = &state["spec"]["records"]["joiner/observed-types"];
        let expected = format!(r#""cpu":"{}""#, Host::CPUS);
        ensure!(observed.as_str().is_some_and(|it| it.contains(&expected)), "{observed}");
        Ok(())
    })
    .await?;

    let newer = json!({"spec": {"template": {"spec": {"version": "v1.34.4"}}}});
    management.patch("MachineDeployment", "workers", newer).await?;
    // A new process checks for drift now, and not within five minutes.
    joiner.terminate().await?;
    let mut joiner = site.spawn("joiner-cluster-api", &run)?;
    settled(site, management, "v1.34.4").await?;

    site.sh("kubectl delete --wait=false nodepool/default deployment/web").await?;
    until("everything to go", async || {
        for kind in ["Machine", "TestMachine", "KubeadmConfig"] {
            ensure!(management.list(kind).await?.is_empty(), "a {kind} is left");
        }
        let left = site.sh("kubectl get nodeclaims,nodes,pods -o name").await?;
        ensure!(left.trim().is_empty(), "{left}");
        Ok(())
    })
    .await?;
    joiner.terminate().await?;
    Ok(())
}
