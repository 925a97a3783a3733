//! Tells whether a pool has been edited.

use cluster_state::View;
use lifecycle_api::{NodeClass, Pool};

/// The generations of a pool and of its node class, if that is cached.
pub(crate) type Generations = (i64, Option<i64>);

pub(crate) fn generations(view: &View, pool: &Pool) -> Generations {
    let class = pool.template.class.as_ref().and_then(|it| view.get::<NodeClass>("", &it.name));
    (pool.meta.generation, class.map(|class| class.meta.generation))
}

/// Whether the pool or its node class has been edited since they had the generations `then`.
pub(crate) fn is_edited(view: &View, pool: &Pool, then: Generations) -> bool {
    let now = generations(view, pool);
    now.0 != then.0 || now.1.zip(then.1).is_some_and(|(now, then)| now != then)
}
