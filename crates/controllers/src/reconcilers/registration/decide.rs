//! Decides how a Node and its claim change at registration.

use std::sync::Arc;

use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, Node, Stage, keys};
use lifecycle_core::{Condition, ConditionStatus, merge, text};

use super::initialization;
use crate::{
    rules::{
        launch::{label_node, tried_offering},
        planned_pods::outcome_pending,
        steering,
    },
    runtime::{Decision, Event, Snapshot},
};

pub(super) const HOOK_PENDING: &str = "RegistrationHookPending";

/// The state of the registration hooks in this reconcile.
pub(super) enum Hooks {
    NotRun,
    BackingOff,
    /// The names of the hooks that are not done.
    Pending(Vec<String>),
    Done,
}

pub(super) enum Action {
    RunHooks(Arc<Node>),
    UpdateNode(Box<NodePatch>),
}

/// A change of the Node. The claim and the warning apply only once the Node shows the change.
pub(super) struct NodePatch {
    pub(super) stored: Arc<Node>,
    pub(super) node: Node,
    pub(super) claim: Claim,
    pub(super) warning: Option<Event>,
}

/// Registers and initializes with one patch of the Node.
pub(super) fn decide(at: Snapshot<'_>, claim: &Claim, hooks: &Hooks) -> Decision<Action, Claim> {
    Decision::<_, Claim>::new(claim.clone(), |decision| {
        let nodes: Vec<_> = at.view.nodes_of(claim).cloned().collect();
        let stored = only_node(&mut decision.wanted, &nodes, at.now)?.clone();
        if stored.meta.unreadable.is_some() {
            return None;
        }
        let is_new = !claim.has_reached(Stage::Registered);
        match hooks {
            Hooks::NotRun if is_new => return Some(Action::RunHooks(stored)),
            Hooks::Pending(names) => {
                let names = text::one_line(&names.join(", "), 300);
                decision.wanted.mark_waiting(Stage::Registered, HOOK_PENDING, &names, at.now);
            }
            _ => {}
        }
        let (mut claim, mut node) = (decision.wanted.clone(), Node::clone(&stored));
        if is_new && !matches!(hooks, Hooks::Done) {
            join(&claim, &mut node);
        } else {
            register(&mut claim, &mut node, at.now);
            initialization::initialize(&mut claim, &mut node, at.now);
            let since = claim.reached_at(Stage::Registered).unwrap_or(at.now);
            if is_new && outcome_pending(&claim) && !stored.meta.labels.is_true(keys::REGISTERED) {
                steering::hold(&mut node);
            }
            if (steering::is_held(&node) || steering::is_restricted(&node))
                && decision.has_passed(since, steering::LONGEST_HOLD, at.now)
            {
                steering::open(&mut node);
            }
        }
        let was_schedulable =
            !stored.has_taint(keys::UNREGISTERED) && !stored.meta.labels.is_true(keys::REGISTERED);
        let warning = (is_new && was_schedulable && claim.version == ApiVersion::V1).then(|| {
            let taint = keys::UNREGISTERED;
            let message =
                format!("the Node booted without the taint {taint}, so pods may have come early");
            Event::warning(&claim, "UnregisteredTaintMissing", message)
        });
        Some(Action::UpdateNode(Box::new(NodePatch { stored, node, claim, warning })))
    })
}

/// Leaves the claim to a process that has the `missing` hooks. Its condition says so, unless that
/// process has already named those that are pending.
pub(super) fn without_hooks(
    at: Snapshot<'_>,
    claim: &Claim,
    missing: &[String],
) -> Decision<(), Claim> {
    Decision::<_, Claim>::new(claim.clone(), |decision| {
        let is_told = |it: &Condition| it.is_true() || it.reason.as_deref() == Some(HOOK_PENDING);
        let has_node = at.view.nodes_of(claim).any(|it| !it.meta.is_deleting());
        if has_node && claim.stage(Stage::Registered).is_none_or(|it| !is_told(it)) {
            let names = text::one_line(&missing.join(", "), 300);
            let message = format!("{names}, which only a process that has them can run");
            decision.wanted.mark_waiting(Stage::Registered, HOOK_PENDING, &message, at.now);
        }
        None
    })
}

/// The claim's one Node. If there is none to work on, the claim's conditions say why.
pub(super) fn only_node<'a>(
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

/// Whether the kubelet registered with the taints that launch passed to the provider. A v1alpha5
/// claim has no taint that shows it, so a label that only launch passes stands in.
fn booted_with_taints(claim: &Claim, node: &Node) -> bool {
    let has_label = node.meta.labels.contains(keys::CAPACITY_TYPE);
    tried_offering(claim).is_some()
        && claim.version.pick(node.has_taint(keys::UNREGISTERED), has_label)
        && claim.spec.taints.iter().all(|taint| merge::contains(&node.taints, taint))
}

/// A startup taint goes to a Node only once, because a second copy would undo its agent's removal.
fn copy_taints(claim: &Claim, node: &mut Node) {
    let has_label = |key| node.meta.labels.is_true(key);
    if claim.link().is_some() || has_label(keys::REGISTERED) || has_label(keys::DO_NOT_SYNC_TAINTS)
    {
        return;
    }
    let had_startup_taints = claim.has_reached(Stage::Registered)
        || node.owning_claim().is_some_and(|(_, uid)| uid == claim.meta.uid)
        || booted_with_taints(claim, node);
    merge::add_missing(&mut node.taints, &claim.spec.taints);
    if !had_startup_taints {
        merge::add_missing(&mut node.taints, &claim.spec.startup_taints);
    }
}

/// Makes the claim the Node's owner, and gives the Node the claim's taints, labels and annotations.
fn join(claim: &Claim, node: &mut Node) {
    copy_taints(claim, node);
    node.meta.add_finalizer(keys::FINALIZER);
    // Provisioners owned their Nodes directly before there were Machines.
    let old = ApiVersion::V1Alpha5;
    node.meta
        .owners
        .retain(|it| it.kind != old.pool_kind() || it.api_version != old.group_version());
    node.meta.set_owner(claim.as_owner());
    // A linked Node already runs pods, so its labels and annotations stay as they are.
    if claim.link().is_some() {
        return;
    }
    label_node(&mut node.meta.labels, claim);
    let is_shared = |key: &str| !key.starts_with(keys::OWN_PREFIX) || key == keys::LAUNCHED_FOR;
    node.meta
        .annotations
        .overlay(&claim.meta.annotations.iter().filter(|(key, _)| is_shared(key)).collect());
}

pub(super) fn register(claim: &mut Claim, node: &mut Node, now: Timestamp) {
    let is_new = !claim.has_reached(Stage::Registered);
    let has_label = node.meta.labels.is_true(keys::REGISTERED);
    let owner = node.owning_claim().map(|(_, uid)| uid);
    // A restored claim has a new UID, and a kubelet that registers again makes a bare Node.
    let is_orphaned = owner.map_or(!has_label, |uid| uid != claim.meta.uid);
    if is_new || is_orphaned {
        join(claim, node);
        node.taints.retain(|taint| taint.key != keys::UNREGISTERED);
    }
    node.meta.labels.set(keys::REGISTERED, "true");
    if is_new {
        claim.mark_reached(Stage::Registered, now);
    }
    claim.status.node_name.clone_from(&node.meta.name);
}
