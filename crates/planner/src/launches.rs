//! Plans the nodes that some manifests would get in an empty cluster.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cloudprovider::CloudProvider;
use controllers::{
    cli::ProviderArgs,
    inspect::{assumed_pool, requires_undefined_label},
};
use scheduling::PoolSupply;

use crate::{
    Args, catalogue,
    files::Files,
    input::Input,
    overlays,
    pools::PoolWarnings,
    report::Report,
    source::Source,
    static_pools::{self, StaticNodes},
};

/// Prints the plan, and returns how many pods do not fit.
pub(crate) async fn plan(
    args: &Args,
    provider: &ProviderArgs,
    mut files: Files,
    warnings: &PoolWarnings,
) -> Result<usize> {
    let (overlays, settings) = (overlays::take(&mut files)?, args.consolidation.settings());
    files.objects.retain(|(_, it)| settings.capacity_buffer || it.kind() != "CapacityBuffer");
    let (input, source) = match &args.catalogue {
        Some(path) => {
            let mut input = Input::new(files, None, args.peak, warnings)?;
            if input.pools.is_empty() {
                input.pools.push(Arc::new(assumed_pool()));
            }
            let zones = catalogue::named_zones(&input.pools, &input.problem);
            (input, Source::Fixed(catalogue::read(path, &[], zones)?))
        }
        None => {
            let provider = Source::provider(args, provider).await?;
            let input = Input::new(files, Some(&provider.info().class_kind), args.peak, warnings)?;
            (input, Source::Provider(Box::new(provider)))
        }
    };
    let Input { pools, classes, mut problem, workloads, mut limits, .. } = input;
    ensure!(!pools.is_empty(), "the files have no NodePool or Provisioner for this provider");
    let (mut room, mut counts) = (args.max_nodes, Vec::new());
    for pool in &pools {
        let count = static_pools::size(pool).min(room.unwrap_or(usize::MAX));
        limits.static_nodes.spend(count).with_context(|| format!("the pool {}", pool.meta.name))?;
        room = room.map(|room| room - count);
        counts.push(count);
    }
    problem.max_new_nodes = room;
    problem.ignores_preferences = settings.ignores_preferences;
    problem.relaxes_min_values = settings.relaxes_min_values;
    let mut static_nodes = StaticNodes::default();
    let mut catalogues = std::collections::HashMap::new();
    for pool in &pools {
        let catalogue = source.catalogue(args, pool, &classes).await?;
        limits.add_catalogue(&catalogue)?;
        catalogues.insert(pool.key(), catalogue);
    }
    let overlays = overlays.iter().filter(|_| settings.node_overlay);
    limits.check_overlays(overlays.clone())?;
    limits.check_workloads(workloads.chunk_by(Arc::ptr_eq).count() + problem.daemons.len())?;
    overlays::apply(overlays, &pools, &mut catalogues).warn();
    for (pool, count) in pools.into_iter().zip(counts) {
        let catalogue = catalogues.get(&pool.key()).cloned().unwrap_or_default();
        warnings.check(&pool, Some(&catalogue));
        if requires_undefined_label(&pool, &catalogue) {
            continue;
        }
        if pool.replicas.is_some() {
            static_nodes.add(&pool, &catalogue, count, &mut problem)?;
        } else {
            problem.pools.push(PoolSupply::new(pool, catalogue));
        }
    }
    static_nodes.take_stock(&mut problem);
    let plan = scheduling::solve(&problem);
    Report::new(static_nodes, &problem, &plan, &workloads).print(args.output)?;
    Ok(plan.unplaced.len())
}
