//! Limits and node budgets hold. A claim counts until it is gone.

use std::sync::Arc;

use serde_json::Value;

use crate::{
    Checked, Checker, Object, Rule, broken,
    keys::{DISRUPTION_MARK, INSTANCE_TYPE},
    pool_spec::{allowance, limit},
};

/// The budgets' word for why a claim is being disrupted. An interruption may exceed the budgets.
fn budget_reason(claim: &Value) -> Option<&'static str> {
    let mark: Value = serde_json::from_str(claim.annotation(DISRUPTION_MARK)?).ok()?;
    match mark.text("/reason") {
        "Interrupted" => None,
        "Empty" => Some("Empty"),
        "Underutilized" | "OverLimit" => Some("Underutilized"),
        _ => Some("Drifted"),
    }
}

impl Checker {
    /// The versions of a pool that Joiner may be acting on, the current one first.
    pub(crate) fn versions_of<'a>(&'a self, pool: &'a Value) -> impl Iterator<Item = &'a Value> {
        let recent = self.former_pools.iter().rev().take_while(|(until, _)| self.is_recent(*until));
        let former = recent.map(|(_, it)| &**it).filter(|it| it.name() == pool.name());
        [pool].into_iter().chain(former)
    }

    pub(crate) fn note_pool(&mut self, before: Option<Arc<Value>>, pool: &Value) {
        fn edition(pool: &Value) -> impl PartialEq {
            (pool.at("/metadata/generation"), pool.annotation("joiner/enforce-limits"))
        }
        let former = before.filter(|it| edition(it) != edition(pool));
        self.former_pools.extend(former.map(|it| (self.now, it)));
    }

    /// The most CPUs that a claim has or may get.
    fn cpus(&self, claim: &Value) -> u64 {
        let allows = |size: &str| {
            let requirements = claim.items("/spec/requirements").iter();
            requirements.filter(|it| it["key"] == INSTANCE_TYPE).all(|it| it.admits(Some(size)))
        };
        let sizes = &self.terms.cpus;
        let largest = || sizes.iter().filter(|(size, _)| allows(size)).map(|(_, cpus)| cpus).max();
        *claim.label(INSTANCE_TYPE).and_then(|it| sizes.get(it)).or_else(largest).unwrap_or(&0)
    }

    /// The limit that the pool would be above with more machines of so many CPUs each.
    pub fn exceeded(&self, pool: &Value, more: &[u64]) -> Option<String> {
        let claims = || self.objects.claims_of(pool.name());
        let cpus = || claims().map(|it| self.cpus(it)).chain(more.iter().copied());
        [("cpu", cpus().sum()), ("nodes", cpus().count() as u64)].into_iter().find_map(
            |(resource, total)| {
                let most = limit(pool, resource).filter(|most| total > *most)?;
                let names = claims().map(|it| it.name()).collect::<Vec<_>>().join(", ");
                Some(format!("{} has {total} {resource} of {most}: {names}", pool.name()))
            },
        )
    }

    /// Lowering a limit or a budget breaks no rule, so this checks only what `claim` has added.
    pub(crate) fn check_pool_of(&self, before: Option<&Value>, claim: &Value) -> Checked {
        let Some(pool) = self.objects.pool_of(claim) else { return Ok(()) };
        if before.is_none_or(|it| self.cpus(it) < self.cpus(claim))
            && let Some(excess) = self.exceeded(pool, &[])
            && self.versions_of(pool).all(|it| self.exceeded(it, &[]).is_some())
        {
            return broken(Rule::Limits, pool.name(), excess);
        }
        let was_marked = before.is_some_and(|it| it.annotation(DISRUPTION_MARK).is_some());
        if !was_marked && let Some(reason) = budget_reason(claim) {
            return self.check_budget(pool, reason);
        }
        Ok(())
    }

    fn check_budget(&self, pool: &Value, reason: &str) -> Checked {
        let name = pool.name();
        let ended = self.ended_claims.iter().rev().take_while(|(at, _)| self.is_recent(*at));
        let nodes = self.objects.claims_of(name).count() + ended.filter(|it| it.1 == name).count();
        let marked = self.objects.claims_of(name).filter(|it| budget_reason(it).is_some());
        let marked: Vec<_> = marked.map(|it| it.name()).collect();
        let times = [self.now, self.now - self.terms.staleness];
        let bounds = self.versions_of(pool).flat_map(|version| {
            times.map(|at| allowance(version, reason, nodes as u64, at).unwrap_or(u64::MAX))
        });
        match bounds.max().filter(|most| marked.len() as u64 > *most) {
            Some(most) => {
                let detail = format!("{name} allows {most} disruptions: {}", marked.join(", "));
                broken(Rule::NodeBudgets, name, detail)
            }
            None => Ok(()),
        }
    }
}
