//! The next step of the claim `old`, which has the pod `web` and has been chosen for drift.

use std::sync::Arc;

use lifecycle_api::Claim;

use super::{
    super::{
        command::Command,
        conditions, fit, pools,
        step::{self, Action, Fresh, Observed},
    },
    *,
};
use crate::rules::{
    pause::{Failure, Pause},
    pool_conditions::REPLACEMENTS_SUCCEEDING,
};

/// What the provider says about a claim.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Provider {
    Agrees,
    FailsFor(&'static str),
    Drifts(&'static str),
    NoLongerDrifts,
}

use Provider::*;

fn answers(claim: &Claim, provider: Provider) -> conditions::Observed {
    let (name, mut seen) = (&*claim.meta.name, conditions::Observed::default());
    if matches!(provider, FailsFor(it) if it == name) {
        seen.call_backoff = Some(std::time::Duration::from_secs(1));
    } else {
        let is_drifted = matches!(provider, Drifts(it) if it == name)
            || name == "old" && provider != NoLongerDrifts;
        seen.answers.drift = Some((NOW, is_drifted.then(|| "ImageDrifted".into())));
    }
    seen
}

fn check(fixture: &Fixture, claim: &Claim, provider: Provider) -> conditions::ClaimState {
    let seen = answers(claim, provider);
    let decision = fixture.snapshot(|at| conditions::decide(at, &cloud(), claim, &seen));
    assert!(decision.action.is_none());
    decision.wanted
}

fn outcome(objects: Vec<Value>, provider: Provider, seen: Observed) -> String {
    outcome_with_edits(objects, provider, seen, vec![])
}

/// Performs every read that the decision asks for, and describes how it ends. The cache gets
/// `edits` while the Node is read afresh.
fn outcome_with_edits(
    objects: Vec<Value>,
    provider: Provider,
    mut seen: Observed,
    mut edits: Vec<Value>,
) -> String {
    let fixture =
        Fixture::new([pool("default", none()), node("old", none()), pod("web", "old", none())]);
    objects.into_iter().for_each(|it| fixture.put(it));
    let claim = fixture.claim("old");
    loop {
        let Some(command) = fixture.snapshot(|at| Command::of(at, &fixture.claim("old"))) else {
            return "restore".into();
        };
        match fixture.snapshot(|at| step::decide(at, &cloud(), &command, &seen).action) {
            None => return "wait".into(),
            Some(Action::Taint) => seen.has_tainted = true,
            Some(Action::ReadFresh) => {
                assert!(seen.has_tainted);
                edits.drain(..).for_each(|it| fixture.put(it));
                let pods = fixture.cluster.view().pods_on("old").cloned().collect();
                seen.fresh.insert(claim.key(), Fresh { node: fixture.node("old"), pods });
            }
            Some(Action::Check(it)) if it.key() == claim.key() => seen.own = answers(&it, provider),
            Some(Action::Check(new)) => {
                drop(seen.checked.insert(new.key(), check(&fixture, &new, provider)))
            }
            Some(Action::Simulate) => {
                seen.fit = Some(Arc::new(fixture.snapshot(fit::simulation).solve().into()))
            }
            Some(Action::Delete) => {
                assert!(
                    command.reason == claim.disruption().unwrap().reason && !seen.fresh.is_empty()
                );
                return if seen.has_recorded { "deleted first" } else { "delete" }.into();
            }
            Some(Action::Undo(undo)) => {
                let discard: Vec<_> = undo.discard.iter().map(|it| &it.meta.name).collect();
                return format!("{:?} {discard:?} {}", undo.scope, undo.why);
            }
            Some(Action::AskAgain(mut requests)) => {
                let (_, again) = requests.remove(0);
                assert_eq!((again.since, again.planned), (claim.disruption().unwrap().since, None));
                return format!("ask again {:?}", again.retries);
            }
            Some(Action::RecordDeletion) => seen.has_recorded = true,
            Some(Action::ListClaims | Action::ReadPrices | Action::RecordMove) => {
                panic!("not a move")
            }
        }
    }
}

#[track_caller]
pub(super) fn assert_outcomes<const N: usize>(table: [(Vec<Value>, Provider, &str); N]) {
    let wrong = table.into_iter().enumerate().filter_map(|(row, (objects, provider, expected))| {
        let found = outcome(objects, provider, Observed::default());
        let is_right = expected.split('*').all(|part| found.contains(part));
        (!is_right).then(|| format!("row {row}: {found:?} is not {expected:?}"))
    });
    assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
}

pub(super) fn old(seconds: u64, answer: Value) -> Value {
    claim_at(Stage::Initialized, "old", chosen(seconds, answer))
}

/// `old`, after provisioning was asked again so many times.
fn retried(seconds: u64, answer: Value, retries: u8) -> Value {
    let stored =
        json!({"reason": "Drifted", "since": ago(seconds), "answer": answer, "retries": retries});
    claim_at(Stage::Initialized, "old", annotated(keys::DISRUPTION, stored))
}

fn names_new() -> Value {
    json!({"nodeClaims": ["new"]})
}

fn starting(seconds: u64, stage: Stage, patch: Value) -> Vec<Value> {
    vec![old(seconds, names_new()), claim_at(stage, "new", patch)]
}

/// `old` was chosen `seconds` ago, and its replacement `new` is initialized.
pub(super) fn replaced(seconds: u64, claim: Value, node: Value) -> Vec<Value> {
    let requests = json!({"spec": {"resources": {"requests": {"cpu": "1"}}}});
    let [claim, node] = machine("new", with(with(created(20), requests), claim), node);
    vec![old(seconds, names_new()), claim, node]
}

pub(super) fn and(objects: Vec<Value>, more: impl IntoIterator<Item = Value>) -> Vec<Value> {
    objects.into_iter().chain(more).collect()
}

#[test]
fn a_replacement_waits_for_its_answer_and_its_claims_until_their_timeouts() {
    let failed = |cause| with(deleted(1), annotated(keys::FAILURE, cause));
    let protected = pod("job", "old", annotated(keys::DO_NOT_DISRUPT, true));
    let good = || replaced(30, none(), none());
    assert_outcomes([
        (vec![claim_at(Stage::Initialized, "old", none())], Agrees, "restore"),
        // Two minutes, and the longest batch.
        (vec![old(129, json!(null))], Agrees, "wait"),
        (vec![old(130, json!(null))], Agrees, "Pool(ProvisioningNotAnswering)"),
        (vec![old(1, json!({"blocked": "full"}))], Agrees, "Claim [] *blocked: full"),
        (and(vec![old(1, json!({}))], machine("spare", created(60), none())), Agrees, "delete"),
        (vec![old(1, json!({}))], Agrees, "ask again Some(1)"),
        (vec![retried(1, json!({}), 2)], Agrees, "ask again Some(3)"),
        (vec![retried(1, json!({}), 3)], Agrees, "Claim [] other pods have taken the room"),
        (vec![retried(599, json!(null), 1)], Agrees, "wait"),
        (vec![retried(600, json!(null), 1)], Agrees, "Pool(ReplacementTimedOut)"),
        (starting(599, Stage::Launched, none()), Agrees, "wait"),
        (
            starting(600, Stage::Launched, none()),
            Agrees,
            "Pool(ReplacementTimedOut) [] *fake://new",
        ),
        (starting(600, Stage::Registered, none()), Agrees, "TimedOut*is not initialized"),
        (
            starting(1, Stage::Launched, failed("late")),
            Agrees,
            "ReplacementFailed*(late)*fake://new",
        ),
        (starting(1, Stage::Launched, failed("expired")), Agrees, "Pool(ReplacementExpired)"),
        (vec![old(1, names_new())], Agrees, "Pool(ReplacementFailed) [] *is gone"),
        (good(), Agrees, "delete"),
        (replaced(9000, none(), none()), Agrees, "delete"),
        (replaced(30, none(), not_ready(1)), Agrees, "wait"),
        (good(), NoLongerDrifts, "Nothing [] it no longer counts as Drifted"),
        (and(good(), [protected]), Agrees, "Nothing [] pod default/job"),
    ]);
}

#[test]
fn a_reason_that_ends_during_the_last_checks_keeps_the_node() {
    let old = |reason, patch| {
        let stored = json!({"reason": reason, "since": ago(30), "answer": {}});
        claim_at(Stage::Initialized, "old", with(annotated(keys::DISRUPTION, stored), patch))
    };
    let usual = || pool("default", none());
    let emptying = pool("default", json!({"spec": {"disruption": {"consolidateAfter": "1s"}}}));
    let requirements = json!([{"key": "team", "operator": "Exists"}]);
    let strict =
        pool("default", json!({"spec": {"template": {"spec": {"requirements": requirements}}}}));
    let graceful = pool("default", annotated(keys::EXPIRY, "graceful"));
    let life = |life| with(created(60), json!({"spec": {"expireAfter": life}}));
    let finished = pod("web", "old", json!({"status": {"phase": "Succeeded"}}));
    for (reason, patch, pool, edit) in [
        ("Interrupted", notice(30, 600), usual(), old("Interrupted", none())),
        ("Empty", annotated(keys::EMPTY_SINCE, ago(60)), emptying, usual()),
        ("Drifted", none(), strict, usual()),
        ("Expired", life("50s"), graceful, old("Expired", life("Never"))),
    ] {
        let objects = vec![old(reason, patch), pool, finished.clone()];
        let after =
            |edits| outcome_with_edits(objects.clone(), NoLongerDrifts, Observed::default(), edits);
        assert_eq!(after(vec![]), "delete", "{reason}");
        assert_eq!(after(vec![edit]), format!("Nothing [] it no longer counts as {reason}"));
    }
}

#[test]
fn an_error_finishes_nothing_and_undoes_nothing_until_the_timeout() {
    let good = |seconds| replaced(seconds, none(), none());
    assert_outcomes([
        (starting(30, Stage::Launched, none()), FailsFor("old"), "wait"),
        (good(599), FailsFor("old"), "wait"),
        (good(600), FailsFor("old"), "Pool(ReplacementTimedOut) [] *still drifted"),
        (good(599), FailsFor("new"), "wait"),
        (good(600), FailsFor("new"), "Pool(ReplacementTimedOut) [] *checked for drift"),
    ]);
    let panicked = || Observed { error: Some("the solver panicked".into()), ..Default::default() };
    assert_eq!(outcome(good(599), Agrees, panicked()), "wait");
    assert!(outcome(good(600), Agrees, panicked()).ends_with("after 600s, the solver panicked"));
}

#[test]
fn a_replacement_that_would_itself_be_replaced_is_deleted_and_stops_the_roll() {
    let good = || replaced(30, none(), none());
    let brief = || replaced(30, json!({"spec": {"expireAfter": "20s"}}), none());
    let graceful = pool("default", annotated(keys::EXPIRY, "graceful"));
    let edited = pool("default", json!({"metadata": {"generation": 2}}));
    let other_hash =
        json!({"metadata": {"annotations": {keys::HASH: "1", keys::HASH_VERSION: "v3"}}});
    let relying = claim_at(Stage::Initialized, "other", with(chosen(30, names_new()), deleted(1)));
    assert_outcomes([
        (good(), Drifts("new"), r#"Pool(ReplacementDrifted) ["new"] *(ImageDrifted)"#),
        (brief(), Agrees, r#"Pool(ReplacementExpired) ["new"]"#),
        (and(brief(), [graceful]), Agrees, r#"Pool(ReplacementExpired) ["new"]"#),
        // The first answer was lost, and the second took the new node for one that had room.
        (and(good(), [old(30, json!({}))]), Drifts("new"), r#"Pool(ReplacementDrifted) ["new"]"#),
        (replaced(30, notice(0, 600), none()), Agrees, "Pool(ReplacementFailed) [] *cannot stay"),
        // It stays for the pods that need it.
        (and(good(), [pod("job", "new", none())]), Drifts("new"), "Pool(ReplacementDrifted) []"),
        (and(good(), [relying]), Drifts("new"), "Pool(ReplacementDrifted) []"),
        // The next one will be made from a newer template.
        (and(good(), [edited]), Drifts("new"), r#"Nothing ["new"]"#),
        (replaced(30, other_hash, none()), Agrees, r#"Pool(ReplacementOutdated) ["new"]"#),
        (replaced(30, created(40), none()), Drifts("new"), "Pool(ReplacementOutdated) []"),
    ]);
}

#[test]
fn an_expired_machine_goes_without_room_for_its_pods_but_not_for_an_expired_replacement() {
    let v1alpha5 = "karpenter.sh/v1alpha5";
    let provisioner = json!({
        "apiVersion": v1alpha5, "kind": "Provisioner", "metadata": {"name": "default"},
        "spec": {"ttlSecondsUntilExpired": 20},
    });
    let machine_aged = |name, seconds, patch| {
        let labels = json!({keys::NODE_POOL: null, keys::PROVISIONER: "default"});
        let common = with(created(seconds), json!({"metadata": {"labels": labels}}));
        let stages = ["MachineLaunched", "MachineRegistered", "MachineInitialized"];
        let status = json!({"conditions": stages.map(|it| condition(it, "True", seconds))});
        let kind = json!({"apiVersion": v1alpha5, "kind": "Machine", "status": status});
        machine(name, with(with(common.clone(), kind), patch), common)
    };
    let expired = |answer| {
        let stored = json!({"reason": "Expired", "since": ago(30), "answer": answer});
        and(vec![provisioner.clone()], machine_aged("old", 60, annotated(keys::DISRUPTION, stored)))
    };
    let new = |seconds| machine_aged("new", seconds, none());
    let stopped = r#"Pool(ReplacementExpired) ["new"]"#;
    assert_outcomes([
        (expired(json!({"blocked": "full"})), Agrees, "delete"),
        (and(expired(json!({"machines": ["new"]})), new(20)), Agrees, stopped),
        // The first answer was lost, and the second took the new node for one that had room.
        (and(expired(json!({})), new(20)), Agrees, stopped),
        (and(expired(json!({})), new(19)), Agrees, "delete"),
    ]);
}

#[test]
fn the_pods_must_fit_the_real_node() {
    let sized = |cpu| replaced(30, none(), json!({"status": {"allocatable": {"cpu": cpu}}}));
    let tainted = json!({"spec": {"taints": [{"key": "odd", "effect": "NoSchedule"}]}});
    let with_volume = |operator| {
        let object = |kind, spec| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "data"}, "spec": spec});
        let claim = object("PersistentVolumeClaim", json!({"volumeName": "data"}));
        let term = json!({"matchExpressions": [{"key": "disk", "operator": operator}]});
        let affinity = json!({"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}});
        let bound = json!({"pv.kubernetes.io/bind-completed": "yes"});
        let mount = json!({"name": "data", "persistentVolumeClaim": {"claimName": "data"}});
        [
            pod("web", "old", json!({"spec": {"volumes": [mount]}})),
            with(claim, json!({"metadata": {"namespace": "default", "annotations": bound}})),
            object("PersistentVolume", affinity),
        ]
    };
    let daemons = |cpu| {
        let spec = json!({"containers": [{"resources": {"requests": {"cpu": cpu}}}]});
        let metadata = json!({"name": "agent", "namespace": "default"});
        [json!({"kind": "DaemonSet", "metadata": metadata, "spec": {"template": {"spec": spec}}})]
    };
    let is_static = pool("default", json!({"spec": {"replicas": 1}}));
    let taken = |age| {
        let small = json!({"status": {"allocatable": {"cpu": "1"}}});
        let pods = vec![pod("api", "old", none()), pod("job", "spare", created(age))];
        and(pods, machine("spare", none(), small))
    };
    let for_two = json!({"spec": {"resources": {"requests": {"cpu": "2"}}}});
    let short = replaced(30, for_two, json!({"status": {"allocatable": {"cpu": "1"}}}));
    let second = || machine("second", created(10), none());
    assert_outcomes([
        (sized("1"), Agrees, "delete"),
        (
            sized("900m"),
            Agrees,
            r#"Unsuitable) ["new"] pod default/web*900m cpu allocatable where 1 is"#,
        ),
        (replaced(30, none(), tainted), Agrees, r#"Unsuitable) ["new"] *taint odd:NoSchedule"#),
        (and(sized("1"), [pod("api", "old", none())]), Agrees, "Pool(ReplacementUnsuitable) []"),
        (and(sized("1"), [pod("job", "new", none())]), Agrees, "ask again"),
        // A new pod has taken the room that `api` was to have on `spare`.
        (and(sized("1"), taken(5)), Agrees, "ask again"),
        (and(sized("1"), taken(60)), Agrees, "Pool(ReplacementUnsuitable) []"),
        (and(sized("900m"), taken(5)), Agrees, "Pool(ReplacementUnsuitable) [\"new\"]"),
        // A new pod elsewhere is no excuse for a node that is smaller than it was asked to be.
        (and(short, taken(5)), Agrees, "Pool(ReplacementUnsuitable) []"),
        (and(sized("1"), with_volume("DoesNotExist")), Agrees, "delete"),
        (and(sized("900m"), with_volume("DoesNotExist")), Agrees, "Unsuitable"),
        // The new node has room, but cannot reach the volume.
        (and(sized("1"), with_volume("Exists")), Agrees, "Unsuitable"),
        (and(sized("1500m"), daemons("500m")), Agrees, "delete"),
        (and(sized("1500m"), daemons("501m")), Agrees, "Unsuitable"),
        (and(sized("900m"), [is_static]), Agrees, "delete"),
        // Provisioning has bought another node, which must pass the same checks.
        (and(sized("900m"), [claim_at(Stage::Launched, "second", created(10))]), Agrees, "wait"),
        (and(sized("900m"), second()), Agrees, "delete"),
        (and(sized("900m"), second()), Drifts("second"), r#"Drifted) ["second"]"#),
    ]);
}

#[test]
fn a_pool_shows_its_back_off_until_it_is_edited_or_has_nothing_to_replace() {
    let drifted = json!({"status": {"conditions": [condition("Drifted", "True", 60)]}});
    for (seconds_ago, generation, claim_patch, is_shown) in [
        (299, 0, none(), true),
        (300, 0, drifted.clone(), true),
        (300, 0, none(), false),
        (0, 1, drifted, false),
    ] {
        let failure = Failure::ReplacementDrifted;
        let backoff = Pause::after(None, failure, "why", (0, None), ago(seconds_ago));
        let stored = annotated(keys::REPLACEMENT_BACKOFF, json!(backoff));
        let stored = pool("default", with(stored, json!({"metadata": {"generation": generation}})));
        let fixture = Fixture::new([stored, claim("a", claim_patch)]);
        let reconcile =
            |pool: &lifecycle_api::Pool| fixture.snapshot(|at| pools::with_conditions(at, pool));
        let wanted = reconcile(&fixture.pool("default"));
        let message =
            wanted.status.conditions.get(REPLACEMENTS_SUCCEEDING).and_then(|it| it.message.clone());
        assert_eq!(
            message,
            is_shown.then(|| format!("why; the back-off ends at {}", backoff.until))
        );
        assert_eq!(fixture.snapshot(|at| pools::kept_pause(at, &wanted)).is_some(), is_shown);
        assert_eq!(reconcile(&wanted), wanted);
    }
}
