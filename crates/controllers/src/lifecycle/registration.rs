//! Joins a Node to its claim.

use std::sync::Arc;

use cloudprovider::HookOutcome;
use futures::future::join_all;
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, Key, Node, Stage, keys};
use lifecycle_core::{Condition, ConditionStatus, merge, text};

use super::{Draft, initialization};
use crate::{
    Error,
    runtime::{Event, Next, Pacer},
};

const HOOK_PENDING: &str = "RegistrationHookPending";

/// Registers and initializes with one patch of the Node.
pub(super) async fn step(
    draft: &mut Draft<'_>,
    pacer: &Pacer<Key>,
    next: &mut Next,
) -> Result<(), Error> {
    let (context, now) = (draft.context, Timestamp::now());
    let nodes: Vec<_> = context.cluster.view().nodes_of(&draft.claim).cloned().collect();
    let Some(stored) = only_node(&mut draft.claim, &nodes, now) else { return Ok(()) };
    if stored.meta.unreadable.is_some() {
        return Ok(());
    }
    let is_new = !draft.claim.has_reached(Stage::Registered);
    let is_held_back = is_new && !run_hooks(draft, stored, pacer, next).await;

    // The claim may say that a stage is reached only once the Node shows it.
    let (mut claim, mut node) = (draft.claim.clone(), Node::clone(stored));
    if is_held_back {
        join(&claim, &mut node);
    } else {
        register(&mut claim, &mut node, now);
        initialization::initialize(&mut claim, &mut node, now);
    }
    context.api.update_node(stored, &node).await?;
    let was_unguarded =
        !stored.has_taint(keys::UNREGISTERED) && !stored.meta.labels.is_true(keys::REGISTERED);
    if is_new && was_unguarded && claim.version == ApiVersion::V1 {
        let message = format!(
            "the Node booted without the taint {}, so pods may have come early",
            keys::UNREGISTERED
        );
        context.events.publish(Event::warning(&claim, "UnregisteredTaintMissing", &message));
    }
    draft.claim = claim;
    Ok(())
}

/// The claim's one Node. If there is none to work on, the claim's conditions say why.
fn only_node<'a>(
    claim: &mut Claim,
    nodes: &'a [Arc<Node>],
    now: Timestamp,
) -> Option<&'a Arc<Node>> {
    let live: Vec<_> = nodes.iter().filter(|node| !node.meta.is_deleting()).collect();
    let missing = ("NodeNotFound", "no Node has the claim's provider ID");
    let (reason, message) = match (claim.has_reached(Stage::Launched), &live[..]) {
        (true, [only]) => return Some(only),
        (true, []) => missing,
        (true, _) => ("MultipleNodesFound", "several Nodes have the claim's provider ID"),
        (false, _) => {
            claim.version.pick(missing, ("MachineNotLaunched", "the Machine is not launched"))
        }
    };
    let is_duplicated = reason == "MultipleNodesFound";
    let is_registered = claim.has_reached(Stage::Registered);
    if !is_registered && is_duplicated {
        let failed = Condition::new(
            claim.version.stage_condition(Stage::Registered),
            ConditionStatus::False,
        );
        claim.set_condition(failed.because(reason, message), now);
    } else if !is_registered {
        claim.mark_waiting(Stage::Registered, reason, message, now);
    }
    if !claim.has_reached(Stage::Initialized)
        && (is_registered || claim.version == ApiVersion::V1Alpha5)
    {
        claim.mark_waiting(
            Stage::Initialized,
            if is_duplicated { missing.0 } else { reason },
            message,
            now,
        );
    }
    None
}

/// Returns whether all hooks are done.
async fn run_hooks(
    draft: &mut Draft<'_>,
    node: &Node,
    pacer: &Pacer<Key>,
    next: &mut Next,
) -> bool {
    let (context, key) = (draft.context, draft.claim.key());
    if context.hooks.is_empty() {
        return true;
    }
    if let Some(pause) = pacer.wait(&key) {
        next.within(pause);
        return false;
    }
    let before = draft.claim.clone();
    let runs = context.hooks.iter().map(|hook| async {
        let mut edited = before.clone();
        let run =
            tokio::time::timeout(context.settings.request_timeout, hook.run(&mut edited, node));
        let outcome =
            run.await.unwrap_or_else(|_| Err(cloudprovider::Error::other("no answer in time")));
        (hook.name(), edited.meta, outcome)
    });
    let (mut pending, mut soonest, mut backs_off) = (Vec::new(), Next::Idle, false);
    for (name, edited, outcome) in join_all(runs).await {
        let meta = &mut draft.claim.meta;
        let maps = [
            (&before.meta.labels, &edited.labels, &mut meta.labels),
            (&before.meta.annotations, &edited.annotations, &mut meta.annotations),
        ];
        for (before, after, merged) in maps {
            let changed = after.iter().filter(|(key, value)| before.get(key) != Some(value));
            merged.overlay(&changed.collect());
        }
        match outcome {
            Ok(HookOutcome::Done) => continue,
            Ok(HookOutcome::RetryAfter(pause)) => soonest.within(pause),
            Ok(_) => backs_off = true,
            Err(error) => {
                let message = format!("the registration hook {name} failed: {error}");
                context.events.publish(Event::warning(&before, HOOK_PENDING, &message).about(name));
                backs_off = true;
            }
        }
        pending.push(name);
    }
    if pending.is_empty() {
        pacer.forget(&key);
        return true;
    }
    if backs_off {
        soonest.within(pacer.back_off(&key));
    }
    if let Next::After(pause) = soonest {
        if pacer.wait(&key).is_none_or(|held| pause < held) {
            pacer.hold(&key, pause);
        }
        next.within(pause);
    }
    let names = text::one_line(&pending.join(", "), 300);
    draft.claim.mark_waiting(Stage::Registered, HOOK_PENDING, &names, Timestamp::now());
    false
}

/// Puts the Node under its claim, and gives it the claim's labels and annotations.
fn join(claim: &Claim, node: &mut Node) {
    node.meta.add_finalizer(keys::FINALIZER);
    // Provisioners owned their Nodes directly before there were Machines.
    let old = ApiVersion::V1Alpha5;
    node.meta
        .owners
        .retain(|it| it.kind != old.pool_kind() || it.api_version != old.group_version());
    node.meta.set_owner(claim.as_owner());
    // A linked Node is already at work, and stays as it is.
    if claim.link().is_some() {
        return;
    }
    let is_progress = |key: &str| key == keys::REGISTERED || key == keys::INITIALIZED;
    node.meta
        .labels
        .overlay(&claim.meta.labels.iter().filter(|(key, _)| !is_progress(key)).collect());
    let is_shared = |key: &str| !key.starts_with(keys::OWN_PREFIX) || key == keys::LAUNCHED_FOR;
    node.meta
        .annotations
        .overlay(&claim.meta.annotations.iter().filter(|(key, _)| is_shared(key)).collect());
}

fn register(claim: &mut Claim, node: &mut Node, now: Timestamp) {
    let is_new = !claim.has_reached(Stage::Registered);
    let has_label = node.meta.labels.is_true(keys::REGISTERED);
    let owner = node.owning_claim().map(|(_, uid)| uid);
    // A restored claim has a new UID, and a kubelet that registers again makes a bare Node.
    let is_orphaned = owner.map_or(!has_label, |uid| uid != claim.meta.uid);
    if is_new || is_orphaned {
        join(claim, node);
        node.taints.retain(|taint| taint.key != keys::UNREGISTERED);
    }
    // Copying taints again would bring back a startup taint that its agent has removed.
    if is_new
        && !has_label
        && claim.link().is_none()
        && !node.meta.labels.is_true(keys::DO_NOT_SYNC_TAINTS)
    {
        merge::add_missing(&mut node.taints, &claim.spec.taints);
        merge::add_missing(&mut node.taints, &claim.spec.startup_taints);
    }
    node.meta.labels.set(keys::REGISTERED, "true");
    if is_new {
        claim.mark_reached(Stage::Registered, now);
    }
    claim.status.node_name.clone_from(&node.meta.name);
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::{Value, json};

    use super::*;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    fn machine(annotations: Value) -> Claim {
        let taint = |key| json!([{"key": key, "value": "claim", "effect": "NoSchedule"}]);
        let stored = json!({
            "apiVersion": "karpenter.sh/v1alpha5",
            "metadata": {"name": "m", "uid": "u", "labels": {"team": "claim"}, "annotations": annotations},
            "spec": {"taints": taint("kept"), "startupTaints": taint("startup")},
        });
        Claim::deserialize(stored).unwrap()
    }

    fn node(labels: Value) -> Node {
        let owner = |kind, uid| json!({"apiVersion": "karpenter.sh/v1alpha5", "kind": kind, "name": "m", "uid": uid});
        let owners = [owner("Provisioner", "p"), owner("Machine", "old"), owner("Other", "o")];
        let stored = json!({
            "metadata": {"name": "n", "labels": labels, "ownerReferences": owners},
            "spec": {"taints": [{"key": "kept", "value": "node", "effect": "NoSchedule"}]},
        });
        Node::deserialize(stored).unwrap()
    }

    #[test]
    fn what_is_copied_depends_on_the_link_and_the_nodes_labels() {
        let both = ["kept=node:NoSchedule", "startup=claim:NoSchedule"];
        for (annotations, labels, team, taints) in [
            (json!({}), json!({"team": "node"}), "claim", &both[..]),
            (json!({}), json!({keys::REGISTERED: "true"}), "claim", &both[..1]),
            (json!({}), json!({keys::DO_NOT_SYNC_TAINTS: "true"}), "claim", &both[..1]),
            (json!({keys::LINKED: "cloud:1"}), json!({"team": "node"}), "node", &both[..1]),
        ] {
            let (mut claim, mut node) = (machine(annotations), node(labels));
            register(&mut claim, &mut node, NOW);
            assert_eq!(node.meta.labels.get("team"), Some(team));
            assert_eq!(node.taints.iter().map(ToString::to_string).collect::<Vec<_>>(), taints);
            assert_eq!(node.meta.owners.iter().map(|o| &o.uid).collect::<Vec<_>>(), ["o", "u"]);
            assert!(
                node.meta.has_finalizer(keys::FINALIZER)
                    && node.meta.labels.is_true(keys::REGISTERED)
            );
            assert!(claim.has_reached(Stage::Registered) && claim.status.node_name == "n");

            // A later pass restores the label and nothing else.
            node.taints.clear();
            let settled = node.clone();
            node.meta.labels.remove(keys::REGISTERED);
            register(&mut claim, &mut node, NOW);
            assert_eq!(node, settled);
        }
    }

    #[test]
    fn a_claim_without_exactly_one_node_says_why() {
        let two = [Arc::new(node(json!({}))), Arc::new(node(json!({})))];
        for (is_launched, nodes, reason) in [
            (false, &two[..1], "MachineNotLaunched"),
            (true, &two[..0], "NodeNotFound"),
            (true, &two[..], "MultipleNodesFound"),
        ] {
            let mut claim = machine(json!({}));
            if is_launched {
                claim.mark_reached(Stage::Launched, NOW);
            }
            assert_eq!(only_node(&mut claim, nodes, NOW), None);
            let condition = claim.stage(Stage::Registered).unwrap();
            assert_eq!(
                (condition.status, condition.reason.as_deref()),
                (ConditionStatus::False, Some(reason))
            );
        }
    }
}
