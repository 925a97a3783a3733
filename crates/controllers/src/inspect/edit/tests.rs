use lifecycle_api::keys;
use lifecycle_core::names;
use serde_json::{Value, json};

use super::*;
use crate::testing::*;

/// Previews `edit` of a pool with `patch`, whose spot nodes `a` and `b` cost 0.04 and are full.
fn of(patch: Value, edit: Value, more: &[Value]) -> EditPreview {
    let old = with(
        pool("default", json!({"spec": {"disruption": {"budgets": [{"nodes": "1"}]}}})),
        patch,
    );
    let hash = serde_json::from_value::<Pool>(old.clone()).unwrap().hash;
    let stamp = json!({"metadata": {"annotations": {keys::HASH: hash, keys::HASH_VERSION: "v3"}}});
    let stamp = with(stamp, annotated(keys::TEMPLATE_KEYS, "{}"));
    let stamp = with(stamp, json!({"spec": {"expireAfter": "720h"}}));
    let full = json!({"spec": {"containers": [{"resources": {"requests": {"cpu": "1500m"}}}]}});
    let fleet = |pool: Value| {
        let fixture = Fixture::new([pool]);
        for name in ["a", "b"] {
            fixture.put(claim_at(Stage::Initialized, name, stamp.clone()));
            fixture.put(node(name, json!({})));
            fixture.put(pod(name, name, full.clone()));
        }
        more.iter().for_each(|object| fixture.put(object.clone()));
        fixture
    };
    let (before, after) = (fleet(old.clone()), fleet(with(old, edit)));
    let key = before.pool("default").key();
    let supply = Supply {
        catalogues: [(key.clone(), catalogue())].into_iter().collect(),
        ..Supply::default()
    };
    before
        .snapshot(|before| after.snapshot(|at| preview(before, &supply, at, &supply, &[key], true)))
}

fn summary(found: &EditPreview) -> String {
    let row = |it: &Replaced| {
        let holds: String = it.holds.iter().map(|hold| format!(" {}", hold.reason)).collect();
        format!("{} {}{holds}, ", it.node, it.reason)
    };
    let rows: String = found.nodes.iter().map(row).collect();
    format!("{rows}{:.2}", found.after.price_per_hour.unwrap())
}

fn template(spec: Value) -> Value {
    json!({"spec": {"template": {"spec": spec}}})
}

fn require(key: &str, value: &str) -> Value {
    template(json!({"requirements": [{"key": key, "operator": "In", "values": [value]}]}))
}

#[test]
fn an_edit_lists_its_nodes_their_holds_and_the_price() {
    let (none, spec) = (|| json!({}), |spec| json!({"spec": spec}));
    let dear = || require(keys::CAPACITY_TYPE, "on-demand");
    let limit = |nodes| spec(json!({"limits": {"nodes": nodes}}));
    let replicas = |count| spec(json!({"replicas": count}));
    let both =
        |hold, price| format!("a RequirementsDrifted{hold}, b RequirementsDrifted{hold}, {price}");
    let labelled = || spec(json!({"template": {"metadata": {"labels": {"team": "web"}}}}));
    let tainted = template(json!({"taints": [{"key": "new", "effect": "NoSchedule"}]}));
    for (patch, edit, expected) in [
        (none(), none(), "0.08".into()),
        (none(), spec(json!({"weight": 5})), "0.08".into()),
        (none(), require(names::ZONE, "zone-a"), "0.08".into()),
        (none(), template(json!({"expireAfter": "43200m"})), "0.08".into()),
        (dear(), none(), "0.08".into()),
        (dear(), spec(json!({"weight": 5})), both("", "0.20")),
        (none(), dear(), both("", "0.20")),
        (none(), require(names::INSTANCE_TYPE, "large"), both("", "0.32")),
        (limit(3), dear(), both("", "0.20")),
        (limit(2), dear(), both(" LimitReached", "0.08")),
        (with(limit(2), annotated(keys::REPLACEMENT, "delete-first")), dear(), both("", "0.20")),
        (
            none(),
            with(dear(), spec(json!({"disruption": {"budgets": [{"nodes": "0"}]}}))),
            both(" DisruptionBudget", "0.20"),
        ),
        (
            none(),
            tainted,
            "a NodePoolDrifted PodsDoNotFit, b NodePoolDrifted PodsDoNotFit, 0.08".into(),
        ),
        (annotated(keys::PAUSED, true), dear(), both(" Paused", "0.20")),
        (none(), labelled(), "a NodePoolDrifted, b NodePoolDrifted, 0.08".into()),
        (annotated(keys::METADATA_UPDATES, "in-place"), labelled(), "0.08".into()),
        (none(), limit(1), "0.08".into()),
        (annotated(keys::ENFORCE_LIMITS, true), limit(1), "a OverLimit, 0.04".into()),
        (replicas(2), dear(), both("", "0.20")),
        (with(replicas(2), limit(2)), dear(), both(" LimitReached", "0.08")),
        (replicas(2), replicas(3), "0.12".into()),
        (replicas(2), replicas(0), "a Surplus, b Surplus, 0.00".into()),
    ] {
        assert_eq!(summary(&of(patch.clone(), edit.clone(), &[])), expected, "{patch} {edit}");
    }
}

#[test]
fn a_node_says_which_part_of_the_edit_and_which_object_decide() {
    let protected = [node("b", annotated(keys::DO_NOT_DISRUPT, true))];
    for (edit, why) in [
        (template(json!({"expireAfter": "1h"})), "the template changes in expireAfter"),
        (
            require(names::ZONE, "zone-b"),
            "the requirements rule out topology.kubernetes.io/zone=zone-a",
        ),
        (require("team", "web"), "the requirements ask for the label team"),
    ] {
        let found = of(json!({}), edit, &protected);
        let [a, b] = &found.nodes[..] else { panic!("{found:?}") };
        assert_eq!(
            (&*a.message, a.pods, a.holds.len(), found.pools[0].at_once),
            (why, 1, 0, Some(1))
        );
        assert_eq!(b.holds[0].message, "the Node has the annotation karpenter.sh/do-not-disrupt");
    }
}
