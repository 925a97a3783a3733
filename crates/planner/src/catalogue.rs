//! Makes a catalogue from the file of `--catalogue`, from a cluster's Nodes, or from both.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cloudprovider::{checked, manifests};
use controllers::inspect::is_virtual;
use lifecycle_api::{Catalogue, InstanceType, Node, Offering, Pool, keys};
use lifecycle_core::{Quantity, names, text::first_few};
use scheduling::Problem;

use crate::{Args, args::Format, family::Family, table, warning::warn};

const MAX_OFFERINGS: usize = 1_000_000;

/// `zones` are where a row without a zone is on sale, besides those that other rows name.
pub(crate) fn read(
    path: &Path,
    args: &Args,
    nodes: &[&Arc<Node>],
    zones: BTreeSet<String>,
) -> Result<Catalogue> {
    let read = || {
        let text = manifests::text(path)?;
        let listed = match text.trim_start().starts_with('[') {
            true => provider_exec::parse_instance_types(&text).map_err(|why| anyhow!(why))?,
            false => {
                let table = table::parse(&text, &args.columns)?;
                table.skipped.iter().for_each(|it| warn(it));
                let other = table.currency.filter(|it| !args.currency.contains(*it));
                if let Some(sign) = other.filter(|_| args.output == Format::Html) {
                    warn(&format!("the prices are in {sign}; pass --currency {sign} to show that"));
                }
                from_rows(table.rows, nodes, zones)?
            }
        };
        let valid = checked::catalogue(&listed);
        if let Some((name, problem)) = valid.rejected().first() {
            bail!("the instance type {name:?}: {problem}");
        }
        ensure!(
            !valid.types().is_empty(),
            "it has no instance type of a known size; add the columns cpu and memory, or name them with --column"
        );
        Ok(valid)
    };
    read().with_context(|| format!("the catalogue {}", path.display()))
}

fn from_rows(
    rows: Vec<table::Row>,
    nodes: &[&Arc<Node>],
    mut zones: BTreeSet<String>,
) -> Result<Catalogue> {
    zones.extend(rows.iter().filter_map(|row| row.zone.clone()));
    ensure!(
        rows.len().saturating_mul(zones.len()) <= MAX_OFFERINGS
            || rows.iter().all(|it| it.zone.is_some()),
        "its rows in all {} zones make more than {MAX_OFFERINGS} offerings",
        zones.len()
    );
    if zones.is_empty() {
        let assumed: &[_] = if nodes.is_empty() { &["zone-a", "zone-b", "zone-c"] } else { &[""] };
        zones.extend(assumed.iter().map(|it| it.to_string()));
    }
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    rows.iter().for_each(|row| by_name.entry(&row.name).or_default().push(row));
    let (mut running, mut types, mut without_size) = (types_of(nodes), Vec::new(), Vec::new());
    for (name, rows) in by_name {
        let mut it = running.remove(name.as_str()).unwrap_or_default();
        (it.name, it.offerings) = (name.clone(), Vec::new());
        let mut prices = BTreeMap::new();
        let mut stated = lifecycle_core::Resources::new();
        let (mut labels, mut varying) = (lifecycle_core::Labels::new(), BTreeSet::new());
        for row in rows {
            let differs = row
                .allocatable
                .entries()
                .find(|(key, amount)| stated.value(key).is_some_and(|it| it != *amount));
            if let Some((resource, _)) = differs {
                bail!(
                    "line {}: an earlier row gives {name:?} another amount of {resource}",
                    row.line
                );
            }
            stated.overlay(&row.allocatable);
            let others = row
                .labels
                .iter()
                .filter(|(key, value)| labels.get(key).is_some_and(|it| it != *value));
            varying.extend(others.map(|(key, _)| key));
            // A reservation's labels are never its type's.
            if row.reservation_id.is_none() {
                labels.overlay(&row.labels);
            }
            let id = (&row.capacity_type, row.zone.as_ref(), &row.reservation_id);
            ensure!(
                prices.insert(id, row).is_none_or(|it| it.price == row.price),
                "line {}: an earlier row gives {name:?} another price in the same zone and capacity type",
                row.line
            );
        }
        labels.retain(|key, _| !varying.contains(key));
        it.labels.overlay(&labels);
        let offering = |zone: &String, row: &table::Row| {
            let mut it = Offering::new(zone, &row.capacity_type, row.price);
            (it.reservation_id, it.remaining) = (row.reservation_id.clone(), row.remaining);
            it.labels = row.labels.iter().filter(|(key, _)| !labels.contains(key)).collect();
            it
        };
        // A row for one zone overrides the row for all.
        let mut offerings = BTreeMap::new();
        for ((kind, zone, reservation), row) in prices {
            let on_sale = zone.into_iter().chain(zones.iter().take(if zone.is_none() {
                usize::MAX
            } else {
                0
            }));
            offerings.extend(on_sale.map(|zone| ((zone, kind, reservation), offering(zone, row))));
        }
        it.offerings = offerings.into_values().collect();
        it.capacity.overlay(&stated);
        if !it.capacity.contains("pods") {
            it.capacity.set("pods", Quantity::whole(110));
        }
        if !it.labels.contains(names::OS) {
            it.labels.set(names::OS, "linux");
        }
        if let Some(arch) = Family::of(name).arch.filter(|_| !it.labels.contains(names::ARCH)) {
            it.labels.set(names::ARCH, arch);
        }
        match ["cpu", "memory"].iter().all(|name| it.capacity.contains(name)) {
            true => types.push(it),
            false => without_size.push(name),
        }
    }
    if !without_size.is_empty() && !types.is_empty() {
        warn(&format!(
            "neither the catalogue nor a Node gives the cpu and memory of {}, so none is launched",
            first_few(&without_size, 3)
        ));
    }
    Ok(Catalogue::new(types))
}

/// The Nodes' own instance types, with prices that only stand for their sizes.
pub(crate) fn of_nodes(nodes: &[&Arc<Node>]) -> Catalogue {
    Catalogue::new(types_of(nodes).into_values().collect())
}

/// Each type gets the least that any of its Nodes has, in every zone of the cluster.
fn types_of<'a>(nodes: &[&'a Arc<Node>]) -> BTreeMap<&'a str, InstanceType> {
    let label = |node: &'a Arc<Node>, key| node.meta.labels.get(key).unwrap_or_default();
    let zones: BTreeSet<_> = nodes.iter().map(|node| label(node, names::ZONE)).collect();
    let mut by_type = BTreeMap::<_, Vec<_>>::new();
    let sized =
        nodes.iter().filter(|it| !it.allocatable.amount("cpu").is_zero() && !is_virtual(it));
    sized
        .for_each(|node| by_type.entry(label(node, names::INSTANCE_TYPE)).or_default().push(*node));
    let describe = |(name, nodes): (&'a str, Vec<&'a Arc<Node>>)| {
        let least =
            |key| nodes.iter().filter_map(|node| node.allocatable.value(key)).min().copied();
        let keys = nodes.iter().flat_map(|node| node.allocatable.keys()).collect::<BTreeSet<_>>();
        let size = keys.into_iter().filter_map(|key| Some((key, least(key)?))).collect();
        let mut it = InstanceType::new(name, size, Vec::new());
        // The amounts are allocatable, so the memory of huge pages is left out already.
        it.capacity.retain(|key, amount| !amount.is_zero() && !key.starts_with("hugepages-"));
        let gibibytes = it.capacity.amount("memory").as_f64() / f64::from(1 << 30);
        let price = it.capacity.amount("cpu").as_f64() + gibibytes / 8.0;
        let kinds: BTreeSet<_> =
            nodes.iter().map(|node| label(node, keys::CAPACITY_TYPE)).collect();
        for kind in kinds {
            it.offerings.extend(zones.iter().map(|zone| Offering::new(*zone, kind, price)));
        }
        it.labels = nodes[0].meta.labels.clone();
        it.labels.retain(|key, value| {
            is_of_type(key) && nodes.iter().all(|node| node.meta.labels.value(key) == Some(value))
        });
        (name, it)
    };
    by_type.into_iter().map(describe).collect()
}

/// Whether the label describes the machine, and not the group that it is in.
fn is_of_type(key: &str) -> bool {
    let is_clouds =
        key.starts_with("karpenter.") && (key.contains("/instance-") || key.contains("/sku-"));
    is_clouds || [names::ARCH, names::OS, names::REGION].contains(&key)
}

/// The zones that pools, pods and volumes ask for.
pub(crate) fn named_zones(pools: &[Arc<Pool>], problem: &Problem) -> BTreeSet<String> {
    let specs = || problem.pods.iter().map(|it| &it.pod.spec);
    let of_pods = specs().flat_map(|it| &it.affinity).flat_map(|it| &it.node_affinity.required);
    let of_volumes = problem.volumes.iter().filter_map(|it| it.reachable_from());
    let terms =
        of_pods.chain(of_volumes).flat_map(|it| &it.terms).flat_map(|it| &it.match_expressions);
    let required = terms.chain(pools.iter().flat_map(|it| &it.template.requirements));
    let listed = required
        .filter(|it| it.key.ends_with("/zone") && it.operator == lifecycle_core::Operator::In);
    let selected = specs().filter_map(|it| it.node_selector.get(names::ZONE));
    listed.flat_map(|it| &it.values).map(String::as_str).chain(selected).map(String::from).collect()
}
