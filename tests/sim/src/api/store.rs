//! The stored objects, their indexes, and the log of their changes.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{Arc, OnceLock},
};

use hyper::body::Bytes;
use joiner_checker::Object;
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;

use super::{Notice, Refusal, Request, Verb, resource::Resource};

/// How many changes of a kind a watch or a listing can go back.
const LOG_LENGTH: usize = 1000;

#[derive(Debug)]
pub(crate) struct Change {
    pub(crate) resource: Arc<Resource>,
    /// Who made it.
    pub(crate) by: &'static str,
    pub(crate) verb: Verb,
    pub(crate) revision: u64,
    pub(crate) before: Option<Arc<Value>>,
    /// The object after the change, or its last state if it is gone.
    pub(crate) object: Arc<Value>,
    pub(crate) is_gone: bool,
    /// The watch event, which all watches share.
    pub(super) line: OnceLock<Bytes>,
}

impl Change {
    pub(crate) fn is(&self, plural: &str) -> bool {
        self.resource.plural == plural
    }
}

/// Sees every write at the moment when it happens.
pub(crate) trait Observer: Send + Sync {
    fn changed(&self, change: &Change);
    /// A client's write changed nothing, and got this status code.
    fn unchanged(&self, by: &str, request: &Request, code: u16);
}

pub(super) struct Table {
    pub(super) resource: Arc<Resource>,
    pub(super) objects: BTreeMap<String, Arc<Value>>,
    pub(super) log: VecDeque<Arc<Change>>,
    /// The log has every change after this revision.
    pub(super) compacted: u64,
    pub(super) watches: Vec<UnboundedSender<Notice>>,
}

type Webhook = Box<dyn Fn(&Value) -> Result<(), Refusal> + Send>;

/// Objects go by their plural and their [`key`].
pub(crate) struct Store {
    pub(super) revision: u64,
    pub(super) tables: BTreeMap<String, Table>,
    /// The pods of each Node, and under the empty name those that have none.
    pods_by_host: BTreeMap<String, BTreeSet<String>>,
    /// The plural and the key of each dependent, by its owner's UID.
    dependents: BTreeMap<String, BTreeSet<(String, String)>>,
    pub(crate) observer: Option<Arc<dyn Observer>>,
    /// Sees each new object.
    pub(crate) webhook: Option<Webhook>,
    /// Whether new Nodes get the not-ready taint, which only the controller manager removes.
    pub(crate) taints_new_nodes: bool,
}

/// Outside `default`, the name has its namespace in front. The stand-ins serve only `default`.
pub(super) fn key(namespace: &str, name: &str) -> String {
    if matches!(namespace, "" | "default") { name.into() } else { format!("{namespace}/{name}") }
}

pub(super) fn key_of(object: &Value) -> String {
    key(object.text("/metadata/namespace"), object.name())
}

fn set_member<T: Ord>(index: &mut BTreeMap<String, BTreeSet<T>>, group: &str, it: T, is_in: bool) {
    let members = index.entry(group.into()).or_default();
    if is_in {
        members.insert(it);
    } else if members.remove(&it) && members.is_empty() {
        index.remove(group);
    }
}

impl Store {
    pub(super) fn new(resources: impl Iterator<Item = Resource>) -> Self {
        let table = |resource: Resource| {
            let (objects, log, watches) = Default::default();
            let plural = resource.plural.clone();
            (plural, Table { resource: resource.into(), objects, log, compacted: 0, watches })
        };
        Self {
            revision: 1,
            tables: resources.map(table).collect(),
            pods_by_host: BTreeMap::new(),
            dependents: BTreeMap::new(),
            observer: None,
            webhook: None,
            taints_new_nodes: false,
        }
    }

    pub(super) fn table(&self, plural: &str) -> Result<&Table, Refusal> {
        self.tables.get(plural).ok_or_else(|| Refusal::not_found("the resource", plural))
    }

    pub(super) fn resources(&self) -> impl Iterator<Item = &Resource> {
        self.tables.values().map(|table| &*table.resource)
    }

    pub(crate) fn plurals(&self) -> Vec<String> {
        self.tables.keys().cloned().collect()
    }

    pub(crate) fn plural_of(&self, kind: &str) -> Option<&str> {
        self.resources().find(|it| it.kind == kind).map(|it| it.plural.as_str())
    }

    pub(crate) fn get(&self, plural: &str, key: &str) -> Option<Arc<Value>> {
        self.tables.get(plural)?.objects.get(key).cloned()
    }

    pub(crate) fn all(&self, plural: &str) -> impl Iterator<Item = &Arc<Value>> + use<'_> {
        self.tables.get(plural).into_iter().flat_map(|table| table.objects.values())
    }

    pub(crate) fn pods_on(&self, node: &str) -> Vec<Arc<Value>> {
        let keys = self.pods_by_host.get(node).into_iter().flatten();
        keys.filter_map(|key| self.get("pods", key)).collect()
    }

    pub(crate) fn dependents_of(&self, owner: &Value) -> Vec<Arc<Value>> {
        let all = self.dependents.get(owner.uid()).into_iter().flatten();
        all.filter_map(|(plural, key)| self.get(plural, key)).collect()
    }

    /// The object that an owner reference names, unless that one is gone.
    pub(crate) fn owner(&self, reference: &Value) -> Option<Arc<Value>> {
        let owner = self.get(self.plural_of(reference.text("/kind"))?, reference.text("/name"));
        owner.filter(|it| it.uid() == reference.text("/uid"))
    }

    /// Sends every later change of a kind to `watch`.
    pub(crate) fn subscribe(&mut self, plural: &str, watch: UnboundedSender<Notice>) {
        if let Some(table) = self.tables.get_mut(plural) {
            table.watches.retain(|it| !it.is_closed());
            table.watches.push(watch);
        }
    }

    fn index(&mut self, plural: &str, key: &str, object: &Value, is_in: bool) {
        if plural == "pods" {
            set_member(&mut self.pods_by_host, object.host(), key.into(), is_in);
        }
        for owner in object.items("/metadata/ownerReferences") {
            set_member(
                &mut self.dependents,
                owner.text("/uid"),
                (plural.into(), key.into()),
                is_in,
            );
        }
    }

    /// Stores or removes `object` under the next revision, and tells everyone who listens.
    pub(super) fn commit(
        &mut self,
        (by, verb): (&'static str, Verb),
        resource: Arc<Resource>,
        mut object: Value,
        is_gone: bool,
    ) -> Arc<Value> {
        self.revision += 1;
        object["metadata"]["resourceVersion"] = self.revision.to_string().into();
        let (key, object, revision) = (key_of(&object), Arc::new(object), self.revision);
        let before = self.get(&resource.plural, &key);
        before.iter().for_each(|it| self.index(&resource.plural, &key, it, false));
        if !is_gone {
            self.index(&resource.plural, &key, &object, true);
        }
        let (line, stored) = (OnceLock::new(), object.clone());
        let change = Change { resource, by, verb, revision, before, object, is_gone, line };
        self.observer.iter().for_each(|it| it.changed(&change));
        let Some(table) = self.tables.get_mut(&change.resource.plural) else { return stored };
        match is_gone {
            true => table.objects.remove(&key),
            false => table.objects.insert(key, stored.clone()),
        };
        let change = Arc::new(change);
        table.watches.retain(|watch| watch.send(Notice::Changed(change.clone())).is_ok());
        table.log.push_back(change);
        if table.log.len() > LOG_LENGTH {
            table.compacted = table.log.pop_front().map_or(0, |it| it.revision);
        }
        stored
    }
}
