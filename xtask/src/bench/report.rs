//! The results as a Markdown table, for the terminal and for the manual.

use std::{collections::BTreeMap, fs};

use anyhow::{Context, Result};

use super::{
    chart,
    results::{Conditions, Results, Subject},
    targets::{self, HEADLINE, Row, Verdict},
};

const BEGIN: &str = "<!-- results: written by `cargo xtask bench --render` -->";
const END: &str = "<!-- end of results -->";
const BETWEEN: &str = "
![Joiner beside the floor and Karpenter](performance.svg)

The *floor* sends only the API requests that a job needs, so it shows how fast the control plane itself is.

## Every measure

";

pub(super) fn write_docs(results: &Results) -> Result<()> {
    let page = crate::workspace().join("docs/performance.md");
    let text = fs::read_to_string(&page).context("cannot read docs/performance.md")?;
    let (before, after) = text
        .split_once(BEGIN)
        .and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)))
        .with_context(|| format!("docs/performance.md needs the lines {BEGIN} and {END}"))?;
    let rows = targets::evaluate(results);
    fs::write(page.with_extension("svg"), chart::svg(&rows))?;
    let (headline, all) = (headline(&rows), markdown(results));
    Ok(fs::write(&page, format!("{before}{BEGIN}\n\n{headline}{BETWEEN}{all}\n{END}{after}"))?)
}

fn headline(rows: &[Row]) -> String {
    let lines = rows.iter().filter(|row| HEADLINE.contains(&row.metric)).map(|row| {
        let (joiner, peer) = (figure(row, Subject::Joiner), figure(row, Subject::Peer));
        format!("| {}, {} | {joiner} | {peer} |\n", row.title, row.unit)
    });
    format!("| Measure | Joiner | Karpenter |\n| --- | --- | --- |\n{}", lines.collect::<String>())
}

pub(super) fn markdown(results: &Results) -> String {
    let mut lines = vec![
        "| Measure | Joiner | Floor | Karpenter | Ratio | Target | Result |".to_owned(),
        format!("|{}", " --- |".repeat(7)),
    ];
    lines.extend(targets::evaluate(results).iter().map(line));

    let mut settings = BTreeMap::<_, Vec<_>>::new();
    for (scenario, record) in &results.scenarios {
        let most_runs = |who| {
            let summaries = record.samples.keys().filter_map(|metric| record.summary(*metric, who));
            Some(format!("{who} {}", summaries.map(|summary| summary.runs).max()?))
        };
        let runs: Vec<_> = Subject::ALL.into_iter().filter_map(most_runs).collect();
        let entry = format!("`{scenario}` ({})", runs.join(", "));
        settings.entry(setting(&record.conditions)).or_default().push(entry);
    }
    for (setting, scenarios) in settings {
        lines.push(format!("\nMeasured on {setting}. Runs: {}.", scenarios.join(", ")));
    }
    for (scenario, record) in &results.scenarios {
        for (who, why) in &record.failures {
            let why = why.lines().next().unwrap_or_default();
            lines.push(format!("\nA run of {who} in `{scenario}` failed: {why}"));
        }
    }
    lines.join("\n") + "\n"
}

fn setting(Conditions { hardware, scale, is_optimized }: &Conditions) -> String {
    let size = if *scale == 1.0 { String::new() } else { format!(", **at {scale} of each size**") };
    format!("{hardware}{size}{}", if *is_optimized { "" } else { ", **in a debug build**" })
}

fn figure(row: &Row, who: Subject) -> String {
    match row.figures.get(&who) {
        Some(it) if number(it.min) == number(it.max) => number(it.median),
        Some(it) => format!("{} ({}–{})", number(it.median), number(it.min), number(it.max)),
        None if row.failed.contains(&who) && who == Subject::Joiner => "failed".into(),
        None => String::new(),
    }
}

fn line(row: &Row) -> String {
    let outcome = |verdict: &Verdict| match verdict.is_met.zip(verdict.value) {
        Some((true, _)) if row.failed.contains(&Subject::Joiner) => "met where it ran".into(),
        Some((true, _)) => "met".into(),
        Some((false, value)) => format!("**missed** at {}", number(value)),
        None => "not measured".into(),
    };
    let ratios = row.ratios.iter().map(|(who, ratio)| format!("{} × {who}", number(*ratio)));
    let bold = if HEADLINE.contains(&row.metric) { "**" } else { "" };
    let mut cells = vec![format!("{bold}{}{bold}, {}", row.title, row.unit)];
    cells.extend(Subject::ALL.map(|who| figure(row, who)));
    cells.push(ratios.collect::<Vec<_>>().join("; "));
    cells.push(row.verdicts.iter().map(|it| it.target.as_str()).collect::<Vec<_>>().join("; "));
    cells.push(row.verdicts.iter().map(outcome).collect::<Vec<String>>().join("; "));
    format!("| {} |", cells.join(" | "))
}

/// Three significant digits, but every whole digit and at most three decimals.
pub(super) fn number(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().take_while(|limit| value < **limit).count();
    if value.fract() == 0.0 { value.to_string() } else { format!("{value:.decimals$}") }
}
