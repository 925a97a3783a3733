//! The AWS provider on a real control plane, with a simulated account.

mod classes;
mod crash_points;
mod fleet;
mod karpenter;
mod plan;
mod sandbox;

use std::process::Command;

use serde_json::{Value, json};
use testbed::aws::{Aws, CLUSTER, Kubelets, NODE_ROLE, QUEUE};

use crate::harness::*;

pub(crate) const EC2: Class = Class("karpenter.k8s.aws", "EC2NodeClass");
/// Flags that shorten the timers of provisioning and disruption.
const EAGER: &str = "--batch-idle-duration=100ms --min-empty-time=0s --interruption-interval=200ms";

/// A control plane that is the account's EKS cluster. It fails the test if the account got a
/// request that was wrong.
pub(crate) struct Eks {
    _kubelets: Kubelets,
    pub(crate) world: World,
    pub(crate) aws: Aws,
}

impl Eks {
    pub(crate) async fn start() -> Self {
        Self::on(World::plane().controller_manager().scheduler()).await
    }

    pub(crate) async fn on(plane: testbed::Builder) -> Self {
        let (world, aws) = (World::on(plane).await, Aws::start().await.unwrap());
        Self { _kubelets: aws.join(&world.plane).unwrap(), world, aws }
    }

    /// `line` as a command that reaches this account and no other.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = command(line);
        command.envs(self.aws.env());
        command
    }

    /// Starts `joiner run` with Karpenter's variables, short timers and `flags`.
    pub(crate) async fn joiner(&self, flags: &str) -> Running {
        let mut command =
            self.command(&format!("joiner run --provider=aws {QUICK} {EAGER} {flags}"));
        command.envs([("CLUSTER_NAME", CLUSTER), ("INTERRUPTION_QUEUE", QUEUE)]);
        self.world.spawn_command(command, self.world.plane.kubeconfig()).await
    }
}

impl Drop for Eks {
    fn drop(&mut self) {
        let mistakes = self.aws.mistakes();
        assert!(std::thread::panicking() || mistakes.is_empty(), "{mistakes:?}");
    }
}

/// The class `default`, which works in the simulated account.
pub(crate) fn class() -> Value {
    let terms = json!([{"tags": {"karpenter.sh/discovery": CLUSTER}}]);
    json!({
        "apiVersion": "karpenter.k8s.aws/v1",
        "kind": "EC2NodeClass",
        "metadata": {"name": "default"},
        "spec": {
            "role": NODE_ROLE,
            "amiSelectorTerms": [{"alias": "al2023@latest"}],
            "subnetSelectorTerms": terms,
            "securityGroupSelectorTerms": terms,
        },
    })
}
