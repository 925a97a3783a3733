//! From deployments to instance types.

use super::*;

#[test]
fn annotations_override_the_template_and_bad_ones_are_named() {
    let gpus = [("~gpu-count", "2"), ("~gpu-type", "amd.com/gpu")];
    let spot = [("~labels", " karpenter.sh/capacity-type = spot ,\r\n")];
    for (annotations, expected) in [
        (&[][..], Ok("cpu=2 memory=8Gi pods=110 on-demand 0.0920")),
        (&[("~cpu", " 4\n"), ("~maxPods", "30")], Ok("cpu=4 memory=8Gi pods=30 on-demand 0.1520")),
        (&gpus, Ok("amd.com/gpu=2 cpu=2 memory=8Gi pods=110 on-demand 2.0920")),
        (&spot, Ok("cpu=2 memory=8Gi pods=110 spot 0.0368")),
        (
            &[("joiner/price", "1.5"), ("~gpu-count", "0")],
            Ok("cpu=2 memory=8Gi pods=110 on-demand 1.5000"),
        ),
        (&[("~memory", "8GB")], Err("kubernetes.io/memory")),
        (&[("~cpu", "0")], Err("its cpu is unknown")),
        (&[("~cpu", "-1")], Err("use zero or more")),
        (&[("joiner/price", "$1")], Err("write a number")),
        (&[("joiner/price", "NaN")], Err("write a number")),
        (&[("~labels", "team")], Err("write key=value")),
        (&[("~taints", "gpu=yes")], Err("write key=value:NoSchedule")),
    ] {
        let it =
            blueprint(annotated(annotations), json!({})).instance_type(&Cluster::default(), None);
        let found = it.map(|it| {
            let sizes = it.capacity.entries().map(|(name, amount)| format!("{name}={amount} "));
            let first = &it.offerings[0];
            format!("{}{} {:.4}", sizes.collect::<String>(), first.capacity_type, first.price)
        });
        match (&found, expected) {
            (Ok(found), Ok(expected)) => assert_eq!(found, expected),
            (Err(found), Err(words)) if found.contains(words) => {}
            _ => panic!("{annotations:?} gave {found:?}"),
        }
    }
}

#[test]
fn a_type_has_the_labels_and_the_lasting_taints_of_its_nodes() {
    let taint = |key| json!({"key": key, "effect": "NoSchedule"});
    let bootstrap = registration(json!({
        "kubeletExtraArgs": [{"name": "node-labels", "value": "disk=hdd,tier=web,host={{ ds.id }}"}],
        "taints": [taint("gpu"), taint("cni"), taint("node.cluster.x-k8s.io/uninitialized")],
    }));
    let labels = json!({"node-role.kubernetes.io/worker": "", "only-on-machine": "yes"});
    let stated =
        [("~labels", "disk=ssd,node.kubernetes.io/instance-type=m5"), ("~taints", "a=b:NoExecute")];
    let patch =
        merged(annotated(&stated), json!({"spec": {"template": {"metadata": {"labels": labels}}}}));
    let mut pool = pool(Vec::new());
    pool.template.startup_taints = vec![Taint::new("cni", Effect::NoSchedule)];
    let it = blueprint(patch, bootstrap).instance_type(&Cluster::default(), Some(&pool)).unwrap();
    let expected = json!({
        "disk": "ssd", "tier": "web", "node-role.kubernetes.io/worker": "",
        "kubernetes.io/arch": "arm64", "kubernetes.io/os": "linux",
    });
    assert_eq!(json!(it.labels), expected);
    let taints: Vec<_> = it.taints.iter().map(Taint::to_string).collect();
    assert_eq!(taints, ["a=b:NoExecute", "gpu:NoSchedule"]);
}

#[test]
fn failure_domains_are_zones() {
    let (list, map) = (json!([{"name": "a"}, {"name": "b"}]), json!({"a": {}, "b": {}}));
    let pinned = in_spec(json!({"failureDomain": "b"}));
    let labelled = annotated(&[("~labels", "topology.kubernetes.io/zone=east")]);
    for (domains, patch, expected) in [
        (&list, json!({}), "a>a b>b"),
        (&map, json!({}), "a>a b>b"),
        (&Value::Null, json!({}), ">"),
        (&list, pinned.clone(), "b>b"),
        (&list, labelled.clone(), ">east"),
        (&list, merged(pinned, labelled), "b>east"),
        (&list, annotated(&[("joiner/failure-domains", "1 = east-1, 2")]), "1>east-1 2>2"),
        (&list, annotated(&[("joiner/failure-domains", "")]), ">"),
    ] {
        let cluster = read(json!({"status": {"failureDomains": domains}}));
        let found = blueprint(patch, json!({})).placements(&cluster).unwrap().into_iter();
        let found =
            found.map(|it| format!("{}>{}", it.failure_domain.unwrap_or_default(), it.zone));
        assert_eq!(found.collect::<Vec<_>>().join(" "), expected);
    }
}

#[test]
fn a_failure_domain_is_chosen_only_for_a_user_or_a_pod_that_asks() {
    let (both, none) = (&["zone-a", "zone-b"][..], &[][..]);
    let listed = annotated(&[("joiner/failure-domains", "zone-a,zone-b")]);
    // The Cluster's domains, the deployment, and the zones of the pool and of the claim.
    for (domains, patch, of_pool, of_claim, expected) in [
        (both, json!({}), Some(none), both, None),
        (both, json!({}), None, none, None),
        (both, json!({}), Some(none), &both[..1], Some("zone-a")),
        (both, json!({}), Some(both), both, Some("zone-a")),
        (both, json!({}), None, both, Some("zone-a")),
        (both, listed, Some(none), both, Some("zone-a")),
        (&both[..1], json!({}), Some(none), none, Some("zone-a")),
    ] {
        let domains: Value = domains.iter().map(|it| json!({"name": it})).collect();
        let cluster = read(json!({"status": {"failureDomains": domains}}));
        let mut request = request();
        request.template.pool = of_pool.map(|it| pool(one_of(names::ZONE, it)).into());
        Arc::make_mut(&mut request.claim.spec).requirements = one_of(names::ZONE, of_claim);
        let blueprint = blueprint(patch, json!({}));
        let placement = blueprint.placement_for(&cluster, &request).unwrap().unwrap();
        let made =
            clones::machine(VERSION, "m", &blueprint.deployment, &placement, &request).unwrap();
        assert_eq!(made["spec"]["failureDomain"].as_str(), expected, "{of_pool:?} {of_claim:?}");
        let launch = read::<Machine>(made).launch().unwrap();
        assert_eq!(launch.offering.zone, expected.unwrap_or_default());
        assert!(!launch.labels.keys().any(names::describes_machine), "{:?}", launch.labels);
    }
}

#[test]
fn amd64_is_assumed_unless_the_deployment_or_the_pool_says_otherwise() {
    let stated = annotated(&[("~labels", "kubernetes.io/arch=arm64")]);
    for (patch, required, expected) in [
        (json!({}), &[][..], (Some("amd64"), true)),
        (json!({}), &["amd64", "arm64"], (Some("amd64"), true)),
        (json!({}), &["arm64"], (None, false)),
        (stated, &[], (Some("arm64"), false)),
    ] {
        let mut blueprint = blueprint(patch, json!({}));
        Arc::make_mut(&mut blueprint.infrastructure).status["nodeInfo"].take();
        let pool = pool(one_of(names::ARCH, required));
        let it = blueprint.instance_type(&Cluster::default(), Some(&pool)).unwrap();
        assert_eq!((it.labels.get(names::ARCH), it.is_arch_assumed), expected, "{required:?}");
    }
}

#[test]
fn a_default_price_follows_the_stated_ones() {
    for (stated, expected) in [("46", "92.000"), ("0", "0.184")] {
        let double = [("~cpu", "4"), ("~memory", "16Gi")];
        let named = merged(annotated(&double), json!({"metadata": {"name": "double"}}));
        let mut types = [annotated(&[("joiner/price", stated)]), named]
            .map(|it| blueprint(it, json!({})).instance_type(&Cluster::default(), None).unwrap());
        scale_default_prices(&mut types, |name| name == "small");
        let [small, double] = types.map(|it| it.offerings[0].price);
        assert_eq!((small.to_string(), format!("{double:.3}")), (stated.into(), expected.into()));
    }
}

#[test]
fn a_place_is_held_until_the_watch_must_have_shown_its_machine() {
    let (mut places, start) = (Places::default(), tokio::time::Instant::now());
    let take = |places: &mut Places, name, watched: &[Machine], minutes| {
        places.take(("small", 2), name, watched, start + Duration::from_mins(minutes))
    };
    let watched = [machine(json!({}))];
    assert!(take(&mut places, "joiner-u", &[], 0));
    assert!(take(&mut places, "b", &watched, 0), "a Machine counts once");
    assert!(!take(&mut places, "c", &[], 1));
    assert!(take(&mut places, "b", &watched, 1), "a claim keeps its place");
    places.note(&machine(json!({"metadata": {"deletionTimestamp": NOW}})));
    assert!(!take(&mut places, "c", &watched, 1));
    assert!(take(&mut places, "c", &[], 1));
    assert!(take(&mut places, "d", &watched, 3), "neither b nor c was made");
}

#[test]
fn the_maximum_counts_replicas_and_joiners_machines() {
    let machines = [machine(json!({})), Machine::default()];
    for (max, expected) in [("5", Some(Some(3))), ("1", Some(Some(0))), ("many", None)] {
        let room = blueprint(annotated(&[(keys::MAX_SIZE, max)]), json!({})).room(&machines);
        assert_eq!(room.ok(), expected, "{max}");
    }
}

#[test]
fn a_class_without_a_selector_selects_the_members() {
    let [member, gpu] = [keys::MEMBER, "gpu"].map(|key| Labels::from_iter([(key, "")]));
    for (given, expected) in [
        (Value::Null, [true, false]),
        (json!({}), [true, true]),
        (json!({"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}), [false, true]),
    ] {
        let class = NodeClass::new("a", json!({"scalableResourceSelector": given}));
        assert_eq!([&member, &gpu].map(selector(Some(&class)).unwrap()), expected, "{given}");
    }
}

#[test]
fn an_offering_is_set_aside_for_a_while_or_until_its_template_changes() {
    let (mut set_aside, launch) = (SetAside::default(), machine(json!({})).launch().unwrap());
    let after = |minutes| NOW + Duration::from_mins(minutes);
    set_aside.note(&machine(json!({})));
    assert!(!set_aside.has(&launch.offering, &launch.source, NOW));
    set_aside.note(&machine(annotated(&[(keys::NEVER_PROVISIONED, &NOW.to_string())])));
    let mended =
        deployment(in_spec(json!({"infrastructureRef": {"name": "two"}}))).source().unwrap();
    for (source, minutes, expected) in
        [(&launch.source, 9, true), (&launch.source, 10, false), (&mended, 0, false)]
    {
        assert_eq!(set_aside.has(&launch.offering, source, after(minutes)), expected, "{minutes}");
    }

    let (mut elsewhere, mut unplaced) = (launch.offering.clone(), launch.clone());
    (elsewhere.zone, unplaced.offering.zone) = ("zone-b".into(), String::new());
    assert!(!set_aside.has(&elsewhere, &launch.source, NOW));
    let (unplaced, now) = (json!(unplaced).to_string(), NOW.to_string());
    set_aside
        .note(&machine(annotated(&[(keys::NEVER_PROVISIONED, &now), (keys::LAUNCH, &unplaced)])));
    assert!(set_aside.has(&elsewhere, &launch.source, NOW));
}

#[test]
fn a_classes_conditions_change_only_with_the_findings() {
    let ready = json!({"type": "Ready", "status": "True"});
    let mut class: NodeClass = read(json!({"status": {"conditions": [ready]}}));
    let findings = Findings { unedited: vec!["talos".into()], ..Findings::default() };
    class.status.conditions = conditions(&class, &findings, NOW);
    let stored = &class.status.conditions;
    let kinds = ["Ready", "DeploymentsUsable", "KubeletConfigured"];
    assert_eq!(kinds.map(|it| stored.is_true(it)), [true, true, false]);
    assert_eq!(conditions(&class, &findings, NOW + Duration::from_mins(1)), *stored);
    assert!(conditions(&class, &Findings::default(), NOW).is_true("KubeletConfigured"));
}
