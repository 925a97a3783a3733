//! What an eviction would mean for a pod's workload, and which pod would come back.

use std::sync::Arc;

use cluster_state::{Cached, View};
use lifecycle_api::{
    Deployment, DisruptionBudget, Job, Pod, ResourceQuota, Service, StatefulSet, keys,
    storage::VolumeClaim,
};
use lifecycle_core::names;

fn owner<'a, T: Cached>(view: &'a View, pod: &Pod, kind: &str) -> Option<&'a Arc<T>> {
    let workload = pod.workload().filter(|it| it.kind == kind)?;
    view.get(workload.namespace, workload.name)
}

pub(crate) fn deployment<'a>(view: &'a View, pod: &Pod) -> Option<&'a Arc<Deployment>> {
    owner(view, pod, "Deployment")
}

fn stateful_set<'a>(view: &'a View, pod: &Pod) -> Option<&'a Arc<StatefulSet>> {
    owner(view, pod, "StatefulSet")
}

/// The other pods of its workload that have not finished.
pub(crate) fn siblings<'a>(view: &'a View, pod: &'a Pod) -> impl Iterator<Item = &'a Arc<Pod>> {
    let all = pod.workload().into_iter().flat_map(|it| view.pods_of(it));
    all.filter(|it| it.meta.name != pod.meta.name)
}

/// How many pods its workload wants, if Joiner reads that kind.
pub(crate) fn replicas(view: &View, pod: &Pod) -> Option<usize> {
    let of_deployment = deployment(view, pod).map(|it| it.replicas);
    of_deployment.or_else(|| Some(stateful_set(view, pod)?.replicas))
}

/// Whether a replica of its StatefulSet has gone, and has not been created again yet.
pub(crate) fn lacks_a_replica(view: &View, pod: &Pod) -> bool {
    let pods = siblings(view, pod).map(|it| &**it).chain([pod]);
    stateful_set(view, pod)
        .is_some_and(|set| pods.filter(|it| set.wants(it)).count() < set.replicas)
}

pub(crate) fn is_only_replica(view: &View, pod: &Pod) -> bool {
    let is_alone = || siblings(view, pod).next().is_none();
    match replicas(view, pod) {
        // A StatefulSet that scales down stops its pods one by one, and the rest may need a quorum.
        Some(count) => count <= 1 && (stateful_set(view, pod).is_none() || is_alone()),
        None => is_alone(),
    }
}

/// Whether an eviction would lose the pod's work, and its owner has not accepted that.
pub(crate) fn is_left_to_finish(view: &View, pod: &Pod) -> bool {
    let job = || owner::<Job>(view, pod, "Job");
    pod.spec.runs_to_completion
        && pod.is_reschedulable()
        && !pod.meta.annotations.is_true(keys::SAFE_TO_EVICT)
        && !job().is_some_and(|it| it.ignores_disruptions())
}

/// Whether the owner has accepted that the pod is gone for a while, or for good.
pub(crate) fn has_consent(view: &View, pod: &Pod) -> bool {
    pod.meta.annotations.is_true(keys::SAFE_TO_EVICT)
        || view.budgets_of(pod).next().is_some()
            && DisruptionBudget::refusing(pod, view.budgets_of(pod)).is_empty()
}

/// How many more pods like `pod` the quotas of its namespace admit.
pub(crate) fn quota_room(view: &View, pod: &Pod) -> u64 {
    let quotas = view.all::<ResourceQuota>().filter(|it| it.meta.namespace == pod.meta.namespace);
    quotas.map(|it| it.room_for(&pod.spec)).min().unwrap_or(u64::MAX)
}

/// Checks that a second pod can run beside `pod`, which is its workload's only one, and that `pod`
/// keeps serving once it is released from its ReplicaSet. Otherwise it says what prevents that.
pub(crate) fn may_surge(view: &View, pod: &Pod) -> Result<(), &'static str> {
    let deployment = deployment(view, pod).filter(|it| it.meta.unreadable.is_none());
    let deployment = deployment.ok_or("it belongs to no Deployment")?;
    let refuse = |is_so: bool, why| if is_so { Err(why) } else { Ok(()) };
    refuse(!deployment.surges, "its Deployment's strategy never runs two pods")?;

    // Each pod gets its own ephemeral volumes.
    let shared = pod.volume_claims.iter().filter(|name| {
        let claim = view.get::<VolumeClaim>(&pod.meta.namespace, name);
        !claim.is_some_and(|it| it.is_for_many_nodes() || it.meta.owner("v1", "Pod").is_some())
    });
    let has_disk = shared.count() + pod.spec.inline_disks.len() > 0;
    refuse(has_disk, "only one node at a time can mount its volume")?;

    let mut apart = pod.spec.affinity.iter().flat_map(|it| &it.pod_anti_affinity.required);
    let avoids_itself = apart.any(|term| {
        term.topology_key != names::HOSTNAME
            && term.label_selector.as_ref().is_some_and(|it| it.matches(&pod.meta.labels))
    });
    refuse(avoids_itself, "its anti-affinity reaches beyond its node")?;

    let (key, mut budgets) = (keys::POD_TEMPLATE_HASH, view.budgets_of(pod));
    let loses_pod = |it: &Arc<Service>| {
        it.selects_by(key) == pod.meta.labels.get(key) && it.meta.namespace == pod.meta.namespace
    };
    let is_selected = budgets.any(|it| it.selects_by(key)) || view.all().any(loses_pod);
    refuse(is_selected, "a Service or a PodDisruptionBudget selects it by pod-template-hash")?;
    let mut budgets = view.budgets_of(pod);
    let yields = budgets.next().is_none_or(|it| it.yields_to_successor());
    refuse(!yields || budgets.next().is_some(), "its PodDisruptionBudget would still keep it")?;
    refuse(quota_room(view, pod) == 0, "the ResourceQuota of its namespace is used up")
}

/// Whether a drain gives the pod its successor first.
pub(crate) fn surges(view: &View, pod: &Pod) -> bool {
    pod.status.is_ready
        && !pod.is_released()
        && replicas(view, pod) == Some(1)
        && may_surge(view, pod).is_ok()
}

/// The pod that its controller would create in place of `pod`, as far as that can be known.
/// Admission may add to a template again, so no request is lowered.
pub(crate) fn successor(view: &View, pod: &Arc<Pod>) -> Arc<Pod> {
    let updated = stateful_set(view, pod).filter(|it| it.updates(pod));
    // A resize in place counts as a generation, and is not in the template.
    let is_resized = pod.meta.generation > 1 && !pod.meta.annotations.contains(keys::VPA_UPDATES);
    let mut spec = match updated {
        Some(set) => set.template.clone(),
        None if is_resized => pod.spec.clone(),
        None => return pod.clone(),
    };
    let template = deployment(view, pod).map(|it| &it.template);
    let template = template.or_else(|| Some(&stateful_set(view, pod)?.template));
    for other in template.into_iter().chain([&pod.spec]) {
        if !other.requests.fits_in(&spec.requests) {
            Arc::make_mut(&mut spec).requests.raise_to(&other.requests);
        }
    }
    let mut successor = pod.clone();
    if spec != pod.spec {
        Arc::make_mut(&mut successor).spec = spec;
    }
    successor
}

/// Whether the scheduler is making room for the pod by preemption. Joiner nominates pods too, but
/// only to its own nodes, and has no victims there.
pub(crate) fn is_preempting(view: &View, pod: &Pod) -> bool {
    let is_victim = |it: &Arc<Pod>| it.meta.is_deleting() && it.spec.priority < pod.spec.priority;
    let node = pod.status.nominated_node.as_ref().and_then(|name| view.node(name));
    node.is_some_and(|it| view.claim_of(it).is_none() || view.pods_on(&it.meta.name).any(is_victim))
}

/// The pending pods that wait for a node.
pub(crate) fn pending(view: &View) -> impl Iterator<Item = &Arc<Pod>> {
    view.unbound_pods().filter(|pod| pod.is_provisionable() && !is_preempting(view, pod))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::*;

    fn object(api_version: &str, kind: &str, rest: Value) -> Value {
        let metadata =
            json!({"name": "web", "namespace": "default", "uid": kind, "resourceVersion": "1"});
        with(json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}), rest)
    }

    fn asking(cpu: &str) -> Value {
        json!({"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": cpu}}}]}})
    }

    /// Calls `read` with the only pod of the Deployment `web`.
    fn of_web<T>(patch: Value, others: Vec<Value>, read: impl FnOnce(&View, &Arc<Pod>) -> T) -> T {
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-abc", "controller": true});
        let metadata =
            json!({"labels": {keys::POD_TEMPLATE_HASH: "abc"}, "ownerReferences": [owner]});
        let web = pod("web", "a", with(json!({"metadata": metadata}), patch));
        let deployment =
            object("apps/v1", "Deployment", json!({"spec": {"template": asking("2")}}));
        let fixture = Fixture::new([web, deployment].into_iter().chain(others));
        fixture.snapshot(|at| read(at.view, at.view.get("default", "web").unwrap()))
    }

    #[test]
    fn a_successor_starts_first_only_where_both_pods_work() {
        let disk = || json!({"spec": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "web"}}]}});
        let volume =
            |mode| object("v1", "PersistentVolumeClaim", json!({"spec": {"accessModes": [mode]}}));
        let apart = |key| {
            let term =
                json!({"topologyKey": key, "labelSelector": {"matchLabels": {"app": "web"}}});
            json!({"spec": {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}})
        };
        let by_hash = |hash| json!({keys::POD_TEMPLATE_HASH: hash});
        let service = |hash| object("v1", "Service", json!({"spec": {"selector": by_hash(hash)}}));
        let budget = |labels: Value, least: Value, desired: u8| {
            let spec = json!({"selector": {"matchLabels": labels}, "minAvailable": least});
            object(
                "policy/v1",
                "PodDisruptionBudget",
                json!({"spec": spec, "status": {"currentHealthy": 1, "desiredHealthy": desired}}),
            )
        };
        for (patch, others, is_possible) in [
            (json!({}), vec![], true),
            (disk(), vec![volume("ReadWriteOnce")], false),
            (disk(), vec![volume("ReadWriteMany")], true),
            (apart(names::HOSTNAME), vec![], true),
            (apart(names::ZONE), vec![], false),
            (json!({}), vec![service("abc")], false),
            (json!({}), vec![service("other")], true),
            (json!({}), vec![budget(json!({"app": "web"}), json!(1), 1)], true),
            (json!({}), vec![budget(json!({"app": "web"}), json!(2), 2)], false),
            (json!({}), vec![budget(json!({"app": "web"}), json!("100%"), 1)], false),
            (json!({}), vec![budget(by_hash("abc"), json!(1), 1)], false),
        ] {
            let case = format!("{patch} {others:?}");
            assert_eq!(of_web(patch, others, |view, pod| surges(view, pod)), is_possible, "{case}");
        }
    }

    #[test]
    fn the_pod_that_comes_back_has_its_templates_size_after_a_resize_or_an_update() {
        let cpu = |patch, others| {
            of_web(patch, others, |view, pod| {
                successor(view, pod).spec.requests.amount("cpu").to_string()
            })
        };
        let resized = |cpu| with(asking(cpu), json!({"metadata": {"generation": 2}}));
        assert_eq!(cpu(json!({}), vec![]), "1");
        assert_eq!([cpu(resized("1"), vec![]), cpu(resized("3"), vec![])], ["2", "3"]);
        assert_eq!(cpu(with(resized("1"), annotated(keys::VPA_UPDATES, "cpu")), vec![]), "1");
        let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "web", "controller": true});
        let stateful = json!({"metadata": {"labels": {"controller-revision-hash": "1"}, "ownerReferences": [owner]}});
        let set = |revision| {
            object(
                "apps/v1",
                "StatefulSet",
                json!({"spec": {"template": asking("4")}, "status": {"updateRevision": revision}}),
            )
        };
        assert_eq!(
            [cpu(stateful.clone(), vec![set("1")]), cpu(stateful, vec![set("2")])],
            ["1", "4"]
        );
    }

    #[test]
    fn only_a_nomination_with_a_victim_or_to_a_foreign_node_is_a_preemption() {
        let nominated =
            pod("new", "", json!({"spec": {"priority": 1}, "status": {"nominatedNodeName": "a"}}));
        let ours = || {
            vec![claim_at(lifecycle_api::Stage::Initialized, "a", json!({})), node("a", json!({}))]
        };
        let victim = vec![pod("victim", "a", deleted(1))];
        for (others, waiting) in
            [(ours(), 1), ([ours(), victim].concat(), 0), (vec![new_node("a", json!({}))], 0)]
        {
            let fixture = Fixture::new(others.into_iter().chain([nominated.clone()]));
            assert_eq!(fixture.snapshot(|at| pending(at.view).count()), waiting);
        }
    }
}
