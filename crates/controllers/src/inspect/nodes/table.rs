//! Lays the nodes out in 100 columns.

use std::{collections::BTreeMap, fmt};

use console::{Alignment, Style, measure_text_width, pad_str, truncate_str};
use jiff::Timestamp;
use lifecycle_core::text::one_line;

use super::{
    super::{
        span,
        status::{WIDTH, cut, price, wrap},
    },
    Nodes, Row,
    state::Level,
};
use crate::{
    hash::{HashMap, HashSet},
    runtime::age,
};

const HEADER: [&str; 9] =
    ["NODE", "TYPE", "ZONE", "CAPACITY", "PRICE/H", "CPU", "MEMORY", "AGE", "STATE"];
const NAME: usize = 0;
const TYPE: usize = 1;
const ZONE: usize = 2;
const CAPACITY: usize = 3;
const CPU: usize = 5;
const MEMORY: usize = 6;
const AGE: usize = 7;
const STATE: usize = 8;
/// What names are cut to first, if the table is too wide.
const SHORT_NAME: usize = 21;
/// The columns that give way after that, in that order, with the widths that they keep.
const SHRINKING: [(usize, usize); 5] =
    [(ZONE, 4), (CAPACITY, 9), (TYPE, 11), (STATE, 13), (NAME, 12)];
const BAR: usize = 5;

fn host(name: &str) -> &str {
    name.split('.').next().unwrap_or(name)
}

/// Whether the table could show the node `name` as `shown`.
pub(in super::super) fn is_shown_as(name: &str, shown: &str) -> bool {
    let [start, end] =
        [shown.strip_suffix('…'), shown.strip_prefix('…')].map(|it| it.filter(|it| !it.is_empty()));
    [name, host(name)].iter().any(|it| {
        *it == shown
            || start.is_some_and(|start| it.starts_with(start))
            || end.is_some_and(|end| it.ends_with(end))
    })
}

fn shorten(text: &str, width: usize, keeps_end: bool) -> String {
    let directed = |it: &str| if keeps_end { it.chars().rev().collect() } else { it.to_owned() };
    match measure_text_width(text) > width {
        true => directed(&truncate_str(&directed(text), width, "…")),
        false => text.into(),
    }
}

fn bar(share: f64) -> String {
    let filled = ((share * BAR as f64).round() as usize).min(BAR);
    let percent = (share * 100.0).min(999.0);
    format!("{}{} {percent:2.0}%", "█".repeat(filled), "░".repeat(BAR - filled))
}

impl Row {
    fn cells(&self, now: Timestamp) -> [String; 9] {
        let age = self.created.map(|it| span(age(it, now)));
        let largest_unit = |it: String| it.split_inclusive(char::is_alphabetic).take(1).collect();
        let cells = [
            Some(self.name.clone()),
            self.instance_type.clone(),
            self.zone.clone(),
            self.capacity_type.clone(),
            self.price_per_hour.map(|it| price(it, 0)),
            self.requested.get("cpu").copied().map(bar),
            self.requested.get("memory").copied().map(bar),
            age.map(largest_unit),
            Some(self.state.word.clone()),
        ];
        cells.map(|it| one_line(it.as_deref().filter(|it| !it.is_empty()).unwrap_or("-"), 300))
    }

    /// The same facts for `explain`, one on each line.
    pub(in super::super) fn facts(&self, now: Timestamp, has_message: bool) -> String {
        let [_, kind, zone, capacity, price, cpu, memory, age, mut state] = self.cells(now);
        if has_message {
            state += &format!(" ({})", self.state.message);
        }
        let pool = self.pool.as_ref().map(|it| format!("  Pool       {}\n", one_line(it, 300)));
        format!(
            "{}  Machine    {kind}, {capacity}, in {zone}\n  Price/h    {price}\n  Requested  CPU {cpu}, memory {memory}\n  Pods       {}\n  Age        {age}\n  State      {state}\n",
            pool.unwrap_or_default(),
            self.pods
        )
    }

    /// It stays the same when a claim gets its Node.
    fn id(&self) -> (bool, &str) {
        (self.claim.is_some(), self.claim.as_ref().unwrap_or(&self.name))
    }
}

/// The header, and a line for each row.
fn lines(rows: &[&Row], now: Timestamp, has_color: bool) -> Vec<String> {
    let mut cells = vec![HEADER.map(String::from)];
    cells.extend(rows.iter().map(|it| it.cells(now)));
    let measure = |cells: &[[String; 9]]| -> [usize; 9] {
        std::array::from_fn(|i| {
            cells.iter().map(|it| measure_text_width(&it[i])).max().unwrap_or(0)
        })
    };
    let total = |widths: &[usize; 9], gap: usize| widths.iter().sum::<usize>() + 8 * gap;
    let hosts: HashSet<_> = rows.iter().map(|it| host(&it.name)).collect();
    if total(&measure(&cells), 2) > WIDTH && hosts.len() == rows.len() {
        cells.iter_mut().for_each(|it| it[NAME] = host(&it[NAME]).into());
    }
    let mut widths = measure(&cells);
    if total(&widths, 1) > WIDTH {
        widths[NAME] = widths[NAME].min(SHORT_NAME);
    }
    let gap = if total(&widths, 2) > WIDTH { 1 } else { 2 };
    for (column, least) in SHRINKING {
        let excess = total(&widths, gap).saturating_sub(WIDTH);
        widths[column] -= excess.min(widths[column].saturating_sub(least));
    }
    let starts: HashSet<_> =
        cells.iter().map(|it| shorten(&it[NAME], widths[NAME], false)).collect();
    let keeps_end = |column| column == ZONE || column == NAME && starts.len() < cells.len();
    let levels = [None].into_iter().chain(rows.iter().map(|it| Some(it.state.level)));
    let line = |(cells, level): (&[String; 9], Option<Level>)| {
        let style = |column| match (column, level) {
            (CPU | MEMORY, Some(_)) => Style::new().cyan(),
            (STATE, Some(Level::Trouble)) => Style::new().red(),
            (STATE, Some(Level::Changing)) => Style::new().yellow(),
            _ => Style::new(),
        };
        let cell = |column: usize| {
            let text = shorten(&cells[column], widths[column], keeps_end(column));
            let text = style(column).force_styling(has_color).apply_to(text).to_string();
            pad_str(&text, widths[column] + gap, Alignment::Left, None).into_owned()
        };
        (0..HEADER.len()).map(cell).collect::<String>().trim_end().to_owned()
    };
    cells.iter().zip(levels).map(line).collect()
}

impl Nodes {
    /// The table and its summary. If that is more than `height` lines, the last rows are left out.
    pub(in super::super) fn text(&self, height: usize, has_color: bool) -> String {
        if self.nodes.is_empty() {
            return "There is no node.\n".into();
        }
        let (count, mut summary) = (self.nodes.len(), self.summary(true));
        let most = height.saturating_sub(count + 1).max(height / 2);
        if summary.len() > most {
            summary = self.summary(false);
            summary.truncate(most);
        }
        let room = height - summary.len();
        let shown = if count < room { count } else { room.saturating_sub(2) };
        let mut table = lines(&Vec::from_iter(&self.nodes[..shown]), self.now, has_color);
        table.extend(
            (shown < count)
                .then(|| format!("and {} more; without --watch it lists them all", count - shown)),
        );
        table.iter().chain(&summary).flat_map(|line| [line, "\n"]).collect()
    }

    /// The fleet's price, and each state with its count and one node's message.
    fn summary(&self, may_wrap: bool) -> Vec<String> {
        let mut states = BTreeMap::new();
        for row in &self.nodes {
            states.entry((row.state.level, &row.state.word)).or_insert((0, row)).0 += 1;
        }
        let sum = self.nodes.iter().filter_map(|it| it.price_per_hour).fold(0.0, |a, b| a + b);
        let unpriced = self.nodes.iter().filter(|it| it.price_per_hour.is_none()).count();
        let total = format!("{:<5} in all, at {} per hour", self.nodes.len(), price(sum, unpriced));
        let mut lines = vec![String::new(), total];
        for ((_, word), (count, Row { name, state, .. })) in states {
            let text = format!("{word}, such as {name}: {}", state.message);
            let text = if may_wrap { wrap(&text, WIDTH - 6) } else { vec![text] };
            let counts = [count.to_string()].into_iter().chain(std::iter::repeat(String::new()));
            lines.extend(
                counts.zip(text).map(|(count, it)| cut(&format!("{count:<5} {it}"), WIDTH)),
            );
        }
        lines
    }

    /// The rows that differ from those in `before` in more than their age, and those that are gone.
    pub(in super::super) fn changes(&self, before: &Self) -> String {
        let facts = |row: &Row| {
            let mut cells = row.cells(self.now);
            cells[AGE].clear();
            cells
        };
        let mut old: HashMap<_, _> = before.nodes.iter().map(|it| (it.id(), it)).collect();
        let mut is_new: Vec<_> = self
            .nodes
            .iter()
            .map(|it| old.remove(&it.id()).map(facts) != Some(facts(it)))
            .collect();
        let gone = before.nodes.iter().filter(|it| old.contains_key(&it.id()));
        let gone: Vec<_> =
            gone.map(|it| Row { state: Level::Changing.state("Gone", ""), ..it.clone() }).collect();
        is_new.extend(gone.iter().map(|_| true));
        if !is_new.contains(&true) {
            return String::new();
        }
        let table = lines(&Vec::from_iter(self.nodes.iter().chain(&gone)), self.now, false);
        let changed = table.iter().skip(1).zip(is_new).filter(|(_, is_new)| *is_new);
        changed.flat_map(|(line, _)| [line, "\n"]).collect()
    }
}

/// It has colours if standard output is a terminal, and `NO_COLOR` is not set.
impl fmt::Display for Nodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text(usize::MAX, super::super::screen::has_color()))
    }
}
