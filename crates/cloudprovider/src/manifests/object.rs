//! An object whose kind decides later how it is decoded.

use lifecycle_core::text::one_line;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::{ManifestError, syntax};

/// One object, without its nulls, `managedFields` and a Node's images.
#[derive(Debug, Clone)]
pub struct Object {
    pub(super) kind: String,
    pub(super) name: String,
    // Text takes a tenth of the memory of a tree.
    pub(super) json: String,
}

impl Object {
    /// Its kind, or that of its list's items. Empty if neither is stated.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// Its name. Empty if it has none.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The bytes that it takes in memory.
    pub fn size(&self) -> usize {
        self.json.len()
    }

    /// It as JSON text.
    pub fn json(&self) -> &str {
        &self.json
    }

    /// Reads it as a `T`.
    pub fn decode<T: DeserializeOwned>(&self) -> Result<T, ManifestError> {
        // Decode from a `Value`, because line numbers in this JSON text would mean nothing to the
        // user.
        let tree: Value = serde_json::from_str(&self.json).map_err(syntax)?;
        serde_path_to_error::deserialize(tree)
            .map_err(|error| ManifestError::Field(one_line(&error.to_string(), 500)))
    }
}
