//! Formats what consolidation would save as tables.

use anyhow::Result;
use controllers::{
    cli::output,
    inspect::{Savings, Size},
};
use lifecycle_core::text::first_few;

/// The most rows of each table. JSON has all.
const MAX_ROWS: usize = 20;

fn number(value: Option<f64>) -> String {
    value.map_or("-".into(), |it| format!("{it:.4}"))
}

pub(crate) fn rows<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let more = rows.len().saturating_sub(MAX_ROWS);
    output::text("\n")?;
    output::table(header, rows.into_iter().take(MAX_ROWS))?;
    if more > 0 { output::text(&format!("and {more} more, which -o json lists\n")) } else { Ok(()) }
}

pub(crate) fn sizes(fleets: [(&str, &Size); 2]) -> Result<()> {
    let line = |(name, it): (&str, &Size)| {
        let memory = format!("{:.1}Gi", it.memory_bytes / f64::from(1 << 30));
        [
            name.into(),
            it.node_count.to_string(),
            format!("{:.1}", it.cpu),
            memory,
            number(it.price_per_hour),
        ]
    };
    output::table(["FLEET", "NODES", "CPU", "MEMORY", "PRICE/H"], fleets.map(line))
}

pub(crate) fn print(
    Savings { current, after, moves, held, unpriced_nodes }: &Savings,
) -> Result<()> {
    sizes([("today", current), ("consolidated", after)])?;
    let fall = |before: f64, after: f64| {
        format!("{:.0}%", 100.0 * (before - after) / before.max(f64::MIN_POSITIVE))
    };
    let pods: usize = moves.iter().map(|it| it.pods).sum();
    output::text(&match current.price_per_hour.zip(after.price_per_hour) {
        _ if moves.is_empty() => "\nConsolidation would change nothing.\n".into(),
        Some((before, after)) => format!(
            "\nConsolidation would move {pods} pods and save {:.4} per hour, which is {}.\n",
            before - after,
            fall(before, after)
        ),
        None => format!(
            "\nConsolidation would move {pods} pods and save {} of the CPU and {} of the memory. Pass --catalogue for prices.\n",
            fall(current.cpu, after.cpu),
            fall(current.memory_bytes, after.memory_bytes)
        ),
    })?;
    if *unpriced_nodes > 0 {
        output::text(&format!(
            "The prices leave out {unpriced_nodes} Nodes that the catalogue lacks.\n"
        ))?;
    }
    let moves = moves.iter().map(|it| {
        let types: Vec<_> = it.launch.iter().map(|new| &new.offering.instance_type).collect();
        let launch = if types.is_empty() { "-".into() } else { first_few(&types, 3) };
        [first_few(&it.remove, 3), launch, it.pods.to_string(), number(it.saving_per_hour)]
    });
    rows(["REMOVE", "LAUNCH", "PODS", "SAVING/H"], moves.collect())?;
    rows(["STAYS", "WHY"], held.iter().map(|it| [it.node.clone(), it.reason.clone()]).collect())
}
