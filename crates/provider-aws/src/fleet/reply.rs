//! Reads what CreateFleet did. Its failures come under HTTP 200, also beside an instance.

use std::collections::BTreeSet;

use cloudprovider::OfferingId;
use serde::Deserialize;

use crate::client::{AwsError, Items};

pub(super) const ACTION: &str = "CreateFleet";
const SUBNET_FULL: &str = "InsufficientFreeAddressesInSubnet";
const NO_TEMPLATE: &[&str] =
    &["InvalidLaunchTemplateName.NotFoundException", "InvalidLaunchTemplateId.NotFound"];
/// A quota is among these, because a smaller type may still fit in it.
const OFFERING_SOLD_OUT: &[&str] = &[
    "InsufficientInstanceCapacity",
    "MaxSpotInstanceCountExceeded",
    "ReservationCapacityExceeded",
    "SpotMaxPriceTooLow",
    "UnfulfillableCapacity",
    "Unsupported",
    "VcpuLimitExceeded",
];
const CAPACITY_TYPE_SOLD_OUT: &[&str] =
    &["AuthFailure.ServiceLinkedRoleCreationNotPermitted", "MaxFleetCountExceeded"];

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Reply {
    fleet_instance_set: Items<Entry>,
    error_set: Items<Entry>,
}

/// An instance or an error, with the override that led to it.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entry {
    instance_ids: Items<String>,
    instance_type: String,
    error_code: String,
    error_message: String,
    launch_template_and_overrides: Source,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Source {
    overrides: Named,
}

/// As much of an override as EC2 repeats.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Named {
    instance_type: String,
    availability_zone: String,
    subnet_id: String,
}

/// An offering of the request, and its subnet.
pub(super) type Asked<'a> = (&'a OfferingId, &'a str);

#[derive(Debug, Default, PartialEq)]
pub(super) struct Outcome {
    /// The instance's ID, and its offering if the reply shows that.
    pub(super) launched: Option<(String, Option<OfferingId>)>,
    pub(super) sold_out: BTreeSet<OfferingId>,
    pub(super) full_subnets: BTreeSet<String>,
    pub(super) lacks_template: bool,
    /// The error that says most.
    pub(super) error: Option<AwsError>,
}

impl Entry {
    fn concerns(&self, (offering, subnet): &Asked<'_>) -> bool {
        let named = &self.launch_template_and_overrides.overrides;
        [
            (&self.instance_type, offering.instance_type.as_str()),
            (&named.instance_type, &offering.instance_type),
            (&named.availability_zone, &offering.zone),
            (&named.subnet_id, subnet),
        ]
        .iter()
        .all(|(given, asked)| given.is_empty() || given == asked)
    }
}

impl Reply {
    /// A refusal of the whole request, as an error of each override.
    pub(super) fn refusal(code: &str, message: &str) -> Self {
        let error =
            Entry { error_code: code.into(), error_message: message.into(), ..Entry::default() };
        Self { error_set: Items { item: vec![error] }, ..Self::default() }
    }

    pub(super) fn outcome(&self, asked: &[Asked<'_>]) -> Outcome {
        let launched = self.fleet_instance_set.iter().find_map(|entry| {
            let mut candidates = asked.iter().filter(|it| entry.concerns(it));
            let only = candidates.next().filter(|_| candidates.next().is_none());
            Some((entry.instance_ids.first()?.clone(), only.map(|it| it.0.clone())))
        });
        let mut outcome = Outcome { launched, ..Outcome::default() };
        let mut weight = 0;
        for entry in self.error_set.iter() {
            let code = entry.error_code.as_str();
            let concerned = asked.iter().filter(|it| entry.concerns(it));
            let error = AwsError::refused(ACTION, code, &entry.error_message);
            let own_weight = if OFFERING_SOLD_OUT.contains(&code) {
                outcome.sold_out.extend(concerned.map(|it| it.0.clone()));
                3
            } else if CAPACITY_TYPE_SOLD_OUT.contains(&code) {
                outcome.sold_out.extend(concerned.map(|it| it.0.whole_capacity_type()));
                3
            } else if code == SUBNET_FULL {
                outcome.full_subnets.extend(concerned.map(|it| it.1.into()));
                3
            } else {
                outcome.lacks_template |= NO_TEMPLATE.contains(&code);
                1 + u8::from(error.is_throttled())
            };
            if own_weight > weight {
                (weight, outcome.error) = (own_weight, Some(error));
            }
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(fields: &str, instance_type: &str, zone: &str) -> String {
        format!(
            "<item>{fields}<launchTemplateAndOverrides><overrides><instanceType>{instance_type}\
             </instanceType><subnetId>subnet-{zone}</subnetId></overrides>\
             </launchTemplateAndOverrides></item>"
        )
    }

    #[test]
    fn each_error_counts_against_what_it_names() {
        let [a, b] = ["a", "b"].map(|zone| OfferingId::new("m5.large", zone, "spot"));
        let outcome = |instances: &str, errors: &[(&str, &str)]| {
            let error = |(code, zone): &(&str, &str)| {
                entry(&format!("<errorCode>{code}</errorCode>"), "m5.large", zone)
            };
            let errors: String = errors.iter().map(error).collect();
            let xml = format!(
                "<R><errorSet>{errors}</errorSet><fleetInstanceSet>{instances}</fleetInstanceSet></R>"
            );
            let reply: Reply = quick_xml::de::from_str(&xml).unwrap();
            reply.outcome(&[(&a, "subnet-a"), (&b, "subnet-b")])
        };
        let ids = "<instanceIds><item>i-1</item></instanceIds>";

        let beside = outcome(&entry(ids, "m5.large", "b"), &[("UnfulfillableCapacity", "a")]);
        assert_eq!(beside.launched, Some(("i-1".into(), Some(b.clone()))));
        assert_eq!(beside.sold_out, [a.clone()].into());
        assert_eq!(
            outcome(&format!("<item>{ids}</item>"), &[]).launched,
            Some(("i-1".into(), None))
        );

        let mixed = outcome("", &[("InternalError", "a"), ("RequestLimitExceeded", "b")]);
        assert!(mixed.error.unwrap().is_throttled() && mixed.sold_out.is_empty());
        let no_role = outcome("", &[("AuthFailure.ServiceLinkedRoleCreationNotPermitted", "a")]);
        assert_eq!(no_role.sold_out, [a.whole_capacity_type()].into());
        let full = outcome("", &[(SUBNET_FULL, "b")]);
        assert_eq!(full.full_subnets, ["subnet-b".into()].into());
        assert_eq!(outcome("", &[]), Outcome::default());
    }
}
