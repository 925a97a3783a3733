//! Laws that merges, patches, quantities and requirements obey for any input.

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use serde_json::{Value, json};

use crate::{
    merge::{self, Keyed},
    *,
};

fn word() -> impl Strategy<Value = String> {
    select(vec!["a", "b", "c", "1", "2", "7", ""]).prop_map(String::from)
}

fn unique<T: Keyed + std::fmt::Debug>(
    entry: impl Strategy<Value = T>,
) -> impl Strategy<Value = Vec<T>> {
    vec(entry, 0..5).prop_map(|entries| {
        let mut list = Vec::new();
        merge::add_missing(&mut list, &entries);
        list
    })
}

fn taints() -> impl Strategy<Value = Vec<Taint>> {
    let effect = select(vec![Effect::NoSchedule, Effect::NoExecute]);
    unique((word(), word(), effect).prop_map(|(k, v, effect)| Taint::new(k, effect).with_value(v)))
}

fn labels() -> impl Strategy<Value = Labels> {
    vec((word(), word()), 0..5).prop_map(Labels::from_iter)
}

fn owner() -> impl Strategy<Value = OwnerRef> {
    (word(), word()).prop_map(|(name, uid)| OwnerRef { name, uid, ..OwnerRef::default() })
}

fn meta() -> impl Strategy<Value = Meta> {
    (labels(), labels(), unique(word()), unique(owner())).prop_map(
        |(labels, annotations, finalizers, owners)| Meta {
            resource_version: "9".into(),
            labels,
            annotations,
            finalizers,
            owners,
            ..Meta::default()
        },
    )
}

fn node_json(meta: &Meta, taints: &[Taint]) -> Value {
    let mut node = json!({});
    // Merging drops the nulls that stand for empty lists, as the API server does.
    let list = |entries: Value| if entries == json!([]) { Value::Null } else { entries };
    let whole = json!({
        "metadata": {
            "resourceVersion": meta.resource_version,
            "labels": meta.labels,
            "annotations": meta.annotations,
            "finalizers": list(json!(meta.finalizers)),
            "ownerReferences": list(json!(meta.owners)),
        },
        "spec": {"taints": list(json!(taints))},
    });
    json_patch::merge(&mut node, &whole);
    node
}

fn diff(before: &(Meta, Vec<Taint>), after: &(Meta, Vec<Taint>)) -> Option<Value> {
    Patch::new()
        .metadata(&before.0, &after.0)
        .list(&["spec", "taints"], &before.1, &after.1)
        .against(&before.0)
}

fn spec() -> impl Strategy<Value = RequirementSpec> {
    use Operator::*;
    let operator = select(vec![In, NotIn, Exists, DoesNotExist, Gt, Lt, Gte, Lte]);
    (operator, vec(word(), 1..3)).prop_map(|(op, values)| RequirementSpec::new("k", op, values))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn applying_a_diff_gives_the_wanted_object(before in (meta(), taints()), after in (meta(), taints())) {
        let mut node = node_json(&before.0, &before.1);
        json_patch::merge(&mut node, &diff(&before, &after).unwrap_or(json!({})));
        prop_assert_eq!(node, node_json(&after.0, &after.1));
    }

    #[test]
    fn no_change_gives_no_patch(object in (meta(), taints())) {
        prop_assert_eq!(diff(&object, &object), None);
    }

    #[test]
    fn a_patch_names_only_what_changed_and_locks_only_for_lists(
        before in (meta(), taints()), labels in labels(), taints in taints(),
    ) {
        let after = (Meta { labels, ..before.0.clone() }, taints);
        let patch = diff(&before, &after).unwrap_or_default();
        for key in before.0.labels.keys().chain(after.0.labels.keys()) {
            let changed = before.0.labels.get(key) != after.0.labels.get(key);
            prop_assert_eq!(patch["metadata"]["labels"].get(key).is_some(), changed);
        }
        prop_assert_eq!(patch["metadata"].get("resourceVersion").is_some(), before.1 != after.1);
    }

    #[test]
    fn merges_are_idempotent(mut node in (meta(), taints()), labels in labels(), taints in taints(), owner in owner()) {
        let merge_into = |node: &mut (Meta, Vec<Taint>)| {
            node.0.labels.overlay(&labels);
            node.0.add_finalizer("a");
            node.0.set_owner(owner.clone());
            merge::add_missing(&mut node.1, &taints);
        };
        merge_into(&mut node);
        let once = node.clone();
        merge_into(&mut node);
        prop_assert_eq!(node.0.owners.iter().filter(|held| held.uid == owner.uid).count(), 1);
        prop_assert_eq!(node, once);
    }

    #[test]
    fn a_replayed_change_keeps_what_others_did(before in taints(), after in taints(), current in taints()) {
        let merged = merge::replay(&before, &after, &current);
        for taint in before.iter().chain(&after).chain(&current) {
            let find = |list: &[Taint]| list.iter().find(|held| held.same_key(taint)).cloned();
            let winner = if find(&before) == find(&after) { &current } else { &after };
            prop_assert_eq!(find(&merged), find(winner));
        }
    }

    #[test]
    fn a_quantity_survives_printing(text in "-?[0-9]{1,6}(\\.[0-9]{1,12})?(|n|m|k|G|Ki|Gi|e-4|e7)") {
        let amount: Quantity = text.parse().unwrap();
        prop_assert_eq!(amount.to_string().parse(), Ok(amount));
    }

    #[test]
    fn requirements_allow_what_each_of_them_allows(specs in vec(spec(), 1..4), value in proptest::option::of(word())) {
        let value = value.as_deref();
        let all: Requirements = specs.iter().collect();
        let combined = all.get("k").unwrap();
        let expected = specs.iter().all(|spec| spec.matches(value));
        prop_assert_eq!(combined.matches(value), expected);
        prop_assert_eq!(all.to_specs().iter().all(|spec| spec.matches(value)), expected);
        prop_assert!(!expected || combined.matches(None) || combined.example().is_some());
        prop_assert!(combined.example().is_none_or(|example| combined.allows(&example)));
    }
}
