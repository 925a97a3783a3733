//! Writes a command's result to standard output.

use std::io::{ErrorKind, Write};

use anyhow::Result;
use lifecycle_core::text::{is_hidden, one_line};
use serde::Serialize;

/// The form of a command's result.
#[derive(Debug, Clone, Copy, Default, PartialEq, clap::ValueEnum)]
#[allow(missing_docs, reason = "clap would print a variant's comment in each command's help")]
pub enum Format {
    #[default]
    Table,
    Json,
}

/// Prints `text`. A closed pipe, as when the reader is `head`, is not an error.
pub fn text(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Prints indented JSON.
pub fn json(value: &impl Serialize) -> Result<()> {
    let mut escaped = String::new();
    // serde_json escapes only the characters below U+0020, so a line break is never in a string.
    for c in serde_json::to_string_pretty(value)?.chars() {
        match c != '\n' && is_hidden(c) {
            true => escaped += &format!("\\u{:04x}", u32::from(c)),
            false => escaped.push(c),
        }
    }
    text(&(escaped + "\n"))
}

/// Prints a stream of YAML documents.
pub fn yaml(documents: &[impl Serialize]) -> Result<()> {
    text(&serde_saphyr::to_string_multiple(documents)?)
}

/// Prints aligned columns. Cells may hold users' text, so control characters are taken out.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let mut aligned = tabwriter::TabWriter::new(Vec::new()).padding(2);
    for row in [header.map(String::from)].into_iter().chain(rows) {
        writeln!(aligned, "{}", row.map(|cell| one_line(&cell, 1000)).join("\t"))?;
    }
    text(&String::from_utf8(aligned.into_inner()?)?)
}
