use std::{sync::Arc, time::Duration};

use cloudprovider::{Error as CloudError, Instance};
use lifecycle_api::{Claim, Node, Stage, keys};
use serde_json::{Value, json};

use super::{
    failure::{self, TERMINATION_SUCCEEDING},
    teardown::{Action, INSTANCE_TERMINATING, Observed, Removals, decide},
};
use crate::{
    Error,
    runtime::{Deletion, Lookup, Requeue},
    testing::*,
};

/// One reconcile of the machine `a`, with the answers that its actions get.
struct Case {
    visibility_delay: Duration,
    fixture: Fixture,
    seen: Observed,
    found: Option<Instance>,
    /// What only a read from the API server shows.
    uncached: Vec<Value>,
}

impl Case {
    fn new(objects: impl IntoIterator<Item = Value>) -> Self {
        let mut fixture = Fixture::new(objects);
        fixture.settings.min_drain_time = Duration::ZERO;
        let seen = Observed::default();
        Self {
            visibility_delay: Duration::ZERO,
            fixture,
            seen,
            found: Some(instance("a")),
            uncached: Vec::new(),
        }
    }

    /// A deleted claim with `patch`, its Ready Node, and `more`.
    fn of_machine<const N: usize>(patch: Value, more: [Value; N]) -> Self {
        let claim = claim_at(Stage::Initialized, "a", with(deleted(1), patch));
        Self::new([claim, node("a", json!({}))].into_iter().chain(more))
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn gone(self) -> Self {
        Self { found: None, ..self }
    }

    /// The names of the actions, and how long the reconcile then waits.
    fn run(self) -> String {
        let Self { visibility_delay, fixture, mut seen, found, mut uncached } = self;
        let mut claim = fixture.cluster.view().claims().next().map(|it| Claim::clone(it));
        seen.nodes = fixture.cluster.view().all::<Node>().cloned().collect();
        let mut steps = Vec::new();
        loop {
            let mut cloud = cloud();
            cloud.provider.visibility_delay = visibility_delay;
            let decision = fixture.snapshot(|at| decide(at, &cloud, claim.as_ref(), &seen));
            claim = decision.wanted;
            let Some(action) = decision.action else {
                let Requeue::After(pause) = decision.requeue else { panic!("stuck: {steps:?}") };
                return format!("{} wait {pause:?}", steps.join(" ")).trim().into();
            };
            steps.push(format!("{action:?}").split(['(', ' ']).next().unwrap().to_owned());
            let is_read = |object: &mut Value| match &action {
                Action::List(kind) => object["kind"] == kind.resource_type().kind,
                Action::ReadPods => object["kind"] == "Pod",
                _ => false,
            };
            uncached.extract_if(.., is_read).for_each(|object| fixture.put(object));
            match action {
                Action::SaveDeadline(time) => {
                    let annotations = &mut claim.as_mut().unwrap().meta.annotations;
                    annotations.set(keys::TERMINATION_DEADLINE, time.to_string());
                }
                Action::GetInstance(_) => {
                    seen.lookup = Some(Lookup { began: NOW, found: found.clone() });
                }
                Action::GetIdHolder(_) => seen.id_holder = Some(found.clone()),
                Action::CheckLost(_) => seen.is_lost = Some(found.is_none()),
                Action::List(kind) => seen.listed.push(kind),
                Action::ReadPods => {
                    seen.pods = Some(fixture.cluster.view().pods_on("a").cloned().collect());
                }
                Action::DeleteNodes(changes) => {
                    seen.nodes = changes.into_iter().map(|(_, node)| Arc::new(node)).collect();
                    assert!(seen.nodes.iter().all(|node| node.has_taint(keys::DISRUPTED)));
                    seen.has_deleted_nodes = true;
                    steps.last_mut().unwrap().push_str(&format!("({})", seen.nodes.len()));
                }
                Action::DeleteInstance(_) => {
                    let answer = if found.is_some() { Deletion::UnderWay } else { Deletion::Gone };
                    seen.deletion = Some((NOW, answer));
                }
                Action::WithdrawRoom(_) => seen.has_withdrawn_room = true,
                Action::ReleaseNodes => seen.has_released_nodes = true,
                Action::RemovePods(Removals { evict, delete, .. }) => {
                    return format!("{}({}, {})", steps.join(" "), evict.len(), delete.len());
                }
                Action::BackOffLookups | Action::BackOffDeletes | Action::ReleaseClaim => {
                    return steps.join(" ");
                }
            }
        }
    }
}

#[track_caller]
fn assert_steps<const N: usize>(table: [(Case, &str); N]) {
    let (actual, expected): (Vec<_>, Vec<_>) =
        table.into_iter().map(|(case, expected)| (case.run(), expected)).unzip();
    assert_eq!(actual, expected);
}

fn attachment(node: &str) -> Value {
    let spec = json!({"nodeName": node, "source": {"persistentVolumeName": "data"}});
    json!({"kind": "VolumeAttachment", "metadata": {"name": "data"}, "spec": spec})
}

#[test]
fn the_first_pods_of_a_move_have_a_head_start_on_all_its_nodes() {
    let member = |seconds, first: Value| {
        let stored = annotated(keys::MOVE, json!({"id": "m", "first": first}));
        let chosen = json!({"reason": "Underutilized", "since": NOW});
        with(with(stored, annotated(keys::DISRUPTION, chosen)), deleted(seconds))
    };
    let zonal = |node| pod("zonal", node, json!({"metadata": {"uid": "z"}}));
    let evictions = |seconds, first, more: Vec<Value>| {
        let case = Case::of_machine(member(seconds, first), [pod("web", "a", json!({}))]);
        more.into_iter().for_each(|it| case.fixture.put(it));
        let (claim, nodes) = (case.fixture.claim("a"), vec![case.fixture.node("a")]);
        let seen = Observed { nodes, has_deleted_nodes: true, ..Observed::default() };
        match case.fixture.snapshot(|at| decide(at, &cloud(), Some(&claim), &seen).action) {
            Some(Action::RemovePods(Removals { evict, .. })) => {
                evict.iter().map(|(it, _)| it.meta.name.clone()).collect::<String>()
            }
            other => panic!("{other:?}"),
        }
    };
    let on_other = || {
        let claim = claim_at(Stage::Initialized, "b", member(0, json!(["z"])));
        vec![claim, node("b", json!({})), zonal("b")]
    };
    assert_eq!(evictions(0, json!(null), vec![]), "web");
    assert_eq!(evictions(0, json!(["z"]), vec![zonal("a")]), "zonal");
    assert_eq!(evictions(2, json!([]), vec![]), "");
    assert_eq!(evictions(3, json!([]), vec![]), "web");
    assert_eq!(evictions(40, json!([]), on_other()), "");
    assert_eq!(evictions(41, json!([]), on_other()), "web");
}

fn not_ready() -> Value {
    node("a", json!({"status": {"conditions": [condition("Ready", "Unknown", 0)]}}))
}

#[test]
fn an_instance_is_deleted_only_after_its_pods_and_volumes_have_left() {
    let (web, none) = (|| pod("web", "a", json!({})), || json!({}));
    let overdue = || json!({"spec": {"terminationGracePeriod": "1s"}});
    let protected = pod("web", "a", annotated(keys::DO_NOT_DISRUPT, "true"));
    let empty = || Case::of_machine(none(), []);
    let deleting = "DeleteNodes(1) ReadPods List DeleteInstance BackOffDeletes";
    assert_steps([
        (empty(), deleting),
        (empty().gone(), "DeleteNodes(1) ReadPods List DeleteInstance ReleaseNodes ReleaseClaim"),
        (
            empty().with(|it| it.fixture.settings.min_drain_time = Duration::from_secs(5)),
            "DeleteNodes(1) wait 1s",
        ),
        (Case::of_machine(none(), [web()]), "DeleteNodes(1) RemovePods(1, 0)"),
        (empty().with(|it| it.uncached = vec![web()]), "DeleteNodes(1) ReadPods RemovePods(1, 0)"),
        (Case::of_machine(none(), [protected.clone()]), "DeleteNodes(1) RemovePods(0, 0)"),
        (Case::of_machine(overdue(), [protected]), "SaveDeadline DeleteNodes(1) RemovePods(0, 1)"),
        (Case::of_machine(none(), [attachment("a")]), "DeleteNodes(1) ReadPods wait 1s"),
        (Case::of_machine(none(), [attachment("other")]), deleting),
        (
            empty().with(|it| it.uncached = vec![attachment("a")]),
            "DeleteNodes(1) ReadPods List wait 1s",
        ),
        (
            Case::of_machine(overdue(), [attachment("a")]),
            "SaveDeadline DeleteNodes(1) ReadPods DeleteInstance BackOffDeletes",
        ),
        (Case::of_machine(none(), [web()]).gone(), "DeleteNodes(1) RemovePods(1, 0)"),
        (
            Case::of_machine(none(), [web(), not_ready()]),
            "DeleteNodes(1) CheckLost RemovePods(1, 0)",
        ),
        (
            Case::of_machine(none(), [web(), not_ready()]).gone(),
            "DeleteNodes(1) CheckLost ReleaseNodes ReleaseClaim",
        ),
    ]);
}

#[test]
fn a_claim_is_released_only_once_the_cloud_would_show_its_instance() {
    let unlaunched = |patch| Case::new([claim("a", with(deleted(1), patch))]);
    let attempted = |seconds| unlaunched(annotated(keys::LAUNCH_ATTEMPT, ago(seconds)));
    let launched = |seconds| {
        let status = json!({"status": {"conditions": [condition("Launched", "True", seconds)]}});
        Case::new([claim_at(Stage::Launched, "a", with(deleted(1), status))])
    };
    let registered = |seconds, delay| {
        let conditions = ["Launched", "Registered"].map(|it| condition(it, "True", seconds));
        let status = json!({"status": {"conditions": conditions}});
        Case::new([claim_at(Stage::Registered, "a", with(deleted(1), status))])
            .with(|it| it.visibility_delay = Duration::from_secs(delay))
    };
    assert_steps([
        (registered(10, 0).gone(), "DeleteNodes(0) List DeleteInstance ReleaseNodes ReleaseClaim"),
        (registered(10, 10).gone(), "DeleteNodes(0) List DeleteInstance BackOffDeletes"),
        (registered(11, 10).gone(), "DeleteNodes(0) List DeleteInstance ReleaseNodes ReleaseClaim"),
        (unlaunched(json!({})).gone(), "GetInstance ReleaseNodes ReleaseClaim"),
        (attempted(9).gone(), "GetInstance BackOffLookups"),
        (attempted(10).gone(), "GetInstance ReleaseNodes ReleaseClaim"),
        (attempted(10), "GetInstance wait 0ns"),
        (
            attempted(10).with(|it| it.found.as_mut().unwrap().provider_id.clear()),
            "GetInstance DeleteInstance BackOffDeletes",
        ),
        (launched(10).gone(), "DeleteNodes(0) List DeleteInstance BackOffDeletes"),
        (launched(11).gone(), "DeleteNodes(0) List DeleteInstance ReleaseNodes ReleaseClaim"),
        (
            launched(11).with(|it| it.uncached = vec![new_node("a", json!({}))]),
            "DeleteNodes(0) List GetIdHolder wait 0ns",
        ),
    ]);
}

#[test]
fn a_new_machine_with_the_same_provider_id_is_left_alone() {
    let unregistered = || Case::of_machine(json!({}), [new_node("a", json!({}))]);
    let reused = |it: &mut Case| it.found.as_mut().unwrap().claim_uid = Some("uid-b".into());
    let finalizer = json!({"metadata": {"finalizers": [keys::FINALIZER]}});
    let unowned = || new_node("a", with(deleted(1), finalizer.clone()));
    assert_steps([
        (unregistered(), "GetIdHolder DeleteNodes(1) ReadPods List DeleteInstance BackOffDeletes"),
        (
            unregistered().with(reused),
            "GetIdHolder DeleteNodes(0) List DeleteInstance BackOffDeletes",
        ),
        (
            Case::new([unowned()]).with(reused),
            "DeleteNodes(1) ReadPods List GetInstance DeleteInstance BackOffDeletes",
        ),
    ]);
}

#[test]
fn a_throttled_provider_is_not_called_and_the_drain_goes_on() {
    let throttled = |it: &mut Case| it.seen.throttled = Some(Duration::from_secs(7));
    let web = pod("web", "a", json!({}));
    assert_steps([
        (Case::of_machine(json!({}), []).with(throttled), "DeleteNodes(1) ReadPods List wait 7s"),
        (Case::new([claim("a", deleted(1))]).with(throttled), "wait 7s"),
        (Case::of_machine(json!({}), [new_node("a", json!({}))]).with(throttled), "wait 7s"),
        (
            Case::of_machine(json!({}), [web, not_ready()]).with(throttled),
            "DeleteNodes(1) RemovePods(1, 0)",
        ),
    ]);
}

#[test]
fn a_failure_shows_on_the_claim_until_a_reconcile_succeeds() {
    let status = json!({"status": {"conditions": [condition(INSTANCE_TERMINATING, "True", 1)]}});
    let fixture = Case::of_machine(status, []).fixture;
    let (mut claim, nodes) = (Claim::clone(&fixture.claim("a")), [fixture.node("a")]);
    let conflict = kube::core::Status::failure("", "").with_code(409).boxed();
    for (error, reason, events) in [
        (Some(CloudError::other("denied").into()), Some("TerminationFailed"), 1),
        (Some(CloudError::Throttled { retry_after: None }.into()), Some("Throttled"), 1),
        (Some(Error::request("patch", kube::Error::Api(conflict))), Some("Throttled"), 0),
        (None, None, 0),
    ] {
        assert_eq!(failure::record(None, &nodes, error.as_ref(), NOW).len(), events);
        assert_eq!(failure::record(Some(&mut claim), &nodes, error.as_ref(), NOW).len(), events);
        let shown = claim.status.conditions.get(TERMINATION_SUCCEEDING);
        assert_eq!(shown.and_then(|it| it.reason.as_deref()), reason);
        assert!(claim.status.conditions.is_true(INSTANCE_TERMINATING));
    }
}

#[test]
fn an_open_claim_is_kept_for_provisioning_for_three_minutes_but_its_machine_is_not() {
    let open = |seconds| {
        Case::of_machine(with(deleted(seconds), annotated(keys::PLANNED_PODS, "web")), []).gone()
    };
    assert_steps([
        (open(1), "DeleteNodes(1) ReadPods List DeleteInstance ReleaseNodes wait 179s"),
        (open(180), "DeleteNodes(1) ReadPods List DeleteInstance ReleaseNodes ReleaseClaim"),
    ]);
}
