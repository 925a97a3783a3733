//! Applies NodeOverlays to the pools' catalogues, as the controllers would.

use std::{collections::HashMap, hash::BuildHasher, sync::Arc};

use anyhow::{Context, Result};
use lifecycle_api::{Catalogue, Key, NodeOverlay, Pool};

use crate::{
    files::{Files, place},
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

/// Corrects `catalogues`, and returns a warning for each overlay that is left out.
pub(crate) fn apply<'a>(
    overlays: impl IntoIterator<Item = &'a Arc<NodeOverlay>>,
    pools: &[Arc<Pool>],
    catalogues: &mut HashMap<Key, Catalogue, impl BuildHasher>,
) -> Rejected {
    let mut overlays: Vec<&NodeOverlay> = overlays.into_iter().map(|it| &**it).collect();
    let listed = pools.iter().filter_map(|pool| Some((&**pool, catalogues.get(&pool.key())?)));
    let rejections = NodeOverlay::rejections(&overlays, &listed.collect::<Vec<_>>());
    overlays.retain(|it| !rejections.contains_key(&it.meta.name));
    for pool in pools {
        if let Some(catalogue) = catalogues.get_mut(&pool.key()) {
            *catalogue = NodeOverlay::apply(&overlays, pool, catalogue);
        }
    }
    let warning = |(name, it): (_, lifecycle_api::OverlayRejection)| {
        format!("the NodeOverlay {name} is not applied: {}", it.message)
    };
    Rejected(rejections.into_iter().map(warning).collect())
}

pub(crate) struct Rejected(Vec<String>);

impl Rejected {
    pub(crate) fn warn(&self) {
        self.0.iter().for_each(|it| warn(it));
    }
}
