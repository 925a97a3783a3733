//! Follows how many objects of a kind are in some state, from outside every subject.

use std::{collections::HashSet, pin::pin, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::{AsyncBufReadExt, StreamExt};
use joiner_checker::{Kind, Object};
use serde_json::Value;
use tokio::time::timeout;

use crate::api::Api;

/// A subject that moves no object for so long has stalled.
const STALL_TIMEOUT: Duration = Duration::from_mins(3);

pub(super) struct ObjectCount<'a> {
    api: &'a Api,
    kind: Kind,
    counts: fn(&Value) -> bool,
    counted: HashSet<String>,
    revision: u64,
}

impl<'a> ObjectCount<'a> {
    pub(super) async fn start(
        api: &'a Api,
        kind: Kind,
        counts: fn(&Value) -> bool,
    ) -> Result<Self> {
        let mut object_count = Self { api, kind, counts, counted: HashSet::new(), revision: 0 };
        object_count.list().await?;
        Ok(object_count)
    }

    /// Returns as soon as exactly `wanted` objects count.
    pub(super) async fn reach(mut self, wanted: usize) -> Result<()> {
        while self.counted.len() != wanted {
            let before = self.counted.len();
            match timeout(STALL_TIMEOUT, self.watch(wanted)).await {
                Ok(outcome) => outcome?,
                Err(_) if self.counted.len() != before => {}
                Err(_) => {
                    return Err(anyhow!("stalled with {before} {:?}s, not {wanted}", self.kind));
                }
            }
        }
        Ok(())
    }

    async fn list(&mut self) -> Result<()> {
        let list = self.api.get(self.kind.url()).await?.context("a kind is not served")?;
        let counted = list.items("/items").iter().filter(|object| (self.counts)(object));
        self.counted = counted.map(|object| object.name().to_owned()).collect();
        self.revision = list.revision();
        Ok(())
    }

    async fn watch(&mut self, wanted: usize) -> Result<()> {
        let url = format!("{}?watch=true&resourceVersion={}", self.kind.url(), self.revision);
        let stream = self.api.0.request_stream(http::Request::get(url).body(Vec::new())?).await?;
        let mut lines = pin!(stream.lines());
        while let Some(Ok(line)) = lines.next().await {
            let event: Value = serde_json::from_str(&line)?;
            let (change, object) = (event.text("/type"), &event["object"]);
            if change == "ERROR" {
                return self.list().await;
            }
            self.revision = object.revision();
            if change != "DELETED" && (self.counts)(object) {
                self.counted.insert(object.name().into());
            } else {
                self.counted.remove(object.name());
            }
            if self.counted.len() == wanted {
                break;
            }
        }
        Ok(())
    }
}
