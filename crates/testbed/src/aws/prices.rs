//! The price list, and the history of spot prices.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{
    Account, Instance, InstanceType, REGION, ZONES,
    account::zone_id,
    describe::all_offerings,
    refusal::{Answer, Refusal},
    search::{NO_TAGS, Search, page, time},
    shape::Input,
};

/// Each product after the first differs from it in one attribute, and costs this many times as
/// much. A client that leaves a filter out gets a wrong price.
const VARIANTS: [(&str, &str, f64); 6] = [
    ("tenancy", "Shared", 1.0),
    ("tenancy", "Dedicated", 1.1),
    ("operatingSystem", "Windows", 2.0),
    ("preInstalledSw", "SQL Std", 5.0),
    ("capacitystatus", "AllocatedCapacityReservation", 0.0),
    ("regionCode", "eu-west-1", 1.2),
];

impl InstanceType {
    pub(super) fn is_metal(&self) -> bool {
        self.name.contains(".metal")
    }

    pub(super) fn spot_price(&self, zone: &str) -> f64 {
        let position = ZONES.iter().position(|it| it.0 == zone).unwrap_or_default();
        self.price * (0.3 + 0.05 * position as f64)
    }
}

impl Account {
    /// What the instances that are not terminated cost.
    pub fn price_per_hour(&self) -> f64 {
        let price = |it: &Instance| {
            let listed = self.instance_type(&it.instance_type)?;
            Some(if it.is_spot { listed.spot_price(&it.zone) } else { listed.price })
        };
        self.instances
            .iter()
            .filter(|it| it.is_alive())
            .filter_map(price)
            .fold(0.0, |sum, it| sum + it)
    }
}

pub(super) fn spot_history(account: &Account, input: &Value) -> Answer {
    let search = Search {
        set: "spotPriceHistorySet",
        ids: ("", "instance-type", ""),
        filters: &[
            ("availability-zone", "availabilityZone"),
            ("product-description", "productDescription"),
        ],
        has_tags: false,
        most: 1000,
    };
    let start = input["StartTime"].as_str().map(str::parse::<Timestamp>).transpose();
    let start = start.map_err(|_| Refusal::invalid("StartTime is not a time"))?;
    let changed = Timestamp::now() - SignedDuration::from_hours(6);
    // The newest come first. The price that held at the start is always included.
    let mut records = vec![("Linux/UNIX", changed, 1.0), ("Windows", changed, 3.0)];
    if start.is_none_or(|it| it < changed) {
        records.push(("Linux/UNIX", changed - SignedDuration::from_hours(24), 2.0));
    }
    let allows = |name: &str, value: &str| {
        input[name].is_null() || input[name] == value || input[name].texts().contains(&value)
    };
    records.retain(|it| {
        allows("ProductDescription", it.0)
            || allows("ProductDescription", &format!("{} (Amazon VPC)", it.0))
    });
    let mut offerings = all_offerings(account);
    offerings
        .retain(|(it, zone)| allows("InstanceType", &it.name) && allows("AvailabilityZone", zone));
    let all: Vec<_> =
        records.iter().flat_map(|record| offerings.iter().map(move |it| (*it, *record))).collect();
    search.run(account, input, &all, |it| Some((&it.0.0.name, &NO_TAGS)), |&((it, zone), (product, at, factor))| {
        json!({
            "instanceType": it.name, "availabilityZone": zone, "availabilityZoneId": zone_id(zone),
            "productDescription": product, "timestamp": time(at),
            "spotPrice": format!("{:.6}", it.spot_price(zone) * factor),
        })
    })
}

fn attributes(it: &InstanceType, (name, value, _): (&str, &str, f64)) -> Value {
    let family = if it.is_metal() { "Compute Instance (bare metal)" } else { "Compute Instance" };
    let mut attributes = json!({
        "instanceType": it.name, "productFamily": family, "servicecode": "AmazonEC2", "regionCode": REGION,
        "tenancy": "Shared", "operatingSystem": "Linux", "preInstalledSw": "NA", "capacitystatus": "Used",
        "marketoption": "OnDemand", "licenseModel": "No License required",
    });
    attributes[name] = value.into();
    attributes
}

pub(super) fn products(account: &Account, input: &Value) -> Answer {
    let all: Vec<_> = account
        .instance_types
        .iter()
        .flat_map(|it| VARIANTS.map(|variant| (it, variant)))
        .collect();
    let select = |&(it, variant): &(&InstanceType, (&str, &str, f64))| {
        let mut attributes = attributes(it, variant);
        let fields = attributes.as_object_mut()?;
        // The price list ignores case, and an unknown field matches nothing.
        let passes = |filter: &Value| {
            fields.iter().any(|(name, value)| {
                name.eq_ignore_ascii_case(filter["Field"].text())
                    && value.text().eq_ignore_ascii_case(filter["Value"].text())
            })
        };
        if !input["Filters"].items().iter().all(passes) {
            return None;
        }
        let family = fields.remove("productFamily");
        let sku = format!("{}-{}", it.name, variant.1).to_uppercase();
        let term = |code: &str, factor: f64| {
            let rate = json!({"unit": "Hrs", "pricePerUnit": {"USD": format!("{:.10}", it.price * variant.2 * factor)}});
            json!({format!("{sku}.{code}"): {"sku": sku, "priceDimensions": {format!("{sku}.{code}.RATE"): rate}}})
        };
        let product = json!({
            "serviceCode": "AmazonEC2",
            "product": {"productFamily": family, "sku": sku, "attributes": attributes},
            "terms": {"OnDemand": term("ONDEMAND", 1.0), "Reserved": term("RESERVED", 0.6)},
        });
        Some(product.to_string().into())
    };
    let (found, next) = page(
        "PriceList",
        &input["NextToken"],
        &input["MaxResults"],
        account.page_size.min(100),
        &all,
        select,
    )?;
    let mut answer = json!({"FormatVersion": "aws_v1", "PriceList": found});
    if let Some(next) = next {
        answer["NextToken"] = next.into();
    }
    Ok(answer)
}
