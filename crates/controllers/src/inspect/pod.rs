//! What holds up a pod.

use cluster_state::View;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use lifecycle_api::{ApiVersion, Key, Pod};

use super::{Blocker, claim, pool};
use crate::provisioning::limits::Usage;

/// Only provisioning has the catalogue, so what it decided is read from `events`, oldest first.
pub(super) fn blockers(
    view: &View,
    pod: &Pod,
    usage: &Usage,
    events: &[Event],
    now: Timestamp,
) -> Vec<Blocker> {
    if !pod.node_name.is_empty() || pod.is_finished() {
        let node = view.node(&pod.node_name).filter(|node| node.meta.is_deleting());
        let mut found = node.map(|node| claim::emptying(view, node, None, now)).unwrap_or_default();
        found.retain(|blocker| blocker.message.contains(&format!("{} ", pod.path())));
        return found;
    }
    if !pod.is_provisionable() {
        let (message, advice) = if !pod.is_workload() {
            ("a daemon pod gets no node of its own", "Make room on the Node that it is meant for.")
        } else if pod.status.is_preempting {
            ("the scheduler is making room for it by preemption", "Wait.")
        } else {
            (
                "the scheduler has not marked it Unschedulable",
                "Check its scheduling gates and its schedulerName.",
            )
        };
        return vec![Blocker::new("NotProvisionable", message, advice)];
    }
    let is_ours = |event: &&Event| {
        event.source.as_ref().and_then(|it| it.component.as_deref()) == Some("karpenter")
    };
    let decision = events
        .iter()
        .rev()
        .find(is_ours)
        .and_then(|it| it.reason.as_deref().zip(it.message.as_deref()));
    match decision {
        Some(("Nominated", message)) => {
            let name = message.rsplit(' ').next().unwrap_or_default();
            let host =
                ApiVersion::ALL.iter().find_map(|version| view.claim(&Key::new(*version, name)));
            let waiting = Blocker::new(
                "Nominated",
                format!("it is planned for {name}"),
                "Explain that claim.",
            );
            [waiting]
                .into_iter()
                .chain(host.into_iter().flat_map(|it| claim::blockers(view, it, now)))
                .collect()
        }
        Some(("FailedScheduling", message)) => {
            vec![Blocker::new(
                "FailedScheduling",
                message,
                "Change the pod, or a pool so that it suits the pod.",
            )]
        }
        _ => {
            let advice = "Check that there is a pool, and that joiner-provisioning runs and leads.";
            let mut found =
                vec![Blocker::new("NotTaken", "provisioning has said nothing about it", advice)];
            for it in view.pools() {
                let named = |blocker: Blocker| {
                    Blocker::new(
                        blocker.reason,
                        format!("pool {}: {}", it.meta.name, blocker.message),
                        blocker.advice,
                    )
                };
                found.extend(pool::launch_blockers(it, usage).into_iter().map(named));
            }
            found
        }
    }
}
