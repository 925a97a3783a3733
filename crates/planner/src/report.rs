//! Formats a plan as a table or as JSON.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use controllers::cli::output;
use lifecycle_api::OfferingId;
use scheduling::{Plan, Problem};
use serde::Serialize;

use crate::{
    args::Format, assumed::Assumed, requests::WithoutRequests, row::Row, savings::HOURS_PER_MONTH,
    static_pools::StaticNodes,
};

#[derive(Serialize)]
struct Unplaced<'a> {
    workload: &'a str,
    pods: usize,
    reason: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Report<'a> {
    nodes: Vec<Arc<Row>>,
    price_per_hour: f64,
    price_per_month: f64,
    unplaced: Vec<Unplaced<'a>>,
    without_requests: Vec<WithoutRequests>,
    /// The pools that the plan made up, because the files have none.
    assumed_pools: Vec<serde_json::Value>,
    #[serde(skip)]
    assumed_yaml: &'a str,
}

impl<'a> Report<'a> {
    pub(crate) fn new(
        StaticNodes { rows: mut nodes, row_of_node, .. }: StaticNodes,
        problem: &Problem,
        plan: &Plan,
        workloads: &'a [Arc<str>],
        without_requests: Vec<WithoutRequests>,
        assumed: &'a Assumed,
    ) -> Result<Self> {
        for placement in &plan.placements {
            let row = Arc::make_mut(&mut nodes[row_of_node[placement.node]]);
            row.pods += 1;
            row.requests.add(&problem.pods[placement.pod].pod.spec.requests);
        }
        let new = plan.new_nodes.iter().map(|node| Row {
            pool: node.pool.name.clone(),
            offering: node.offering.clone(),
            price_per_hour: node.price,
            pods: node.pods.len(),
            requests: node.requests.normalized(),
            allocatable: node.allocatable.normalized(),
        });
        nodes.extend(new.map(Arc::new));
        let mut causes = BTreeMap::new();
        for unplaced in &plan.unplaced {
            *causes.entry((&*workloads[unplaced.pod], unplaced.reason.to_string())).or_insert(0) +=
                1;
        }
        let price_per_hour = nodes.iter().fold(0.0, |sum, node| sum + node.price_per_hour);
        Ok(Self {
            price_per_hour,
            price_per_month: price_per_hour * HOURS_PER_MONTH,
            nodes,
            unplaced: causes
                .into_iter()
                .map(|((workload, reason), pods)| Unplaced { workload, pods, reason })
                .collect(),
            without_requests,
            assumed_pools: assumed.pools.iter().map(|it| it.decode()).collect::<Result<_, _>>()?,
            assumed_yaml: &assumed.yaml,
        })
    }

    pub(crate) fn print(&self, format: Format) -> Result<()> {
        if format == Format::Json {
            return output::json(self);
        }
        self.print_tables()?;
        if self.assumed_yaml.is_empty() {
            return Ok(());
        }
        output::text(
            "\nThe files have no pool, so the plan assumes the following. Add your own to change that.\n",
        )?;
        output::text(self.assumed_yaml)
    }

    fn print_tables(&self) -> Result<()> {
        // Nodes of one offering share a line.
        let mut groups: BTreeMap<_, Vec<&Row>> = BTreeMap::new();
        self.nodes
            .iter()
            .for_each(|row| groups.entry((&row.pool, &row.offering)).or_default().push(row));
        let lines = groups.iter().map(|((pool, offering), rows)| {
            let sum = |of: &dyn Fn(&Row) -> f64| rows.iter().map(|row| of(row)).sum::<f64>();
            let used = |resource| {
                let room =
                    sum(&|row| row.allocatable.amount(resource).as_f64()).max(f64::MIN_POSITIVE);
                format!("{:.0}%", 100.0 * sum(&|row| row.requests.amount(resource).as_f64()) / room)
            };
            let OfferingId { instance_type, zone, capacity_type, .. } = (*offering).clone();
            let (pods, price) = (sum(&|row| row.pods as f64), sum(&|row| row.price_per_hour));
            let nodes = rows.len().to_string();
            [
                pool.to_string(),
                instance_type,
                zone,
                capacity_type,
                nodes,
                pods.to_string(),
                used("cpu"),
                used("memory"),
                format!("{price:.4}"),
            ]
        });
        if !groups.is_empty() {
            output::table(
                ["POOL", "TYPE", "ZONE", "CAPACITY", "NODES", "PODS", "CPU", "MEMORY", "PRICE/H"],
                lines,
            )?;
            output::text("\n")?;
        }
        let pods: usize = self.nodes.iter().map(|row| row.pods).sum();
        output::text(&format!(
            "Nodes: {}. Pods placed: {pods}. Price per hour: {:.4}.\n",
            self.nodes.len(),
            self.price_per_hour
        ))?;
        if self.unplaced.is_empty() {
            return Ok(());
        }
        output::text("\n")?;
        let lines = self
            .unplaced
            .iter()
            .map(|it| [it.workload.to_owned(), it.pods.to_string(), it.reason.clone()]);
        output::table(["DOES NOT FIT", "PODS", "WHY"], lines)
    }
}
