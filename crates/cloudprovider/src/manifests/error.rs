//! Why objects could not be read.

use lifecycle_core::text::one_line;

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

pub(super) fn syntax(error: impl std::fmt::Display) -> ManifestError {
    ManifestError::Syntax(one_line(&error.to_string(), 400))
}
