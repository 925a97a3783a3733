//! Applies NodeOverlays to the pools' catalogues, as the controllers would.

use std::{
    collections::{BTreeMap, HashMap},
    hash::BuildHasher,
    sync::Arc,
};

use anyhow::{Context, Result};
use lifecycle_api::{Catalogue, Key, NodeOverlay, Pool};
use lifecycle_core::text::first_few;

use crate::{
    files::{Files, place},
    pools::PoolWarnings,
    warning::warn,
};

/// Takes the overlays out of `files`. One that comes again replaces the earlier copy.
pub(crate) fn take(files: &mut Files) -> Result<Vec<Arc<NodeOverlay>>> {
    let mut found = HashMap::new();
    for (file, object) in files.objects.extract_if(.., |(_, it)| it.kind() == "NodeOverlay") {
        let overlay: NodeOverlay = object.decode().with_context(|| place(&file, &object))?;
        found.insert(overlay.meta.name.clone(), Arc::new(overlay));
    }
    Ok(found.into_values().collect())
}

/// Corrects `catalogues`, and returns a warning for each overlay that does nothing.
pub(crate) fn apply<'a>(
    overlays: impl IntoIterator<Item = &'a Arc<NodeOverlay>>,
    pools: &[Arc<Pool>],
    catalogues: &mut HashMap<Key, Catalogue, impl BuildHasher>,
) -> Unused {
    let mut overlays: Vec<&NodeOverlay> = overlays.into_iter().map(|it| &**it).collect();
    let listed = pools.iter().filter_map(|pool| Some((&**pool, catalogues.get(&pool.key())?)));
    let listed: Vec<_> = listed.collect();
    let rejections = NodeOverlay::rejections(&overlays, &listed);
    overlays.retain(|it| !rejections.contains_key(&it.meta.name));
    let idle =
        overlays.iter().filter(|it| !listed.iter().any(|(pool, all)| it.selects_any(pool, all)));
    let mut unused: BTreeMap<_, _> = idle
        .map(|it| {
            let requirements = first_few(it.requirements(), 3);
            (
                it.meta.name.clone(),
                format!("selects nothing, since no offering meets {requirements}"),
            )
        })
        .collect();
    for pool in pools {
        if let Some(catalogue) = catalogues.get_mut(&pool.key()) {
            *catalogue = NodeOverlay::apply(&overlays, pool, catalogue);
        }
    }
    unused.extend(
        rejections.into_iter().map(|(name, it)| (name, format!("is not applied: {}", it.message))),
    );
    Unused(unused)
}

/// Why each of these overlays does nothing.
pub(crate) struct Unused(BTreeMap<String, String>);

impl Unused {
    /// Only an overlay that `is_in_files` fails `--strict`.
    pub(crate) fn warn(&self, warnings: &PoolWarnings, is_in_files: impl Fn(&str) -> bool) {
        for (name, why) in &self.0 {
            let message = format!("the NodeOverlay {name} {why}");
            if is_in_files(name) { warnings.add_other(&message) } else { warn(&message) }
        }
    }
}
