//! Carries edits of a template's labels and annotations to the claims that were made from it.

use std::collections::BTreeSet;

use lifecycle_api::{Claim, ClaimSpec, DurationText, Pool, Stage, keys};
use lifecycle_core::{Labels, Meta, Taint, names};
use serde::{Deserialize, Serialize};

use super::controls::PoolSettings;
use crate::store::Record;

const KEYS: Record<TemplateKeys> = Record::new(keys::TEMPLATE_KEYS);

/// The annotation `joiner/template-keys`. A claim of an earlier release, or of Karpenter, lacks it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct TemplateKeys {
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    labels: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    annotations: BTreeSet<String>,
}

fn keys_of(map: &Labels) -> BTreeSet<String> {
    map.keys().map(String::from).collect()
}

fn is_well_known(key: &str) -> bool {
    keys::is_well_known(names::current_key(key))
}

/// Notes on a new claim which keys it has from `pool`.
pub(crate) fn record(claim: &mut Claim, pool: &Pool) {
    let (labels, annotations) =
        (keys_of(&pool.template_labels), keys_of(&pool.template_annotations));
    KEYS.set(&mut claim.meta, Some(&TemplateKeys { labels, annotations }));
}

/// Notes that the provider sets these labels too. They describe the machine, so no edit changes them.
pub(crate) fn exclude_provider_labels(claim: &mut Claim, of_machine: &Labels) {
    if let Some(mut stored) = KEYS.on(&claim.meta).ok() {
        stored.labels.retain(|key| !of_machine.contains(key));
        KEYS.set(&mut claim.meta, Some(&stored));
    }
}

/// Whether the fields that the template's hash covers, apart from its metadata, are equal.
fn has_same_spec(a: &ClaimSpec, b: &ClaimSpec) -> bool {
    let same =
        |a: &Taint, b: &Taint| (&a.key, &a.value, &a.effect) == (&b.key, &b.value, &b.effect);
    let same_taints = |a: &[Taint], b: &[Taint]| {
        a.len() == b.len() && a.iter().all(|a| b.iter().any(|b| same(a, b)))
    };
    let times = |it: &ClaimSpec| {
        [&it.expire_after, &it.termination_grace_period]
            .map(|it| it.as_ref().and_then(DurationText::get))
    };
    a.class == b.class
        && same_taints(&a.taints, &b.taints)
        && same_taints(&a.startup_taints, &b.startup_taints)
        && times(a) == times(b)
}

/// The claim's hash, if it can be compared with Joiner's.
pub(crate) fn comparable_hash(claim: &Claim) -> Option<&str> {
    let annotations = &claim.meta.annotations;
    annotations
        .get(keys::HASH)
        .filter(|_| annotations.get(keys::HASH_VERSION) == Some(keys::CURRENT_HASH_VERSION))
}

/// Whether the template has been edited since the claim was made from it; `None` if nothing shows
/// that it was made from it.
pub(crate) fn is_outdated(claim: &Claim, pool: &Pool) -> Option<bool> {
    let (meta, version) = (&claim.meta, pool.version);
    if let Some(made_from) = meta.annotations.get(keys::TEMPLATE_HASH) {
        return Some(made_from != pool.known_hash.as_ref()?);
    }
    if let Some(current) = &pool.hash {
        return Some(comparable_hash(claim)? != current);
    }
    let known = pool.known_hash.as_ref()?;
    let owner = meta.owner(version.group_version(), version.pool_kind());
    (owner.is_some() || meta.annotations.contains(keys::HASH)).then_some(())?;
    // Karpenter's hash may cover what Joiner's cannot, so only the fields can show an edit.
    let has = |own: &Labels, all: &Labels| all.iter().all(|(key, it)| own.get(key) == Some(it));
    let has_lost_key = KEYS.on(meta).ok().is_some_and(|it| {
        it.labels.iter().any(|key| !pool.template_labels.contains(key))
            || it.annotations.iter().any(|key| !pool.template_annotations.contains(key))
    });
    let matches = has_same_spec(&claim.spec, &pool.template)
        && has(&meta.labels, &pool.template_labels)
        && has(&meta.annotations, &pool.template_annotations)
        && !has_lost_key;
    Some(!matches && comparable_hash(claim) != Some(known))
}

/// The claim's metadata with the template's, if its pool updates in place and that needs no other
/// machine. It has the pool's hash, unless the rest of the template has changed too.
pub(crate) fn updated(claim: &Claim, pool: &Pool) -> Option<Meta> {
    if !PoolSettings::of(pool).updates_in_place {
        return None;
    }
    let (stored, mut meta) = (KEYS.on(&claim.meta).ok(), claim.meta.clone());
    // The edit may have removed a key, and nothing says which ones the template had.
    if stored.is_none() && is_outdated(claim, pool) == Some(true) {
        return None;
    }
    let is_fixed = |key: &str| {
        let is_others = stored.as_ref().is_some_and(|it| !it.labels.contains(key))
            && claim.meta.labels.contains(key);
        is_others || is_well_known(key)
    };
    if pool
        .template_labels
        .iter()
        .any(|(key, value)| is_fixed(key) && meta.labels.get(key) != Some(value))
    {
        return None;
    }
    let mut wanted = TemplateKeys {
        labels: keys_of(&pool.template_labels),
        annotations: keys_of(&pool.template_annotations),
    };
    wanted.labels.retain(|key| !is_fixed(key));
    if let Some(TemplateKeys { labels, annotations }) = &stored {
        meta.labels.retain(|key, _| !labels.contains(key) || is_well_known(key));
        meta.annotations.retain(|key, _| !annotations.contains(key));
    }
    meta.labels.overlay(&pool.template_labels);
    meta.annotations.overlay(&pool.template_annotations);
    KEYS.set(&mut meta, Some(&wanted));
    if has_same_spec(&claim.spec, &pool.template) {
        pool.store_hash(&mut meta);
    }
    Some(meta)
}

/// The metadata that the template gives the claim, if it differs and can be written. Until a claim
/// is registered, launch and registration still read its labels.
pub(crate) fn due(claim: &Claim, pool: &Pool) -> Option<Meta> {
    let is_ready = claim.has_reached(Stage::Registered) && !claim.meta.is_deleting();
    updated(claim, pool).filter(|it| is_ready && *it != claim.meta && pool.validate().is_ok())
}

/// Repeats on a Node's metadata the change of its claim's from `before` to `after`.
pub(crate) fn replay(node: &mut Meta, before: &Meta, after: &Meta) {
    let apply = |map: &mut Labels, before: &Labels, after: &Labels| {
        map.retain(|key, _| !before.contains(key) || after.contains(key));
        let changed = after.iter().filter(|(key, value)| before.get(key) != Some(value));
        map.overlay(&changed.filter(|(key, _)| !key.starts_with(keys::OWN_PREFIX)).collect());
    };
    apply(&mut node.labels, &before.labels, &after.labels);
    apply(&mut node.annotations, &before.annotations, &after.annotations);
}
