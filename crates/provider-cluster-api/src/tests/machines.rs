//! From a request to a Machine and its clones, and from a Machine to an instance.

use super::*;

#[test]
fn labels_and_taints_are_merged_into_each_format() {
    let labels = Labels::from_iter([("team", "a")]);
    let taints = [Taint::new("new", Effect::NoExecute), Taint::new("old", Effect::NoSchedule)];
    let [new, old] = taints.clone().map(|it| json!(it));
    let argument = |name, value| json!({"name": name, "value": value});
    let (list, map) = (Format::Kubeadm { has_map: false }, Format::Kubeadm { has_map: true });
    let node =
        |arguments, taints| registration(json!({"kubeletExtraArgs": arguments, "taints": taints}));
    let arguments = |arguments| registration(json!({"kubeletExtraArgs": arguments}));
    let agent =
        |labels, taints| json!({"agentConfig": {"nodeLabels": labels, "nodeTaints": taints}});
    for (format, before, after) in [
        (list, Value::Null, node(json!([argument("node-labels", "team=a")]), json!([new, old]))),
        (map, json!({}), node(json!({"node-labels": "team=a"}), json!([new, old]))),
        (
            list,
            node(
                json!([argument("node-labels", "team=b,id={{ ds.id }}"), argument("v", "2")]),
                json!([old]),
            ),
            node(
                json!([argument("v", "2"), argument("node-labels", "id={{ ds.id }},team=a")]),
                json!([old, new]),
            ),
        ),
        (
            map,
            arguments(json!({"register-with-taints": "old=:NoSchedule"})),
            arguments(
                json!({"register-with-taints": "old=:NoSchedule,new:NoExecute", "node-labels": "team=a"}),
            ),
        ),
        (
            Format::AgentConfig,
            agent(json!(["team=b", "x=y"]), json!(["old=1:NoSchedule"])),
            agent(json!(["x=y", "team=a"]), json!(["old=1:NoSchedule", "new:NoExecute"])),
        ),
    ] {
        let mut spec = before.clone();
        format.add(&mut spec, &labels, &taints);
        assert_eq!(spec, after, "{before}");
    }

    let (mut spec, many) = (json!({}), (0..30).map(|at| (format!("key-{at:02}"), "v".repeat(43))));
    list.add(&mut spec, &many.collect(), &[]);
    assert_eq!(list.read(&spec).0.len(), 20, "the argument holds 1,024 characters");
}

#[test]
fn no_machine_set_can_adopt_the_machine() {
    let mut labels = Value::from_iter(keys::MEMBERSHIP.map(|key| (key, "x")));
    for key in ["topology.cluster.x-k8s.io/owned", "selected", "kept", keys::WATCH_FILTER] {
        labels[key] = "x".into();
    }
    let selector = json!({"matchLabels": {"selected": "x", keys::CLUSTER_NAME: "prod"}});
    let patch =
        json!({"spec": {"selector": selector, "template": {"metadata": {"labels": labels}}}});
    let made = manifest(&deployment(patch));
    let expected = json!({
        "kept": "x", keys::WATCH_FILTER: "x", keys::CLUSTER_NAME: "prod",
        "joiner/claim": "web", "joiner/claim-uid": "u", "joiner/machine-deployment": "small",
    });
    assert_eq!(made["metadata"]["labels"], expected);
    let reference = |group, kind| json!({"apiGroup": group, "kind": kind, "name": "joiner-u"});
    let expected = json!({
        "clusterName": "prod", "version": "v1.34.1", "failureDomain": "rack-1",
        "infrastructureRef": reference("infra.example", "MetalMachine"),
        "bootstrap": {"configRef": reference("boot.example", "KubeadmConfig")},
    });
    assert_eq!(made["spec"], expected);
}

#[test]
fn a_clone_is_owned_by_its_machine_and_edited_only_if_its_kind_is_known() {
    let owner = machine(json!({}));
    let launch = owner.launch().unwrap();
    let mut reference = launch.source.bootstrap.clone().unwrap();
    for (kind, edited) in [
        ("KubeadmConfig", Some("joinConfiguration")),
        ("KThreesConfig", Some("agentConfig")),
        ("RKE2Config", Some("agentConfig")),
        ("TalosConfig", None),
    ] {
        reference.kind = format!("{kind}Template");
        let template = template(json!({"own": 1}));
        let clone = clones::clone_of((&reference, &template), (VERSION, &owner), &launch);
        let fields: Vec<_> = clone["spec"].as_object().unwrap().keys().collect();
        assert_eq!(fields.iter().find(|it| **it != "own").map(|it| it.as_str()), edited);
        assert_eq!((&clone["kind"], &clone["spec"]["own"]), (&json!(kind), &json!(1)));
        let owners =
            json!([{"apiVersion": VERSION, "kind": "Machine", "name": "joiner-u", "uid": "m"}]);
        assert_eq!(clone["metadata"]["ownerReferences"], owners);
        let origin = &clone["metadata"]["annotations"][keys::CLONED_FROM_KIND];
        assert_eq!(*origin, format!("{kind}Template.boot.example"));
    }
}

#[test]
fn only_a_standalone_machine_of_joiners_is_an_instance() {
    let options = ClusterApiOptions::new("fleet", "prod", "metal://");
    let id = |id| json!({"spec": {"providerID": id}});
    let owner = |is_controller| {
        let owner = json!({"kind": "MachineSet", "name": "web", "controller": is_controller});
        json!({"metadata": {"ownerReferences": [owner]}})
    };
    for (patch, expected) in [
        (owner(false), Ok(InstanceState::Creating)),
        (id("metal://1"), Ok(InstanceState::Running)),
        (id("other://1"), Ok(InstanceState::Creating)),
        (json!({"metadata": {"deletionTimestamp": NOW}}), Ok(InstanceState::Terminating)),
        (owner(true), Err("belongs to the MachineSet web")),
        (json!({"metadata": {"labels": {keys::CONTROL_PLANE: ""}}}), Err("control plane")),
        (json!({"spec": {"clusterName": "test"}}), Err("the Cluster test")),
        (json!({"metadata": {"name": "a-copy"}}), Err("not made by Joiner")),
    ] {
        match (machine(patch.clone()).instance(&options), expected) {
            (Ok(it), Ok(state)) => assert_eq!((it.state, &*it.zone), (state, "zone-a"), "{patch}"),
            (Err(error), Err(words)) if error.to_string().contains(words) => {}
            (found, _) => panic!("{patch} gave {found:?}"),
        }
    }
    let [own, other, pending] = ["metal://1", "other://1", ""].map(|it| machine(id(it)));
    assert!(check_prefix("metal://", [&other, &own]).is_ok());
    assert!(check_prefix("metal://", [&pending]).is_ok());
    assert!(check_prefix("metal://", [&pending, &other]).is_err());
}

#[test]
fn a_machine_says_what_it_waits_for_and_whether_it_has_failed() {
    let conditions = json!([
        {"type": "InfrastructureReady", "status": "False", "reason": "NotReady", "message": "no quota"},
        {"type": "BootstrapConfigReady", "status": "True"},
    ]);
    let waiting = machine(json!({"status": {"conditions": conditions}}));
    assert_eq!(waiting.waits_for().unwrap(), "InfrastructureReady is False: no quota");
    assert_eq!(waiting.failure(), None);
    let failed = json!({"failureMessage": "no image"});
    for status in [json!({"deprecated": {"v1beta1": failed}}), failed.clone()] {
        assert_eq!(machine(json!({"status": status})).failure(), Some("no image"));
    }
}

#[test]
fn another_template_or_version_is_drift() {
    let (minute, version) = (Duration::from_mins(1), in_spec(json!({"version": "v1.34.2"})));
    let restart = |at: Timestamp| json!({"spec": {"rollout": {"after": at}}});
    let older_api = json!({"apiGroup": null, "apiVersion": "infra.example/v1beta1"});
    for (patch, expected) in [
        (annotated(&[("joiner/price", "9")]), None),
        (in_spec(json!({"infrastructureRef": older_api})), None),
        (version.clone(), Some("VersionDrifted")),
        (merged(version, json!({"spec": {"paused": true}})), None),
        (
            in_spec(json!({"infrastructureRef": {"name": "two"}})),
            Some("InfrastructureTemplateDrifted"),
        ),
        (
            in_spec(json!({"bootstrap": {"configRef": {"name": "two"}}})),
            Some("BootstrapTemplateDrifted"),
        ),
        (restart(NOW - minute), None),
        (restart(NOW + minute), Some("RolloutRequested")),
        (restart(NOW + minute * 3), None),
    ] {
        let found =
            drift::reason(&machine(json!({})), &deployment(patch.clone()), NOW + minute * 2);
        assert_eq!(found, expected, "{patch}");
    }
}

#[test]
fn a_version_that_cannot_join_is_held_back() {
    let k3s = in_spec(json!({"bootstrap": {"configRef": {"kind": "KThreesConfigTemplate"}}}));
    for (control_plane, patch, is_held) in [
        (&[][..], json!({}), false),
        (&["v1.34.9"], json!({}), false),
        (&["v1.33.0"], json!({}), true),
        (&["v1.34.0", "v1.35.0"], json!({}), true),
        (&["v1.35.0+k3s1"], k3s.clone(), false),
        (&["v1.33.0+k3s1"], k3s, true),
        (&["v1.35.0"], annotated(&[(keys::SKIP_PREFLIGHT, "KubeadmVersionSkew")]), false),
        (&["v1.33.0"], annotated(&[(keys::SKIP_PREFLIGHT, "All")]), false),
    ] {
        let labels = json!({"labels": {keys::CONTROL_PLANE: ""}});
        let member = |it| read(json!({"metadata": labels, "spec": {"version": it}}));
        let mut machines: Vec<Machine> = control_plane.iter().map(member).collect();
        machines.push(machine(json!({"spec": {"version": "v1.30.0"}})));
        let skew = drift::version_skew(&deployment(patch), &machines);
        assert_eq!(skew.is_some(), is_held, "{control_plane:?} {skew:?}");
    }
}

#[test]
fn an_edit_of_a_deployments_metadata_is_made_in_place() {
    let with_metadata = |it| json!({"spec": {"template": {"metadata": it}}});
    let before = json!({"labels": {"kept": "1", "gone": "1"}, "annotations": {"note": "1"}});
    let before = deployment(with_metadata(before));
    let mut stored = merged(manifest(&before), json!({"metadata": {"labels": {"by-hand": "1"}}}));
    assert_eq!(metadata::patch(&read(stored.clone()), &before), None);

    let labels = json!({"kept": "2", "new": "1", keys::CLAIM_UID: "x", keys::MEMBERSHIP[0]: "x"});
    let edit = with_metadata(json!({"labels": labels, "annotations": {keys::LAUNCH: "x"}}));
    let paused = deployment(merged(edit.clone(), json!({"spec": {"paused": true}})));
    assert_eq!(metadata::patch(&read(stored.clone()), &paused), None);
    let patch = metadata::patch(&read(stored.clone()), &deployment(edit.clone())).unwrap();
    assert_eq!(patch["labels"], json!({"kept": "2", "new": "1", "gone": null}));
    stored = merged(stored, json!({"metadata": patch}));
    let updated: Machine = read(stored);
    assert!(!updated.meta.annotations.contains("note") && updated.launch().is_some());
    assert_eq!(metadata::patch(&updated, &deployment(edit)), None);
}

#[test]
fn a_machine_that_has_used_up_the_supported_skew_is_named() {
    // Joiner's Machine has v1.34.1.
    for (control_plane, topology, pool, expected) in [
        ("v1.36.0", "", "default", None),
        ("v1.37.0", "", "default", Some("v1.37.0")),
        ("v1.37.0", "", "other", None),
        ("v1.35.0", "v1.38.2", "default", Some("v1.38.2")),
        ("", "v1.37.0", "default", Some("v1.37.0")),
        ("", "", "default", None),
    ] {
        let labels = json!({"labels": {keys::CONTROL_PLANE: ""}});
        let member = read(json!({"metadata": labels, "spec": {"version": control_plane}}));
        let cluster = read(json!({"spec": {"topology": {"version": topology}}}));
        let pool = lifecycle_api::Key::new(ApiVersion::V1, pool);
        let found = drift::outdated(&cluster, [member, machine(json!({}))].iter(), &pool);
        let names =
            |it| format!("joiner-u has v1.34.1, and the control plane has or is getting {it}");
        assert_eq!(found.is_some(), expected.is_some(), "{found:?}");
        assert!(found.zip(expected).is_none_or(|(found, it)| found.contains(&names(it))));
    }
}
