use lifecycle_api::Stage;
use serde_json::Value;

use super::*;
use crate::{supply::corrections::Corrected, testing::*};

/// A pool's claim of the type `small`, whose Node is `seconds` old and reports `allocatable`.
fn machine(name: &str, seconds: u64, allocatable: Value) -> [Value; 2] {
    let created = json!({"metadata": {"creationTimestamp": ago(seconds)}});
    let status = json!({"status": {"allocatable": allocatable}});
    [claim_at(Stage::Initialized, name, created.clone()), node(name, with(created, status))]
}

/// Stores what the pool `default` has learnt, and returns whether that took a write.
fn learn(fixture: &Fixture, listed: &Catalogue) -> bool {
    let stored = fixture.pool("default");
    let wanted = fixture.snapshot(|at| ObservedTypes::updated(at.view, &stored, listed, at.now));
    let patch = wanted.as_ref().map(|it| annotated(keys::OBSERVED_TYPES, json!(it)));
    fixture.put(pool("default", patch.unwrap_or(json!({}))));
    wanted != ObservedTypes::of(&fixture.cluster.view(), &stored)
}

fn amount(fixture: &Fixture, pool: &str, listed: &Catalogue, of: [&str; 2]) -> String {
    let catalogue = Corrected::new(&fixture.cluster.view(), &fixture.pool(pool), listed).real;
    catalogue.get(of[0]).unwrap().allocatable().amount(of[1]).to_string()
}

#[test]
fn the_newest_node_corrects_its_type() {
    let (fixture, listed) = (Fixture::new([pool("default", json!({}))]), catalogue());
    let steps = [
        ("2", false, "2", 0),
        ("1800m", true, "1800m", 1),
        ("1810m", false, "1800m", 1),
        ("1790m", true, "1790m", 1),
        ("0", false, "1790m", 1),
        ("1990m", true, "1990m", 0),
        ("4", true, "2", 0),
    ];
    for (seconds, (reported, is_written, expected, reports)) in (0..60).rev().zip(steps) {
        let objects = machine(&format!("n{seconds}"), seconds, json!({"cpu": reported}));
        objects.into_iter().for_each(|it| fixture.put(it));
        assert_eq!(learn(&fixture, &listed), is_written, "{reported}");
        assert_eq!(amount(&fixture, "default", &listed, ["small", "cpu"]), expected);
        assert_eq!(amount(&fixture, "default", &listed, ["large", "cpu"]), "16");
        assert_eq!(
            fixture.snapshot(|at| shortfalls(at.view, &fixture.pool("default"), &listed)).len(),
            reports,
            "{reported}"
        );
    }
}

#[test]
fn what_is_learnt_holds_for_one_generation_of_one_node_class() {
    let class = |generation| {
        let metadata = json!({"name": "default", "generation": generation});
        json!({"apiVersion": "a/v1", "kind": "FakeNodeClass", "metadata": metadata})
    };
    let other = json!({"spec": {"template": {"spec": {"nodeClassRef": {"name": "other"}}}}});
    let pools = [pool("default", json!({})), pool("alike", json!({})), pool("other", other)];
    let objects = pools.into_iter().chain(machine("a", 60, json!({"cpu": "1800m"})));
    let (fixture, listed) = (Fixture::new(objects.chain([class(1)])), catalogue());
    let cpus = || {
        learn(&fixture, &listed);
        ["default", "alike", "other"].map(|it| amount(&fixture, it, &listed, ["small", "cpu"]))
    };
    assert_eq!(cpus(), ["1800m", "1800m", "2"]);
    fixture.put(class(2));
    assert_eq!([cpus(), cpus()], [["2"; 3]; 2], "a Node from before the edit counts");
    machine("b", 0, json!({"cpu": "1900m"})).into_iter().for_each(|it| fixture.put(it));
    assert_eq!(cpus(), ["1900m", "1900m", "2"]);
}

#[test]
fn a_learnt_size_holds_only_for_the_listed_size_that_it_corrected() {
    let larger = catalogue().map_types(|it| it.capacity.set("cpu", Quantity::whole(8)));
    for old in ["1800m", "2"] {
        let objects = machine("old", 60, json!({"cpu": old}));
        let fixture = Fixture::new(objects.into_iter().chain([pool("default", json!({}))]));
        let cpu = || amount(&fixture, "default", &larger, ["small", "cpu"]);
        learn(&fixture, &catalogue());
        assert_eq!(cpu(), "8", "before the record is rewritten");
        learn(&fixture, &larger);
        assert_eq!(cpu(), "8", "the old Node teaches nothing");

        let [claim, node] = machine("new", 0, json!({"cpu": "7"}));
        let mut instance = instance("new");
        instance.capacity.set("cpu", Quantity::whole(7));
        [claim, node].into_iter().for_each(|it| fixture.put(it));
        let mut claim = Claim::clone(&fixture.claim("new"));
        crate::rules::launch::record_launch(&mut claim, &instance, &larger, NOW);
        fixture.put_claim(claim);
        learn(&fixture, &larger);
        assert_eq!(cpu(), "7", "an instance that reports its own size still teaches");
    }
}

#[test]
fn a_new_node_that_is_not_relabelled_yet_does_not_unlearn_the_clouds_name() {
    let mut fixture = Fixture::new([pool("default", json!({}))]);
    for (name, seconds, label, later, expected) in [
        ("a", 60, "small", 0, None),
        ("a", 60, "m5.large", 0, Some("m5.large")),
        ("b", 0, "small", 0, Some("m5.large")),
        ("b", 0, "small", 600, None),
    ] {
        let [claim, node] = machine(name, seconds, json!({}));
        fixture.put(claim);
        fixture.put(with(node, json!({"metadata": {"labels": {names::INSTANCE_TYPE: label}}})));
        fixture.now += Duration::from_secs(later);
        learn(&fixture, &catalogue());
        let real =
            Corrected::new(&fixture.cluster.view(), &fixture.pool("default"), &catalogue()).real;
        assert_eq!(real.get("small").unwrap().relabelled_as.as_deref(), expected, "{name} {label}");
    }
}

#[test]
fn a_node_overrules_an_architecture_only_if_that_was_assumed() {
    for (is_assumed, expected) in [(true, ["arm64", "amd64"]), (false, ["amd64"; 2])] {
        let listed = catalogue().map_types(|it| it.is_arch_assumed = is_assumed);
        let [claim, node] = machine("a", 60, json!({}));
        let node = with(node, json!({"metadata": {"labels": {names::ARCH: "arm64"}}}));
        let fixture = Fixture::new([claim, node, pool("default", json!({}))]);
        learn(&fixture, &listed);
        let pool = fixture.pool("default");
        let real = Corrected::new(&fixture.cluster.view(), &pool, &listed).real;
        let arch = |name| real.get(name).unwrap().labels.get(names::ARCH).unwrap();
        assert_eq!(["small", "large"].map(arch), expected);
    }
}

#[test]
fn a_type_without_nodes_is_forgotten_after_a_day() {
    let objects = machine("a", 60, json!({"cpu": "1800m"}));
    let first = Fixture::new(objects.into_iter().chain([pool("default", json!({}))]));
    learn(&first, &catalogue());
    let stored = first.pool("default");
    let empty = Fixture::new([]);
    for (hours, is_kept) in [(23, true), (24, false)] {
        let now = NOW + Duration::from_hours(hours);
        let kept = ObservedTypes::updated(&empty.cluster.view(), &stored, &catalogue(), now);
        assert_eq!(kept.is_some(), is_kept, "{hours}");
    }
}

#[test]
fn the_first_node_fills_the_gaps_of_a_catalogue() {
    let listed = catalogue().map_types(|it| it.labels = lifecycle_core::Labels::new());
    let objects = machine("a", 60, json!({"ephemeral-storage": "20Gi"}));
    let fixture = Fixture::new(objects.into_iter().chain([pool("default", json!({}))]));
    learn(&fixture, &listed);
    let filled = Corrected::new(&fixture.cluster.view(), &fixture.pool("default"), &listed).real;
    let of = |it: &InstanceType| {
        format!("{} {:?}", it.capacity.amount("ephemeral-storage"), it.labels.get(names::ARCH))
    };
    let found: Vec<_> = filled.types().iter().map(of).collect();
    assert_eq!(found, [r#"20Gi Some("amd64")"#, "20Gi None"]);
    assert_eq!(
        fixture.snapshot(|at| shortfalls(at.view, &fixture.pool("default"), &listed)),
        [] as [String; 0]
    );
}

#[test]
fn an_outlier_counts_briefly_and_only_in_its_pool_until_another_node_agrees() {
    for (resource, small, sound) in [("cpu", "1", "2"), ("pods", "1", "110")] {
        let mut fixture = Fixture::new([pool("default", json!({})), pool("alike", json!({}))]);
        let add = |fixture: &Fixture, name, seconds, amount| {
            let objects = machine(name, seconds, json!({resource: amount}));
            objects.into_iter().for_each(|it| fixture.put(it));
        };
        let amounts = |fixture: &Fixture| {
            learn(fixture, &catalogue());
            ["default", "alike"].map(|it| amount(fixture, it, &catalogue(), ["small", resource]))
        };
        add(&fixture, "a", 9, small);
        assert_eq!([amounts(&fixture), amounts(&fixture)], [[small, sound]; 2]);
        fixture.now += OUTLIER_BELIEVED_FOR;
        assert_eq!(amounts(&fixture), [sound; 2]);
        add(&fixture, "b", 8, small);
        assert_eq!(amounts(&fixture), [small; 2]);

        for name in ["c", "d"] {
            add(&fixture, name, 60, sound);
            let labels = json!({"metadata": {"labels": {keys::NODE_POOL: "alike"}}});
            fixture.put(claim_at(Stage::Initialized, name, labels));
        }
        assert_eq!(amounts(&fixture), [sound; 2], "older Nodes of another pool outweigh them");
    }
}

#[test]
fn nodes_that_agree_keep_a_pod_pending_only_until_the_next_try() {
    let mut fixture = Fixture::new([pool("default", json!({}))]);
    let mut minutes = 0;
    let mut cpus_at = |fixture: &mut Fixture, at: u64, new: Option<&str>| {
        fixture.now += Duration::from_mins(at - std::mem::replace(&mut minutes, at));
        for it in new.into_iter().flat_map(|name| machine(name, 0, json!({"cpu": "1"}))) {
            fixture.put(with(it, json!({"metadata": {"creationTimestamp": fixture.now}})));
        }
        learn(fixture, &catalogue());
        amount(fixture, "default", &catalogue(), ["small", "cpu"])
    };
    for (at, new) in [(0, Some("a")), (0, Some("b")), (30, None)] {
        assert_eq!(cpus_at(&mut fixture, at, new), "1", "no pod needs more at {at}");
    }
    let container = json!({"name": "a", "resources": {"requests": {"cpu": "1500m"}}});
    let unschedulable =
        json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    let status = json!({"phase": "Pending", "conditions": [unschedulable]});
    let pending = json!({"metadata": {"creationTimestamp": ago(0)}, "spec": {"containers": [container]}, "status": status});
    fixture.put(pod("large", "", pending));
    for (at, new, expected) in [
        (30, None, "2"),
        (31, Some("c"), "1"),
        (61, None, "1"),
        (62, None, "2"),
        (63, Some("d"), "1"),
        (125, None, "1"),
        (126, None, "2"),
    ] {
        assert_eq!(cpus_at(&mut fixture, at, new), expected, "{at}");
    }
}

#[test]
fn a_shortfall_extends_only_to_types_within_a_quarter_of_the_size() {
    for (listed_size, expected) in [(6, 6144), (7, 6272), (9, 8064), (11, 11264)] {
        let small = catalogue().get("small").unwrap().clone();
        let mut other = small.clone();
        other.name = "other".into();
        other.capacity.set("memory", format!("{listed_size}Gi").parse::<Quantity>().unwrap());
        let listed = Catalogue::new(vec![small, other]);
        let objects = machine("a", 60, json!({"memory": "7Gi"}));
        let fixture = Fixture::new(objects.into_iter().chain([pool("default", json!({}))]));
        learn(&fixture, &listed);
        let real = Corrected::new(&fixture.cluster.view(), &fixture.pool("default"), &listed).real;
        let mebibytes = real.get("other").unwrap().allocatable().amount("memory").units() >> 20;
        assert_eq!(mebibytes, expected, "{listed_size}Gi");
    }
}

#[test]
fn a_type_is_expected_to_be_like_one_of_its_size_until_its_own_node_says_otherwise() {
    let small = catalogue().get("small").unwrap().clone();
    let mut twin = small.clone();
    twin.name = "twin".into();
    let listed = Catalogue::new(vec![small, twin, catalogue().get("large").unwrap().clone()]);
    let objects = machine("a", 60, json!({"memory": "7Gi"}));
    let fixture = Fixture::new(objects.into_iter().chain([pool("default", json!({}))]));
    let gibibytes = || {
        learn(&fixture, &listed);
        let real = Corrected::new(&fixture.cluster.view(), &fixture.pool("default"), &listed).real;
        let of = |name| real.get(name).unwrap().allocatable().amount("memory").units() >> 30;
        ["small", "twin", "large"].map(of)
    };
    assert_eq!(gibibytes(), [7, 7, 64]);
    let [claim, node] = machine("b", 0, json!({}));
    fixture.put(with(claim, json!({"metadata": {"labels": {names::INSTANCE_TYPE: "twin"}}})));
    fixture.put(node);
    assert_eq!([gibibytes(), gibibytes()], [[7, 8, 64]; 2]);
}
