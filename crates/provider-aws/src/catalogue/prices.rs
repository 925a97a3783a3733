//! On-demand prices from AWS's price list, and spot prices from EC2.

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;

use crate::{
    class::{Classes, Problem, given},
    client::Client,
};

const LIFETIME: Duration = Duration::from_hours(12);

/// Prices per hour, by instance type.
#[derive(Debug, Default)]
pub(super) struct Prices {
    pub(super) on_demand: Arc<HashMap<String, f64>>,
    /// With the zone of each.
    pub(super) spot: Arc<HashMap<String, Vec<(String, f64)>>>,
}

impl Prices {
    pub(super) fn of(&self, instance_type: &str, zone: &str, capacity_type: &str) -> Option<f64> {
        match capacity_type {
            "spot" => self.spot.get(instance_type)?.iter().find(|it| it.0 == zone).map(|it| it.1),
            _ => self.on_demand.get(instance_type).copied(),
        }
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.on_demand, &other.on_demand) && Arc::ptr_eq(&self.spot, &other.spot)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Page {
    /// Each is a document of its own.
    #[serde(default)]
    price_list: Vec<String>,
    next_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SpotItem {
    instance_type: String,
    availability_zone: String,
    spot_price: String,
    timestamp: String,
}

fn positive(text: &str) -> Option<f64> {
    text.parse().ok().filter(|price: &f64| price.is_finite() && *price > 0.0)
}

/// The instance type and the price in one entry of the price list.
fn product(entry: &str, currency: &str) -> Option<(String, f64)> {
    let entry: serde_json::Value = serde_json::from_str(entry).ok()?;
    let terms = entry["terms"]["OnDemand"].as_object()?.values();
    let dimensions =
        terms.filter_map(|it| it["priceDimensions"].as_object()).flat_map(|it| it.values());
    let price =
        dimensions.filter_map(|it| it["pricePerUnit"][currency].as_str()).find_map(positive)?;
    Some((entry["product"]["attributes"]["instanceType"].as_str()?.into(), price))
}

async fn list_on_demand(client: Arc<Client>) -> Result<HashMap<String, f64>, Problem> {
    let region = client.region();
    let currency = if region.starts_with("cn-") { "CNY" } else { "USD" };
    let mut prices = HashMap::new();
    // Bare metal is listed only as dedicated.
    let kinds = [("Compute Instance", "Shared"), ("Compute Instance (bare metal)", "Dedicated")];
    for (family, tenancy) in kinds {
        let filters = [
            ("regionCode", region),
            ("productFamily", family),
            ("tenancy", tenancy),
            ("operatingSystem", "Linux"),
            ("preInstalledSw", "NA"),
            ("capacitystatus", "Used"),
            ("marketoption", "OnDemand"),
        ];
        let filters = filters.map(|it| json!({"Type": "TERM_MATCH", "Field": it.0, "Value": it.1}));
        let mut input = json!({"ServiceCode": "AmazonEC2", "Filters": filters, "MaxResults": 100});
        loop {
            let page: Page = client.pricing("GetProducts", &input).await?;
            prices.extend(page.price_list.iter().filter_map(|it| product(it, currency)));
            let next = given(&page.next_token).filter(|it| input["NextToken"] != *it);
            let Some(next) = next else { break };
            input["NextToken"] = next.into();
        }
    }
    if prices.is_empty() {
        return Err(Problem::Unknown(format!("the price list has no prices for {region}")));
    }
    Ok(prices)
}

async fn list_spot(client: Arc<Client>) -> Result<HashMap<String, Vec<(String, f64)>>, Problem> {
    let input = json!({
        "ProductDescription": ["Linux/UNIX", "Linux/UNIX (Amazon VPC)"],
        "StartTime": format!("{:.0}", Timestamp::now()),
        "MaxResults": 1000,
    });
    let mut items: Vec<SpotItem> = client.list("DescribeSpotPriceHistory", input).await?;
    // The newest price of an offering comes first, and is the one that is found.
    items.sort_unstable_by(|a, b| b.timestamp.cmp(&a.timestamp));
    let mut prices = HashMap::<_, Vec<_>>::new();
    for it in items {
        let price = positive(&it.spot_price).map(|price| (it.availability_zone, price));
        prices.entry(it.instance_type).or_default().extend(price);
    }
    Ok(prices)
}

impl Classes {
    /// Both kinds or neither, because a real price cannot be compared with an estimate.
    pub(super) async fn prices(&self) -> Result<Prices, Problem> {
        if self.settings.isolated_vpc {
            return Err(Problem::Unknown(
                "--isolated-vpc keeps the price list out of reach".into(),
            ));
        }
        if self.client.region().starts_with("us-gov") {
            return Err(Problem::Unknown("GovCloud has no price list".into()));
        }
        let (first, second) = (self.client.clone(), self.client.clone());
        let load = async { Ok((Arc::new(list_on_demand(first).await?), LIFETIME)) };
        let on_demand = self.catalogues.on_demand.get_at_once(&(), load).await?;
        let load = async { Ok((Arc::new(list_spot(second).await?), LIFETIME)) };
        Ok(Prices { on_demand, spot: self.catalogues.spot.get_at_once(&(), load).await? })
    }
}
