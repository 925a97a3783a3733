//! The nodes of pools with `spec.replicas`, which exist whatever pods there are.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Result, bail, ensure};
use lifecycle_api::{Catalogue, Choice, OfferingId, Pool, keys};
use lifecycle_core::{Resources, merge};
use scheduling::{ExistingNode, Problem};

use crate::row::Row;

#[derive(Default)]
pub(crate) struct StaticNodes {
    /// A pool's empty nodes share one row.
    pub(crate) rows: Vec<Arc<Row>>,
    /// The row of each of the problem's nodes.
    pub(crate) row_of_node: Vec<usize>,
    /// How many nodes each offering has.
    taken: BTreeMap<OfferingId, usize>,
}

/// How many nodes the pool keeps; none unless it is static.
pub(crate) fn size(pool: &Pool) -> usize {
    let limit = pool.limits.value(keys::NODES).map(|limit| limit.units().try_into().unwrap_or(0));
    pool.replicas.unwrap_or(0).min(limit.unwrap_or(usize::MAX))
}

impl StaticNodes {
    /// Adds `count` nodes of the pool's cheapest offerings, as far as their stock goes.
    pub(crate) fn add(
        &mut self,
        pool: &Pool,
        catalogue: &Catalogue,
        count: usize,
        problem: &mut Problem,
    ) -> Result<()> {
        let suitable = catalogue.suitable(&pool.requirements(), &Resources::new());
        let mut left = count;
        for choice in suitable.iter().filter(|it| it.offering.available) {
            let taken = self.taken.entry(choice.id()).or_default();
            let stock = choice.offering.remaining.map(|it| (it as usize).saturating_sub(*taken));
            let count = left.min(stock.unwrap_or(left));
            (left, *taken) = (left - count, *taken + count);
            self.add_of(pool, catalogue, choice, count, problem);
            if left == 0 {
                return Ok(());
            }
        }
        let name = &pool.meta.name;
        ensure!(
            left < count,
            "no available instance type meets the requirements of the pool {name}"
        );
        bail!("the pool {name} needs {count} nodes, but only {} machines remain", count - left)
    }

    /// Takes the static nodes out of the stock that the other pools can launch from.
    pub(crate) fn take_stock(&self, problem: &mut Problem) {
        for supply in &mut problem.pools {
            for (id, count) in &self.taken {
                (0..*count).for_each(|_| supply.catalogue.take_stock(id));
            }
        }
    }

    fn add_of(
        &mut self,
        pool: &Pool,
        catalogue: &Catalogue,
        choice: &Choice<'_>,
        count: usize,
        problem: &mut Problem,
    ) {
        let (name, requirements) = (&pool.meta.name, pool.requirements());
        let mut labels = pool.claim_labels();
        labels.overlay(&choice.labels());
        labels.overlay(&catalogue.derived_labels(pool.version, &requirements));
        let mut node = ExistingNode::new("", labels, choice.instance_type.allocatable());
        node.taints.clone_from(&pool.template.taints);
        merge::add_missing(&mut node.taints, &choice.instance_type.taints);
        node.is_initialized = false;
        // The solver needs no more of these equal nodes than there are pods.
        for index in 0..count.min(problem.pods.len()) {
            node.id = format!("{name}-{}", self.rows.len() + index);
            problem.nodes.push(node.clone());
            self.row_of_node.push(self.rows.len() + index);
        }
        self.rows.extend(std::iter::repeat_n(Arc::new(Row::empty(name, choice)), count));
    }
}
