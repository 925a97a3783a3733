//! Disruption's gauges: what the budgets allow, and how many claims are eligible.

use cluster_state::View;
use lifecycle_api::{ApiVersion, DisruptionReason, Marker};

use crate::{
    clock,
    rules::{budget::BudgetUsage, has_workload},
    runtime::{
        Context,
        metrics::{Page, catalogue::*, method},
        whole_versions,
    },
};

pub(super) fn write(page: &mut Page, context: &Context, view: &View) {
    budgets(page, context, view);
    eligible(page, context, view);
}

fn budgets(page: &mut Page, context: &Context, view: &View) {
    let now = clock::now();
    let pools = view.pools().filter(|pool| pool.version == ApiVersion::V1);
    for pool in pools.filter(|pool| context.scope.owns_pool(view, pool)) {
        let usage = BudgetUsage::of(view, pool, now);
        for reason in
            [DisruptionReason::Empty, DisruptionReason::Drifted, DisruptionReason::Underutilized]
        {
            let labels = [&*pool.meta.name, &format!("{reason:?}")];
            // A budget that cannot be read allows nothing, and no budget allows every node.
            let allowance = usage.allowance(pool, reason, now).unwrap_or(0);
            let left = allowance.saturating_sub(usage.spent).min(usage.base);
            page.put(&ALLOWED, &labels, left as f64);
            page.put(&CONSUMING, &labels, usage.spent as f64);
        }
    }
}

fn eligible(page: &mut Page, context: &Context, view: &View) {
    for (reason, marker) in [
        (DisruptionReason::Drifted, Marker::Drifted),
        (DisruptionReason::Expired, Marker::Expired),
        (DisruptionReason::Empty, Marker::Idle),
        (DisruptionReason::Underutilized, Marker::Idle),
    ] {
        for version in &whole_versions(|kind| view.is_served(kind)) {
            let marked = view.claims().filter(|claim| {
                claim.version == *version
                    && claim.status.conditions.is_true(version.marker_condition(marker))
                    && context.scope.owns_claim(view, claim)
                    && !claim.is_leaving()
                    && (marker != Marker::Idle
                        || has_workload(view, claim) == (reason == DisruptionReason::Underutilized))
            });
            let metric = version.pick(ELIGIBLE_NODES, ELIGIBLE_MACHINES);
            page.put(&metric, &[method(*version, reason)], marked.count() as f64);
        }
    }
}
