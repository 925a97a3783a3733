//! A user whose workload keeps needing new machines from the healthy pool.

use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use joiner_checker::{Kind, Object, Objects, keys::HEALTHY_POOL};
use tokio::time::sleep;

use super::fleet;
use crate::soak::world::World;

const POLL: Duration = Duration::from_millis(250);

/// It never removes a pod that is still pending, which would hide how long that pod has waited.
pub(in crate::soak) async fn run(world: &World, mut rng: Rng) -> Result<()> {
    while world.has_faults() {
        let replicas = rng.u32(1..=3);
        fleet::scale_workload(world, HEALTHY_POOL, replicas).await?;
        wait_during_faults(world, |objects| running_pods(objects) == replicas as usize).await;
        if world.has_faults() {
            fleet::scale_workload(world, HEALTHY_POOL, 0).await?;
        }
        let is_empty =
            |objects: &Objects| objects.claims_of(HEALTHY_POOL).all(|it| it.is_deleting());
        wait_during_faults(world, |objects| running_pods(objects) == 0 && is_empty(objects)).await;
    }
    Ok(())
}

fn running_pods(objects: &Objects) -> usize {
    let pods = objects.all(Kind::Pod).filter(|pod| pod.label("app") == Some(HEALTHY_POOL));
    pods.filter(|pod| !pod.host().is_empty() && !pod.is_deleting()).count()
}

async fn wait_during_faults(world: &World, is_done: impl Fn(&Objects) -> bool) {
    while world.has_faults() && !is_done(&world.objects.lock()) {
        sleep(POLL).await;
    }
}
