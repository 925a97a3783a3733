//! Writes the input of CreateFleet.

use std::collections::BTreeMap;

use cloudprovider::{CreateRequest, OfferingId, digest::digest};
use serde_json::{Value, json};

use crate::{
    client::tag_list,
    launch_template::{LaunchPlan, Template},
    tags,
};

/// The offerings that EC2 may choose from. Bare metal takes long to boot, so it must be asked for.
pub(super) fn offerings(request: &CreateRequest) -> Vec<&OfferingId> {
    let is_metal = |it: &OfferingId| it.instance_type.contains(".metal");
    let first = &request.offering;
    match first.reservation_id {
        // The reply would not say which of two reservations was used.
        Some(_) => vec![first],
        None => request.offerings().filter(|it| is_metal(first) || !is_metal(it)).collect(),
    }
}

pub(super) fn all_tags(request: &CreateRequest, plan: &LaunchPlan) -> BTreeMap<String, String> {
    let mut all = plan.tags.clone();
    all.insert(tags::CLUSTER_ID.into(), request.template.cluster_id.clone());
    all.insert(tags::CLAIM_UID.into(), request.claim.meta.uid.clone());
    // The conformance suite's claims are not stored. With this tag, a running Karpenter would
    // terminate their instances.
    if request.claim.spec.class.is_none() {
        all.remove(tags::NODE_CLASS);
    }
    all
}

/// Asks for one instance. The token is the same for the same claim, input and `round`.
pub(super) fn input(request: &CreateRequest, plan: &LaunchPlan, round: u32) -> Value {
    let (uid, all_tags) = (&request.claim.meta.uid, all_tags(request, plan));
    let tagged = |kind| json!({ "ResourceType": kind, "Tag": tag_list(&all_tags) });

    let reservation = plan.templates.first().and_then(|it| it.reservation.as_ref());
    let (market, options, value) = match reservation {
        Some(it) if it.is_block() => ("capacity-block", "OnDemandOptions", Value::Null),
        Some(it) if it.interruptible => {
            let types = json!({ "ReservationType": ["interruptible-capacity-reservation"] });
            ("reserved-capacity", "ReservedCapacityOptions", types)
        }
        None if request.offering.capacity_type == "spot" => {
            ("spot", "SpotOptions", json!({ "AllocationStrategy": "price-capacity-optimized" }))
        }
        // Joiner's order knows of NodeOverlays and of the zones' turns, and `lowest-price` does not.
        _ => ("on-demand", "OnDemandOptions", json!({ "AllocationStrategy": "prioritized" })),
    };
    let config = |template: &Template| {
        let overrides = template.overrides.iter().map(|it| {
            let rank = || request.offerings().position(|offering| *offering == it.offering);
            json!({
                "InstanceType": it.offering.instance_type,
                "AvailabilityZone": it.offering.zone,
                "SubnetId": it.subnet_id,
                "ImageId": template.image_id,
                "Priority": (market == "on-demand").then(rank),
            })
        });
        json!({
            "LaunchTemplateSpecification": { "LaunchTemplateName": template.name, "Version": "$Latest" },
            "Overrides": overrides.collect::<Value>(),
        })
    };
    let mut input = json!({
        "Type": "instant",
        "Context": plan.context,
        "TargetCapacitySpecification": { "TotalTargetCapacity": 1, "DefaultTargetCapacityType": market },
        "LaunchTemplateConfigs": plan.templates.iter().map(config).collect::<Value>(),
        "TagSpecification": [tagged("instance"), tagged("volume"), tagged("fleet")],
        options: value,
    });
    input["ClientToken"] = format!("{}-{}-{round}", digest(uid), digest(&input.to_string())).into();
    input
}
