//! Histories that break each rule, next to ones that only come close.

use jiff::SignedDuration;
use serde_json::json;

use super::{Rule::*, *};
use crate::soak::objects::{DISRUPTED_TAINT, DISRUPTION_MARK, EDITION, INSTANCE_TYPE};

const START: Timestamp = Timestamp::UNIX_EPOCH;

/// Tells the checker a story, and remembers the first rule that it finds broken.
#[derive(Default)]
struct Story {
    checker: Checker,
    broken: Option<Rule>,
}

impl Story {
    /// The NodePool `p` with the claim `a`, whose machine and Ready Node are also called `a`.
    fn new() -> Self {
        let mut story = Self::default();
        let totals = json!({"nodes": 1, "resources": {"cpu": "2", "memory": "2Gi", "nodes": "1"}});
        let template = json!({"metadata": {"labels": {EDITION: "0"}}});
        story.pool(json!({"kind": "NodePool", "spec": {"template": template}, "status": totals}));
        story.grow("a");
        story
    }

    fn tell(&mut self, fact: Fact) -> &mut Self {
        let entry = Entry { revision: self.checker.revision + 1, at: self.checker.now, fact };
        self.broken = self.broken.or(self.checker.judge(entry).err().map(|it| it.rule));
        self
    }

    fn wait(&mut self, seconds: i64) -> &mut Self {
        self.checker.now += SignedDuration::from_secs(seconds);
        self
    }

    fn change(&mut self, kind: Kind, name: &str, patch: Value, is_gone: bool) -> &mut Self {
        let held = self.checker.objects.get(kind, name).map(|it| Value::clone(it));
        let mut object = held.unwrap_or(json!({"metadata": {"name": name, "uid": name}}));
        json_patch::merge(&mut object, &patch);
        object["metadata"]["resourceVersion"] = (self.checker.revision + 1).to_string().into();
        self.tell(Fact::Changed { kind, object: Arc::new(object), is_gone })
    }

    fn pool(&mut self, patch: Value) -> &mut Self {
        self.change(Kind::NodePool, "p", patch, false)
    }

    fn claim(&mut self, name: &str, patch: Value) -> &mut Self {
        self.change(Kind::NodeClaim, name, patch, false)
    }

    fn node(&mut self, name: &str, patch: Value) -> &mut Self {
        self.change(Kind::Node, name, patch, false)
    }

    fn pod(&mut self) -> &mut Self {
        let spec = json!({"nodeName": "a", "terminationGracePeriodSeconds": 1});
        self.change(Kind::Pod, "web", json!({"spec": spec}), false)
    }

    fn remove(&mut self, kind: Kind, name: &str) -> &mut Self {
        self.change(kind, name, json!({}), true)
    }

    fn launch(&mut self, machine: &str, claim: &str) -> &mut Self {
        let (machine, claim_uid, provider_id) = (machine.into(), claim.into(), machine.into());
        self.tell(Fact::Launched { machine, claim_uid, provider_id, image: 0 })
    }

    fn grow(&mut self, name: &str) -> &mut Self {
        let labels = json!({"karpenter.sh/nodepool": "p", EDITION: "0", INSTANCE_TYPE: "small"});
        let is = |kind| json!([{"type": kind, "status": "True"}]);
        let claim = json!({
            "metadata": {"labels": labels, "creationTimestamp": START},
            "spec": {"nodeClassRef": {"name": "class"}},
            "status": {"providerID": name, "nodeName": name, "conditions": is("Initialized")},
        });
        let owner = json!({"apiVersion": "karpenter.sh/v1", "uid": name});
        let node = json!({
            "metadata": {"labels": labels, "finalizers": [FINALIZER], "ownerReferences": [owner]},
            "status": {"capacity": {"cpu": "2", "memory": "2048Mi"}, "conditions": is("Ready")},
        });
        self.launch(name, name).claim(name, claim).node(name, node)
    }

    fn mark(&mut self, name: &str) -> &mut Self {
        self.claim(name, json!({"metadata": {"annotations": {DISRUPTION_MARK: "{}"}}}))
    }

    fn ask(&mut self) -> &mut Self {
        self.tell(Fact::Asked { claim_uid: "a".into() })
    }

    fn delete(&mut self, kind: Kind, name: &str) -> &mut Self {
        self.change(kind, name, json!({"metadata": {"deletionTimestamp": START}}), false)
    }

    fn condemn(&mut self) -> &mut Self {
        self.delete(Kind::NodeClaim, "a")
    }

    fn unplug(&mut self) -> &mut Self {
        self.tell(Fact::MachineDeleted { machine: "a".into() })
    }

    fn end(&mut self, was_reclaimed: bool) -> &mut Self {
        self.tell(Fact::Ended { machine: "a".into(), was_reclaimed })
    }

    fn deny(&mut self) -> &mut Self {
        self.tell(Fact::Denied { machine: "a".into() })
    }

    fn edit(&mut self) -> &mut Self {
        self.pool(json!({"spec": {"template": {"metadata": {"labels": {EDITION: "1"}}}}}))
    }

    fn reimage(&mut self) -> &mut Self {
        self.tell(Fact::Reimaged { class: "class".into(), image: 1 })
    }

    fn consolidate(&mut self) -> &mut Self {
        self.pool(json!({"spec": {"disruption": {"consolidateAfter": "1s"}}}))
    }

    fn replicas(&mut self, replicas: u32) -> &mut Self {
        self.pool(json!({"spec": {"replicas": replicas}}))
    }

    fn rest(&mut self, rest: Rest) -> &mut Self {
        self.broken = self.broken.or(self.checker.check_rest(rest).err().map(|it| it.rule));
        self
    }

    #[track_caller]
    fn breaks(&self, rule: Rule) {
        assert_eq!(self.broken, Some(rule));
    }

    #[track_caller]
    fn is_fine(&self) {
        assert_eq!(self.broken, None);
    }
}

#[test]
fn a_whole_life_breaks_nothing_and_is_counted() {
    let mut story = Story::new();
    story.pod().rest(Rest::Working).ask().condemn().delete(Kind::Node, "a");
    story.remove(Kind::Pod, "web").unplug().end(false);
    story.remove(Kind::Node, "a").remove(Kind::NodeClaim, "a");
    story.pool(json!({"status": null})).rest(Rest::Empty).is_fine();
    assert_eq!((story.checker.lives_ended, story.checker.endings["user"]), (1, 1));
    let history = story.checker.history_of("a").join("\n");
    for part in ["Launched", "Pod web gone", "Node a deleting", "NodeClaim a gone"] {
        assert!(history.contains(part), "{history}");
    }
}

#[test]
fn duplicates_and_leaks_are_caught() {
    Story::new().launch("twin", "a").breaks(OneInstance);
    Story::new().end(true).launch("twin", "a").is_fine();
    Story::new().claim("b", json!({"status": {"providerID": "a"}})).breaks(OneInstance);
    Story::new().ask().remove(Kind::NodeClaim, "a").breaks(OneInstance);
    let mut denied = Story::new();
    denied.ask().deny().remove(Kind::NodeClaim, "a").is_fine();
    denied.rest(Rest::Working).breaks(OneInstance);

    let held = || json!({"metadata": {"finalizers": [FINALIZER]}});
    Story::new()
        .claim("a", held())
        .ask()
        .condemn()
        .remove(Kind::NodeClaim, "a")
        .breaks(OneInstance);
    let mut snatched = Story::new();
    snatched.claim("a", held()).ask().remove(Kind::NodeClaim, "a").is_fine();
    snatched.rest(Rest::Working).breaks(OneInstance);
}

#[test]
fn a_removal_needs_a_reason() {
    Story::new().condemn().breaks(NoUnaskedRemoval);
    Story::new().delete(Kind::Node, "a").breaks(NoUnaskedRemoval);
    Story::new().unplug().breaks(NoUnaskedRemoval);
    Story::new().deny().condemn().breaks(NoUnaskedRemoval);
    Story::new().tell(Fact::MachineDeleted { machine: "heirloom".into() }).breaks(NoUnaskedRemoval);
    Story::new().end(true).condemn().is_fine();

    let unready = || json!({"status": {"conditions": []}});
    Story::new().wait(60).condemn().breaks(NoUnaskedRemoval);
    Story::new().node("a", unready()).condemn().breaks(NoUnaskedRemoval);
    Story::new().node("a", unready()).wait(60).condemn().is_fine();
}

#[test]
fn a_policy_is_a_reason_only_where_it_applies() {
    Story::new().mark("a").condemn().breaks(NoUnaskedRemoval);
    Story::new().edit().condemn().breaks(NoUnaskedRemoval);
    Story::new().edit().mark("a").condemn().is_fine();
    Story::new().reimage().mark("a").condemn().is_fine();

    Story::new().consolidate().mark("a").condemn().is_fine();
    Story::new().consolidate().pod().mark("a").condemn().breaks(NoUnaskedRemoval);

    Story::new().replicas(1).condemn().breaks(NoUnaskedRemoval);
    Story::new().replicas(0).condemn().is_fine();
    Story::new().replicas(0).replicas(1).wait(60).condemn().breaks(NoUnaskedRemoval);
}

#[test]
fn each_kind_of_lost_write_is_caught() {
    let key = format!("{RIVAL_PREFIX}1");
    for (part, field, value) in [
        ("metadata", "labels", json!({&key: "here"})),
        ("metadata", "annotations", json!({&key: "here"})),
        ("metadata", "finalizers", json!([RIVAL_FINALIZER])),
        ("metadata", "ownerReferences", json!([{"kind": "Namespace"}])),
        ("spec", "taints", json!([{"key": key}])),
        ("status", "conditions", json!([{"type": key}])),
    ] {
        let mut story = Story::new();
        story.node("a", json!({part: {field: value}})).node("a", json!({})).is_fine();
        story.node("a", json!({part: {field: null}})).breaks(NoLostWrite);
    }
    let held = || json!({"metadata": {"finalizers": [RIVAL_FINALIZER]}});
    let released = Fact::Released { node: "a".into() };
    Story::new()
        .node("a", held())
        .ask()
        .delete(Kind::Node, "a")
        .remove(Kind::Node, "a")
        .breaks(NoLostWrite);
    Story::new()
        .node("a", held())
        .ask()
        .delete(Kind::Node, "a")
        .tell(released)
        .remove(Kind::Node, "a")
        .is_fine();
}

#[test]
fn a_pod_is_safe_until_the_deadline() {
    let force = || Fact::PodDeleted { pod: "web".into() };
    let draining = |period: Option<&str>| {
        let mut story = Story::new();
        story.claim("a", json!({"spec": {"terminationGracePeriod": period}})).pod().ask().condemn();
        story
    };
    draining(None).wait(600).tell(force()).breaks(PodBudgets);
    draining(None).wait(600).unplug().breaks(PodBudgets);
    draining(None).remove(Kind::Node, "a").breaks(PodBudgets);
    draining(None).end(true).remove(Kind::Node, "a").is_fine();
    draining(Some("5s")).wait(3).tell(force()).breaks(PodBudgets);
    draining(Some("5s")).wait(4).tell(force()).is_fine();
    draining(Some("5s")).wait(4).unplug().breaks(PodBudgets);
    draining(Some("5s")).wait(5).unplug().is_fine();
}

#[test]
fn whatever_has_not_converged_is_caught() {
    let unsettled: [fn(&mut Story) -> &mut Story; 11] = [
        |it| it.ask().condemn(),
        |it| it.ask().delete(Kind::Node, "a"),
        |it| it.end(true),
        |it| it.mark("a"),
        |it| it.edit(),
        |it| it.consolidate(),
        |it| it.replicas(2),
        |it| it.node("a", json!({"spec": {"taints": [{"key": DISRUPTED_TAINT}]}})),
        |it| it.node("ghost", json!({})),
        |it| it.change(Kind::Pod, "pending", json!({}), false),
        |it| it.pool(json!({"status": {"resources": {"cpu": "4"}}})),
    ];
    for unsettle in unsettled {
        let mut story = Story::new();
        unsettle(&mut story).is_fine();
        story.rest(Rest::Working).breaks(Convergence);
    }
    Story::new().rest(Rest::Empty).breaks(Convergence);
}

#[test]
fn deleting_and_unlaunched_claims_count_against_limits() {
    for limits in [json!({"cpu": "5"}), json!({"nodes": 2}), json!({"resources": {"cpu": "5"}})] {
        let mut story = Story::new();
        story.pool(json!({"spec": {"limits": limits}})).grow("b").ask().condemn().is_fine();
        story.grow("c").breaks(Limits);
    }
    let unlaunched = json!({"metadata": {"labels": {"karpenter.sh/nodepool": "p"}}});
    Story::new()
        .pool(json!({"spec": {"limits": {"cpu": "5"}}}))
        .claim("b", unlaunched)
        .breaks(Limits);
}

#[test]
fn a_disruption_counts_against_the_budget_until_its_claim_is_gone() {
    let disrupting = || {
        let mut story = Story::new();
        story.pool(json!({"spec": {"disruption": {"budgets": [{"nodes": "1"}]}}}));
        story.grow("b").edit().mark("a").condemn().end(false).is_fine();
        story
    };
    disrupting().mark("b").breaks(NodeBudgets);
    disrupting().remove(Kind::NodeClaim, "a").mark("b").is_fine();
}
