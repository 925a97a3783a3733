//! Makes untrusted text safe and short enough for messages.

use std::fmt::Display;

/// Whether `c` is a control character, or one of Unicode's marks for the direction of writing.
pub fn is_hidden(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` on one line, without control characters, cut to `most` bytes plus `...`.
pub fn one_line(text: &str, most: usize) -> String {
    let end = text.floor_char_boundary(most);
    let line = text[..end].replace(is_hidden, " ");
    if end < text.len() { line + "..." } else { line }
}

/// The first `most` items joined by commas, and how many are left out.
pub fn first_few<T: Display>(items: &[T], most: usize) -> String {
    let shown: Vec<_> = items.iter().take(most).map(T::to_string).collect();
    match items.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_flattened_and_cut_between_characters() {
        assert_eq!(one_line("a\n\u{1b}[31mb", 20), "a  [31mb");
        assert_eq!(one_line("aéb", 2), "a...");
        assert_eq!(first_few(&[1, 2, 3], 2), "1, 2 and 1 more");
    }
}
