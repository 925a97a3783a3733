//! The switches that a user sets on a pool, a claim or a Node.

use cluster_state::View;
use lifecycle_api::{Claim, Node, Pool, keys};
use lifecycle_core::{Meta, text::one_line};

const KARPENTER: &str = "karpenter";

/// A switch is an annotation, but `kubectl label` is typed for it often enough.
fn value(meta: &Meta, key: &str) -> Option<String> {
    meta.annotations.get(key).or_else(|| meta.labels.get(key)).map(|it| it.trim().to_lowercase())
}

/// A bare number is refused, because 0.2 could mean 20% or 0.2%.
pub(crate) fn parse_percent(text: &str) -> Result<f64, String> {
    let number = text.trim().strip_suffix('%').and_then(|it| it.trim().parse::<f64>().ok());
    let share = number.filter(|it| (0.0..=100.0).contains(it)).map(|it| it / 100.0);
    share.ok_or_else(|| "write a percentage from 0% to 100%, such as 15%".into())
}

/// What a pool's annotations ask for.
pub(crate) struct PoolSettings {
    pub(crate) enforces_limits: bool,
    pub(crate) updates_in_place: bool,
    pub(crate) deletes_first: bool,
    pub(crate) expires_gracefully: bool,
    pub(crate) min_saving: Option<Result<f64, String>>,
    /// Describes each value that means nothing.
    pub(crate) mistakes: Vec<String>,
}

impl PoolSettings {
    pub(crate) fn of(Pool { meta, .. }: &Pool) -> Self {
        let mut mistakes = Vec::new();
        let mut is_on = |key, on, off| {
            let Some(found) = value(meta, key).filter(|it| it != off) else { return false };
            mistakes.extend((found != on).then(|| {
                let found = one_line(&found, 100);
                format!("the annotation {key} is {found:?}, and is ignored; write {on} or {off}")
            }));
            found == on
        };
        let enforces_limits = is_on(keys::ENFORCE_LIMITS, "true", "false");
        let updates_in_place = is_on(keys::METADATA_UPDATES, "in-place", "replace");
        let deletes_first = is_on(keys::REPLACEMENT, "delete-first", "launch-first");
        let expires_gracefully = is_on(keys::EXPIRY, "graceful", "forceful");
        is_on(keys::DRAIN, KARPENTER, "safe");
        let min_saving = meta.annotations.get(keys::MIN_SAVING).map(|text| {
            let (key, name, found) = (keys::MIN_SAVING, &meta.name, one_line(text, 100));
            parse_percent(text)
                .map_err(|why| format!("the annotation {key} of pool {name} is {found:?}; {why}"))
        });
        mistakes.extend(min_saving.clone().and_then(Result::err));
        Self {
            enforces_limits,
            updates_in_place,
            deletes_first,
            expires_gracefully,
            min_saving,
            mistakes,
        }
    }
}

/// By `joiner pause`, or by the annotation. Any value but `false` pauses, because a pause with a
/// typo must still stop everything.
pub(crate) fn is_paused(view: &View, pool: &Pool) -> bool {
    value(&pool.meta, keys::PAUSED).is_some_and(|it| it != "false")
        || view.state_of(pool).is_some_and(|it| it.spec.paused || it.meta.unreadable.is_some())
}

/// Whether the claim's pool chooses and drains nodes as Karpenter does.
pub(crate) fn follows_karpenter(view: &View, claim: &Claim) -> bool {
    claim.pool_key().and_then(|key| view.pool(&key)).is_some_and(|it| drains_as_karpenter(it))
}

fn drains_as_karpenter(pool: &Pool) -> bool {
    value(&pool.meta, keys::DRAIN).is_some_and(|it| it == KARPENTER)
}

/// Whether a user has asked for the replacement of this node.
pub(crate) fn is_requested(claim: &Claim, node: Option<&Node>) -> bool {
    let mut metas = [&claim.meta].into_iter().chain(node.map(|it| &it.meta));
    metas.any(|meta| value(meta, keys::REPLACE).is_some_and(|it| it == "true"))
}

/// The switches that are on for the pool.
#[cfg(feature = "cli")]
pub(crate) fn of(view: &View, pool: &Pool) -> Vec<&'static str> {
    let settings = PoolSettings::of(pool);
    let all = [
        (is_paused(view, pool), "paused"),
        (settings.enforces_limits, "enforce-limits"),
        (settings.updates_in_place, "metadata-updates=in-place"),
        (settings.deletes_first, "replacement=delete-first"),
        (drains_as_karpenter(pool), "drain=karpenter"),
    ];
    all.into_iter().filter_map(|(is_on, name)| is_on.then_some(name)).collect()
}
