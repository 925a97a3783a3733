//! The writes that a round has decided on, and the sending of them.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use jiff::Timestamp;
use lifecycle_api::{Claim, Key, Pool, Replacement, keys};
use lifecycle_core::{Patch, Requirements, Resources};

use super::history::History;
use crate::{
    Error,
    runtime::{Context, Event, metrics, time_left},
};

/// A claim to create.
pub(super) struct Order {
    pub(super) claim: Claim,
    /// The claim that it replaces, for the metric.
    pub(super) replaces: Option<Arc<Claim>>,
}

impl Order {
    pub(super) fn new(
        pool: &Pool,
        name: Option<String>,
        requirements: &Requirements,
        requests: Resources,
    ) -> Self {
        // Kubernetes' alphabet for generated names, which spells no words.
        let letter = || fastrand::choice("bcdfghjklmnpqrstvwxz2456789".chars().collect::<Vec<_>>());
        let name = name.unwrap_or_else(|| {
            format!("{}-{}", pool.meta.name, std::iter::from_fn(letter).take(7).collect::<String>())
        });
        Self { claim: pool.new_claim(name, requirements, requests), replaces: None }
    }
}

#[derive(Default)]
pub(super) struct Orders {
    pub(super) create: Vec<Order>,
    pub(super) answer: Vec<(Arc<Claim>, Replacement)>,
    /// Claims on whose nodes pods are expected.
    pub(super) nominate: Vec<Arc<Claim>>,
}

impl Orders {
    /// Returns the orders whose outcome is unknown. Their names are fixed, so sending them again
    /// settles it.
    pub(super) async fn create_claims(
        orders: Vec<Order>,
        context: &Context,
        history: &History,
    ) -> Vec<Order> {
        let create = async |order: Order| {
            let Order { claim, replaces } = &order;
            let created = match context.api.create_claim(claim).await {
                Err(error) if error.code() == Some(409) => {
                    context.api.read_claim(&claim.key()).await
                }
                created => created,
            };
            match created {
                Ok(claim) => {
                    tracing::info!(claim = claim.meta.name, requests = ?claim.spec.requests, "created a claim");
                    metrics::claim_created(
                        &claim,
                        replaces.as_ref().and_then(|old| Some(old.disruption()?.reason)),
                    );
                    None
                }
                Err(error)
                    if error
                        .code()
                        .is_some_and(|code| code < 500 && code != 429 && code != 408) =>
                {
                    let pool = claim.pool_key()?;
                    history.note_failure(&pool);
                    let pool = context.cluster.view().pool(&pool)?.clone();
                    context.events.publish(Event::warning(
                        &pool,
                        "ClaimRefused",
                        &error.to_string(),
                    ));
                    None
                }
                Err(error) => {
                    tracing::warn!(controller = "provisioning", "{error}");
                    Some(order)
                }
            }
        };
        join_all(orders.into_iter().map(create)).await.into_iter().flatten().collect()
    }

    /// Nominations go first, so that no answer points at a node that could be removed as empty.
    pub(super) async fn annotate_claims(&self, context: &Context) -> Result<(), Error> {
        let shield = context
            .settings
            .batch_max
            .saturating_add(super::RECHECK)
            .saturating_add(Duration::from_secs(5));
        let nominate = async |stored: &Arc<Claim>| {
            let (now, until) = (Timestamp::now(), stored.annotated_time(keys::NOMINATED_UNTIL));
            if until
                .and_then(|until| time_left(until, Duration::ZERO, now))
                .is_some_and(|left| left > shield - super::RECHECK / 2)
            {
                return Ok(());
            }
            let mut meta = stored.meta.clone();
            meta.annotations.set(
                keys::NOMINATED_UNTIL,
                format!("{:.0}", now.checked_add(shield).unwrap_or(now)),
            );
            context.api.update_claim_metadata(stored, &meta, Patch::new()).await.map(drop)
        };
        join_all(self.nominate.iter().map(nominate))
            .await
            .into_iter()
            .collect::<Result<(), _>>()?;

        let answer = async |(asked, answer): &(Arc<Claim>, Replacement)| {
            let current = {
                let view = context.cluster.view();
                let is_complete = answer.claims().all(|key: Key| view.claim(&key).is_some());
                view.claim(&asked.key())
                    .filter(|it| is_complete && it.disruption() == asked.disruption())
                    .cloned()
            };
            let Some((stored, mut disruption)) = current.zip(asked.disruption()) else {
                return Ok(());
            };
            let mut wanted = Claim::clone(&stored);
            disruption.answer = Some(answer.clone());
            wanted.set_disruption(Some(&disruption));
            context
                .api
                .update_claim_metadata(&stored, &wanted.meta, Patch::new().locked())
                .await
                .map(drop)
        };
        join_all(self.answer.iter().map(answer)).await.into_iter().collect()
    }
}
