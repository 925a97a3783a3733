//! Builds the histories of the checker's tests.

use super::*;

/// Gives the checker a sequence of facts, and remembers the first rule that it finds broken.
pub(super) struct Sequence {
    pub(super) checker: Checker,
    pub(super) broken: Option<Rule>,
}

impl Default for Sequence {
    fn default() -> Self {
        let terms = Terms {
            launch_timeout: SignedDuration::from_mins(5),
            registration_timeout: SignedDuration::from_secs(20),
            staleness: SignedDuration::from_secs(10),
            patience: SignedDuration::from_secs(90),
            repairs: false,
            flawed_pools: vec![FLAWED, "undersized"],
            crowded_pools: Vec::new(),
            reservation: 0,
            cpus: [("small", 2), ("large", 4)].into(),
            prices: [("small", [2.0; 2]), ("large", [4.0; 2])].into(),
        };
        Self { checker: Checker::new(terms), broken: None }
    }
}

impl Sequence {
    /// The NodePool `p` with the claim `a`, whose machine and Ready Node are also called `a`.
    pub(super) fn new() -> Self {
        let mut sequence = Self::default();
        let totals = json!({"nodes": 1, "resources": {"cpu": "2", "memory": "2Gi", "nodes": "1"}});
        let template = json!({"metadata": {"labels": {GENERATION: "0"}}});
        sequence
            .pool(json!({"kind": "NodePool", "spec": {"template": template}, "status": totals}));
        sequence.grow("a");
        sequence
    }

    pub(super) fn push(&mut self, fact: Fact) -> &mut Self {
        let entry = Entry { revision: self.checker.revision + 1, at: self.checker.now, fact };
        self.broken = self.broken.or(self.checker.check(entry).err().map(|it| it.rule));
        self
    }

    pub(super) fn wait(&mut self, seconds: i64) -> &mut Self {
        self.checker.now += SignedDuration::from_secs(seconds);
        self
    }

    pub(super) fn change(
        &mut self,
        kind: Kind,
        name: &str,
        patch: Value,
        is_gone: bool,
    ) -> &mut Self {
        let held = self.checker.objects.get(kind, name).map(|it| Value::clone(it));
        let mut object = held.unwrap_or(json!({"metadata": {"name": name, "uid": name}}));
        json_patch::merge(&mut object, &patch);
        object["metadata"]["resourceVersion"] = (self.checker.revision + 1).to_string().into();
        self.push(Fact::Changed { kind, object: Arc::new(object), is_gone })
    }

    pub(super) fn pool(&mut self, patch: Value) -> &mut Self {
        self.change(Kind::NodePool, "p", patch, false)
    }

    pub(super) fn claim(&mut self, name: &str, patch: Value) -> &mut Self {
        self.change(Kind::NodeClaim, name, patch, false)
    }

    pub(super) fn node(&mut self, name: &str, patch: Value) -> &mut Self {
        self.change(Kind::Node, name, patch, false)
    }

    pub(super) fn pod(&mut self) -> &mut Self {
        let spec = json!({"nodeName": "a", "terminationGracePeriodSeconds": 1});
        self.change(Kind::Pod, "web", json!({"spec": spec, "status": running()}), false)
    }

    pub(super) fn remove(&mut self, kind: Kind, name: &str) -> &mut Self {
        self.change(kind, name, json!({}), true)
    }

    pub(super) fn launch(&mut self, machine: &str, claim: &str) -> &mut Self {
        self.launch_in("p", machine, claim)
    }

    pub(super) fn launch_in(&mut self, pool: &str, machine: &str, claim: &str) -> &mut Self {
        let (machine, claim_uid, provider_id) = (machine.into(), claim.into(), machine.into());
        self.push(Fact::Launched { machine, pool: pool.into(), claim_uid, provider_id, image: 0 })
    }

    /// Launches a machine of the flawed pool for a new claim after each of these pauses.
    pub(super) fn buy_after(&mut self, pauses: &[i64]) -> &mut Self {
        for seconds in pauses {
            let name = format!("m{}", self.checker.revision);
            self.wait(*seconds).launch_in(FLAWED, &name, &name);
        }
        self
    }

    /// A pod of `pool` that is bound to `node`, or pending if that is empty.
    pub(super) fn pod_of(&mut self, pool: &str, node: &str) -> &mut Self {
        let pod = json!({"metadata": {"labels": {"app": pool}}, "spec": {"nodeName": node}, "status": (!node.is_empty()).then(running)});
        self.change(Kind::Pod, pool, pod, false)
    }

    pub(super) fn grow(&mut self, name: &str) -> &mut Self {
        let labels = json!({"karpenter.sh/nodepool": "p", GENERATION: "0", INSTANCE_TYPE: "small"});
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

    pub(super) fn mark(&mut self, name: &str) -> &mut Self {
        self.claim(name, json!({"metadata": {"annotations": {DISRUPTION_MARK: "{}"}}}))
    }

    pub(super) fn ask(&mut self) -> &mut Self {
        self.push(Fact::UserDeleting { claim_uid: "a".into() })
    }

    pub(super) fn delete(&mut self, kind: Kind, name: &str) -> &mut Self {
        self.change(kind, name, json!({"metadata": {"deletionTimestamp": START}}), false)
    }

    pub(super) fn delete_claim(&mut self) -> &mut Self {
        self.delete(Kind::NodeClaim, "a")
    }

    pub(super) fn delete_machine(&mut self) -> &mut Self {
        self.push(Fact::MachineDeleted { machine: "a".into() })
    }

    pub(super) fn end(&mut self, was_reclaimed: bool) -> &mut Self {
        self.push(Fact::Ended { machine: "a".into(), was_reclaimed })
    }

    pub(super) fn answer_not_found(&mut self) -> &mut Self {
        self.push(Fact::FalselyNotFound { machine: "a".into() })
    }

    pub(super) fn edit(&mut self) -> &mut Self {
        self.pool(json!({"spec": {"template": {"metadata": {"labels": {GENERATION: "1"}}}}}))
    }

    pub(super) fn edit_class(&mut self) -> &mut Self {
        self.push(Fact::NewImage { class: "class".into(), image: 1 })
    }

    pub(super) fn consolidate(&mut self) -> &mut Self {
        self.pool(json!({"spec": {"disruption": {"consolidateAfter": "1s"}}}))
    }

    pub(super) fn replicas(&mut self, replicas: u32) -> &mut Self {
        self.pool(json!({"spec": {"replicas": replicas}}))
    }

    pub(super) fn converge(&mut self, end_state: EndState<'_>) -> &mut Self {
        self.broken =
            self.broken.or(self.checker.check_converged(end_state).err().map(|it| it.rule));
        self
    }

    #[track_caller]
    pub(super) fn breaks(&self, rule: Rule) {
        assert_eq!(self.broken, Some(rule));
    }

    #[track_caller]
    pub(super) fn is_fine(&self) {
        assert_eq!(self.broken, None);
    }
}
