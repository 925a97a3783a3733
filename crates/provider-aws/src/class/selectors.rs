//! Finds the subnets, the security groups and the capacity reservations that a class selects.

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use jiff::{SignedDuration, Timestamp};
use lifecycle_core::Labels;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    Classes, Problem, Spec,
    check::{given, has_tags},
    status::{Reservation, SecurityGroup, Subnet},
};
use crate::client::{AwsError, Client, Items, filter};

/// How soon a selector that has found nothing is tried again, and a reservation's stock is read.
const SOON: Duration = Duration::from_mins(1);
const GROUPS_LIFETIME: Duration = Duration::from_mins(5);
/// EC2 begins to empty a capacity block half an hour before its end.
const BLOCK_NOTICE: SignedDuration = SignedDuration::from_mins(40);
/// The count of a subnet in which a launch has found no address.
const FULL: i64 = i64::MIN;

/// Something in EC2, with how many addresses or instances it still has room for.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Counted<T> {
    pub(crate) it: T,
    pub(crate) free: i64,
}

pub(super) fn uncounted<T>(all: Vec<Counted<T>>) -> Vec<T> {
    all.into_iter().map(|counted| counted.it).collect()
}

pub(super) fn tag_filters(tags: &Option<Labels>) -> Vec<Value> {
    let of_tag = |(key, value): (&str, &str)| match value {
        "*" => filter("tag-key", [key]),
        _ => filter(&format!("tag:{key}"), [value]),
    };
    tags.iter().flat_map(|it| it.iter()).map(of_tag).collect()
}

/// The filters of a term, all of which must match.
fn filters(fields: &[(&str, &Option<String>)], tags: &Option<Labels>) -> Vec<Value> {
    let fields = fields.iter().filter_map(|(name, value)| Some(filter(name, [given(value)?])));
    fields.chain(tag_filters(tags)).collect()
}

/// One search for each term, but a single one for all terms that have only the same filter.
fn searches(terms: impl Iterator<Item = Vec<Value>>) -> Vec<Value> {
    let mut all: Vec<Vec<Value>> = Vec::new();
    for term in terms {
        let is_alike = |it: &&mut Vec<Value>| match (&it[..], &term[..]) {
            ([held], [new]) => held["Name"] == new["Name"],
            _ => false,
        };
        match all.iter_mut().find(is_alike).and_then(|it| it[0]["Value"].as_array_mut()) {
            Some(values) => values.push(term[0]["Value"][0].clone()),
            None => all.push(term),
        }
    }
    all.into_iter().map(|filters| json!({"Filter": filters, "MaxResults": 500})).collect()
}

/// `found` with its lifetime, which is short if it is empty.
pub(super) fn kept<T>(found: Vec<T>, lifetime: Duration) -> (Vec<T>, Duration) {
    let lifetime = if found.is_empty() { lifetime.min(SOON) } else { lifetime };
    (found, lifetime)
}

pub(super) fn not_empty<T>(
    found: Vec<T>,
    reason: &'static str,
    field: &str,
) -> Result<Vec<T>, Problem> {
    if found.is_empty() {
        return Err(Problem::unusable(reason, format!("nothing matches {field}")));
    }
    Ok(found)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SubnetItem {
    subnet_id: String,
    availability_zone: String,
    availability_zone_id: Option<String>,
    #[serde(default)]
    available_ip_address_count: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReservationItem {
    capacity_reservation_id: String,
    owner_id: String,
    instance_type: String,
    availability_zone: String,
    instance_match_criteria: String,
    available_instance_count: i64,
    reservation_type: Option<String>,
    #[serde(default)]
    interruptible: bool,
    #[serde(default)]
    end_date: String,
}

impl ReservationItem {
    /// `None` for a kind of reservation that is not known, and so cannot be launched into.
    fn read(self, now: Timestamp) -> Option<Counted<Reservation>> {
        let mut it = Reservation {
            id: self.capacity_reservation_id,
            owner_id: self.owner_id,
            instance_type: self.instance_type,
            availability_zone: self.availability_zone,
            instance_match_criteria: self.instance_match_criteria,
            reservation_type: given(&self.reservation_type).unwrap_or("default").into(),
            interruptible: self.interruptible,
            state: "active".into(),
            end_time: self.end_date.parse().ok(),
        };
        if it.is_block() && it.end_time.is_some_and(|end| end.duration_since(now) <= BLOCK_NOTICE) {
            it.state = "expiring".into();
        }
        let is_known = (it.is_block() || it.reservation_type == "default")
            && ["open", "targeted"].contains(&it.instance_match_criteria.as_str());
        if !is_known {
            tracing::warn!(id = it.id, "a capacity reservation is of a kind that is not supported");
        }
        is_known.then_some(Counted { it, free: self.available_instance_count })
    }
}

impl Client {
    /// The entries of all pages of one of EC2's listings.
    pub(crate) async fn list<T: DeserializeOwned>(
        &self,
        action: &'static str,
        input: Value,
    ) -> Result<Vec<T>, AwsError> {
        #[derive(Deserialize)]
        struct Page<T> {
            #[serde(default = "Items::default", rename = "subnetSet", alias = "securityGroupInfo")]
            #[serde(
                alias = "capacityReservationSet",
                alias = "imagesSet",
                alias = "launchTemplates"
            )]
            #[serde(alias = "instanceTypeSet", alias = "instanceTypeOfferingSet")]
            #[serde(alias = "spotPriceHistorySet")]
            items: Items<T>,
        }
        let pages: Vec<Page<T>> = self.ec2_pages(action, input).await?;
        Ok(pages.into_iter().flat_map(|page| page.items).collect())
    }
}

impl Classes {
    /// The one with the most free addresses comes first.
    pub(crate) async fn subnets(&self, spec: &Spec) -> Result<Vec<Counted<Subnet>>, Problem> {
        let terms = &spec.subnet_selector_terms;
        let load = async {
            // An ID outranks the term's tags, as in Karpenter.
            let inputs = searches(terms.iter().map(|it| match given(&it.id) {
                Some(id) => vec![filter("subnet-id", [id])],
                None => tag_filters(&it.tags),
            }));
            let mut items: Vec<SubnetItem> = Vec::new();
            for input in inputs {
                items.extend(self.client.list("DescribeSubnets", input).await?);
            }
            items.sort_by(|a, b| a.subnet_id.cmp(&b.subnet_id));
            items.dedup_by(|a, b| a.subnet_id == b.subnet_id);
            items.sort_by_key(|it| Reverse(it.available_ip_address_count));
            let found = items.into_iter().map(|item| {
                let (id, zone) = (item.subnet_id, item.availability_zone);
                let it = Subnet { id, zone, zone_id: item.availability_zone_id };
                Counted { it, free: item.available_ip_address_count }
            });
            Ok(kept(found.collect(), self.settings.subnet_refresh_interval))
        };
        not_empty(self.subnets.get(terms, load).await?, "SubnetsNotFound", "subnetSelectorTerms")
    }

    pub(super) async fn groups(&self, spec: &Spec) -> Result<Vec<SecurityGroup>, Problem> {
        let terms = &spec.security_group_selector_terms;
        let load = async {
            let inputs = searches(terms.iter().map(|it| match (given(&it.id), given(&it.name)) {
                (Some(id), _) => vec![filter("group-id", [id])],
                (None, Some(name)) => vec![filter("group-name", [name])],
                (None, None) => tag_filters(&it.tags),
            }));
            let mut found: Vec<SecurityGroup> = Vec::new();
            for input in inputs {
                found.extend(self.client.list("DescribeSecurityGroups", input).await?);
            }
            found.sort_by(|a, b| a.id.cmp(&b.id));
            found.dedup();
            Ok(kept(found, GROUPS_LIFETIME))
        };
        let found = self.groups.get(terms, load).await?;
        not_empty(found, "SecurityGroupsNotFound", "securityGroupSelectorTerms")
    }

    /// The active reservations that `spec` selects.
    pub(crate) async fn stock(&self, spec: &Spec) -> Result<Vec<Counted<Reservation>>, Problem> {
        let terms = spec.capacity_reservation_selector_terms.as_ref();
        let Some(terms) = terms.filter(|_| self.settings.reserved_capacity) else {
            return Ok(Vec::new());
        };
        let load = async {
            let (mut inputs, active) = (Vec::new(), filter("state", ["active"]));
            for it in terms {
                if let Some(id) = given(&it.id) {
                    inputs.push(json!({"CapacityReservationId": [id], "Filter": [active]}));
                }
                if has_tags(&it.tags) || it.instance_match_criteria.is_some() {
                    let criteria = ("instance-match-criteria", &it.instance_match_criteria);
                    let mut all = filters(&[("owner-id", &it.owner_id), criteria], &it.tags);
                    all.push(active.clone());
                    inputs.push(json!({"Filter": all, "MaxResults": 1000}));
                }
            }
            let mut found = Vec::new();
            for input in inputs {
                match self
                    .client
                    .list::<ReservationItem>("DescribeCapacityReservations", input)
                    .await
                {
                    Err(error) if error.is("InvalidCapacityReservationId.NotFound") => {}
                    items => {
                        found.extend(items?.into_iter().flat_map(|it| it.read(Timestamp::now())))
                    }
                }
            }
            found.sort_by(|a, b| a.it.id.cmp(&b.it.id));
            found.dedup_by(|a, b| a.it.id == b.it.id);
            Ok((found, SOON))
        };
        self.stock.get(terms, load).await
    }

    /// The reservations of the classes that this process has been asked about.
    pub(crate) fn reservations(&self) -> Vec<Reservation> {
        let mut all = Vec::new();
        self.stock.for_each(|found| all.extend(uncounted(found.clone())));
        all
    }

    /// Counts what a launch has taken, until EC2 is asked again.
    pub(crate) fn take(&self, subnet_id: &str, addresses: i64, reservation_id: Option<&str>) {
        self.subnets.for_each(|all| {
            for subnet in all.iter_mut().filter(|subnet| subnet.it.id == subnet_id) {
                subnet.free = subnet.free.saturating_sub(addresses);
            }
        });
        self.stock.for_each(|all| {
            let used = all.iter_mut().filter(|held| Some(&*held.it.id) == reservation_id);
            used.for_each(|it| it.free -= 1);
        });
    }

    /// Avoids a subnet until EC2 is asked again, and says whether its zone has another in `selected`.
    pub(crate) fn avoid_subnet(&self, subnet_id: &str, selected: &[Subnet]) -> bool {
        let zone = selected.iter().find(|it| it.id == subnet_id).map(|it| &it.zone);
        let mut others: Vec<_> = selected.iter().filter(|it| Some(&it.zone) == zone).collect();
        others.retain(|it| it.id != subnet_id);
        self.subnets.for_each(|all| {
            for subnet in all.iter_mut().filter(|held| held.it.id == subnet_id || held.free == FULL)
            {
                subnet.free = FULL;
                others.retain(|it| it.id != subnet.it.id);
            }
        });
        !others.is_empty()
    }

    /// The zones in which EC2 has refused each of the `selected` subnets since they were looked up.
    pub(crate) fn full_zones(&self, selected: &[Subnet]) -> BTreeSet<String> {
        let mut open: Vec<_> = selected.iter().collect();
        self.subnets.for_each(|all| {
            open.retain(|it| !all.iter().any(|held| held.free == FULL && held.it.id == it.id));
        });
        let zones = selected.iter().map(|it| &it.zone);
        zones.filter(|zone| open.iter().all(|it| it.zone != **zone)).cloned().collect()
    }
}
