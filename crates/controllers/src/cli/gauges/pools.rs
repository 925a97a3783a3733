//! Pools' use against their limits and their budgets.

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, DisruptionReason, keys};
use lifecycle_core::Quantity;

use super::Page;
use crate::{
    disruption::budget::Spending,
    runtime::{Context, metrics::catalogue::*},
};

pub(super) fn usage(page: &mut Page, context: &Context, view: &View) {
    for pool in view.pools().filter(|pool| context.scope.owns_pool(view, pool)) {
        let (version, name, totals) = (pool.version, [&*pool.meta.name], view.totals(&pool.key()));
        let mut usage = totals.capacity;
        usage.set(keys::NODES, Quantity::whole(totals.nodes));
        for (resource, limit) in pool.limits.entries() {
            // A query that divides by the limit needs both series.
            let used = usage.amount(resource);
            usage.set(resource, used);
            if version == ApiVersion::V1Alpha5 {
                let share = if limit.is_zero() { 1.0 } else { used.as_f64() / limit.as_f64() };
                page.put_resource(&PROVISIONER_PERCENT, &name, resource, 100.0 * share);
            }
        }
        page.put_resources(&version.pick(POOL_LIMIT, PROVISIONER_LIMIT), &name, &pool.limits);
        page.put_resources(&version.pick(POOL_USAGE, PROVISIONER_USAGE), &name, &usage);
    }
}

pub(super) fn budgets(page: &mut Page, context: &Context, view: &View) {
    let now = Timestamp::now();
    let pools = view.pools().filter(|pool| pool.version == ApiVersion::V1);
    for pool in pools.filter(|pool| context.scope.owns_pool(view, pool)) {
        let spending = Spending::of(view, pool);
        for reason in [DisruptionReason::Empty, DisruptionReason::Drifted] {
            let labels = [&*pool.meta.name, &format!("{reason:?}")];
            // A budget that cannot be read allows nothing, and no budget allows every node.
            let allowance = spending.allowance(pool, reason, now).unwrap_or(0);
            let left = allowance.saturating_sub(spending.spent).min(spending.base);
            page.put(&ALLOWED, &labels, left as f64);
            page.put(&CONSUMING, &labels, spending.spent as f64);
        }
    }
}
