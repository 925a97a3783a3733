//! Finds what blocks a claim or its Node.

use std::sync::Arc;

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, Node, Stage, keys};
use lifecycle_core::text::first_few;

use super::{Blocker, disruption};
use crate::{
    reconcilers::{
        registration::initialization,
        termination::{failure::TERMINATION_SUCCEEDING, teardown::INSTANCE_TERMINATING},
    },
    rules::{
        availability::{self, Evicting, Terms, Turn},
        drain, volumes,
    },
};

pub(super) fn blockers(view: &View, claim: &Claim, now: Timestamp) -> Vec<Blocker> {
    let nodes: Vec<_> = view.nodes_of(claim).collect();
    if let Some(unreadable) = Blocker::unreadable(&claim.meta) {
        vec![unreadable]
    } else if claim.meta.is_deleting() {
        terminating(view, claim, &nodes, now).into_iter().chain(failure(claim)).collect()
    } else if !claim.has_reached(Stage::Launched) {
        vec![launching(claim)]
    } else {
        match nodes[..] {
            [] => vec![missing_node(claim)],
            [node] => with_node(view, claim, node, now).into_iter().collect(),
            _ => {
                let names: Vec<_> = nodes.iter().map(|node| &node.meta.name).collect();
                let message = format!("the Nodes {} have its provider ID", first_few(&names, 3));
                let advice = "Delete the Node that is left over, or give each kubelet its own ID.";
                vec![Blocker::new("MultipleNodesFound", message, advice)]
            }
        }
    }
}

fn reason_and_message(claim: &Claim, stage: Stage) -> Option<(&str, &str)> {
    let condition = claim.stage(stage)?;
    Some((condition.reason.as_deref()?, condition.message.as_deref().unwrap_or_default()))
}

fn launching(claim: &Claim) -> Blocker {
    match reason_and_message(claim, Stage::Launched) {
        Some(("LaunchFailed" | "LinkFailed", message)) => Blocker::new(
            "LaunchFailed",
            message,
            "The provider failed. Fix the cause, or wait for the outage to end. The launch is tried again by itself.",
        ),
        Some(("Throttled", message)) => Blocker::new(
            "Throttled",
            message,
            "Wait. If this lasts, raise the cloud's rate limits.",
        ),
        _ if claim.meta.has_finalizer(keys::FINALIZER) => Blocker::new(
            "InstanceCreating",
            "the cloud has not finished creating the instance",
            "Wait.",
        ),
        _ => {
            let advice =
                "Check that joiner-launch runs and leads, with the provider of this claim's class.";
            Blocker::new("NotTaken", "no launch controller has taken it", advice)
        }
    }
}

/// Whether two provider IDs, or an ID and a Node's name, end in the same machine.
fn nearly_matches(node: &Node, id: &str) -> bool {
    let machine =
        |id: &str| id.trim().trim_end_matches('/').rsplit(['/', ':']).next().map(str::to_lowercase);
    [&node.provider_id, &node.meta.name]
        .into_iter()
        .any(|it| !it.is_empty() && machine(it) == machine(id))
}

/// The claim that `node`, which has none, was probably meant for.
pub(super) fn intended_for<'a>(view: &'a View, node: &Node) -> Option<&'a Arc<Claim>> {
    let mut waiting = view.claims().filter(|claim| !claim.has_reached(Stage::Registered));
    waiting.find(|claim| claim.provider_id().is_some_and(|id| nearly_matches(node, id)))
}

pub(super) fn mismatch(node: &Node, claim: &Claim) -> Blocker {
    let message = format!(
        "the Node {} has the provider ID {:?}, but the claim {} has {:?}",
        node.meta.name,
        node.provider_id,
        claim.meta.name,
        claim.provider_id().unwrap_or_default()
    );
    let advice = "Start the kubelet with the claim's ID in --provider-id. A Node's ID cannot be changed, so delete the Node too.";
    Blocker::new("ProviderIDMismatch", message, advice)
}

pub(super) fn id_mismatch(view: &View, claim: &Claim) -> Option<Blocker> {
    let id = claim.provider_id().filter(|_| !claim.has_reached(Stage::Registered))?;
    let mut unclaimed = view.all::<Node>().filter(|node| view.claim_of(node).is_none());
    unclaimed.find(|node| nearly_matches(node, id)).map(|node| mismatch(node, claim))
}

fn missing_node(claim: &Claim) -> Blocker {
    if claim.has_reached(Stage::Registered) {
        return Blocker::new(
            "NodeGone",
            "its Node is gone",
            "Wait. joiner-gc removes the claim and its instance.",
        );
    }
    let message =
        format!("no Node has the provider ID {}", claim.provider_id().unwrap_or_default());
    Blocker::new(
        "NodeNotFound",
        message,
        "If the machine has had time to boot, read its kubelet's log.",
    )
}

fn with_node(view: &View, claim: &Claim, node: &Node, now: Timestamp) -> Option<Blocker> {
    let not_running = "Check that joiner-registration runs and leads.";
    if let Some(unreadable) = Blocker::unreadable(&node.meta) {
        return Some(unreadable);
    }
    if !claim.has_reached(Stage::Registered) {
        return Some(match reason_and_message(claim, Stage::Registered) {
            Some(("RegistrationHookPending", hooks)) => {
                let message = format!("these registration hooks are not done: {hooks}");
                Blocker::new(
                    "RegistrationHookPending",
                    message,
                    "See the claim's events for their errors.",
                )
            }
            _ => Blocker::new("NotTaken", "its Node is there, but is not registered", not_running),
        });
    }
    if claim.has_reached(Stage::Initialized) && node.is_ready() {
        return disruption::own_blocker(view, claim, node, now);
    }
    let Some((reason, message)) = initialization::blocker(claim, node) else {
        return Some(Blocker::new(
            "NotTaken",
            "its Node is ready, but is not initialized",
            not_running,
        ));
    };
    let advice = match reason {
        "NodeNotReady" => "See the Node's conditions and its kubelet's log.",
        "ResourceNotRegistered" => "Check that the resource's device plugin runs on the Node.",
        _ => "Check that the agent which removes the taint runs, and tolerates the Node's taints.",
    };
    Some(Blocker::new(reason, message, advice))
}

/// Why Joiner gave up on a claim that it is deleting.
fn failure(claim: &Claim) -> Option<Blocker> {
    let cause = claim.meta.annotations.get(keys::FAILURE)?;
    let (message, advice) = match claim.provider_id() {
        Some(id) if !claim.has_reached(Stage::Registered) => (
            format!("it failed ({cause}), and the machine {id} never registered"),
            "Read that machine's boot log.",
        ),
        _ => (format!("it failed ({cause})"), "See its events, and explain its pool."),
    };
    Some(Blocker::new("Failed", message, advice))
}

fn terminating(view: &View, claim: &Claim, nodes: &[&Arc<Node>], now: Timestamp) -> Vec<Blocker> {
    if let Some(failed) = claim.status.conditions.get(TERMINATION_SUCCEEDING) {
        let advice = "Fix the cause. The termination is tried again by itself.";
        let message = failed.message.as_deref().unwrap_or_default();
        return vec![Blocker::new("TerminationFailed", message, advice)];
    }
    if claim.status.conditions.is_true(INSTANCE_TERMINATING) {
        let advice = "If this lasts, look at the instance in the cloud.";
        return vec![Blocker::new(
            "InstanceTerminating",
            "the cloud is deleting the instance",
            advice,
        )];
    }
    let mut found: Vec<_> = nodes.iter().flat_map(|node| draining(view, node, now)).collect();
    if found.is_empty() {
        found.push(finalizers(&claim.meta));
    }
    found
}

pub(super) fn finalizers(meta: &lifecycle_core::Meta) -> Blocker {
    let advice = if meta.has_finalizer(keys::FINALIZER) {
        "If this lasts, check that joiner-termination runs and leads, and read its log."
    } else {
        "Joiner is done with it. Ask the owner of that finalizer."
    };
    Blocker::new("Finalizers", format!("it is held by {}", first_few(&meta.finalizers, 3)), advice)
}

/// What a deleting Node waits for before its instance may go.
pub(super) fn draining(view: &View, node: &Node, now: Timestamp) -> Vec<Blocker> {
    let terms = Terms::of_node(view, node, now).unwrap_or_default();
    let plan = drain::plan(view.pods_on(&node.meta.name), &terms, now);
    let protected = plan.protected.iter().map(|pod| {
        let advice = "Wait for the pod to end, or remove its annotation.";
        Blocker::new("PodProtected", drain::held_by_annotation(pod), advice)
    });
    let held = plan.evict.iter().filter_map(|pod| {
        if let Turn::Wait(wait) = availability::turn(view, pod, &terms, &Evicting::default(), now) {
            let advice =
                "Wait, or find out why the other pod is not Ready. To go on now, delete this pod.";
            return Some(Blocker::new("AwaitingWorkload", wait.to_string(), advice));
        }
        let why = drain::held_by_budgets(pod, view.budgets_of(pod))?;
        Some(Blocker::new("PodDisruptionBudget", why, disruption::LOOSEN_PDB))
    });
    let mut found: Vec<_> = protected.chain(held).collect();
    if found.is_empty() && !plan.awaited.is_empty() {
        let pods: Vec<_> = plan.awaited.iter().map(|pod| pod.path()).collect();
        let advice =
            "If this lasts, check those pods' finalizers, and that joiner-termination runs.";
        found.push(Blocker::new(
            "Draining",
            format!("waiting for {} to stop", first_few(&pods, 3)),
            advice,
        ));
    }
    let attached = if found.is_empty() {
        volumes::blocking(view, &node.meta.name, &terms, now)
    } else {
        Vec::new()
    };
    if !attached.is_empty() {
        let message = format!("volumes are still attached: {}", first_few(&attached, 3));
        found.push(Blocker::new(
            "AwaitingVolumeDetachment",
            message,
            "See the VolumeAttachments and their CSI driver.",
        ));
    }
    found
}
