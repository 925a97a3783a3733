//! Histories that break each rule, next to ones that only come close.

mod sequence;

use serde_json::json;

use self::sequence::Sequence;
use super::{Rule::*, keys::*, *};

const START: Timestamp = Timestamp::UNIX_EPOCH;

const FLAWED: &str = "tainted";
const WORKING: EndState<'static> = EndState::Working(&|_| true);

fn running() -> Value {
    json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]})
}

#[test]
fn a_whole_lifecycle_breaks_nothing_and_is_counted() {
    let mut sequence = Sequence::new();
    sequence.pod().converge(WORKING).ask().delete_claim().delete(Kind::Node, "a");
    sequence.remove(Kind::Pod, "web").delete_machine().end(false);
    sequence.remove(Kind::Node, "a").remove(Kind::NodeClaim, "a");
    sequence.pool(json!({"status": null})).converge(EndState::Empty).is_fine();
    assert_eq!((sequence.checker.lives_ended, sequence.checker.endings["user"]), (1, 1));
    let history = sequence.checker.history_of("a").join("\n");
    for part in ["Launched", "Pod web gone", "Node a deleting", "NodeClaim a gone"] {
        assert!(history.contains(part), "{history}");
    }
}

#[test]
fn duplicates_and_leaks_are_caught() {
    Sequence::new().launch("twin", "a").breaks(OneInstance);
    Sequence::new().end(true).launch("twin", "a").is_fine();
    Sequence::new().claim("b", json!({"status": {"providerID": "a"}})).breaks(OneInstance);
    Sequence::new().ask().remove(Kind::NodeClaim, "a").breaks(OneInstance);
    let mut denied = Sequence::new();
    denied.ask().answer_not_found().remove(Kind::NodeClaim, "a").is_fine();
    denied.converge(WORKING).breaks(OneInstance);

    let held = || json!({"metadata": {"finalizers": [FINALIZER]}});
    Sequence::new()
        .claim("a", held())
        .ask()
        .delete_claim()
        .remove(Kind::NodeClaim, "a")
        .breaks(OneInstance);
    let mut force_removed = Sequence::new();
    force_removed.claim("a", held()).ask().remove(Kind::NodeClaim, "a").is_fine();
    force_removed.converge(WORKING).breaks(OneInstance);
}

#[test]
fn a_removal_needs_a_reason() {
    Sequence::new().delete_claim().breaks(NoUnaskedRemoval);
    Sequence::new().delete(Kind::Node, "a").breaks(NoUnaskedRemoval);
    Sequence::new().delete_machine().breaks(NoUnaskedRemoval);
    Sequence::new().answer_not_found().delete_claim().breaks(NoUnaskedRemoval);
    Sequence::new()
        .push(Fact::MachineDeleted { machine: "heirloom".into() })
        .breaks(NoUnaskedRemoval);
    Sequence::new().end(true).delete_claim().is_fine();

    let unready = || json!({"status": {"conditions": []}});
    Sequence::new().wait(60).delete_claim().breaks(NoUnaskedRemoval);
    Sequence::new().node("a", unready()).delete_claim().breaks(NoUnaskedRemoval);
    Sequence::new().node("a", unready()).wait(60).delete_claim().is_fine();

    let unknown = || json!({"status": {"providerID": null}});
    Sequence::new().claim("a", unknown()).wait(299).delete_claim().breaks(NoUnaskedRemoval);
    Sequence::new().claim("a", unknown()).pod().wait(300).delete_claim().breaks(NoUnaskedRemoval);
    Sequence::new().claim("a", unknown()).wait(300).delete_claim().is_fine();
}

#[test]
fn a_policy_is_a_reason_only_where_it_applies() {
    Sequence::new().mark("a").delete_claim().breaks(NoUnaskedRemoval);
    Sequence::new().edit().delete_claim().breaks(NoUnaskedRemoval);
    Sequence::new().edit().mark("a").delete_claim().is_fine();
    Sequence::new().edit_class().mark("a").delete_claim().is_fine();

    Sequence::new().consolidate().mark("a").delete_claim().is_fine();
    Sequence::new().consolidate().pod().mark("a").delete_claim().breaks(NoUnaskedRemoval);

    Sequence::new().replicas(1).delete_claim().breaks(NoUnaskedRemoval);
    Sequence::new().replicas(0).delete_claim().is_fine();
    Sequence::new().replicas(0).replicas(1).wait(60).delete_claim().breaks(NoUnaskedRemoval);
}

#[test]
fn a_move_needs_its_policy_its_check_and_cheaper_replacements_that_are_ready() {
    let moving = |policy: &str, is_validated: bool, size: &str, new: &[&str]| {
        let new: Vec<_> = new.iter().map(|name| json!({"name": name})).collect();
        let stored = json!({"id": "m", "size": 1, "isLeader": true, "isValidated": is_validated, "replacements": new});
        let meta = json!({"labels": {INSTANCE_TYPE: size}, "annotations": {"joiner/move": stored.to_string()}});
        let mut sequence = Sequence::new();
        sequence.pool(json!({"spec": {"disruption": {"consolidationPolicy": policy}}}));
        sequence.grow("b").pod().mark("a").claim("a", json!({"metadata": meta})).delete_claim();
        sequence
    };
    let repacks = "WhenEmptyOrUnderutilized";
    moving(repacks, true, "small", &[]).is_fine();
    moving(repacks, true, "large", &["b"]).is_fine();
    moving(repacks, true, "small", &["b"]).breaks(NoUnaskedRemoval);
    moving(repacks, true, "large", &["missing"]).breaks(NoUnaskedRemoval);
    moving(repacks, false, "large", &["b"]).breaks(NoUnaskedRemoval);
    moving("WhenEmpty", true, "large", &["b"]).breaks(NoUnaskedRemoval);
}

#[test]
fn a_replacement_may_be_refused_only_if_it_is_useless_and_unused() {
    let refused = || {
        let mut sequence = Sequence::new();
        let failure = json!({"joiner/failure": "replacement_refused"});
        sequence.claim("a", json!({"metadata": {"annotations": failure}})).wait(60);
        sequence
    };
    let tainted = json!({"spec": {"taints": [{"key": LASTING_TAINT}]}});
    refused().delete_claim().breaks(NoUnaskedRemoval);
    refused().node("a", tainted).delete_claim().is_fine();
    refused().edit().delete_claim().is_fine();
    refused().grow("b").pod_of("web", "b").delete_claim().is_fine();
    refused().grow("b").node("b", json!({"status": {"conditions": []}})).delete_claim().is_fine();
    refused().edit().pod().delete_claim().is_fine();
    refused().edit().pod().wait(11).pod().delete_claim().breaks(NoUnaskedRemoval);
}

#[test]
fn each_kind_of_lost_write_is_caught() {
    let key = format!("{OTHER_PREFIX}1");
    for (part, field, value) in [
        ("metadata", "labels", json!({&key: "here"})),
        ("metadata", "annotations", json!({&key: "here"})),
        ("metadata", "finalizers", json!([OTHER_FINALIZER])),
        ("metadata", "ownerReferences", json!([{"kind": "Namespace"}])),
        ("spec", "taints", json!([{"key": key}])),
        ("status", "conditions", json!([{"type": key}])),
    ] {
        let mut sequence = Sequence::new();
        sequence.node("a", json!({part: {field: value}})).node("a", json!({})).is_fine();
        sequence.node("a", json!({part: {field: null}})).breaks(NoLostWrite);
    }
    let held = || json!({"metadata": {"finalizers": [OTHER_FINALIZER]}});
    let released = Fact::Released { node: "a".into() };
    Sequence::new()
        .node("a", held())
        .ask()
        .delete(Kind::Node, "a")
        .remove(Kind::Node, "a")
        .breaks(NoLostWrite);
    Sequence::new()
        .node("a", held())
        .ask()
        .delete(Kind::Node, "a")
        .push(released)
        .remove(Kind::Node, "a")
        .is_fine();
}

#[test]
fn a_pod_is_safe_until_the_deadline() {
    let force = || Fact::PodDeleted { pod: "web".into() };
    let draining = |period: Option<&str>| {
        let mut sequence = Sequence::new();
        sequence
            .claim("a", json!({"spec": {"terminationGracePeriod": period}}))
            .pod()
            .ask()
            .delete_claim();
        sequence
    };
    draining(None).wait(600).push(force()).breaks(PodBudgets);
    draining(None).wait(600).delete_machine().breaks(PodBudgets);
    draining(None).remove(Kind::Node, "a").breaks(PodBudgets);
    draining(None).end(true).remove(Kind::Node, "a").is_fine();
    draining(Some("5s")).wait(3).push(force()).breaks(PodBudgets);
    draining(Some("5s")).wait(4).push(force()).is_fine();
    draining(Some("5s")).wait(4).delete_machine().breaks(PodBudgets);
    draining(Some("5s")).wait(5).delete_machine().is_fine();
}

#[test]
fn whatever_has_not_converged_is_caught() {
    let unsettled: [fn(&mut Sequence) -> &mut Sequence; 8] = [
        |it| it.ask().delete(Kind::Node, "a"),
        |it| it.end(true),
        |it| it.mark("a"),
        |it| it.edit(),
        |it| it.replicas(2),
        |it| it.node("a", json!({"spec": {"taints": [{"key": DISRUPTED_TAINT}]}})),
        |it| it.node("ghost", json!({})),
        |it| it.pool(json!({"status": {"resources": {"cpu": "4"}}})),
    ];
    for unsettle in unsettled {
        let mut sequence = Sequence::new();
        unsettle(&mut sequence).is_fine();
        sequence.converge(WORKING).breaks(Convergence);
    }
    Sequence::new().pod().ask().delete_claim().converge(WORKING).breaks(Convergence);
    Sequence::new().converge(EndState::Empty).breaks(Convergence);
    let limited = || {
        let mut sequence = Sequence::new();
        sequence.pool(json!({"spec": {"limits": {"nodes": 2}}})).edit().pod();
        sequence
    };
    limited().converge(WORKING).breaks(Convergence);
    let second = json!({"spec": {"nodeName": "a"}, "status": running()});
    limited().change(Kind::Pod, "second", second, false).converge(WORKING).is_fine();
}

#[test]
fn deleting_and_unlaunched_claims_count_against_limits() {
    for limits in [json!({"cpu": "5"}), json!({"nodes": 2}), json!({"resources": {"cpu": "5"}})] {
        let mut sequence = Sequence::new();
        sequence.pool(json!({"spec": {"limits": limits}})).grow("b").ask().delete_claim().is_fine();
        sequence.grow("c").breaks(Limits);
    }
    let unlaunched = json!({"metadata": {"labels": {"karpenter.sh/nodepool": "p"}}});
    Sequence::new()
        .pool(json!({"spec": {"limits": {"cpu": "5"}}}))
        .claim("b", unlaunched)
        .breaks(Limits);
}

#[test]
fn a_disruption_counts_against_the_budget_until_its_claim_is_gone() {
    let disrupting = || {
        let mut sequence = Sequence::new();
        sequence.pool(json!({"spec": {"disruption": {"budgets": [{"nodes": "1"}]}}}));
        sequence.grow("b").edit().mark("a").delete_claim().end(false).is_fine();
        sequence
    };
    disrupting().mark("b").breaks(NodeBudgets);
    disrupting().remove(Kind::NodeClaim, "a").mark("b").is_fine();
}

#[test]
fn each_machine_in_vain_doubles_the_pause_up_to_a_limit() {
    let pauses = [0, 5, 5, 10, 20, 40, 80, 160, 320, 640, 900, 900];
    Sequence::new().buy_after(&pauses).buy_after(&[900; 40]).is_fine();
    for early in 1..pauses.len() {
        let mut sequence = Sequence::new();
        sequence.buy_after(&pauses[..early]).buy_after(&[pauses[early] - 1]).breaks(NoRunaway);
    }
    // These are the pauses of a controller that forgets its back-off at a restart.
    Sequence::new().buy_after(&[0, 5, 10, 5]).breaks(NoRunaway);
    Sequence::new().buy_after(&[0, 3600, 3600, 5]).breaks(NoRunaway);
}

#[test]
fn many_pods_get_many_machines_only_until_one_has_failed() {
    let crowded = || {
        let mut sequence = Sequence::new();
        sequence.checker.terms.crowded_pools = vec![FLAWED];
        sequence
    };
    crowded().buy_after(&[0, 0, 0, 0, 25, 25]).is_fine();
    crowded().buy_after(&[0, 0, 0, 0, 25, 0]).breaks(NoRunaway);
}

#[test]
fn only_an_edit_or_a_served_pod_resets_the_pause() {
    let after = |event: &dyn Fn(&mut Sequence) -> &mut Sequence| {
        let mut sequence = Sequence::new();
        event(sequence.buy_after(&[0, 5, 5])).buy_after(&[0, 5]);
        sequence
    };
    let edit = |pool: &str| Fact::PoolEdited { pool: pool.into() };
    after(&|it| it.push(edit(FLAWED))).is_fine();
    after(&|it| it.push(edit(FLAWED)).wait(11)).is_fine();
    after(&|it| it.push(edit(FLAWED)).wait(11)).buy_after(&[4]).breaks(NoRunaway);
    after(&|it| it.pod_of(FLAWED, "a")).is_fine();
    after(&|it| it.push(edit("p"))).breaks(NoRunaway);
    after(&|it| it.pod_of(FLAWED, "")).breaks(NoRunaway);
    after(&|it| it.pod_of(HEALTHY_POOL, "a")).breaks(NoRunaway);
}

#[test]
fn a_relaunch_for_one_claim_and_other_pools_are_no_runaway() {
    let lost = Fact::Ended { machine: "first".into(), was_reclaimed: true };
    let mut sequence = Sequence::new();
    sequence.launch_in(FLAWED, "first", "b").push(lost).launch_in(FLAWED, "second", "b");
    sequence.launch_in("undersized", "c", "c").launch("d", "d").launch("e", "e");
    sequence.buy_after(&[5]).is_fine();
}

#[test]
fn a_pod_of_the_healthy_pool_must_get_a_node_in_time() {
    let waits = |pool, seconds: i64| {
        let mut sequence = Sequence::new();
        sequence.pod_of(pool, "").wait(50).pod_of(pool, "").wait(seconds - 50);
        sequence
    };
    waits(HEALTHY_POOL, 90).pod_of(HEALTHY_POOL, "a").wait(600).edit().is_fine();
    waits(HEALTHY_POOL, 91).pod_of(HEALTHY_POOL, "a").breaks(Isolation);
    waits(HEALTHY_POOL, 91).buy_after(&[0]).breaks(Isolation);
    waits(HEALTHY_POOL, 60).remove(Kind::Pod, HEALTHY_POOL).wait(600).edit().is_fine();
    waits(FLAWED, 600).edit().is_fine();
}

#[test]
fn a_flawed_pool_need_not_converge_until_its_pod_is_gone() {
    let claim = json!({"metadata": {"labels": {"karpenter.sh/nodepool": FLAWED}}});
    let mut sequence = Sequence::default();
    sequence.pod_of(FLAWED, "").claim("b", claim).converge(WORKING).is_fine();
    sequence.remove(Kind::Pod, FLAWED).converge(EndState::Empty).breaks(Convergence);
    Sequence::new().buy_after(&[0]).converge(WORKING).breaks(OneInstance);
    Sequence::new().pod_of(HEALTHY_POOL, "").converge(WORKING).breaks(PodsRun);
}

#[test]
fn a_missing_instance_type_is_never_drift() {
    let drifted = |reason| json!({"status": {"conditions": [{"type": "Drifted", "status": "True", "reason": reason}]}});
    Sequence::new().claim("a", drifted("InstanceTypeNotFound")).breaks(ShortCatalogue);
    Sequence::new().edit().claim("a", drifted("NodePoolDrifted")).is_fine();
}

#[test]
fn a_notice_forces_pods_out_only_near_a_deadline_that_still_stands() {
    let notice = |minutes: Option<i64>| Fact::Notice {
        machine: "a".into(),
        deadline: minutes.map(|it| START + SignedDuration::from_mins(it)),
    };
    let force = |minutes, withdrawn: bool, seconds| {
        let mut sequence = Sequence::new();
        let week = json!({"spec": {"terminationGracePeriodSeconds": 604_800}});
        sequence.pod().remove(Kind::Pod, "web");
        let mut pod = json!({"spec": {"nodeName": "a"}});
        json_patch::merge(&mut pod, &week);
        sequence.change(Kind::Pod, "web", pod, false).push(notice(Some(minutes)));
        if withdrawn {
            sequence.push(notice(None));
        }
        sequence.wait(seconds).push(Fact::PodDeleted { pod: "web".into() });
        sequence
    };
    force(60, false, 0).is_fine();
    force(61, false, 0).breaks(PodBudgets);
    force(2, true, 10).is_fine();
    force(2, true, 11).breaks(PodBudgets);
    force(2, false, 86_400).breaks(PodBudgets);
    Sequence::new().push(notice(Some(2))).delete_claim().is_fine();
    let put_off = |seconds| {
        let mut sequence = Sequence::new();
        sequence.push(notice(Some(2))).push(notice(Some(600))).wait(seconds).delete_claim();
        sequence
    };
    put_off(10).is_fine();
    put_off(11).breaks(NoUnaskedRemoval);
    Sequence::new().push(notice(Some(600))).delete_claim().breaks(NoUnaskedRemoval);
    Sequence::new().push(notice(Some(600))).mark("a").delete_claim().is_fine();
}

#[test]
fn a_stopping_pod_keeps_its_machine_for_its_grace() {
    let end = json!({"metadata": {"deletionTimestamp": START + SignedDuration::from_secs(30)}});
    let after = |seconds| {
        let mut sequence = Sequence::new();
        sequence.pod().ask().delete_claim().change(Kind::Pod, "web", end.clone(), false);
        sequence.wait(seconds).delete_machine();
        sequence
    };
    after(29).breaks(PodBudgets);
    after(30).is_fine();
}

#[test]
fn a_pause_holds_until_its_user_ends_it() {
    let pause = |is_paused| Fact::Paused { pool: "p".into(), is_paused };
    let paused = |seconds| {
        let mut sequence = Sequence::new();
        sequence.edit().push(pause(true)).wait(seconds);
        sequence
    };
    paused(10).mark("a").delete_claim().is_fine();
    paused(11).mark("a").delete_claim().breaks(NoUnaskedRemoval);
    paused(11).push(pause(false)).mark("a").delete_claim().is_fine();
    paused(11).converge(WORKING).is_fine();
}

#[test]
fn expiry_and_enforced_limits_are_reasons_once_they_apply() {
    let life = || json!({"spec": {"expireAfter": "1h"}});
    Sequence::new().claim("a", life()).wait(3599).delete_claim().breaks(NoUnaskedRemoval);
    Sequence::new().claim("a", life()).wait(3600).delete_claim().is_fine();
    let limited = |cpu: u64| {
        let annotations = json!({"joiner/enforce-limits": "true"});
        let mut sequence = Sequence::new();
        sequence.pool(
            json!({"metadata": {"annotations": annotations}, "spec": {"limits": {"cpu": cpu}}}),
        );
        sequence.mark("a").delete_claim();
        sequence
    };
    limited(1).is_fine();
    limited(2).breaks(NoUnaskedRemoval);
}

#[test]
fn without_an_input_purchases_and_evictions_end_or_slow_down() {
    let input = || Fact::Input { what: String::new() };
    let buy = |count: usize, seconds, is_used: bool| {
        let mut sequence = Sequence::new();
        sequence.pod().push(input());
        for name in (0..count).map(|it| format!("m{it}")) {
            sequence.wait(seconds).launch(&name, &name);
            if is_used {
                sequence.pod_of("other", &name).remove(Kind::Pod, "other");
            }
        }
        sequence
    };
    buy(14, 0, true).is_fine();
    buy(30, 4, false).breaks(Quiet);
    buy(200, 900, false).is_fine();
    buy(30, 900, true).breaks(Quiet);

    let evict = |sequence: &mut Sequence, count| {
        (0..count)
            .for_each(|_| _ = sequence.wait(900).push(Fact::PodEvicted { pod: "web".into() }));
    };
    let mut sequence = buy(0, 0, false);
    evict(&mut sequence, 16);
    evict(sequence.push(input()), 16);
    sequence.is_fine();
    evict(&mut sequence, 1);
    sequence.breaks(Quiet);
}

#[test]
fn in_the_end_a_machine_needs_a_pod_or_a_policy_and_a_pod_needs_a_machine() {
    let (unready, kept) = (
        json!({"status": {"conditions": []}}),
        json!({"metadata": {"annotations": {DO_NOT_DISRUPT: "true"}}}),
    );
    Sequence::new().converge(WORKING).is_fine();
    Sequence::new().consolidate().converge(WORKING).breaks(MachinesServe);
    Sequence::new().consolidate().pod().converge(WORKING).is_fine();
    Sequence::new().consolidate().node("a", kept).converge(WORKING).is_fine();
    Sequence::new().node("a", unready.clone()).converge(WORKING).breaks(MachinesServe);
    Sequence::new().claim("a", unready).converge(WORKING).breaks(MachinesServe);
    Sequence::new().ask().delete_claim().converge(WORKING).breaks(MachinesServe);

    Sequence::new().pod_of("web", "").converge(WORKING).breaks(PodsRun);
    let paused = || {
        let mut sequence = Sequence::new();
        sequence.push(Fact::Paused { pool: "p".into(), is_paused: true }).pod();
        sequence.change(Kind::Pod, "web", json!({"status": {"conditions": []}}), false);
        sequence
    };
    paused().converge(WORKING).breaks(PodsRun);
    paused().node("a", json!({"status": {"conditions": []}})).converge(WORKING).is_fine();
    Sequence::new().pod_of("web", "").converge(EndState::Working(&|_| false)).is_fine();
}

#[test]
fn only_a_saving_may_wait_for_a_sibling_that_no_pool_can_serve() {
    for (reason, expected) in [("Underutilized", None), ("Drifted", Some(Convergence))] {
        let mut sequence = Sequence::new();
        let (web, mark) = (json!({"labels": {"app": "web"}}), json!({DISRUPTION_MARK: reason}));
        sequence.pod().change(Kind::Pod, "web", json!({"metadata": web}), false);
        sequence.change(Kind::Pod, "other", json!({"metadata": web}), false);
        sequence.claim("a", json!({"metadata": {"annotations": mark}})).ask().delete_claim();
        assert_eq!(sequence.converge(EndState::Working(&|_| false)).broken, expected);
    }
}

#[test]
fn a_saving_may_wait_for_a_stateful_sets_only_pod_while_its_pool_exists() {
    for (kind, pool, expected) in [
        ("StatefulSet", "p", None),
        ("StatefulSet", "earlier", Some(Convergence)),
        ("ReplicaSet", "p", Some(Convergence)),
    ] {
        let mut sequence = Sequence::new();
        let web = json!({"labels": {"app": "web"}, "ownerReferences": [{"kind": kind, "controller": true}]});
        let claim = json!({"annotations": {DISRUPTION_MARK: "Underutilized"}, "ownerReferences": [{"uid": pool}]});
        sequence.pod().change(Kind::Pod, "web", json!({"metadata": web}), false);
        sequence.claim("a", json!({"metadata": claim})).ask().delete_claim();
        assert_eq!(sequence.converge(WORKING).broken, expected, "{kind} {pool}");
    }
}

#[test]
fn a_chosen_drain_takes_no_workload_to_zero() {
    let evict = |others: &[Value], spec: Value, waited| {
        let mut sequence = Sequence::new();
        let pod = json!({"metadata": {"labels": {"app": "web"}}, "spec": {"nodeName": "b"}});
        for status in others {
            sequence.change(Kind::Pod, "other", pod.clone(), false);
            sequence.change(Kind::Pod, "other", json!({"status": status}), false);
        }
        sequence.pod().change(
            Kind::Pod,
            "web",
            json!({"metadata": pod["metadata"], "spec": spec}),
            false,
        );
        sequence.edit().mark("a").delete_claim().wait(waited);
        sequence.push(Fact::PodEvicted { pod: "web".into() }).broken
    };
    let (any, job) = (|| json!({}), || json!({"restartPolicy": "Never"}));
    assert_eq!(evict(&[running()], any(), 60), None);
    assert_eq!(evict(&[], any(), 60), Some(Availability));
    assert_eq!(evict(&[json!({"phase": "Pending"})], any(), 60), Some(Availability));
    assert_eq!(evict(&[], any(), 1800), None);
    assert_eq!(evict(&[running()], job(), 1800), Some(Availability));
    assert_eq!(evict(&[], job(), 4 * 3600), None);
}
