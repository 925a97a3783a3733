//! Formats what consolidation would save as tables.

use anyhow::Result;
use controllers::{cli::output, inspect::Size};
use lifecycle_core::text::first_few;

use super::{HOURS_PER_MONTH, Savings, fall, page::counted};

/// The most rows of each table. JSON has all.
const MAX_ROWS: usize = 20;

fn number(value: Option<f64>) -> String {
    value.map_or("-".into(), |it| format!("{it:.4}"))
}

fn monthly(value: Option<f64>) -> String {
    value.map_or("-".into(), |it| format!("{it:.2}"))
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
            monthly(it.price_per_hour.map(|it| it * HOURS_PER_MONTH)),
        ]
    };
    output::table(["FLEET", "NODES", "CPU", "MEMORY", "PRICE/H", "PRICE/MONTH"], fleets.map(line))
}

pub(crate) fn print(savings: &Savings) -> Result<()> {
    let Savings { current, after, moves, held, steps, protections, .. } = savings;
    let (current, after, pods) = (&current.size, &after.size, counted(savings.moved_pods(), "pod"));
    sizes([("today", current), (&savings.title().to_lowercase(), after)])?;
    output::text(&match current.price_per_hour.zip(after.price_per_hour) {
        _ if moves.is_empty() => "\nConsolidation would change nothing.\n".into(),
        Some((before, after)) => format!(
            "\nConsolidation would move {pods} and save {:.4} per hour, which is {:.0}%, or {} a month.\n",
            before - after,
            fall(before, after),
            monthly(savings.saving_per_month)
        ),
        None => format!(
            "\nConsolidation would move {pods} and save {:.0}% of the CPU and {:.0}% of the memory. Pass --catalogue for prices.\n",
            fall(current.cpu, after.cpu),
            fall(current.memory_bytes, after.memory_bytes)
        ),
    })?;
    let steps = steps.iter().map(|it| {
        [
            it.title.into(),
            monthly(it.price_per_month),
            monthly(it.saving_per_month),
            it.assumes.into(),
        ]
    });
    rows(["FURTHER STEP", "PRICE/MONTH", "SAVES MORE", "ASSUMES"], steps.collect())?;
    let protections = (protections.iter())
        .map(|it| [it.title.into(), it.nodes.to_string(), monthly(Some(it.cost_per_month))]);
    rows(["PROTECTION", "NODES", "COSTS/MONTH"], protections.collect())?;
    let lacking =
        savings.without_requests.iter().map(|it| [it.workload.clone(), it.pods.to_string()]);
    rows(["WITHOUT REQUESTS, SO GIVEN NO ROOM", "PODS"], lacking.collect())?;
    let moves = moves.iter().map(|it| {
        [first_few(&it.remove, 3), it.launched(), it.pods.to_string(), number(it.saving_per_hour)]
    });
    rows(["REMOVE", "LAUNCH", "PODS", "SAVING/H"], moves.collect())?;
    rows(["STAYS", "WHY"], held.iter().map(|it| [it.node.clone(), it.reason.clone()]).collect())?;
    rows(["ASSUMPTIONS"], savings.assumptions.iter().map(|it| [it.clone()]).collect())
}
