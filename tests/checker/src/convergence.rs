//! What the cluster looks like in the end, once everything has converged.

use jiff::SignedDuration;
use serde_json::Value;

use crate::{
    Checked, Checker, Kind, Object,
    Rule::{Convergence, MachinesServe, OneInstance, PodsRun},
    amount, broken,
    keys::{
        CAPACITY_TYPE, DISRUPTED_TAINT, DISRUPTION_MARK, DO_NOT_DISRUPT, FINALIZER, POOL_LABEL,
    },
    pool_spec::{allowance, is_expired, is_outdated, needs_reservation, removes_empty_nodes},
};

/// A flawed pool keeps trying, so it may have machines that are younger than this.
const TRIAL: SignedDuration = SignedDuration::from_hours(1);

/// What is left of the workloads in the end.
#[derive(Clone, Copy)]
pub enum EndState<'a> {
    /// They run if a healthy pool could serve them, which the function tells for each pod. The
    /// flawed pools keep trying.
    Working(&'a dyn Fn(&Value) -> bool),
    /// Everything was scaled to zero or deleted.
    Empty,
}

pub(crate) fn is_initialized(claim: &Value) -> bool {
    claim.is("Initialized") || claim.is("MachineInitialized")
}

impl Checker {
    /// Fails with the first object that has not reached its final state.
    pub fn check_converged(&self, end_state: EndState<'_>) -> Checked {
        let (is_over, could_serve): (_, &dyn Fn(&Value) -> bool) = match end_state {
            EndState::Working(could_serve) => (false, could_serve),
            EndState::Empty => (true, &|_| true),
        };
        let must_settle =
            |pool: Option<&str>| is_over || !pool.is_some_and(|it| self.is_flawed(it));
        self.check_machines()?;
        for pod in self.objects.all(Kind::Pod).filter(|it| must_settle(it.label("app"))) {
            // A pod that is using its grace, or that its machine's drain has not reached, runs.
            let is_due = pod.is_workload() && !self.is_unrepaired_by_pause(pod.host());
            if is_due && !pod.is("Ready") && could_serve(pod) {
                let detail = format!("the pod {} does not run", pod.name());
                return broken(PodsRun, pod.label("app").unwrap_or_default(), detail);
            }
        }
        for claim in self.objects.claims().filter(|claim| must_settle(claim.pool())) {
            let unwanted = is_over.then_some("is still there");
            if let Some(problem) = self.claim_problem(claim, could_serve).or(unwanted) {
                let detail = format!("the claim {} {problem}", claim.name());
                return broken(Convergence, claim.uid(), detail);
            }
        }
        for node in self.objects.all(Kind::Node).filter(|node| must_settle(node.label(POOL_LABEL)))
        {
            if let Some(problem) = self.node_problem(node) {
                let detail = format!("the Node {} {problem}", node.name());
                return broken(Convergence, self.subject_of(node.name()), detail);
            }
        }
        let mut pools = self.objects.pools().filter(|pool| must_settle(Some(pool.name())));
        pools.try_for_each(|pool| self.check_totals(pool))
    }

    fn check_machines(&self) -> Checked {
        for (name, machine) in self.machines.iter().filter(|(_, machine)| machine.is_alive) {
            let Some(claim) = self.objects.claims().find(|it| it.uid() == machine.claim_uid) else {
                return broken(OneInstance, &machine.claim_uid, format!("{name} has no claim"));
            };
            let is_on_trial = claim.pool().is_some_and(|it| self.is_flawed(it))
                && self.now.duration_since(machine.launched) < TRIAL;
            let serves = self.objects.workloads_on(name).any(|pod| pod.is("Ready"));
            if !serves && !is_on_trial && !self.is_kept_by_policy(name, claim) {
                let detail = format!("{name}, the machine of {}, serves nothing", claim.name());
                return broken(MachinesServe, claim.uid(), detail);
            }
        }
        Ok(())
    }

    fn is_unrepaired_by_pause(&self, node: &str) -> bool {
        let node = self.objects.get(Kind::Node, node).filter(|it| !it.is("Ready"));
        node.and_then(|it| it.pool()).is_some_and(|it| self.pauses.contains_key(it))
    }

    /// No policy but a pause asks for a machine that does not work.
    fn is_kept_by_policy(&self, node: &str, claim: &Value) -> bool {
        let Some(pool) = self.objects.pool_of(claim) else { return true };
        let is_ready = self.objects.get(Kind::Node, node).is_some_and(|it| it.is("Ready"));
        let is_wanted = !removes_empty_nodes(pool)
            || claim.annotation("joiner/buffer-room").is_some()
            || self.may_not_disrupt(node, pool, "Empty");
        self.pauses.contains_key(pool.name())
            || is_ready && is_initialized(claim) && !claim.is_deleting() && is_wanted
    }

    /// Whether a user's pause, annotation or budget forbids it. A drain that waits for its pods'
    /// owners rightly keeps its place in the budget.
    fn may_not_disrupt(&self, node: &str, pool: &Value, reason: &str) -> bool {
        let claims = || self.objects.claims_of(pool.name());
        let draining = claims().filter(|it| it.is_deleting()).count() as u64;
        let nodes = claims().count() as u64 - draining;
        // After a deletion without a replacement, the place stays taken until the pods run again.
        let awaits_pods = pool.annotation("joiner/replacement") == Some("delete-first")
            && self.objects.all(Kind::Pod).any(|it| it.is_workload() && it.host().is_empty());
        self.pauses.contains_key(pool.name())
            || self
                .objects
                .get(Kind::Node, node)
                .is_some_and(|it| it.annotation(DO_NOT_DISRUPT).is_some())
            || awaits_pods
            || allowance(pool, reason, nodes, self.now).is_some_and(|it| it <= draining)
    }

    /// Whether the pool may only use a reservation that is used up.
    fn is_sold_out(&self, pool: &Value) -> bool {
        let reserved =
            self.objects.claims().filter(|it| it.label(CAPACITY_TYPE) == Some("reserved"));
        needs_reservation(pool) && reserved.count() >= self.terms.reservation
    }

    /// Whether the pool deletes first, and a PodDisruptionBudget lets only some of the node's pods go.
    fn would_stall_in_place(&self, node: &str, pool: &Value) -> bool {
        let is_short = |budget: &Value| {
            let pods = self
                .objects
                .workloads_on(node)
                .filter(|it| budget.at("/spec/selector").selects(it));
            budget.at("/status/disruptionsAllowed").as_u64().unwrap_or(0) < pods.count() as u64
        };
        pool.annotation("joiner/replacement") == Some("delete-first")
            && self.objects.all(Kind::PodDisruptionBudget).any(|it| is_short(it))
    }

    /// Whether a drain is waiting for a pod that is protected, needed, or using its grace.
    fn is_drain_held(&self, node: &str) -> bool {
        self.objects.workloads_on(node).any(|pod| match pod.time("/metadata/deletionTimestamp") {
            Some(end) => self.now < end,
            None => self.is_protected(pod) || self.awaits_siblings(pod),
        })
    }

    fn claim_problem(
        &self,
        claim: &Value,
        could_serve: &dyn Fn(&Value) -> bool,
    ) -> Option<&'static str> {
        let machine = self.living_machine(claim.uid());
        if claim.is_deleting() {
            let is_held = machine.is_some_and(|(node, _)| self.is_drain_held(node));
            return (!is_held).then_some("is stuck in deletion");
        }
        let Some((node, machine)) = machine else { return Some("has no machine") };
        let must_go = |pool: &Value| {
            let is_due = is_outdated(claim, pool)
                || is_expired(claim, pool, self.now)
                || self.image_of(claim).is_some_and(|(image, _)| image != machine.image);
            // If the pool now has smaller types, each further pod may need a machine of its own.
            let sizes = || self.terms.cpus.values().copied();
            let further = self.objects.pods_on(node).skip(1).filter_map(|_| sizes().min());
            let replacements: Vec<_> = sizes().max().into_iter().chain(further).collect();
            // Replacing a node first needs room under the limits, and a place for each pod.
            let can_move = |pod: &Value| !self.is_protected(pod) && could_serve(pod);
            is_due
                && !self.may_not_disrupt(node, pool, "Drifted")
                && self.exceeded(pool, &replacements).is_none()
                && !(self.is_sold_out(pool) && pool.annotation("joiner/replacement").is_none())
                && !self.would_stall_in_place(node, pool)
                && self.objects.pods_on(node).all(|pod| can_move(pod))
        };
        let problems = [
            (!is_initialized(claim), "is not initialized"),
            (claim.text("/status/nodeName") != node, "does not name its Node"),
            (self.objects.get(Kind::Node, node).is_none(), "has no Node"),
            (claim.annotation(DISRUPTION_MARK).is_some(), "is still marked for disruption"),
            (self.objects.pool_of(claim).is_some_and(|it| must_go(it)), "has drifted or expired"),
        ];
        problems.into_iter().find_map(|(applies, problem)| applies.then_some(problem))
    }

    fn node_problem(&self, node: &Value) -> Option<&'static str> {
        let Some(machine) = self.machines.get(node.name()).filter(|it| it.is_alive) else {
            return Some("has no machine");
        };
        let owners = node.items("/metadata/ownerReferences").iter();
        let owners = owners.filter(|it| it.text("/apiVersion").starts_with("karpenter.sh/"));
        let is_draining = node.is_deleting() && self.is_drain_held(node.name());
        let problems = [
            (node.is_deleting() && !is_draining, "is stuck in deletion"),
            (node.has_taint(DISRUPTED_TAINT) && !is_draining, "is still tainted"),
            (!node.has_finalizer(FINALIZER), "has no finalizer"),
            (
                !owners.map(|it| it.text("/uid")).eq([&*machine.claim_uid]),
                "is not owned by its claim alone",
            ),
        ];
        problems.into_iter().find_map(|(applies, problem)| applies.then_some(problem))
    }

    fn check_totals(&self, pool: &Value) -> Checked {
        let name = pool.name();
        let nodes = self.objects.all(Kind::Node).filter(|it| it.pool() == Some(name));
        let nodes: Vec<_> = nodes.filter(|it| !it.is_deleting()).collect();
        let (stated, count) = (&pool["status"]["resources"], Some(nodes.len() as u64));
        let sum = |key| nodes.iter().map(|node| amount(&node["status"]["capacity"][key])).sum();
        let mut totals =
            ["cpu", "memory", "pods"].map(|key| (key, &stated[key], sum(key))).to_vec();
        if pool["kind"] == "NodePool" {
            totals.push(("nodes", &stated["nodes"], count));
            totals.push(("status.nodes", &pool["status"]["nodes"], count));
        }
        let replicas =
            pool["spec"].get("replicas").filter(|replicas| match amount(replicas) > count {
                true => self.exceeded(pool, &[0]).is_none() && !self.is_sold_out(pool),
                false => !self.pauses.contains_key(name),
            });
        totals.extend(replicas.map(|replicas| ("replicas", replicas, count)));
        match totals.into_iter().find(|(_, stated, recount)| amount(stated) != *recount) {
            Some((key, stated, recount)) => broken(
                Convergence,
                name,
                format!("{name} states {key} {stated}; a recount gives {recount:?}"),
            ),
            None => Ok(()),
        }
    }
}
