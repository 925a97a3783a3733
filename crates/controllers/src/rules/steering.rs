//! The ways in which a working Node is closed to pods for a while.
//!
//! A new Node is *held*. That is a cordon, because it is the one thing that all daemons tolerate. It
//! may then be *restricted* to its planned pods. A Node that is about to go is a *candidate*. Both of
//! those are taints. Provisioning opens any of them for a pod that it has planned there.

use std::time::Duration;

use lifecycle_api::{Node, keys};
use lifecycle_core::{Effect, Taint, merge};

/// Registration ends a hold after this long, because provisioning may not be running.
pub(crate) const LONGEST_HOLD: Duration = Duration::from_mins(5);

pub(crate) fn candidate_taint() -> Taint {
    Taint::new(keys::DISRUPTION_CANDIDATE, Effect::NoSchedule)
}

pub(crate) fn is_held(node: &Node) -> bool {
    node.meta.annotations.contains(keys::HELD)
}

pub(crate) fn is_restricted(node: &Node) -> bool {
    node.has_taint(keys::PLANNED_PODS_ONLY)
}

pub(crate) fn is_closed(node: &Node) -> bool {
    is_held(node) || is_restricted(node) || node.has_taint(keys::DISRUPTION_CANDIDATE)
}

/// Whether the taint goes once a pod needs the node, or only follows `spec.unschedulable`.
pub(crate) fn is_lifted(taint: &Taint) -> bool {
    is_candidate_taint(taint)
        || [keys::UNSCHEDULABLE, keys::PLANNED_PODS_ONLY].contains(&&*taint.key)
}

pub(crate) fn is_candidate_taint(taint: &Taint) -> bool {
    [keys::DISRUPTION_CANDIDATE, keys::CONSOLIDATION_CANDIDATE].contains(&&*taint.key)
}

/// Whether someone other than Joiner has cordoned the Node.
pub(crate) fn is_cordoned(node: &Node) -> bool {
    node.unschedulable && !is_held(node)
}

/// The taint is set here too. The node controller would add and remove it later, and the scheduler
/// clears a nomination that it tries in between.
pub(crate) fn hold(node: &mut Node) {
    if !std::mem::replace(&mut node.unschedulable, true) {
        node.meta.annotations.set(keys::HELD, "true");
        merge::add_missing(
            &mut node.taints,
            &[Taint::new(keys::UNSCHEDULABLE, Effect::NoSchedule)],
        );
    }
}

pub(crate) fn restriction(node: &Node) -> Taint {
    Taint::new(keys::PLANNED_PODS_ONLY, Effect::NoSchedule).with_value(&node.meta.uid)
}

pub(crate) fn restrict(node: &mut Node) {
    open(node);
    node.taints.push(restriction(node));
}

pub(crate) fn open(node: &mut Node) {
    node.taints.retain(|it| !is_candidate_taint(it) && it.key != keys::PLANNED_PODS_ONLY);
    if is_held(node) {
        node.meta.annotations.remove(keys::HELD);
        node.unschedulable = false;
        node.taints.retain(|it| it.key != keys::UNSCHEDULABLE);
    }
}
