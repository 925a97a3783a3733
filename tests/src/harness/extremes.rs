//! Follows every state of a resource, so that a limit that is broken for a moment is seen.

use std::{collections::HashMap, sync::Arc};

use futures::StreamExt;
use kube::api::{Api, ApiResource, DynamicObject, WatchEvent, WatchParams};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{World, api::describe, name};

/// The fewest and the most objects that have passed a test at one time.
pub(crate) struct Extremes {
    range: Arc<Mutex<(usize, usize)>>,
    watch: tokio::task::JoinHandle<()>,
}

impl World {
    /// Starts to count the objects that pass `test`.
    pub(crate) async fn extremes(
        &self,
        resource: &str,
        test: impl Fn(&Value) -> bool + Send + 'static,
    ) -> Extremes {
        let (kind, plural, version, _) = describe(resource);
        let (group, version) = version.rsplit_once('/').unwrap_or(("", version));
        let gvk = kube::core::GroupVersionKind::gvk(group, version, kind);
        let resource = ApiResource::from_gvk_with_plural(&gvk, plural);
        let api = Api::<DynamicObject>::all_with(self.plane.client(), &resource);
        let list = api.list(&Default::default()).await.unwrap();
        let objects = list.items.iter().map(|object| json!(object));
        let mut passes: HashMap<_, _> =
            objects.map(|object| (name(&object).to_owned(), test(&object))).collect();
        let count = |passes: &HashMap<String, bool>| passes.values().filter(|it| **it).count();
        let range = Arc::new(Mutex::new((count(&passes), count(&passes))));

        let (seen, mut version) = (range.clone(), list.metadata.resource_version.unwrap());
        let watch = tokio::spawn(async move {
            loop {
                let mut events =
                    api.watch(&WatchParams::default(), &version).await.unwrap().boxed();
                while let Some(event) = events.next().await {
                    let (object, exists) = match event.unwrap() {
                        WatchEvent::Added(it) | WatchEvent::Modified(it) => (json!(it), true),
                        WatchEvent::Deleted(it) => (json!(it), false),
                        WatchEvent::Bookmark(_) => continue,
                        WatchEvent::Error(status) => panic!("{status:?}"),
                    };
                    version = super::text(&object, "/metadata/resourceVersion").into();
                    passes.insert(name(&object).into(), exists && test(&object));
                    let (now, mut seen) = (count(&passes), seen.lock());
                    *seen = (seen.0.min(now), seen.1.max(now));
                }
            }
        });
        Extremes { range, watch }
    }
}

impl Extremes {
    fn range(&self) -> (usize, usize) {
        assert!(!self.watch.is_finished(), "the watch failed, so states may have been missed");
        *self.range.lock()
    }

    pub(crate) fn fewest(&self) -> usize {
        self.range().0
    }

    pub(crate) fn most(&self) -> usize {
        self.range().1
    }
}

impl Drop for Extremes {
    fn drop(&mut self) {
        self.watch.abort();
    }
}
