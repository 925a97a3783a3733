//! Keeps a status live on standard output.

use std::io;

use console::Term;

use super::Status;

/// Shows one status after another: in place on a terminal, and one below the other when piped
/// or under `NO_COLOR`.
#[derive(Debug, Default)]
pub struct Screen {
    shown: String,
    /// How many lines above the cursor the next status may overwrite.
    height: usize,
}

impl Screen {
    /// Shows `status`, unless it looks like the last one.
    pub fn show(&mut self, status: &Status) -> io::Result<()> {
        let (text, terminal) = (status.to_string(), Term::stdout());
        if text == self.shown {
            return Ok(());
        }
        terminal.clear_last_lines(std::mem::take(&mut self.height))?;
        terminal.write_line(&text)?;
        if terminal.is_term() && std::env::var_os("NO_COLOR").is_none() {
            let (rows, columns) = terminal.size();
            let wrapped =
                |line| console::measure_text_width(line).div_ceil(columns.max(1).into()).max(1);
            self.height =
                (text.lines().map(wrapped).sum::<usize>() + 1).min(rows.saturating_sub(1).into());
        }
        self.shown = text;
        Ok(())
    }

    /// Leaves what is shown where it is, so that other text can follow.
    pub fn keep(&mut self) {
        self.height = 0;
    }
}
