//! Moves: which are found, which are refused, and that they are valid and come to an end.

use std::sync::Arc;

use fastrand::Rng;
use lifecycle_api::{ApiVersion, Catalogue, InstanceType, Key, Offering, Pod, keys};
use lifecycle_core::{Operator, Quantity, RequirementSpec, names};
use serde_json::{Value, json};

use super::{fixtures::*, random::some_problem, validator};
use crate::{
    ExistingNode, PendingPod, Problem,
    consolidate::{Candidate, Consolidation, Fleet, Move, Policy, consolidate},
    solve,
};

fn default_pool() -> Key {
    Key::new(ApiVersion::V1, "default")
}

fn sold(cpus: i64, kind: &str, price: f64) -> InstanceType {
    let offerings = ZONES.map(|zone| Offering::new(zone, kind, price)).into();
    InstanceType::new(format!("c{cpus}-{price}"), capacity(cpus, 64), offerings)
}

/// Each CPU costs 1.
fn by_the_cpu(kind: &str) -> Vec<InstanceType> {
    [2, 4, 8, 16].map(|cpus| sold(cpus, kind, cpus as f64)).into()
}

/// Nodes by their CPUs and their number of one-CPU pods of `spec`, at 1 for each CPU.
fn fleet_of(types: Vec<InstanceType>, nodes: &[(i64, usize)], spec: &Value) -> Fleet {
    let kind = types[0].offerings[0].capacity_type.clone();
    let mut fleet = Fleet { problem: problem(Catalogue::new(types), vec![]), ..Fleet::default() };
    let template = pod(json!({"app": "web"}), json!({"cpu": 1}), spec.clone());
    for (at, &(cpus, pods)) in nodes.iter().enumerate() {
        let labels = [(keys::CAPACITY_TYPE, &*kind), (names::ZONE, ZONES[at % 3])];
        let mut node =
            ExistingNode::new(format!("n{at}"), labels.into_iter().collect(), capacity(cpus, 64));
        node.pods.extend((0..pods).map(|name| bound(&template, format!("p{at}-{name}"))));
        fleet.problem.nodes.push(node);
        fleet.candidates.push(Candidate::new(at, default_pool(), cpus as f64));
    }
    fleet
}

fn on_demand(nodes: &[(i64, usize)]) -> Fleet {
    fleet_of(by_the_cpu("on-demand"), nodes, &json!({}))
}

fn bound(template: &Pod, name: String) -> Arc<Pod> {
    let mut pod = template.clone();
    (pod.meta.name, pod.node_name) = (name, "some".into());
    Arc::new(pod)
}

fn with_policy(mut fleet: Fleet, policy: Policy) -> Fleet {
    fleet.policies.insert(default_pool(), policy);
    fleet
}

/// Has the naive validator check the move against the whole fleet.
fn validate(fleet: &Fleet, chosen: &Move) {
    let mut problem = fleet.problem.clone();
    problem.pods = chosen.pods.iter().chain(&chosen.spare).cloned().map(PendingPod::new).collect();
    chosen.removed.iter().for_each(|&node| problem.nodes[node].takes_pods = false);
    validator::check(&problem, &chosen.plan);
    let on_removed = chosen.removed.iter().flat_map(|&node| &problem.nodes[node].pods);
    assert!(on_removed.eq(&chosen.pods) && chosen.plan.unplaced.is_empty());

    let removed = fleet.candidates.iter().filter(|it| chosen.removed.contains(&it.node));
    let most: f64 = removed.map(|it| it.price * 0.9).sum();
    assert!(chosen.ceilings.iter().sum::<f64>() <= most * 1.000_001);
    assert!(
        chosen.plan.new_nodes.iter().zip(&chosen.ceilings).all(|(new, most)| new.price <= *most)
    );
}

fn describe(fleet: &Fleet) -> String {
    let Consolidation { moves, later, mut stays } = consolidate(fleet.clone());
    stays.sort_by_key(|(node, _)| *node);
    let moves = moves.iter().map(|it| {
        let mut prices: Vec<_> = it.plan.new_nodes.iter().map(|new| new.price as i64).collect();
        prices.sort_unstable();
        if fleet.problem.pods.is_empty() {
            validate(fleet, it);
        }
        format!("{:?} by {prices:?}, later {later:?}", it.removed)
    });
    moves.chain(stays.first().map(|(_, why)| why.to_string())).collect()
}

#[test]
fn nodes_that_cost_nothing_are_removed_but_not_replaced() {
    for (nodes, expected) in [(&[(4, 1); 3][..], 1), (&[(4, 3); 2], 2), (&[(8, 1)], 1)] {
        let mut fleet = fleet_of(vec![sold(4, "on-demand", 0.0)], nodes, &json!({}));
        fleet.candidates.iter_mut().for_each(|it| it.price = 0.0);
        while let Some(chosen) = consolidate(fleet.clone()).moves.pop() {
            assert!(chosen.plan.new_nodes.is_empty(), "{nodes:?}");
            fleet.apply(&chosen);
        }
        assert_eq!(fleet.candidates.len(), expected, "{nodes:?}");
    }
}

#[test]
fn the_move_that_saves_most_for_its_evictions_is_chosen() {
    let budget =
        |budget, nodes| with_policy(on_demand(nodes), Policy { budget, ..Policy::default() });
    let apart = required("podAntiAffinity", names::HOSTNAME, "web");
    let mut pending = on_demand(&[(4, 2), (4, 2)]);
    let late = pod(json!({}), json!({"cpu": 2}), json!({}));
    pending.problem.pods.push(PendingPod::new(Arc::new(late)));
    let mut limited = on_demand(&[(8, 1)]);
    limited.problem.pools[0].headroom.set("cpu", Quantity::ZERO);
    for (fleet, expected) in [
        (on_demand(&[(8, 5), (8, 3)]), "[1] by [], later []"),
        (on_demand(&[(8, 2)]), "[0] by [2], later []"),
        (
            fleet_of(vec![sold(4, "on-demand", 4.0)], &[(4, 1); 3], &json!({})),
            "[0, 1] by [], later []",
        ),
        (on_demand(&[(16, 10)]), "[0] by [2, 8], later []"),
        (on_demand(&[(8, 4), (8, 3), (8, 2), (8, 1)]), "[1, 2, 3] by [2], later []"),
        // The pods of 3 do not go to 1 or 2, which are to follow.
        (budget(1, &[(8, 4), (8, 2), (8, 2), (8, 1)][..]), "[3] by [], later [1, 2]"),
        (budget(0, &[(8, 1), (8, 1)]), ""),
        (fleet_of(by_the_cpu("on-demand"), &[(2, 1), (8, 1)], &apart), "[1] by [2], later []"),
        (pending, "[1] by [2], later []pod default/ is expected on it"),
        (
            on_demand(&[(4, 4), (4, 3)]),
            "pod default/p0-1 fits on no other node; a move would change the price from 4.0000 to 4.0000 per hour, and must bring it to 3.6000 or less",
        ),
        (limited, "pod default/p0-0 fits nowhere else: pool default: limit reached for cpu"),
    ] {
        assert_eq!(describe(&fleet), expected);
    }
}

#[test]
fn a_move_leaves_the_room_that_the_scheduler_wastes() {
    let moved_beside = |staying: &[(i64, usize)]| {
        let types = vec![sold(2, "on-demand", 2.5), sold(6, "on-demand", 6.0)];
        let mut fleet = fleet_of(types, &[&[(32, 0)], staying].concat(), &json!({}));
        fleet.candidates.truncate(1);
        for (name, cpu) in [3, 3, 2, 2, 2].into_iter().enumerate() {
            let template = pod(json!({}), json!({"cpu": cpu}), json!({}));
            fleet.problem.nodes[0].pods.push(bound(&template, name.to_string()));
        }
        describe(&fleet)
    };
    // The five pods fit two nodes of 6 CPUs, and new nodes are held for their own pods.
    assert_eq!(moved_beside(&[]), "[0] by [6, 6], later []");
    // On running nodes, the scheduler puts one of 3 CPUs on each.
    assert_eq!(moved_beside(&[(6, 0), (6, 0)]), "[0] by [2], later []");
}

#[test]
fn pods_with_less_choice_are_evicted_first() {
    let first = |specs: &[Value]| {
        // The nodes in zones a and b stay, and have room for two pods each.
        let mut fleet = on_demand(&[(4, 2), (4, 2), (16, 0)]);
        fleet.candidates.drain(..2);
        for (name, spec) in specs.iter().enumerate() {
            let template = pod(json!({"app": name.to_string()}), json!({"cpu": 1}), spec.clone());
            fleet.problem.nodes[2].pods.push(bound(&template, name.to_string()));
        }
        let chosen = consolidate(fleet).moves.remove(0);
        assert_eq!((chosen.plan.new_nodes.len(), chosen.spare.len()), (0, 0), "{specs:?}");
        chosen.first
    };
    let (any, zone) = (|| json!({}), |zone| json!({"nodeSelector": {names::ZONE: zone}}));
    let on_demand = json!({"nodeSelector": {keys::CAPACITY_TYPE: "on-demand"}});
    assert_eq!(first(&[any(), any(), zone("a"), zone("a")]), [2, 3]);
    assert_eq!(first(&[any(), any(), zone("b"), zone("b")]), [2, 3]);
    assert_eq!(first(&[any(), required("podAntiAffinity", names::HOSTNAME, "1")]), [1]);
    assert!(first(&[zone("a"), zone("b")]).is_empty());
    assert!(first(&[any(), on_demand]).is_empty());
}

#[test]
fn a_move_keeps_every_policy() {
    let single = |types| fleet_of(types, &[(8, 8)], &json!({}));
    let priced = |price| single(vec![sold(8, "on-demand", price)]);
    let saving =
        |min_saving, price| with_policy(priced(price), Policy { min_saving, ..Policy::default() });
    let balanced = |price| {
        with_policy(
            priced(price),
            Policy { totals: Some((8.0, 9.0)), is_balanced: true, ..Policy::default() },
        )
    };
    let spot = |count: i32, spot_to_spot| {
        let types = (0..count).map(|at| sold(8, "spot", 4.0 + f64::from(at) / 10.0));
        Fleet { spot_to_spot, ..single(types.collect()) }
    };
    let flexible = |second| {
        let mut fleet = single(vec![sold(8, "on-demand", 4.0), sold(8, "on-demand", second)]);
        let mut two = RequirementSpec::new(names::INSTANCE_TYPE, Operator::Exists, [""; 0]);
        two.min_values = Some(2);
        Arc::make_mut(&mut fleet.problem.pools[0].pool).template.requirements.push(two);
        fleet
    };
    let weighted = |price| {
        let mut fleet = priced(4.0);
        let mut heavy = priced(price).problem.pools.remove(0);
        let pool = Arc::make_mut(&mut heavy.pool);
        (pool.weight, pool.meta.name) = (1, "heavy".into());
        fleet.problem.pools.push(heavy);
        fleet
    };
    for (fleet, expected) in [
        (priced(7.6), "from 8.0000 to 7.6000 per hour, and must bring it to 7.2000"),
        (priced(7.2), "[0] by [7]"),
        (saving(0.5, 5.0), "must bring it to 4.0000"),
        (balanced(5.0), "scores 0.38 under the policy Balanced"),
        (balanced(4.0), "[0] by [4]"),
        (spot(20, false), "would save 4.0000 per hour, but the feature gate"),
        (spot(14, true), "only 14 spot instance types"),
        (spot(20, true), "[0] by [4]"),
        (fleet_of(by_the_cpu("spot"), &[(8, 5), (8, 3)], &json!({})), "[1] by []"),
        (flexible(7.5), "do not meet minValues of node.kubernetes.io/instance-type"),
        (flexible(7.0), "[0] by [4]"),
        (weighted(6.0), "[0] by [6]"),
        (
            single((0..300).map(|at| sold(8, "on-demand", 303.0 - f64::from(at))).collect()),
            "by [4]",
        ),
    ] {
        let found = describe(&fleet);
        assert!(found.contains(expected), "{expected:?} is not in {found:?}");
    }
    let moves = consolidate(spot(20, true)).moves;
    let types = moves[0].plan.new_nodes[0].requirements.get(names::INSTANCE_TYPE).unwrap();
    assert_eq!(types.listed().unwrap().count(), 15);
    assert_eq!(consolidate(saving(0.0, 8.0)).moves, []);
}

/// Makes moves until there are none, and returns how many pods were moved.
fn run_to_rest(fleet: &mut Fleet) -> usize {
    let mut moved = 0;
    for pass in 0..50 {
        fleet.pass = pass;
        let (moves, policies) = (consolidate(fleet.clone()).moves, fleet.policies.clone());
        if moves.is_empty() {
            return moved;
        }
        for chosen in moves {
            validate(fleet, &chosen);
            moved += chosen.pods.len();
            fleet.apply(&chosen);
        }
        fleet.policies = policies;
    }
    panic!("the moves do not end");
}

fn price(fleet: &Fleet) -> f64 {
    fleet.candidates.iter().map(|it| it.price).sum()
}

#[test]
fn under_a_small_budget_each_pod_moves_once() {
    let policy = Policy { budget: 1, ..Policy::default() };
    let mut fleet = with_policy(on_demand(&[(8, 2); 12]), policy);
    assert_eq!((run_to_rest(&mut fleet), price(&fleet)), (18, 24.0));
}

#[test]
fn every_group_of_a_large_fleet_moves_and_keeps_the_spread_of_the_whole() {
    let mut fleet = fleet_of(by_the_cpu("on-demand"), &[(4, 1); 270], &spread(names::ZONE, "web"));
    assert_eq!(consolidate(fleet.clone()).moves.len(), 3);
    run_to_rest(&mut fleet);
    assert!(price(&fleet) <= 270.0 * 1.04, "{}", price(&fleet));
}

/// The nodes that the solver launches for a random problem, with about half of their pods.
fn shrunk(rng: &mut Rng) -> Fleet {
    let mut problem: Problem = some_problem(rng);
    problem.nodes.retain(|node| node.takes_pods);
    problem.pods.retain(|it| it.pod.node_name.is_empty());
    let mut plan = solve(&problem);
    let pods = std::mem::take(&mut problem.pods).into_iter().enumerate();
    let pods = pods.map(|(at, it)| bound(&it.pod, format!("pod-{at}"))).collect();
    plan.new_nodes.iter_mut().for_each(|new| new.pods.retain(|_| rng.bool()));
    let mut fleet = Fleet { problem, spot_to_spot: rng.bool(), ..Fleet::default() };
    fleet.apply(&Move { pods, plan, ..Move::default() });
    for supply in &fleet.problem.pools {
        let budget = [1, 2, usize::MAX][rng.usize(..3)];
        fleet.policies.insert(supply.pool.key(), Policy { budget, ..Policy::default() });
    }
    fleet
}

#[test]
fn random_moves_are_valid_and_end_and_prices_that_wobble_start_no_more() {
    let (mut before, mut after) = (0.0, 0.0);
    for seed in 0..150 {
        println!("seed {seed}");
        let mut fleet = shrunk(&mut Rng::with_seed(seed));
        before += price(&fleet);
        run_to_rest(&mut fleet);
        after += price(&fleet);
    }
    assert!(after < 0.8 * before, "{before} fell only to {after}");

    let rng = &mut Rng::with_seed(1);
    for _ in 0..20 {
        let mut wobble = |price: f64| price * (0.96 + 0.08 * rng.f64());
        let mut fleet = on_demand(&[(16, 16), (8, 8), (8, 8), (4, 4), (2, 2)]);
        fleet.candidates.iter_mut().for_each(|it| it.price = wobble(it.price));
        let supply = &mut fleet.problem.pools[0];
        supply.catalogue = supply.catalogue.map_types(|it| {
            it.offerings.iter_mut().for_each(|offering| offering.price = wobble(offering.price));
        });
        assert_eq!(consolidate(fleet).moves, []);
    }
}

fn soft_spread(key: &str) -> Value {
    let mut spec = spread(key, "web");
    spec["topologySpreadConstraints"][0]["whenUnsatisfiable"] = "ScheduleAnyway".into();
    spec
}

fn soft_anti_affinity(key: &str) -> Value {
    let preferred = json!([{"weight": 1, "podAffinityTerm": term(key, "web")}]);
    json!({"affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}})
}

#[test]
fn replicas_that_prefer_to_be_apart_get_and_keep_three_domains() {
    for key in [names::HOSTNAME, names::ZONE] {
        for spec in [soft_spread(key), soft_anti_affinity(key)] {
            let tiny = pod(json!({"app": "web"}), json!({"cpu": "100m"}), spec.clone());
            for (replicas, expected) in [(2, &[1, 1][..]), (10, &[3, 3, 4])] {
                let plan = solve(&problem(
                    Catalogue::new(by_the_cpu("on-demand")),
                    vec![tiny.clone(); replicas],
                ));
                let mut sizes: Vec<_> = plan.new_nodes.iter().map(|it| it.pods.len()).collect();
                sizes.sort_unstable();
                assert_eq!(sizes, expected, "{spec}");
            }
            let fleet = |nodes: &[_]| fleet_of(by_the_cpu("on-demand"), nodes, &spec);
            let mut crowded = fleet(&[(32, 0)]);
            crowded.problem.nodes[0].pods.extend((0..20).map(|at| bound(&tiny, at.to_string())));
            assert_eq!(describe(&crowded), "[0] by [2, 2, 2], later []", "{spec}");
            let mut three = fleet(&[(2, 1); 3]);
            assert_eq!(consolidate(three.clone()).moves, [], "{spec}");
            three.problem.max_new_nodes = Some(0);
            assert!(describe(&three).contains("prefers to be apart"), "{spec}");
            let moves = consolidate(fleet(&[(2, 1); 6])).moves;
            assert_eq!(moves.iter().map(|it| it.removed.len()).collect::<Vec<_>>(), [3], "{spec}");
        }
    }
}

#[test]
fn a_move_must_be_worth_its_evictions_for_the_pools_bill() {
    let in_pool = |bill| {
        let policy = Policy { totals: Some((bill, 20.0)), ..Policy::default() };
        describe(&with_policy(on_demand(&[(8, 4)]), policy))
    };
    assert_eq!(in_pool(100.0), "[0] by [4], later []");
    assert!(in_pool(200.0).contains("too little of its pool's bill"));
}
