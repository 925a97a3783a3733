//! Plans the nodes that some manifests would get in an empty cluster.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cloudprovider::CloudProvider;
use controllers::{cli::ProviderArgs, inspect::requires_undefined_label};
use lifecycle_core::text::first_few;
use scheduling::PoolSupply;

use crate::{
    Args,
    assumed::{self, Assumed},
    catalogue,
    files::Files,
    input::Input,
    overlays,
    pools::PoolWarnings,
    report::Report,
    requests,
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
            let input = Input::new(files, None, args.peak, warnings)?;
            let zones = catalogue::named_zones(&input.pools, &input.problem);
            (input, Source::Fixed(catalogue::read(path, args, &[], zones)?))
        }
        None => {
            let provider = Source::provider(args, provider).await?;
            let input = Input::new(files, Some(&provider.info().class_kind), args.peak, warnings)?;
            (input, Source::Provider(Box::new(provider)))
        }
    };
    let Input { mut pools, classes, mut problem, workloads, mut limits, .. } = input;
    let assumed = match &source {
        Source::Fixed(catalogue) if pools.is_empty() => assumed::pools(&problem, catalogue)?,
        _ => Assumed::default(),
    };
    for pool in &assumed.pools {
        pools.push(pool.decode()?);
    }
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
    overlays::apply(overlays, &pools, &mut catalogues).warn(warnings, |_| true);
    let named = problem.pods.iter().zip(&workloads);
    let lacking = requests::lacking(named.map(|(it, name)| (&*it.pod, || name.to_string())));
    if !lacking.is_empty() {
        let names = first_few(&Vec::from_iter(lacking.iter().map(|it| &it.workload)), 5);
        warnings.add_other(&format!(
            "the price is too low, because these request neither CPU nor memory: {names}"
        ));
    }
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
    Report::new(static_nodes, &problem, &plan, &workloads, lacking, &assumed)?
        .print(args.output)?;
    Ok(plan.unplaced.len())
}
