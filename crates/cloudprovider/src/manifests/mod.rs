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

mod error;
mod object;
#[cfg(test)]
mod tests;
mod tree;

use std::{fs::File, io::Read, path::Path};

use serde::de::IgnoredAny;

use self::error::syntax;
pub use self::{
    error::{ManifestError, SIZE_LIMIT},
    object::Object,
};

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
    let text = json_stream_as_array(&text)?.map_or(text, Into::into);
    // The streaming reader would apply the limits to each document, and not to all together.
    let documents: Vec<tree::Objects> =
        serde_saphyr::from_multiple_with_options(&text, options(text.len())).map_err(syntax)?;
    if let Some(index) = documents.iter().position(|document| document.has_plain_text) {
        let problem = "found plain text where `key: value`, with an ordinary space, or `{` belongs";
        return Err(syntax(format!("document {}: {problem}", index + 1)));
    }
    Ok(documents.into_iter().flat_map(|document| document.found).collect())
}

/// JSON objects that follow one another, as `jq` prints them, are no YAML. An array of them is, and
/// has the same line numbers. Returns `None` for any other text.
fn json_stream_as_array(text: &str) -> Result<Option<String>, ManifestError> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    let opens = |at: usize| text[at..].trim_start().starts_with('{');
    if !(opens(0) && matches!(values.next(), Some(Ok(_))) && opens(values.byte_offset())) {
        return Ok(None);
    }
    let mut end = values.byte_offset();
    let mut array = format!("[{}", &text[..end]);
    while values.next().transpose().map_err(syntax)?.is_some() {
        array.extend([",", &text[end..values.byte_offset()]]);
        end = values.byte_offset();
    }
    Ok(Some(array + "]"))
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
