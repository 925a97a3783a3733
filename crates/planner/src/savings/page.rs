//! Formats the savings as one page of HTML that needs nothing else. The template escapes all text.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::Result;
use askama::Template;
use lifecycle_api::OfferingId;
use lifecycle_core::text::{first_few, is_hidden};

use super::{
    HOURS_PER_MONTH, Savings, fall,
    fleet::{NodeUse, requested},
};

/// How many rows of a table show before it is unfolded.
const FIRST_ROWS: usize = 8;
/// The most pools, and nodes of each, that are drawn. The table of nodes has all.
const MAX_POOLS: usize = 12;
const MAX_TILES: usize = 150;

#[derive(Template)]
#[template(path = "savings.html")]
struct Page<'a> {
    date: String,
    figure: String,
    unit: &'static str,
    summary: String,
    /// What makes the figure less certain than usual.
    caveat: String,
    facts: Vec<Fact>,
    bars: Vec<Bar>,
    steps: Vec<Bar>,
    pools: Vec<Pool<'a>>,
    more_pools: usize,
    nodes: [(&'static str, Table); 2],
    moves: Table,
    moved: String,
    protections: Table,
    held: Table,
    without_requests: Table,
    assumptions: &'a [String],
}

struct Fact {
    name: &'static str,
    before: String,
    after: String,
}

/// A monthly price in the chart. Its widths are percentages of today's.
struct Bar {
    title: &'static str,
    note: &'static str,
    class: &'static str,
    price: String,
    saving: String,
    width: String,
    saved_width: String,
}

struct Pool<'a> {
    name: &'a str,
    saving: String,
    /// One in this many nodes is drawn, on both sides.
    stride: usize,
    sides: [Side; 2],
}

/// A pool's nodes, today or afterwards.
struct Side {
    title: &'static str,
    caption: String,
    price: String,
    tiles: Vec<Tile>,
}

struct Tile {
    class: &'static str,
    label: String,
    pixels: u32,
    cpu: u32,
    memory: u32,
}

struct Table {
    titles: Vec<&'static str>,
    /// The position of the first column of numbers, which are set to the right.
    numbers_from: usize,
    first: Vec<Vec<Cell>>,
    rest: Vec<Vec<Cell>>,
}

/// Some text, and details in small print below it.
struct Cell {
    text: String,
    note: String,
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        Self { text, note: String::new() }
    }
}

impl Table {
    fn new<const N: usize>(
        titles: [&'static str; N],
        numbers_from: usize,
        rows: impl Iterator<Item = [impl Into<Cell>; N]>,
    ) -> Self {
        let mut first: Vec<_> = rows.map(|row| Vec::from(row.map(Into::into))).collect();
        let rest = first.split_off(FIRST_ROWS.min(first.len()));
        Self { titles: titles.into(), numbers_from, first, rest }
    }

    fn unfolded(mut self) -> Self {
        self.first.append(&mut self.rest);
        self
    }
}

/// `number` rounded, with commas between its thousands.
fn whole(number: f64) -> String {
    let mut text = format!("{:.0}", number.max(0.0));
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

fn percent(number: f64) -> String {
    format!("{number:.0}%")
}

pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", whole(count as f64), if count == 1 { "" } else { "s" })
}

fn sentence(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}

fn monthly<'a>(nodes: impl IntoIterator<Item = &'a NodeUse>) -> Option<f64> {
    let prices = nodes.into_iter().filter_map(|it| it.price_per_hour);
    prices.reduce(|a, b| a + b).map(|it| it * HOURS_PER_MONTH)
}

struct Writer<'a> {
    savings: &'a Savings,
    currency: &'a str,
}

impl<'a> Writer<'a> {
    fn money(&self, amount: Option<f64>) -> String {
        match amount {
            None => "–".into(),
            Some(it) if (0.005..9.995).contains(&it) => format!("{}{it:.2}", self.currency),
            Some(it) => format!("{}{}", self.currency, whole(it)),
        }
    }

    /// The figure, its unit, and the sentences below it.
    fn headline(&self) -> (String, &'static str, String) {
        let Savings { current, after, moves, is_like_for_like, .. } = self.savings;
        let how = match is_like_for_like {
            true => "Every pod keeps its zone, its kind of machine and its protections.",
            false => "Every pod keeps its protections, and new nodes are what your pools allow.",
        };
        match current.price_per_month.zip(after.price_per_month) {
            Some(_) if self.savings.unpriced_nodes == current.nodes.len().max(1) => {
                let why = "None of the nodes has a price. The prices may be for another region.";
                ("No figure".into(), "for lack of prices", why.into())
            }
            _ if moves.is_empty() => {
                let why = "No node can be removed or replaced for less. The reasons are below.";
                ("No saving".into(), "as things stand", why.into())
            }
            Some((before, after)) => {
                let ([from, to], share) =
                    ([before, after].map(|it| self.money(Some(it))), percent(fall(before, after)));
                let summary =
                    format!("The bill for nodes falls by {share}, from {from} to {to}. {how}");
                (self.money(self.savings.saving_per_month), "less each month", summary)
            }
            None => {
                let (share, unit) = match fall(current.size.cpu, after.size.cpu) {
                    cpu if cpu >= 1.0 => (cpu, "fewer CPUs"),
                    _ => (fall(current.size.memory_bytes, after.size.memory_bytes), "less memory"),
                };
                (percent(share), unit, format!("The same pods fit on less hardware. {how}"))
            }
        }
    }

    fn caveat(&self) -> String {
        let Savings { without_requests, unpriced_nodes, saving_per_month, .. } = self.savings;
        let pods = without_requests.iter().map(|it| it.pods).sum();
        let unsized_pods = (pods > 0).then(|| {
            format!(
                "The saving may be smaller, because it keeps no room for {} without requests.",
                counted(pods, "pod")
            )
        });
        let unpriced = (*unpriced_nodes > 0 && saving_per_month.is_some()).then(|| {
            format!("The bill leaves out {} without a price.", counted(*unpriced_nodes, "node"))
        });
        Vec::from_iter(unsized_pods.into_iter().chain(unpriced)).join(" ")
    }

    fn facts(&self) -> Vec<Fact> {
        let fact = |name, of: &dyn Fn(&super::Fleet) -> String| Fact {
            name,
            before: of(&self.savings.current),
            after: of(&self.savings.after),
        };
        vec![
            fact("Nodes", &|it| whole(it.size.node_count as f64)),
            fact("CPUs", &|it| whole(it.size.cpu)),
            fact("CPU requested", &|it| percent(requested(&it.nodes, "cpu"))),
            fact("Memory requested", &|it| percent(requested(&it.nodes, "memory"))),
        ]
    }

    fn bar(
        &self,
        [title, note, class]: [&'static str; 3],
        price: Option<f64>,
        saving: Option<f64>,
    ) -> Bar {
        let today = self.savings.current.price_per_month.unwrap_or(0.0).max(f64::MIN_POSITIVE);
        let [width, saved_width] =
            [price, saving].map(|it| format!("{:.1}", 100.0 * it.unwrap_or(0.0) / today));
        let more = if class == "step" { " more" } else { "" };
        let saving = match saving {
            Some(it) if it < 0.005 => format!("saves nothing{more}"),
            Some(it) => format!("saves {}{more}", self.money(Some(it))),
            None => String::new(),
        };
        Bar { title, note, class, price: self.money(price), saving, width, saved_width }
    }

    fn pools(&self) -> Vec<Pool<'a>> {
        let Savings { current, after, moves, .. } = self.savings;
        let mut by_pool = BTreeMap::<&str, [Vec<&NodeUse>; 2]>::new();
        for (side, fleet) in [current, after].into_iter().enumerate() {
            fleet.nodes.iter().for_each(|it| by_pool.entry(&it.pool).or_default()[side].push(it));
        }
        let removed: HashSet<_> = moves.iter().flat_map(|it| &it.remove).collect();
        let pool = |(name, mut sides): (_, [Vec<&NodeUse>; 2])| {
            let cpus = |it: &NodeUse| it.allocatable.amount("cpu");
            let is_kept = |it: &NodeUse| it.name.as_ref().is_some_and(|it| !removed.contains(it));
            sides
                .iter_mut()
                .for_each(|it| it.sort_by_key(|it| (!is_kept(it), std::cmp::Reverse(cpus(it)))));
            let stride = sides[0].len().max(sides[1].len()).div_ceil(MAX_TILES).max(1);
            // Both sides have one scale, on which today's nodes take at most a few lines.
            let total: f64 = sides[0].iter().step_by(stride).map(|it| cpus(it).as_f64()).sum();
            let largest = sides.iter().flatten().map(|it| cpus(it).as_f64()).fold(1.0, f64::max);
            let scale = (1100.0 / total).min(56.0 / largest);
            let tile = |it: &&NodeUse| {
                let [cpu, memory] =
                    ["cpu", "memory"].map(|name| requested([*it], name).round() as u32);
                let name = it.name.as_deref().unwrap_or("New node");
                Tile {
                    class: if is_kept(it) {
                        "kept"
                    } else if it.name.is_some() {
                        "removed"
                    } else {
                        "new"
                    },
                    label: format!("{name}: {}, {cpu}% of CPU, {memory}% of memory", it.offering),
                    pixels: (cpus(it).as_f64() * scale).max(12.0) as u32,
                    cpu: cpu.min(100),
                    memory: memory.min(100),
                }
            };
            let side = |title, nodes: &Vec<&NodeUse>| Side {
                title,
                caption: caption(nodes.iter().map(|it| &it.offering)),
                price: monthly(nodes.iter().copied())
                    .map(|it| self.money(Some(it)))
                    .unwrap_or_default(),
                tiles: nodes.iter().step_by(stride).map(tile).collect(),
            };
            let [before, after] =
                sides.each_ref().map(|it| monthly(it.iter().copied()).unwrap_or(0.0));
            let saving = Some(before - after).filter(|it| *it >= 0.005);
            let saving = saving.map(|it| format!("saves {} a month", self.money(Some(it))));
            let sides = [side("Today", &sides[0]), side("After", &sides[1])];
            (before - after, Pool { name, saving: saving.unwrap_or_default(), stride, sides })
        };
        let mut pools: Vec<_> = by_pool.into_iter().map(pool).collect();
        pools.sort_by(|a, b| b.0.total_cmp(&a.0));
        pools.into_iter().map(|it| it.1).collect()
    }

    fn nodes(&self, nodes: &[NodeUse]) -> Table {
        let rows = nodes.iter().map(|it| {
            let [cpu, memory] = ["cpu", "memory"].map(|name| percent(requested([it], name)));
            let name = it.name.clone().unwrap_or("New node".into());
            let price = self.money(monthly([it]));
            [
                name,
                it.pool.clone(),
                it.offering.to_string(),
                it.pods.to_string(),
                cpu,
                memory,
                price,
            ]
        });
        Table::new(["Node", "Group", "Machine", "Pods", "CPU", "Memory", "A month"], 3, rows)
            .unfolded()
    }

    fn moves(&self) -> Table {
        let mut moves: Vec<_> = self.savings.moves.iter().collect();
        let saving = |it: &super::PlannedMove| it.saving_per_hour.map(|it| it * HOURS_PER_MONTH);
        moves.sort_by(|a, b| saving(b).unwrap_or(0.0).total_cmp(&saving(a).unwrap_or(0.0)));
        let named =
            self.savings.current.nodes.iter().filter_map(|it| Some((it.name.as_ref()?, it)));
        let by_name: BTreeMap<_, _> = named.collect();
        let rows = moves.into_iter().map(|it| {
            let removed = || it.remove.iter().filter_map(|name| by_name.get(name));
            let pools = Vec::from_iter(BTreeSet::from_iter(removed().map(|it| &it.pool)));
            let zones =
                Vec::from_iter(BTreeSet::from_iter(it.launch.iter().map(|it| &it.offering.zone)));
            let text = format!(
                "{} in {}",
                caption(removed().map(|it| &it.offering)),
                first_few(&pools, 3)
            );
            [
                Cell { text, note: first_few(&it.remove, 4) },
                Cell {
                    text: caption(it.launch.iter().map(|it| &it.offering)),
                    note: first_few(&zones, 4),
                },
                it.pods.to_string().into(),
                self.money(saving(it)).into(),
            ]
        });
        Table::new(["Remove", "Launch", "Pods moved", "Saves a month"], 2, rows)
    }

    /// Nodes that stay for the same reason share a row.
    fn held(&self) -> Table {
        let mut by_reason = BTreeMap::<_, (usize, Vec<_>)>::new();
        for (order, it) in self.savings.held.iter().enumerate() {
            by_reason.entry(&it.reason).or_insert((order, Vec::new())).1.push(&it.node);
        }
        let mut rows = Vec::from_iter(by_reason);
        rows.sort_by_key(|(_, (order, _))| *order);
        let rows = rows.into_iter().map(|(reason, (_, nodes))| match nodes[..] {
            [node] => [node.clone().into(), sentence(reason).into()],
            _ => [
                Cell { text: counted(nodes.len(), "node"), note: first_few(&nodes, 3) },
                format!("For each, {reason}.").into(),
            ],
        });
        Table::new(["Node", "Why it stays"], 2, rows)
    }
}

/// Such as `12 × m5.2xlarge, 3 × spot m5.large`.
fn caption<'a>(offerings: impl Iterator<Item = &'a OfferingId>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for it in offerings {
        let spot = if it.capacity_type == "spot" { "spot " } else { "" };
        *counts.entry(format!("{spot}{}", it.instance_type)).or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let parts =
        Vec::from_iter(counts.iter().map(|(name, count)| format!("{count}\u{a0}×\u{a0}{name}")));
    if parts.is_empty() { "None".into() } else { first_few(&parts, 4) }
}

pub(crate) fn render(savings: &Savings, currency: &str) -> Result<String> {
    let Savings { current, after, steps, protections, without_requests, .. } = savings;
    let writer = Writer { savings, currency };
    let (figure, unit, summary) = writer.headline();
    let mut pools = writer.pools();
    let more_pools = pools.drain(MAX_POOLS.min(pools.len())..).count();
    let moved = "Pods move onto fewer or cheaper nodes.";
    let bars = current.price_per_month.map(|today| {
        vec![
            writer.bar(["Today", "The nodes that run now.", "today"], Some(today), None),
            writer.bar(
                [savings.title(), moved, "headline"],
                after.price_per_month,
                savings.saving_per_month,
            ),
        ]
    });
    let step = |it: &super::Step| {
        writer.bar([it.title, it.assumes, "step"], it.price_per_month, it.saving_per_month)
    };
    let protections = (protections.iter()).map(|it| {
        [it.title.to_owned(), it.nodes.to_string(), writer.money(Some(it.cost_per_month))]
    });
    let lacking = without_requests.iter().map(|it| [it.workload.clone(), it.pods.to_string()]);
    let page = Page {
        date: controllers::clock::now().strftime("%-d %B %Y").to_string(),
        figure,
        unit,
        summary,
        caveat: writer.caveat(),
        facts: writer.facts(),
        bars: bars.unwrap_or_default(),
        steps: steps.iter().map(step).collect(),
        pools,
        more_pools,
        nodes: [
            ("today", writer.nodes(&current.nodes)),
            ("afterwards", writer.nodes(&after.nodes)),
        ],
        moves: writer.moves(),
        moved: format!(
            "There would be {}, in which {} would restart",
            counted(savings.moves.len(), "move"),
            counted(savings.moved_pods(), "pod")
        ),
        protections: Table::new(["Protection", "Nodes", "Costs a month"], 1, protections),
        held: writer.held(),
        without_requests: Table::new(["Workload", "Pods"], 1, lacking),
        assumptions: &savings.assumptions,
    };
    // The page may be printed to a terminal, and a mark of direction would reorder its text.
    Ok(page.render()?.replace(|c| c != '\n' && is_hidden(c), " ") + "\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn thousands_are_set_apart() {
        let shown = [0.4, 999.0, 999.6, 12_345.0, 1_234_567.0].map(super::whole);
        assert_eq!(shown, ["0", "999", "1,000", "12,345", "1,234,567"]);
    }
}
