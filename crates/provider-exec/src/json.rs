//! JSON that is read piece by piece, so that one bad value does not cost the whole reply.

use std::{collections::BTreeMap, fmt};

use lifecycle_core::text::one_line;
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned},
};
use serde_json::value::RawValue;

/// Even an entry of one byte becomes an instance with a problem, so this bounds memory.
const MAX_ENTRIES: usize = 200_000;

/// An object whose values are not parsed yet.
#[derive(Default, Deserialize)]
#[serde(transparent)]
pub(crate) struct Object(pub(crate) BTreeMap<String, Box<RawValue>>);

impl Object {
    /// Null counts as absent, because jq writes it for a missing value.
    pub(crate) fn optional<T: DeserializeOwned>(&self, field: &str) -> Result<Option<T>, String> {
        self.0.get(field).map_or(Ok(None), |value| parse(field, value))
    }

    pub(crate) fn required<T: DeserializeOwned>(&self, field: &str) -> Result<T, String> {
        self.optional(field)?.ok_or_else(|| format!("{field} is missing or null"))
    }
}

/// An array whose entries are not parsed yet.
pub(crate) struct Entries(pub(crate) Vec<Box<RawValue>>);

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self(Vec::new()))
    }
}

impl<'de> de::Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: de::SeqAccess<'de>>(mut self, mut array: A) -> Result<Self, A::Error> {
        while let Some(entry) = array.next_element()? {
            if self.0.len() == MAX_ENTRIES {
                return Err(de::Error::custom(format!("it has more than {MAX_ENTRIES} entries")));
            }
            self.0.push(entry);
        }
        Ok(self)
    }
}

/// Parses `value`. The error names the bad field, starting from `name`.
pub(crate) fn parse<T: DeserializeOwned>(name: &str, value: &RawValue) -> Result<T, String> {
    let mut json = serde_json::Deserializer::from_str(value.get());
    serde_path_to_error::deserialize(&mut json).map_err(|error| {
        let path = match error.path().to_string() {
            path if path == "." => String::new(),
            path if path.starts_with('[') => path,
            path => format!(".{path}"),
        };
        // The position counts from the start of the value, so it would mislead.
        let cause = error.inner().to_string();
        let cause = cause.rsplit_once(" at line ").map_or(cause.as_str(), |(cause, _)| cause);
        one_line(&format!("{name}{path}: {cause}"), 300)
    })
}
