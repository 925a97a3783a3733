//! Says in sentences what the figures rest on.

use controllers::inspect::{Standing, Survey};
use lifecycle_api::keys;
use scheduling::consolidate::Move;

use super::HOURS_PER_MONTH;

pub(super) fn of(
    survey: &Survey,
    moves: &[Move],
    prices: Option<&str>,
    unpriced_nodes: usize,
) -> Vec<String> {
    let has = |standing| survey.nodes.iter().any(|it| it.standing == standing);
    let is_spot =
        |&at: &usize| survey.nodes[at].node.meta.labels.get(keys::CAPACITY_TYPE) == Some("spot");
    let switches_to_spot = moves.iter().any(|it| {
        !it.removed.iter().all(is_spot)
            && it.plan.new_nodes.iter().any(|new| new.offering.capacity_type == "spot")
    });
    let source = match prices {
        Some(source) => format!(
            "The prices are from {source}, and cover only the machines. A month has {HOURS_PER_MONTH} hours."
        ),
        None => {
            "There are no prices, so nodes are compared by size. Without a provider, only the cluster's own instance types are launched.".into()
        }
    };
    let unpriced = format!("The prices leave out {unpriced_nodes} Nodes that the catalogue lacks.");
    let all = [
        (true, &*source),
        (prices.is_some() && unpriced_nodes > 0, &unpriced),
        (
            prices.is_some(),
            "Discounts such as Savings Plans, and licences such as for Windows, count only if those prices include them. AWS's list prices do not.",
        ),
        (
            true,
            "The pods stay as they are now, and need what they request. Real use and peaks are not measured.",
        ),
        (
            has(Standing::Undescribed),
            "Outside pools, each pod keeps its node group, zone, architecture, GPU model and capacity type.",
        ),
        (
            has(Standing::Undescribed),
            "A node group gets only other sizes of its families, and no new burstable or previous-generation type.",
        ),
        (has(Standing::Pool), "The nodes of a pool may be replaced by whatever the pools allow."),
        (switches_to_spot, "Some on-demand nodes become spot nodes, because a pool allows that."),
        (
            has(Standing::Virtual),
            "Fargate and other virtual nodes stay as they are, and are in no figure.",
        ),
        (
            true,
            "Every protection of a running Joiner holds. Its budgets and timers only delay moves, so they are left out.",
        ),
    ];
    all.into_iter().filter(|(applies, _)| *applies).map(|(_, it)| it.into()).collect()
}
