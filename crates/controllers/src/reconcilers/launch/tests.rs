use std::time::Duration;

use cloudprovider::{CreateRequest, Error as CloudError, Instance, InstanceState};
use lifecycle_api::{Catalogue, Claim, Stage, keys};
use lifecycle_core::names;
use serde_json::{Value, json};

use super::decide::{Action, Observed, decide};
use crate::{
    Error,
    rules::launch::{LaunchAttempt, tried_offering},
    runtime::{CloudInfo, Lookup},
    testing::*,
};

/// One reconcile of the claim `a`, with the answers that its actions get.
struct Case {
    fixture: Fixture,
    cloud: CloudInfo,
    catalogue: Catalogue,
    found: Option<Instance>,
    has_slot: bool,
    get_error: Option<CloudError>,
    create_error: Option<CloudError>,
}

struct Outcome {
    actions: String,
    claim: Claim,
    /// With the claim as it was stored before the call.
    request: Option<CreateRequest>,
}

impl Case {
    fn new(patch: Value) -> Self {
        Self {
            fixture: Fixture::new([claim("a", patch)]),
            cloud: cloud(),
            catalogue: catalogue(),
            found: None,
            has_slot: true,
            get_error: None,
            create_error: None,
        }
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn run(mut self) -> Outcome {
        let mut claim = Claim::clone(&self.fixture.claim("a"));
        let launch = self.cloud.launch_context_of(&self.fixture.cluster.view(), &claim);
        let mut seen = Observed { launch, ..Observed::default() };
        let (mut actions, mut request) = (Vec::new(), None);
        loop {
            let decision = self.fixture.snapshot(|at| decide(at, &self.cloud, &claim, &seen));
            claim = decision.wanted;
            let Some(action) = decision.action else { break };
            actions.push(match &action {
                Action::Create(request) => format!("Create({})", request.offering),
                other => format!("{other:?}"),
            });
            match action {
                Action::GetInstance => {
                    seen.failure = self.get_error.take().map(Error::Provider);
                    seen.lookup = Some(Lookup { began: NOW, found: self.found.clone() });
                }
                Action::GetCatalogue => seen.catalogue = Some(self.catalogue.clone()),
                Action::ReadNodes => seen.has_read_nodes = true,
                Action::AwaitSlot => seen.has_slot = Some(self.has_slot),
                Action::Create(asked) => {
                    let error = self.create_error.take().map(Error::Provider);
                    let reply = error.map_or_else(|| Ok(asked.instance("fake://a")), Err);
                    request = Some(CreateRequest::clone(&asked));
                    seen.created = Some((asked, reply));
                }
                _ => break,
            }
        }
        actions.retain(|action| action != "GetCatalogue");
        Outcome { actions: actions.join(" "), claim, request }
    }
}

const CHEAPEST: &str = "Create(spot small in zone-a)";

fn offering(instance_type: &str, zone: &str, capacity_type: &str) -> Value {
    json!({"instanceType": instance_type, "zone": zone, "capacityType": capacity_type})
}

fn attempted(seconds: u64) -> Value {
    annotated(keys::LAUNCH_ATTEMPT, ago(seconds))
}

/// Of another offering than the cheapest.
fn creating() -> Option<Instance> {
    let mut it = instance("a");
    (it.provider_id, it.state) = (String::new(), InstanceState::Creating);
    (it.instance_type, it.zone) = ("large".into(), "zone-b".into());
    Some(it)
}

fn sell_out(case: &mut Case) {
    case.catalogue =
        case.catalogue.map_types(|it| it.offerings.iter_mut().for_each(|it| it.available = false));
}

fn break_class(case: &mut Case) {
    case.cloud.provider.has_class_objects = true;
    let status = json!({"conditions": [condition("Ready", "False", 0)]});
    case.fixture
        .put(json!({"kind": "FakeNodeClass", "metadata": {"name": "default"}, "status": status}));
}

fn throttled(seconds: Option<u64>) -> Option<CloudError> {
    Some(CloudError::Throttled { retry_after: seconds.map(Duration::from_secs) })
}

#[track_caller]
fn assert_actions<const N: usize>(table: [(Case, &str); N]) {
    let (actual, expected): (Vec<_>, Vec<_>) =
        table.into_iter().map(|(case, expected)| (case.run().actions, expected)).unzip();
    assert_eq!(actual, expected);
}

#[test]
fn a_new_claim_gets_the_cheapest_offering_that_has_not_failed() {
    let spot_small = |zone| offering("small", zone, "spot");
    let avoiding = |ids: Value| annotated(keys::AVOID_OFFERINGS, ids);
    let all: Value = catalogue().choices().map(|choice| json!(choice.id())).collect();
    let cpus = |cpus| json!({"spec": {"resources": {"requests": {"cpu": cpus}}}});
    assert_actions([
        (Case::new(json!({})), &format!("{CHEAPEST} SaveLaunch")),
        (Case::new(cpus(3)), "Create(spot large in zone-a) SaveLaunch"),
        (Case::new(cpus(17)), "BackOff"),
        (
            Case::new(annotated(keys::UNAVAILABLE, json!([spot_small("zone-a")]))),
            "Create(spot small in zone-b) SaveLaunch",
        ),
        (
            Case::new(avoiding(json!([spot_small("zone-a"), spot_small("zone-b")]))),
            "Create(on-demand small in zone-a) SaveLaunch",
        ),
        (
            Case::new(avoiding(json!([spot_small("")]))),
            "Create(on-demand small in zone-a) SaveLaunch",
        ),
        (Case::new(avoiding(all.clone())), &format!("{CHEAPEST} SaveLaunch")),
        (Case::new(avoiding("no array".into())), &format!("{CHEAPEST} SaveLaunch")),
        (Case::new(annotated(keys::UNAVAILABLE, all)), r#"DeleteClaim("insufficient_capacity")"#),
        (Case::new(json!({})).with(sell_out), r#"DeleteClaim("insufficient_capacity")"#),
        (Case::new(json!({})).with(break_class), r#"DeleteClaim("nodeclass_not_ready")"#),
        (Case::new(json!({})).with(|it| it.cloud.provider.has_class_objects = true), "BackOff"),
    ]);
}

#[test]
fn an_attempt_of_unknown_outcome_is_looked_up_before_it_is_repeated() {
    let not_idempotent = |it: &mut Case| it.cloud.provider.idempotent = false;
    let in_state =
        |state| Case::new(attempted(1)).with(|it| it.found.insert(instance("a")).state = state);
    let tried = annotated(keys::OFFERING, offering("large", "zone-b", "spot"));
    assert_actions([
        (in_state(InstanceState::Running), "GetInstance SaveLaunch"),
        (in_state(InstanceState::Terminating), r#"GetInstance DeleteClaim("garbage_collected")"#),
        (Case::new(attempted(1)), &format!("GetInstance {CHEAPEST} SaveLaunch")),
        (
            Case::new(with(attempted(1), tried)),
            "GetInstance Create(spot large in zone-b) SaveLaunch",
        ),
        (Case::new(attempted(129)).with(not_idempotent), "GetInstance RetryAfter(5.1s)"),
        (
            Case::new(attempted(130)).with(not_idempotent),
            &format!("GetInstance {CHEAPEST} SaveLaunch"),
        ),
        (
            Case::new(attempted(1)).with(|it| it.get_error = Some(CloudError::other("down"))),
            "GetInstance BackOff",
        ),
        (
            Case::new(attempted(1)).with(|it| it.get_error = throttled(Some(7))),
            "GetInstance RetryAfter(7s)",
        ),
    ]);
}

#[test]
fn an_instance_that_is_being_created_is_resumed_as_it_is() {
    let resumed = || Case::new(attempted(1)).with(|it| it.found = creating());
    let refused = |error| resumed().with(|it| it.create_error = Some(error));
    let [done, failed] = ["SaveLaunch", "BackOff"]
        .map(|end| format!("GetInstance Create(spot large in zone-b) {end}"));
    assert_actions([
        (resumed(), &done),
        (resumed().with(sell_out), &done),
        (resumed().with(break_class), &done),
        (resumed().with(|it| it.catalogue = Catalogue::default()), &done),
        (refused(CloudError::InsufficientCapacity("no".into())), &failed),
        (refused(CloudError::ClassNotReady("no".into())), &failed),
    ]);
    let labels = resumed().with(sell_out).run().request.unwrap().register_labels;
    assert_eq!(
        [names::ARCH, names::ZONE].map(|it| labels.get(it)),
        [Some("amd64"), Some("zone-b")]
    );
}

#[test]
fn a_recorded_instance_is_given_up_only_after_the_grace_and_without_a_ready_node() {
    let recorded = |uid: &str, patch| {
        let annotations =
            json!({keys::PROVIDER_ID: "fake://a", keys::LAUNCHED_FOR: format!("a/{uid}")});
        Case::new(with(json!({"metadata": {"annotations": annotations}}), patch))
    };
    let deleted = r#"GetInstance ReadNodes DeleteClaim("garbage_collected")"#;
    assert_actions([
        (
            recorded("uid-a", json!({})).with(|it| it.found = Some(instance("a"))),
            "GetInstance SaveLaunch",
        ),
        (recorded("uid-a", json!({})), "GetInstance BackOff"),
        (recorded("uid-a", attempted(9)), "GetInstance BackOff"),
        (recorded("uid-a", attempted(10)), deleted),
        (recorded("restored", json!({})), deleted),
        (
            recorded("uid-a", attempted(10)).with(|it| it.fixture.put(new_node("a", json!({})))),
            "GetInstance ReadNodes BackOff",
        ),
        (Case::new(json!({"status": {"providerID": "fake://a"}})), ""),
    ]);
}

#[test]
fn an_attempt_stays_recorded_only_while_its_outcome_is_unknown() {
    let failing = |patch, error| Case::new(patch).with(|it| it.create_error = error);
    let slot = |has_slot| {
        let limit = |it: &mut Case| it.cloud.provider.max_concurrent_calls = Some(1);
        Case::new(json!({})).with(limit).with(|it| it.has_slot = has_slot)
    };
    let sold_out = Some(CloudError::InsufficientCapacity("no".into()));
    for (case, actions, reason, attempt) in [
        (failing(json!({}), Some(CloudError::other("down"))), "@ BackOff", "LaunchFailed", Some(0)),
        (failing(json!({}), throttled(Some(7))), "@ RetryAfter(7s)", "Throttled", None),
        (failing(json!({}), throttled(None)), "@ BackOff", "Throttled", None),
        (failing(attempted(5), throttled(None)), "GetInstance @ BackOff", "Throttled", Some(5)),
        (failing(json!({}), sold_out), "@", "", None),
        (
            failing(json!({}), Some(CloudError::Refused("no".into()))),
            "@ BackOff",
            "LaunchFailed",
            None,
        ),
        (slot(false), "AwaitSlot RetryAfter(2s)", "Throttled", None),
    ] {
        let Outcome { actions: actual, claim, .. } = case.run();
        assert_eq!(actual, actions.replace('@', CHEAPEST));
        let stated = claim.stage(Stage::Launched).and_then(|it| it.reason.as_deref());
        assert_eq!(stated.unwrap_or_default(), reason, "{actions}");
        let began = attempt.map(|seconds| LaunchAttempt::CreateBegan(ago(seconds)));
        assert_eq!(LaunchAttempt::of(&claim), began, "{actions}");
        assert_eq!(tried_offering(&claim).is_some(), attempt.is_some(), "{actions}");
    }
    assert_eq!(slot(true).run().actions, format!("AwaitSlot {CHEAPEST} SaveLaunch"));
}

#[test]
fn the_offering_and_the_cluster_id_are_stored_with_the_attempt() {
    let earlier = annotated(keys::CLUSTER_ID, "earlier");
    for (patch, expected) in
        [(json!({}), "test"), (earlier.clone(), "test"), (with(earlier, attempted(1)), "earlier")]
    {
        let Outcome { claim, request, .. } = Case::new(patch).run();
        let request = request.unwrap();
        assert_eq!(request.template.cluster_id, expected);
        for stored in [&request.claim, &claim] {
            assert_eq!(stored.meta.annotations.get(keys::CLUSTER_ID), Some(expected));
            assert_eq!(tried_offering(stored).as_ref(), Some(&request.offering));
        }
    }
    let adopted = Case::new(attempted(1)).with(|it| it.found = Some(instance("a"))).run().claim;
    assert_eq!(adopted.meta.annotations.get(keys::CLUSTER_ID), Some("test"));
}

#[test]
fn a_spot_quota_costs_one_refusal_if_it_is_stated_and_a_few_if_not() {
    let small = catalogue().get("small").unwrap().clone();
    let named = |index| {
        let mut it = small.clone();
        it.name = format!("t{index:02}");
        it
    };
    let listed = Catalogue::new((0..90).map(named).collect::<Vec<_>>());
    for (scope, expected) in
        [(Some(cloudprovider::ShortageScope::CapacityType), 1..=1), (None, 3..=6)]
    {
        let (mut claim, mut refusals) = (Claim::clone(&Case::new(json!({})).fixture.claim("a")), 0);
        loop {
            let case = Case::new(json!({})).with(|it| {
                it.fixture.put_claim(claim);
                it.catalogue = listed.clone();
                let stated = scope.map(|scope| CloudError::Shortage(scope, "quota".into()));
                it.create_error = stated.or(Some(CloudError::InsufficientCapacity("quota".into())));
            });
            let outcome = case.run();
            if outcome.request.unwrap().offering.capacity_type != "spot" {
                break;
            }
            (claim, refusals) = (outcome.claim, refusals + 1);
        }
        assert!(expected.contains(&refusals), "{scope:?}: {refusals}");
    }
}

fn with_alternatives(patch: Value) -> Case {
    Case::new(patch).with(|it| it.cloud.provider.max_types_per_create = 60)
}

fn change_large(case: &mut Case, change: fn(&mut lifecycle_api::InstanceType)) {
    case.catalogue = case.catalogue.map_types(|it| {
        if it.name == "large" {
            change(it);
        }
    });
}

#[test]
fn alternatives_keep_to_the_capacity_type_the_limits_the_stock_and_the_ceiling() {
    let (all, small) = ("small/zone-b large/zone-a large/zone-b", "small/zone-b");
    let with_cheap_on_demand = with_alternatives(json!({}));
    let with_alternatives = |patch| {
        with_alternatives(patch).with(|case| {
            case.catalogue = case.catalogue.map_types(|it| {
                let on_demand =
                    it.offerings.iter_mut().filter(|it| it.capacity_type == "on-demand");
                on_demand.for_each(|it| it.price *= 100.0);
            });
        })
    };
    let plain = || with_alternatives(json!({}));
    let limited = |cpus: u32, others: Vec<Value>| {
        plain().with(|it| {
            it.fixture.put(pool("default", json!({"spec": {"limits": {"cpu": cpus}}})));
            others.into_iter().for_each(|other| it.fixture.put(other));
        })
    };
    let launched = || vec![claim_at(Stage::Launched, "b", json!({}))];
    let in_b = json!([offering("*", "zone-b", "spot")]);
    let table = [
        (Case::new(json!({})), ""),
        (plain(), all),
        (with_cheap_on_demand, small),
        (plain().with(|it| it.cloud.provider.max_types_per_create = 1), small),
        (with_alternatives(annotated(keys::PRICE_CEILING, 0.3)), small),
        (with_alternatives(annotated(keys::UNAVAILABLE, &in_b)), "large/zone-a"),
        (with_alternatives(annotated(keys::AVOID_OFFERINGS, &in_b)), "large/zone-a"),
        (limited(1, vec![]), small),
        (limited(17, launched()), small),
        (limited(18, launched()), all),
        (limited(31, vec![claim("b", json!({}))]), small),
        (limited(32, vec![claim("b", json!({}))]), all),
        (
            plain().with(|it| change_large(it, |it| it.offerings[1].remaining = Some(0))),
            "small/zone-b large/zone-b",
        ),
        (plain().with(|it| change_large(it, |it| it.taints.push(keys::disrupted_taint()))), small),
        (
            plain().with(|it| {
                change_large(it, |it| it.capacity.set("nvidia.com/gpu", it.capacity.amount("cpu")))
            }),
            small,
        ),
    ];
    for (row, (case, expected)) in table.into_iter().enumerate() {
        let request = case.run().request.unwrap();
        assert!(request.offerings().all(|it| it.capacity_type == "spot"));
        let others = request.offerings().skip(1);
        let others: Vec<_> = others.map(|it| format!("{}/{}", it.instance_type, it.zone)).collect();
        assert_eq!(others.join(" "), expected, "row {row}");
        let has = |key| request.register_labels.contains(key);
        assert_eq!(
            [names::ARCH, names::INSTANCE_TYPE, names::ZONE].map(has),
            [true, !expected.contains("large"), !expected.contains("zone-b")],
            "row {row}"
        );
    }
}

#[test]
fn a_shortage_rules_out_what_it_names_and_at_least_one_offering_of_the_request() {
    let spot = |name, zone| lifecycle_api::OfferingId::new(name, zone, "spot");
    let named = |ids| CloudError::SoldOut(ids, "none".into());
    for (error, next) in [
        (CloudError::InsufficientCapacity("none".into()), "on-demand small in zone-a"),
        (named(vec![spot("*", "zone-a")]), "spot small in zone-b"),
        (named(vec![spot("*", "zone-a"), spot("small", "zone-b")]), "on-demand small in zone-a"),
        // Without alternatives, so many types would put all spot capacity under suspicion.
        (
            named(vec![spot("small", "zone-a"), spot("large", "zone-b"), spot("huge", "zone-b")]),
            "spot small in zone-b",
        ),
        (named(vec![spot("small", "zone-b")]), "spot small in zone-a"),
        (named(vec![spot("unknown", "zone-a")]), "spot small in zone-b"),
        (named(vec![]), "spot small in zone-b"),
    ] {
        let failed = with_alternatives(json!({})).with(|it| it.create_error = Some(error)).run();
        let again = with_alternatives(json!({})).with(|it| it.fixture.put_claim(failed.claim));
        assert_eq!(again.run().request.unwrap().offering.to_string(), next);
    }
}

#[test]
fn a_claim_takes_the_labels_of_the_reservation_that_its_instance_runs_in() {
    let outcome = Case::new(attempted(1)).with(|case| {
        change_large(case, |it| {
            for id in ["first", "second"] {
                let mut reserved = lifecycle_api::Offering::new("zone-a", "reserved", 0.0);
                reserved.labels.set("example.com/reservation", id);
                reserved.reservation_id = Some(id.into());
                it.offerings.push(reserved);
            }
        });
        let it = case.found.insert(instance("a"));
        (it.instance_type, it.capacity_type) = ("large".into(), "reserved".into());
        it.reservation_id = Some("second".into());
    });
    let claim = outcome.run().claim;
    assert_eq!(claim.meta.labels.get("example.com/reservation"), Some("second"));
    assert_eq!(claim.offering().unwrap().to_string(), "reserved large in zone-a from second");
}
