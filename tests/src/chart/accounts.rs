//! Acting as a ServiceAccount, and what the API server saw the accounts do.

use std::{collections::BTreeSet, fs, path::PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::NAMESPACE;
use crate::harness::*;

/// Writes that only a race or a fault calls for, so that no flow here makes them.
const RARE: [&str; 6] = [
    // Showing that a pool's replacements fail.
    "joiner-disruption patch nodepools/status",
    // Deleting a new Node that put its kwok group over the maximum.
    "joiner-launch delete nodes",
    "joiner-launch patch nodes",
    // Marking a garbage-collected kwok Node as terminated while a finalizer keeps it.
    "joiner-gc patch nodes",
    // Replacing a restored claim that Kubernetes has deleted.
    "joiner-termination create nodeclaims",
    // Keeping a pod that tolerates every taint from coming back.
    "joiner-termination patch nodes/status",
];

/// Rights that `OwnerReferencesPermissionEnforcement` checks when an owner is set. No request
/// uses them.
const FOR_OWNERS: [&str; 4] = [
    "joiner-provisioning update nodepools/finalizers",
    "joiner-registration delete nodes",
    "joiner-registration update nodeclaims/finalizers",
    "joiner-termination update nodeclaims/finalizers",
];

impl World {
    /// The command line of `deployment`'s pod, and a kubeconfig with that pod's identity.
    pub(super) async fn as_in_pod(&self, deployment: &Value) -> (String, PathBuf) {
        let pod = &deployment["spec"]["template"]["spec"];
        let account = text(pod, "/serviceAccountName");
        let admin = fs::read_to_string(self.plane.kubeconfig()).unwrap();
        let mut config: Value = serde_json::from_str(&admin).unwrap();
        let token = self.kubectl(&format!("create token {account}")).await;
        config["users"][0]["user"] = json!({"token": token.trim()});
        config["contexts"][0]["context"]["namespace"] = NAMESPACE.into();
        let kubeconfig = self.plane.dir().join(format!("{account}.kubeconfig"));
        fs::write(&kubeconfig, config.to_string()).unwrap();
        let words = [words(pod, "/containers/0/command"), words(pod, "/containers/0/args")];
        (words.concat().join(" "), kubeconfig)
    }
}

pub(super) fn words<'a>(object: &'a Value, pointer: &str) -> Vec<&'a str> {
    items(object, pointer).iter().filter_map(Value::as_str).collect()
}

/// The API server's log of the requests that ServiceAccounts made.
pub(super) struct Audit(TempDir);

impl Audit {
    pub(super) fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let policy = json!({
            "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
            "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
        });
        fs::write(folder.path().join("policy"), policy.to_string()).unwrap();
        Self(folder)
    }

    pub(super) fn flags(&self) -> [String; 2] {
        let folder = self.0.path().display();
        [format!("--audit-policy-file={folder}/policy"), format!("--audit-log-path={folder}/log")]
    }

    /// Each as `account verb resource`, with its status.
    fn requests(&self) -> BTreeSet<(String, u64)> {
        let log = fs::read_to_string(self.0.path().join("log")).unwrap();
        // The last line may be half written.
        let entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let describe = |entry: Value| {
            let account = text(&entry, "/user/username").rsplit(':').next().unwrap();
            let parts = ["resource", "subresource"].map(|key| entry["objectRef"][key].as_str());
            let resource = parts.into_iter().flatten().collect::<Vec<_>>().join("/");
            let code = entry["responseStatus"]["code"].as_u64().unwrap_or(0);
            (format!("{account} {} {resource}", text(&entry, "/verb")), code)
        };
        entries.map(describe).collect()
    }

    pub(super) fn assert_nothing_refused(&self) {
        let refused: Vec<_> =
            self.requests().into_iter().filter(|(_, code)| *code == 403).collect();
        assert!(refused.is_empty(), "add these to the controller's DEF: {refused:?}");
    }

    /// Fails if a ClusterRole grants a write that its account never made during the flows.
    /// Controllers are the same for both API versions, so use in either counts.
    pub(super) async fn assert_writes_were_needed(&self, world: &World) {
        let neutral =
            |it: &str| it.replace("machines", "nodeclaims").replace("provisioners", "nodepools");
        let made: BTreeSet<_> = self.requests().iter().map(|(it, _)| neutral(it)).collect();
        let mut unused = BTreeSet::new();
        let roles = world.installed("clusterroles --selector=app.kubernetes.io/name=joiner").await;
        assert!(!roles.is_empty());
        for role in &roles {
            let account = name(role).rsplit(':').next().unwrap();
            for rule in items(role, "/rules") {
                for verb in words(rule, "/verbs") {
                    let resources = words(rule, "/resources").into_iter();
                    let writes = resources
                        .filter(|it| *it != "events" && !["get", "list", "watch"].contains(&verb));
                    unused.extend(writes.map(|it| neutral(&format!("{account} {verb} {it}"))));
                }
            }
        }
        for grant in FOR_OWNERS {
            assert!(unused.remove(grant), "{grant} is not granted, or a request used it");
        }
        unused.retain(|grant| !made.contains(grant) && !RARE.contains(&grant.as_str()));
        assert!(unused.is_empty(), "granted and never used: {unused:?}");
    }
}

/// Revokes a verb on a resource from the single process, and waits until that has taken effect.
async fn revoke(world: &World, verb: &str, resource: &str) {
    let roles = kube::Api::<k8s_openapi::api::rbac::v1::ClusterRole>::all(world.plane.client());
    let name = format!("{NAMESPACE}:joiner");
    let mut role = roles.get(&name).await.unwrap();
    let rules = role.rules.iter_mut().flatten();
    for rule in rules.filter(|rule| rule.resources.iter().flatten().any(|it| it == resource)) {
        rule.verbs.retain(|it| it != verb);
    }
    role.rules.iter_mut().for_each(|rules| rules.retain(|rule| !rule.verbs.is_empty()));
    roles.replace(&name, &Default::default(), &role).await.unwrap();
    let ask = format!("auth can-i --list --as=system:serviceaccount:{name}");
    until("the verb to be revoked", async || {
        let granted = world.kubectl(&ask).await;
        !granted.lines().any(|it| it.starts_with(&format!("{resource}.")) && it.contains(verb))
    })
    .await;
}

pub(super) async fn a_missing_permission_is_named(world: &World) {
    world.install("--set provider=kwok").await;
    let (line, kubeconfig) = world.as_in_pod(&world.installed("deployments").await[0]).await;

    // A write that is refused is logged and tried again.
    revoke(world, "create", "nodeclaims").await;
    let process = world.spawn_command(command(&line), &kubeconfig).await;
    world.create(&with(V1.pool("refused", KWOK), json!({"spec": {"replicas": 1}}))).await;
    until("the log to name the permission", async || {
        let parts = ["cannot create nodeclaims.karpenter.sh", "grant that permission"];
        process.log().lines().any(|line| parts.iter().all(|part| line.contains(part)))
    })
    .await;
    drop(process);

    // A process that may not watch a kind exits at start-up.
    revoke(world, "watch", "daemonsets").await;
    let mut start = command(&format!("{line} --metrics-port=0 --health-probe-port=0"));
    start.arg("--kubeconfig").arg(kubeconfig);
    let printed = finish(start).await;
    let last = printed.err.lines().last().unwrap();
    assert!(
        !printed.is_success && last.starts_with("error: cannot watch daemonsets.apps"),
        "{last}"
    );
    assert!(last.ends_with("grant that permission to Joiner's account"), "{last}");
}
