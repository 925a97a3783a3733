//! Finds the rows that each DaemonSet runs on, and what each offering has left for other pods.

use std::{collections::HashMap, sync::Arc};

use lifecycle_api::Pod;
use lifecycle_core::Resources;

use crate::{
    Problem,
    amounts::{self, Dimensions},
    matcher::Matcher,
    row_table::RowTable,
};

/// The indices of the problem's nodes that lack a pod of one of its daemons.
pub fn lacking_daemons(problem: &Problem) -> Vec<usize> {
    let mut table = RowTable::default();
    table.nodes = &problem.nodes;
    find_rows(&mut table, problem);
    let lacks = |&node: &usize| {
        let bound: Vec<_> = problem.nodes[node].pods.iter().map(|it| &**it).collect();
        awaited(&table, &problem.daemons, node, &bound).next().is_some()
    };
    (0..problem.nodes.len()).filter(lacks).collect()
}

fn find_rows(table: &mut RowTable, problem: &Problem) {
    let matcher = Matcher::new(table);
    let rows = problem.daemons.iter().map(|daemon| {
        &matcher.selected_by(&daemon.spec) & &matcher.tolerated(&daemon.spec.tolerations)
    });
    table.daemon_rows = rows.collect();
}

pub(crate) fn reserve_overhead(table: &mut RowTable, problem: &Problem, dimensions: &Dimensions) {
    find_rows(table, problem);
    let mut known = HashMap::new();
    for row in 0..table.offerings.len() {
        // The offerings of one type mostly have the same daemons.
        let first = table.types[table.offerings[row].ty].offerings[0];
        if first < row && table.daemons_on(first).eq(table.daemons_on(row)) {
            table.offerings[row].overhead = table.offerings[first].overhead;
            table.offerings[row].usable = table.offerings[first].usable.clone();
            continue;
        }
        let daemons: Vec<_> = table.daemons_on(row).collect();
        // A type that does not state a resource may well have it, and only a first Node can tell.
        // So a daemon's request for it is left out, where it would rule the type out for every pod.
        let capacity = &table.types[table.offerings[row].ty].instance_type.capacity;
        let stated: Vec<_> = capacity.keys().collect();
        let overhead = *known.entry((daemons, stated)).or_insert_with_key(|(daemons, stated)| {
            let mut sum = Resources::new();
            daemons.iter().for_each(|&daemon| sum.add(&problem.daemons[daemon].spec.requests));
            sum.retain(|name, _| stated.contains(&name));
            table.overheads.push(sum);
            table.overheads.len() - 1
        });
        let offering = &mut table.offerings[row];
        let (ty, taken) = (&table.types[offering.ty], &table.overheads[overhead]);
        let limits = &table.templates[offering.template].supply.attach_limits;
        offering.overhead = overhead;
        offering.usable = dimensions.usable(&ty.allocatable, limits.get(&ty.instance_type.name));
        amounts::subtract(&mut offering.usable, &dimensions.need(taken));
        if !taken.fits_in(&ty.allocatable) {
            offering.usable.fill(0);
        }
    }
}

/// The daemons that belong on the existing node `node`, and have no pod among its `bound` ones.
pub(crate) fn awaited<'t>(
    table: &'t RowTable,
    daemons: &'t [Arc<Pod>],
    node: usize,
    bound: &'t [&Pod],
) -> impl Iterator<Item = usize> {
    table.daemons_on(table.row_of_node(node)).filter(move |&daemon| {
        let set = &daemons[daemon].meta;
        !bound.iter().any(|pod| {
            let owner = pod.meta.owner("apps/v1", "DaemonSet");
            owner.is_some_and(|owner| owner.name == set.name)
                && pod.meta.namespace == set.namespace
                && !pod.meta.is_deleting()
        })
    })
}
