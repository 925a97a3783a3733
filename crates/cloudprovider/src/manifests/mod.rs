//! Reads Kubernetes objects from YAML or JSON as people have it: single objects, Lists, arrays and
//! streams of all three, written by kubectl or by hand.
//!
//! ```
//! use lifecycle_api::Node;
//!
//! let text = "kind: NodeList\nitems:\n- metadata: {name: a, labels: {version: 1.30}}";
//! let objects = cloudprovider::manifests::parse(text.as_bytes())?;
//! assert_eq!(objects[0].kind(), "Node");
//! assert_eq!(objects[0].decode::<Node>()?.meta.labels.get("version"), Some("1.30"));
//! # Ok::<(), cloudprovider::manifests::ManifestError>(())
//! ```

#[cfg(test)]
mod tests;
mod tree;

use std::{fs::File, io::Read, path::Path};

use lifecycle_core::text::one_line;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The most bytes that are read: 256 MiB, about three times a dump of 5,000 Nodes.
pub const SIZE_LIMIT: usize = 256 << 20;

/// Why objects could not be read. The caller adds where they came from.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ManifestError {
    /// The file could not be read.
    #[error("cannot be read: {0}")]
    Unreadable(std::io::Error),
    /// There is more than [`SIZE_LIMIT`].
    #[error("is larger than the limit of {} MiB; leave out what is not needed", SIZE_LIMIT >> 20)]
    TooLarge,
    /// It is neither YAML nor JSON, or its aliases expand too far.
    #[error("is not usable YAML or JSON: {0}")]
    Syntax(String),
    /// An object has a field of the wrong form. The text gives its path and the problem.
    #[error("{0}")]
    Field(String),
}

/// One object, without its nulls, `managedFields` and a Node's images.
#[derive(Debug, Clone)]
pub struct Object {
    kind: String,
    name: String,
    // Text takes a tenth of the memory of a tree.
    json: String,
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

/// The objects in the file at `path`, in order.
pub fn read(path: &Path) -> Result<Vec<Object>, ManifestError> {
    parse(&bytes(path)?)
}

/// The objects in `bytes`, in order.
pub fn parse(bytes: &[u8]) -> Result<Vec<Object>, ManifestError> {
    if bytes.len() > SIZE_LIMIT {
        return Err(ManifestError::TooLarge);
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(syntax("the text is neither UTF-8 nor UTF-16 with a byte order mark"));
    }
    // The streaming reader would apply the limits to each document, and not to all together.
    let documents: Vec<tree::Objects> =
        serde_saphyr::from_multiple_with_options(&text, options(text.len())).map_err(syntax)?;
    if let Some(index) = documents.iter().position(|document| document.has_plain_text) {
        let problem = "found plain text where `key: value`, with an ordinary space, or `{` belongs";
        return Err(syntax(format!("document {}: {problem}", index + 1)));
    }
    Ok(documents.into_iter().flat_map(|document| document.found).collect())
}

/// The text of the file at `path`, which need not hold objects.
pub fn text(path: &Path) -> Result<String, ManifestError> {
    Ok(encoding_rs::UTF_8.decode(&bytes(path)?).0.into_owned())
}

pub(crate) fn bytes(path: &Path) -> Result<Vec<u8>, ManifestError> {
    let file = File::open(path).map_err(ManifestError::Unreadable)?;
    if file.metadata().map_err(ManifestError::Unreadable)?.len() > SIZE_LIMIT as u64 {
        return Err(ManifestError::TooLarge);
    }
    // A pipe has no length.
    let mut bytes = Vec::new();
    file.take(SIZE_LIMIT as u64 + 1).read_to_end(&mut bytes).map_err(ManifestError::Unreadable)?;
    if bytes.len() > SIZE_LIMIT { Err(ManifestError::TooLarge) } else { Ok(bytes) }
}

fn syntax(error: impl std::fmt::Display) -> ManifestError {
    ManifestError::Syntax(one_line(&error.to_string(), 400))
}

/// Parser options that let aliases expand `size` bytes only a few times over.
fn options(size: usize) -> serde_saphyr::Options {
    serde_saphyr::options! {
        with_snippet: false,
        strict_booleans: true,
        budget: serde_saphyr::budget! {
            max_documents: 1_000_000,
            max_events: (4 * size + 100_000).min(SIZE_LIMIT / 4),
            max_nodes: SIZE_LIMIT / 4,
            max_total_scalar_bytes: 2 * size + (32 << 20),
            max_aliases: size,
            max_anchors: size,
            max_merge_keys: size,
            enforce_alias_anchor_ratio: false,
        },
    }
}
