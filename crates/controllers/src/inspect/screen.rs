//! Keeps a status live on standard output.

use std::{fmt::Display, io};

use console::Term;

use super::{Nodes, Report, leases::paragraph, status::WIDTH};

pub(super) fn has_color() -> bool {
    Screen::is_in_place() && console::colors_enabled()
}

/// Shows one status after another: in place on a terminal, and one below the other when piped
/// or under `NO_COLOR`.
#[derive(Debug, Default)]
pub struct Screen {
    shown: String,
    /// How many lines above the cursor the next status may overwrite.
    height: usize,
    nodes: Option<Report<Nodes>>,
}

impl Screen {
    /// Whether each status takes the place of the last.
    pub fn is_in_place() -> bool {
        Term::stdout().is_term() && std::env::var_os("NO_COLOR").is_none()
    }

    /// Shows `status`, unless it looks like the last one.
    pub fn show(&mut self, status: &impl Display) -> io::Result<()> {
        let (text, terminal) = (status.to_string(), Term::stdout());
        if text == self.shown {
            return Ok(());
        }
        terminal.clear_last_lines(std::mem::take(&mut self.height))?;
        terminal.write_line(&text)?;
        if Self::is_in_place() {
            let (rows, columns) = terminal.size();
            let wrapped =
                |line| console::measure_text_width(line).div_ceil(columns.max(1).into()).max(1);
            self.height =
                (text.lines().map(wrapped).sum::<usize>() + 1).min(rows.saturating_sub(1).into());
        }
        self.shown = text;
        Ok(())
    }

    /// Shows as many nodes as the terminal holds. Where it cannot do that in place, it shows all of
    /// them once, and then the rows that change.
    pub fn show_nodes(&mut self, report: Report<Nodes>) -> io::Result<()> {
        let (terminal, warning) = (Term::stdout(), paragraph(report.warning.as_deref()));
        if Self::is_in_place() {
            let (rows, columns) = terminal.size();
            let lines = usize::from(rows.saturating_sub(2)) / WIDTH.div_ceil(columns.max(1).into());
            let table =
                report.body.text(lines.saturating_sub(warning.lines().count()), has_color());
            return self.show(&(warning + &table));
        }
        let text = match &self.nodes {
            Some(last) if last.warning == report.warning => report.body.changes(&last.body),
            Some(last) => {
                let news = report.warning.as_deref().or(Some("The controllers are running."));
                paragraph(news) + &report.body.changes(&last.body)
            }
            None => format!("{report}\n"),
        };
        self.nodes = Some(report);
        io::Write::write_all(&mut io::stdout(), text.as_bytes())
    }

    /// Leaves what is shown where it is, so that other text can follow.
    pub fn keep(&mut self) {
        self.height = 0;
    }
}
