//! Fills the journal from watches that pass through no proxy.

use std::{pin::pin, sync::Arc};

use anyhow::{Context, Result, bail};
use futures::{AsyncBufReadExt, StreamExt};
use jiff::Timestamp;
use joiner_checker::{Entry, Fact, Kind, Object};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedReceiver;

use super::world::World;

/// Reports every change after `revision`. It fails rather than list again, which would skip some.
pub(super) async fn watch(world: &World, kind: Kind, mut revision: u64) -> Result<()> {
    loop {
        let query = "watch=true&allowWatchBookmarks=true&timeoutSeconds=240";
        let url = format!("{}?{query}&resourceVersion={revision}", kind.url());
        let stream = world.api.0.request_stream(http::Request::get(url).body(Vec::new())?).await;
        let mut lines = pin!(stream.with_context(|| format!("watch {kind:?}"))?.lines());
        while let Some(Ok(line)) = lines.next().await {
            let mut event: Value = serde_json::from_str(&line)?;
            let mut object = event["object"].take();
            if let Some(metadata) = object["metadata"].as_object_mut() {
                metadata.remove("managedFields");
            }
            revision = object.revision();
            match event.text("/type") {
                "ERROR" => bail!("the checker's watch of {kind:?} failed: {object}"),
                "BOOKMARK" => world.journal.lock().advance(kind, revision),
                change => {
                    let (object, is_gone) = (Arc::new(object), change == "DELETED");
                    world.objects.lock().apply(kind, &object, is_gone);
                    world.journal.lock().change(kind, object, is_gone);
                }
            }
        }
    }
}

/// Advances an idle watch to the current revision, if a fresh list shows that it has missed
/// nothing.
pub(super) async fn confirm(world: &World, kind: Kind) -> Result<()> {
    let list = world.api.get(kind.url()).await?.context("a kind is no longer served")?;
    let mut listed: Vec<_> =
        list.items("/items").iter().map(|it| (it.name(), it.revision())).collect();
    listed.sort_unstable();
    let objects = world.objects.lock();
    if objects.all(kind).map(|it| (it.name(), it.revision())).eq(listed) {
        world.journal.lock().advance(kind, list.revision());
    }
    Ok(())
}

/// Records each of Joiner's actions after every change that Joiner can have seen.
pub(super) async fn record_actions(
    world: &World,
    mut actions: UnboundedReceiver<(Timestamp, Fact)>,
) -> Result<()> {
    let mut batch = Vec::new();
    while actions.recv_many(&mut batch, 1000).await > 0 {
        let revision = world.api.revision().await?;
        for (at, fact) in batch.drain(..) {
            world.journal.lock().file(Entry { revision, at, fact });
        }
    }
    Ok(())
}
