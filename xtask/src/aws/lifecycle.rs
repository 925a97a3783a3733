//! Takes a node class and some claims from their creation to their deletion, against one endpoint.

use std::{path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use testbed::{
    ControlPlane, Process,
    aws::{CLUSTER, NODE_ROLE, QUEUE},
};

pub(super) const INSTANCE_TYPE: &str = "m5.large";
/// Generous, because it only matters when the check fails.
const PATIENCE: Duration = Duration::from_mins(3);

pub(super) type Variables = Vec<(&'static str, String)>;

pub(super) async fn until(what: &str, check: impl AsyncFnMut() -> bool) -> Result<()> {
    Ok(testbed::eventually(what, PATIENCE, check).await?)
}

/// The selector of what both accounts have for the cluster.
pub(super) fn discovery() -> Value {
    json!({"tags": {"karpenter.sh/discovery": CLUSTER}})
}

fn output(command: &mut Command) -> Result<String> {
    let done = command.output().with_context(|| format!("start {:?}", command.get_program()))?;
    let words: Vec<_> = command.get_args().collect();
    ensure!(done.status.success(), "{words:?}: {}", String::from_utf8_lossy(&done.stderr));
    Ok(String::from_utf8(done.stdout)?)
}

pub(super) struct Lifecycle<'a> {
    program: &'a Path,
    plane: &'a ControlPlane,
    variables: Variables,
}

impl<'a> Lifecycle<'a> {
    pub(super) async fn new(
        program: &'a Path,
        plane: &'a ControlPlane,
        mut variables: Variables,
        endpoint: String,
    ) -> Result<Self> {
        variables.push(("AWS_ENDPOINT_URL", endpoint));
        let this = Self { program, plane, variables };
        plane.apply(&this.joiner(&["crds"])?).await?;
        this.kubectl("wait crd --all --for=condition=Established")?;
        Ok(this)
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.variables.clone()).env("HOME", self.plane.dir());
        command.env("KUBECONFIG", self.plane.kubeconfig());
        command
    }

    pub(super) fn joiner(&self, args: &[&str]) -> Result<String> {
        output(self.command(self.program).args(args))
    }

    fn kubectl(&self, line: &str) -> Result<String> {
        output(self.command(self.plane.kubectl()).args(line.split(' ')))
    }

    /// Launches a claim of each capacity type from a class with this `spec`, passes each instance's
    /// ID to `meanwhile`, and deletes everything.
    pub(super) async fn run(
        &self,
        spec: Value,
        capacity_types: &[&str],
        meanwhile: impl AsyncFn(&str) -> Result<()>,
    ) -> Result<()> {
        let flags = format!(
            "run --provider=aws --cluster-name={CLUSTER} --interruption-queue={QUEUE} \
             --disable-leader-election --metrics-port=0 --health-probe-port=0 \
             --bind-address=127.0.0.1 --gc-grace=1s --min-drain-time=0s"
        );
        let mut command = self.command(self.program);
        let log = self.plane.dir().join(format!("joiner-{}.log", capacity_types.len()));
        let joiner = Process::spawn(command.args(flags.split(' ')), log)?;
        let outcome = self.steps(spec, capacity_types, meanwhile).await;
        outcome.with_context(|| {
            let objects = self.kubectl("get ec2nodeclasses,nodeclaims -o yaml").unwrap_or_default();
            format!("{objects}\n{}", joiner.log())
        })
    }

    async fn steps(
        &self,
        mut spec: Value,
        capacity_types: &[&str],
        meanwhile: impl AsyncFn(&str) -> Result<()>,
    ) -> Result<()> {
        let patience = format!("--timeout={}s", PATIENCE.as_secs());
        spec["role"] = NODE_ROLE.into();
        spec["subnetSelectorTerms"] = json!([discovery()]);
        spec["securityGroupSelectorTerms"] = json!([discovery()]);
        let class =
            json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"});
        self.apply("karpenter.k8s.aws/v1", "EC2NodeClass", "default", spec).await?;
        self.kubectl(&format!("wait ec2nodeclass/default --for=condition=Ready {patience}"))?;

        for &name in capacity_types {
            let wanted = [
                ("karpenter.sh/capacity-type", name),
                ("node.kubernetes.io/instance-type", INSTANCE_TYPE),
            ];
            let requirements =
                wanted.map(|(key, value)| json!({"key": key, "operator": "In", "values": [value]}));
            let spec = json!({"nodeClassRef": class, "requirements": requirements});
            self.apply("karpenter.sh/v1", "NodeClaim", name, spec).await?;
            self.kubectl(&format!("wait nodeclaim/{name} --for=condition=Launched {patience}"))?;
            let claim: Value =
                serde_json::from_str(&self.kubectl(&format!("get nodeclaim/{name} -o json"))?)?;
            let labels = &claim["metadata"]["labels"];
            ensure!(wanted.iter().all(|(key, value)| labels[key] == *value), "it has {labels}");
            let id = claim["status"]["providerID"].as_str().context("it has no provider ID")?;
            // The instance gets its last tags once it has a Node.
            self.apply("v1", "Node", name, json!({"providerID": id})).await?;
            let tagged = r"jsonpath={.metadata.annotations.karpenter\.k8s\.aws/tagged}=true";
            self.kubectl(&format!("wait nodeclaim/{name} --for={tagged} {patience}"))?;
            meanwhile(id.rsplit('/').next().unwrap_or_default()).await?;
        }
        // The finalizers stay until EC2 shows each instance as terminated, and the profile is gone.
        self.kubectl(&format!("delete nodeclaims --all {patience}"))?;
        self.kubectl(&format!("delete ec2nodeclass/default {patience}")).map(drop)
    }

    async fn apply(&self, version: &str, kind: &str, name: &str, spec: Value) -> Result<()> {
        let object =
            json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec});
        Ok(self.plane.apply(&object.to_string()).await?)
    }
}
