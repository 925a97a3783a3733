//! Removes claims whose instance or Node is gone, and instances whose claim is gone.

mod claims;
mod sweep;

use std::{convert::Infallible, time::Duration};

use futures::{StreamExt, stream};
use lifecycle_core::text::one_line;
use tokio::time::sleep;

use crate::{
    Error,
    runtime::{Cloud, Context, metrics},
};

/// How many checks or deletes run at once.
const CONCURRENCY: usize = 20;

pub(crate) async fn run(context: &Context, cloud: Cloud) -> Infallible {
    let settings = &context.settings;
    let compare_with_cloud = async {
        let mut sweep = sweep::Sweep::default();
        loop {
            context.cluster.synced().await;
            // Claims are read first, so that each one's instance is older than the listing.
            let launched = claims::long_launched(context);
            let pass = async {
                let instances = cloud.list().await?;
                report(
                    claims::collect_without_instance(context, &cloud, launched, &instances).await,
                );
                sweep.pass(context, &cloud, &instances).await
            };
            report(metrics::timed("gc", pass).await);
            sleep(settings.gc_interval).await;
        }
    };
    let look_for_missing_nodes = async {
        let mut missing = claims::MissingNodes::default();
        loop {
            context.cluster.synced().await;
            report(missing.pass(context).await);
            sleep(settings.gc_interval.min(settings.gc_grace).max(Duration::from_millis(100)))
                .await;
        }
    };
    tokio::select! {
        never = compare_with_cloud => never,
        never = look_for_missing_nodes => never,
    }
}

/// A failure costs one pass, since the next starts from scratch.
fn report(outcome: Result<(), Error>) {
    match outcome {
        Err(error) if !error.is_outdated() => {
            metrics::failed("gc");
            tracing::warn!(controller = "gc", "{}", one_line(&error.to_string(), 1000))
        }
        _ => {}
    }
}

/// Runs `jobs` a few at a time, and returns the results of those that did not fail.
async fn in_batches<T>(jobs: Vec<impl Future<Output = Result<T, Error>>>) -> Vec<T> {
    let outcomes: Vec<_> = stream::iter(jobs).buffer_unordered(CONCURRENCY).collect().await;
    outcomes
        .into_iter()
        .filter_map(|outcome| outcome.map_err(|error| report(Err(error))).ok())
        .collect()
}
