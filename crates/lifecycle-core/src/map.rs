//! A compact map for the few dozen entries that a label or resource map holds.

use std::{fmt, marker::PhantomData, sync::Arc};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// Labels or annotations.
pub type Labels = SortedMap<Arc<str>>;

pub(crate) type Entries<V> = Vec<(Arc<str>, V)>;

/// A map from text to `V`, in key order. Caches hold very many, so clones share their entries
/// until one is changed.
#[derive(Clone)]
pub struct SortedMap<V>(pub(crate) Option<Arc<Entries<V>>>);

impl<V> SortedMap<V> {
    /// An empty map.
    pub const fn new() -> Self {
        Self(None)
    }

    fn slice(&self) -> &[(Arc<str>, V)] {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }

    fn position(&self, key: &str) -> Result<usize, usize> {
        self.slice().binary_search_by(|(candidate, _)| (**candidate).cmp(key))
    }

    /// The value under `key`.
    pub fn value(&self, key: &str) -> Option<&V> {
        self.position(key).ok().map(|at| &self.slice()[at].1)
    }

    /// Whether `key` is present.
    pub fn contains(&self, key: &str) -> bool {
        self.position(key).is_ok()
    }

    /// The entries in key order.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &V)> {
        self.slice().iter().map(|(key, value)| (&**key, value))
    }

    /// The keys in order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries().map(|(key, _)| key)
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.slice().len()
    }

    /// Whether there is no entry.
    pub fn is_empty(&self) -> bool {
        self.slice().is_empty()
    }
}

impl<V: Clone> SortedMap<V> {
    fn own(&mut self) -> &mut Entries<V> {
        Arc::make_mut(self.0.get_or_insert_default())
    }

    /// Adds or replaces an entry.
    pub fn set(&mut self, key: &str, value: impl Into<V>) {
        match self.position(key) {
            Ok(at) => self.own()[at].1 = value.into(),
            Err(at) => self.own().insert(at, (key.into(), value.into())),
        }
    }

    /// Removes an entry and returns its value.
    pub fn remove(&mut self, key: &str) -> Option<V> {
        self.position(key).ok().map(|at| self.own().remove(at).1)
    }

    /// Keeps the entries that `keep` accepts.
    pub fn retain(&mut self, mut keep: impl FnMut(&str, &V) -> bool) {
        self.own().retain(|(key, value)| keep(key, value));
    }

    /// Copies every entry of `stronger` over this map's.
    pub fn overlay(&mut self, stronger: &Self) {
        for (key, value) in stronger.entries() {
            self.set(key, value.clone());
        }
    }
}

impl Labels {
    /// The text under `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.value(key).map(|value| &**value)
    }

    /// Whether `key` holds exactly `true`.
    pub fn is_true(&self, key: &str) -> bool {
        self.get(key) == Some("true")
    }

    /// The entries in key order, as text.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.entries().map(|(key, value)| (key, &**value))
    }
}

impl<V> Default for SortedMap<V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<V: PartialEq> PartialEq for SortedMap<V> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.slice(), other.slice()) || self.slice() == other.slice()
    }
}

impl<V: Eq> Eq for SortedMap<V> {}

impl<V: std::hash::Hash> std::hash::Hash for SortedMap<V> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.slice().hash(state);
    }
}

impl<V: fmt::Debug> fmt::Debug for SortedMap<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.entries()).finish()
    }
}

/// Of two entries with one key, the later wins.
impl<K: Into<Arc<str>>, T: Into<V>, V> FromIterator<(K, T)> for SortedMap<V> {
    fn from_iter<I: IntoIterator<Item = (K, T)>>(entries: I) -> Self {
        let mut entries: Entries<V> =
            entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        entries.reverse();
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        entries.dedup_by(|a, b| a.0 == b.0);
        entries.shrink_to_fit();
        Self((!entries.is_empty()).then(|| Arc::new(entries)))
    }
}

impl<V: Serialize> Serialize for SortedMap<V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.entries())
    }
}

impl<'de, V: Deserialize<'de>> Deserialize<'de> for SortedMap<V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Reader<V>(PhantomData<V>);
        impl<'de, V: Deserialize<'de>> de::Visitor<'de> for Reader<V> {
            type Value = SortedMap<V>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a map")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                std::iter::from_fn(|| map.next_entry::<Arc<str>, V>().transpose()).collect()
            }
        }
        deserializer.deserialize_map(Reader(PhantomData))
    }
}

#[cfg(feature = "schemars")]
impl<V: schemars::JsonSchema> schemars::JsonSchema for SortedMap<V> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> std::borrow::Cow<'static, str> {
        format!("Map_of_{}", V::schema_name()).into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        std::collections::BTreeMap::<String, V>::json_schema(generator)
    }
}
