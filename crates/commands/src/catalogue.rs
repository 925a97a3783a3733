//! `joiner catalogue`.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use cloudprovider::{Catalogue, CloudProvider, LaunchContext, checked::Checked};
use controllers::cli::{ProviderArgs, output};
use lifecycle_api::Choice;
use lifecycle_core::{Quantity, text::first_few};

use crate::provider_check::read_class;

const FIRST_RESOURCES: [&str; 3] = ["cpu", "memory", "pods"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A manifest with the node class to ask about [default: none]
    #[arg(long, value_name = "FILE")]
    class: Option<PathBuf>,
    /// The cluster's ID, which the exec provider passes to its script
    #[arg(long, env, value_name = "ID", default_value = "plan")]
    cluster_id: String,
}

pub(crate) async fn print(args: &Args, provider: &ProviderArgs) -> Result<()> {
    let provider = Checked::new(provider.start_for_catalogue(&args.cluster_id).await?)?;
    let kind = provider.info().class_kind.kind;
    let class = args.class.as_ref().map(|path| read_class(path, &kind)).transpose()?;
    let launch = LaunchContext::new(&args.cluster_id, None, class.map(Arc::new));
    let catalogue =
        provider.instance_types(&launch).await.context("cannot get the instance types")?;
    let tainted = catalogue.types().iter().filter(|it| !it.taints.is_empty());
    let tainted: Vec<_> = tainted.map(|it| &it.name).collect();
    if !tainted.is_empty() {
        tracing::warn!("a table has no column for the taints of {}", first_few(&tainted, 3));
    }
    output::text(&table(&catalogue)?)
}

/// A column's title, and how to fill it.
type Column<'a> = (String, Box<dyn Fn(Choice<'a>) -> Option<String> + 'a>);

fn column<'a>(title: &str, cell: impl Fn(Choice<'a>) -> Option<String> + 'a) -> Column<'a> {
    (title.into(), Box::new(cell))
}

/// One row for each offering. A column that would be empty is left out.
fn table(catalogue: &Catalogue) -> Result<String> {
    let mut columns = vec![
        column("zone", |it| Some(it.offering.zone.clone()).filter(|zone| !zone.is_empty())),
        column("capacityType", |it| Some(it.offering.capacity_type.clone())),
        column("reservationID", |it| it.offering.reservation_id.clone()),
        column("remaining", |Choice { offering, .. }| {
            let left = if offering.available { offering.remaining } else { Some(0) };
            left.map(|it| it.to_string())
        }),
    ];
    let resources: BTreeSet<_> =
        catalogue.types().iter().flat_map(|it| it.capacity.keys()).collect();
    let others = resources.into_iter().filter(|it| !FIRST_RESOURCES.contains(it));
    for name in FIRST_RESOURCES.into_iter().chain(others) {
        // Huge pages stay in the memory, because the table's reader takes them out.
        columns.push(column(name, move |Choice { instance_type: it, .. }| {
            Some(amount(name, *it.capacity.value(name)? - it.overhead.amount(name)))
        }));
    }
    let of_types = catalogue.types().iter().flat_map(|it| it.labels.keys());
    let of_offerings = catalogue.choices().flat_map(|it| it.offering.labels.keys());
    for key in of_types.chain(of_offerings).collect::<BTreeSet<_>>() {
        columns.push(column(&format!("label:{key}"), move |it| it.label(key).map(String::from)));
    }
    columns.retain(|(_, cell)| catalogue.choices().any(|it| cell(it).is_some()));

    let mut csv = csv::Writer::from_writer(Vec::new());
    csv.write_record(["name", "price"].into_iter().chain(columns.iter().map(|it| &*it.0)))?;
    for it in catalogue.choices() {
        let cells = columns.iter().map(|(_, cell)| cell(it).unwrap_or_default());
        let first = [it.instance_type.name.clone(), it.offering.price.to_string()];
        csv.write_record(first.into_iter().chain(cells))?;
    }
    Ok(String::from_utf8(csv.into_inner()?)?)
}

/// Bytes are rounded down, so that no plan overfills a node.
fn amount(resource: &str, amount: Quantity) -> String {
    let is_bytes =
        ["memory", "ephemeral-storage"].contains(&resource) || resource.starts_with("hugepages-");
    match resource {
        "cpu" => format!("{}m", amount.millis()),
        _ if is_bytes => format!("{}Mi", amount.units() >> 20),
        _ => amount.units().to_string(),
    }
}
