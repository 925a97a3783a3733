//! Writes planned nodes out as the claims that launch them.

use std::{collections::HashMap, sync::Arc};

use lifecycle_core::{
    Operator, Quantity, Requirement, RequirementSpec, Requirements, Resources, names,
};

use crate::{
    NewNode, amounts,
    fleet::{Fleet, Node, Purchase},
    listing::{Brief, Listing},
    sites::Sites,
};

/// The fleet's planned nodes. If `may_share_headroom`, what is left of the limits is divided among
/// them, so that each can list larger types than it needs.
pub(crate) fn new_nodes(fleet: &Fleet, may_share_headroom: bool) -> Vec<NewNode> {
    let sites = fleet.setting.sites;
    let planned = || fleet.nodes.iter().filter_map(|node| Some((node, node.purchase.as_ref()?)));
    let mut counts = vec![0; sites.pools.len()];
    planned().for_each(|(node, _)| counts[fleet.pool_of(node.cell)] += 1);

    let mut written = HashMap::new();
    let write = |(node, purchase): (&Node, &Purchase)| {
        let pool = fleet.pool_of(node.cell);
        let mut spendable = purchase.charge.clone();
        if may_share_headroom {
            // Less one, because thousandths are rounded up.
            let share =
                |left: Quantity| Quantity::from_millis((left.millis() - 1).max(0) / counts[pool]);
            amounts::combine(&mut spendable, &fleet.headroom[pool].capacity, |own, left| {
                own + share(left)
            });
        }
        let listing = listing(fleet, node, purchase, &spendable);
        let (offer, template) = (&sites.offers[listing.chosen], sites.template_of(listing.chosen));
        let (requirements, overhead) = written.entry(listing).or_insert_with_key(|listing| {
            (Arc::new(requirements(sites, listing)), least_overhead(sites, listing))
        });
        let mut pods = node.pods.clone();
        pods.sort_unstable();
        let mut requests = overhead.clone();
        pods.iter()
            .for_each(|&pod| requests.add(&fleet.setting.problem.pods[pod].pod.spec.requests));
        NewNode {
            pool: template.supply.pool.key(),
            offering: offer.choice.id(),
            price: offer.choice.offering.price,
            allocatable: sites.kinds[offer.kind].allocatable.clone(),
            requirements: requirements.clone(),
            requests: requests.normalized(),
            labels: template.derived_labels.clone(),
            pods,
        }
    };
    planned().map(write).collect()
}

fn listing(fleet: &Fleet, node: &Node, purchase: &Purchase, spendable: &[Quantity]) -> Listing {
    let sites = fleet.setting.sites;
    let allowed = if purchase.is_pinned || fleet.topology.has_closed_tallies() {
        fleet.within(node.cell, &purchase.allowed)
    } else {
        purchase.allowed.clone()
    };
    let brief = Brief { sites, allowed: &allowed, used: &node.used, spendable };
    // A node that no pod ties to its cell may be cheaper in another.
    let template = sites.offers[node.row].template;
    let first = sites.offers.partition_point(|offer| offer.template < template);
    let mut cheaper =
        allowed.offers_from(first).iter().copied().take_while(|&offer| offer < node.row);
    let chosen = cheaper.find(|&offer| brief.can_buy(offer)).unwrap_or(node.row);
    let mut listing = (brief.shortest(chosen).ok())
        .or_else(|| purchase.listing.clone())
        .unwrap_or_else(|| brief.widest_around(node.row));
    brief.lengthen(&mut listing);
    listing
}

fn requirements(sites: &Sites, listing: &Listing) -> Requirements {
    let template = sites.template_of(listing.chosen);
    let mut requirements = template.requirements.clone();
    for (key, _) in template.requirements.iter() {
        if template.supply.pool.version.is_restricted(key) {
            requirements.remove(key);
        }
    }
    let names = listing.kinds.iter().map(|&kind| &sites.kinds[kind].instance_type.name);
    requirements.add(names::INSTANCE_TYPE, Requirement::one_of(names));
    for (axis, is_listed) in template.axes.iter().zip(&listing.axes) {
        let listed = axis.values.iter().zip(is_listed).filter(|(_, is_listed)| **is_listed);
        let values: Vec<_> = listed.map(|(value, _)| *value).collect();
        if !values.contains(&None) {
            requirements.add(axis.key, Requirement::one_of(values.into_iter().flatten()));
        } else if is_listed.contains(&false) {
            requirements.add_specs([&RequirementSpec::new(
                axis.key,
                Operator::DoesNotExist,
                [""; 0],
            )]);
        }
    }
    requirements
}

fn least_overhead(sites: &Sites, listing: &Listing) -> Resources {
    let own = sites.offers[listing.chosen].overhead;
    let mut least = sites.overheads[own].clone();
    let mut others: Vec<_> =
        listing.offers(sites).map(|offer| sites.offers[offer].overhead).collect();
    others.sort_unstable();
    others.dedup();
    for other in others.into_iter().map(|overhead| &sites.overheads[overhead]) {
        least =
            least.entries().map(|(name, &amount)| (name, amount.min(other.amount(name)))).collect();
    }
    least.drop_zeros();
    least
}
