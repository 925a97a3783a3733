//! Plans for a cluster that has Nodes: what an edit of its pools would do, and what consolidation
//! would save.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, anyhow};
use controllers::{
    cli::{ProviderArgs, output},
    inspect::{ClusterCopy, Edit, EditPreview, Fleet, Survey},
};
use lifecycle_api::{Catalogue, Key, Node, NodeClass, Pod};
use lifecycle_core::{SeededState, names};
use serde::Serialize;

use crate::{
    Args,
    apply::StoredPools,
    args::Format,
    catalogue, edit,
    files::{Files, place},
    limits::Limits,
    overlays,
    pools::{Manifest, PoolWarnings, is_pool},
    savings::{Savings, page, text},
    source::Source,
    warning::warn,
};

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    savings: Savings,
    #[serde(skip_serializing_if = "Option::is_none")]
    edit: Option<EditPreview>,
}

/// Prints the plan, and returns how many pods would fit nowhere after the edit.
pub(crate) async fn plan(
    args: &Args,
    provider: &ProviderArgs,
    files: Files,
    warnings: &PoolWarnings,
) -> Result<usize> {
    let (mut copy, mut live) = (ClusterCopy::default(), None);
    if args.cluster {
        let client = args.connection.connect().await?;
        copy = ClusterCopy::read(client.clone()).await?;
        if files.objects.iter().any(|(_, object)| is_pool(object)) {
            let stored = StoredPools::read(&client).await?;
            // Otherwise a write since the copy was read, such as a status, would look like an edit.
            stored.decoded().for_each(|pool| copy.add_pool(pool));
            live = Some((copy.clone(), stored, Edit::read_claims(client).await?));
        } else if !args.files.is_empty() {
            eprintln!("note: the files have no NodePool or Provisioner, so no edit is previewed");
        }
    }
    let (mut classes, mut written) = (Vec::new(), Vec::new());
    for (file, object) in &files.objects {
        let mut add = || {
            if is_pool(object) {
                let mut manifest = Manifest::read(object, warnings)?;
                live.iter().for_each(|(_, stored, _)| stored.apply(&mut manifest.stored));
                let pool = manifest.into_pool()?;
                if let Err(invalid) = pool.validate() {
                    warnings.add(
                        &pool.meta.name,
                        &format!("it is invalid, so it launches and replaces nothing: {invalid}"),
                    );
                }
                if let Some((today, ..)) = &live {
                    today.pools().iter().for_each(|old| warnings.check_edit(old, &pool));
                }
                written.push(pool.key());
                copy.add_pool(pool);
            } else if object.kind().ends_with("NodeClass") {
                classes.push(object.decode()?);
            } else {
                copy.add(object.kind(), object.json()).map_err(|why| anyhow!(why))?;
            }
            anyhow::Ok(())
        };
        add().with_context(|| place(file, object))?;
    }
    if copy.all::<Pod>().next().is_none() {
        warn(
            "there are no pods, so every Node counts as empty; a dump needs `kubectl get nodes,pods -A`",
        );
    }
    let nodes: Vec<_> = copy.all::<Node>().collect();
    let source = match &args.catalogue {
        Some(path) => {
            let zones = nodes.iter().filter_map(|node| node.meta.labels.get(names::ZONE));
            Source::Fixed(catalogue::read(path, args, &nodes, zones.map(String::from).collect())?)
        }
        None if provider.is_set() => {
            Source::Provider(Box::new(Source::provider(args, provider).await?))
        }
        None => Source::Fixed(catalogue::of_nodes(&nodes)),
    };
    let has_prices = args.catalogue.is_some() || provider.is_set();
    let mut settings = args.consolidation.settings();
    settings.max_nodes = args.max_nodes;
    let has_edited_classes = !classes.is_empty();
    classes.extend(source.live_classes(args).await?);
    let mut listed = catalogues(args, &source, &copy, &classes).await?;
    // Without prices the catalogue's numbers stand for sizes, which no overlay is about.
    let is_overlaid = has_prices && settings.node_overlay;
    let is_in_files = |name: &str| {
        files.objects.iter().any(|(_, it)| (it.kind(), it.name()) == ("NodeOverlay", name))
    };
    overlays::apply(copy.all().filter(|_| is_overlaid), &copy.pools(), &mut listed)
        .warn(warnings, is_in_files);
    for pool in copy.pools().iter().filter(|pool| written.contains(&pool.key())) {
        warnings.check(pool, listed.get(&pool.key()).filter(|_| has_prices));
    }
    let has_prices = has_prices && listed.values().all(|it| it.missing_prices().is_none());

    let mut preview = None;
    if let Some((today, _, Some(claims))) = &live {
        if has_edited_classes {
            warn(
                "the preview leaves out edits of node classes, which only their provider can judge",
            );
        }
        let mut before =
            Fleet { copy: today, catalogues: catalogues(args, &source, today, &classes).await? };
        overlays::apply(
            today.all().filter(|_| is_overlaid),
            &today.pools(),
            &mut before.catalogues,
        );
        let after = Fleet { copy: &copy, catalogues: listed.clone() };
        preview =
            Some(Edit { before, after, claims, pools: &written }.preview(has_prices, &settings));
    }
    let prices = match args.catalogue.as_ref().and_then(|it| it.file_name()) {
        Some(name) => format!("the file {}", name.display()),
        None => "the provider".into(),
    };
    let survey = Survey::of(&copy, listed, &settings);
    if has_prices && !survey.nodes.is_empty() && survey.nodes.iter().all(|it| it.price.is_none()) {
        warn("no Node has a price; check that the prices are for the cluster's region and types");
    }
    let savings = Savings::of(&survey, has_prices.then_some(&prices))?;
    let report = Report { savings, edit: preview };
    match (args.output, &report.edit) {
        (Format::Json, _) => output::json(&report)?,
        (Format::Html, preview) => {
            if preview.is_some() {
                eprintln!(
                    "note: the page leaves out what the edit would replace; -o table shows it"
                );
            }
            output::text(&page::render(&report.savings, &args.currency)?)?;
        }
        (Format::Table, None) => text::print(&report.savings)?,
        (Format::Table, Some(preview)) => {
            edit::print(preview, has_prices)?;
            output::text("\nConsolidation of today's nodes, under the pools in the files:\n\n")?;
            text::print(&report.savings)?;
        }
    }
    Ok(report.edit.map_or(0, |it| it.unplaced_pods))
}

async fn catalogues(
    args: &Args,
    source: &Source,
    copy: &ClusterCopy,
    classes: &[Arc<NodeClass>],
) -> Result<HashMap<Key, Catalogue, SeededState>> {
    let (mut found, mut limits) = (HashMap::default(), Limits::default());
    for pool in copy.pools() {
        let catalogue = source.catalogue(args, &pool, classes).await?;
        limits.add_catalogue(&catalogue)?;
        found.insert(pool.key(), catalogue);
    }
    limits.check_overlays(copy.all())?;
    Ok(found)
}
