//! Formats what an edit of some pools would do as tables.

use anyhow::Result;
use controllers::{cli::output, inspect::EditPreview};

use crate::savings::text::{rows, sizes};

pub(crate) fn print(preview: &EditPreview, has_prices: bool) -> Result<()> {
    let EditPreview { nodes, pools, before, after, .. } = preview;
    if nodes.is_empty() {
        output::text("The edit would replace no node.\n")?;
    } else {
        let held = nodes.iter().filter(|it| !it.holds.is_empty()).count();
        let count = nodes.len();
        output::text(&format!(
            "Nodes that the edit would replace: {count}. Held for now: {held}.\n"
        ))?;
    }
    for pool in pools {
        let name = lifecycle_core::text::one_line(&pool.name, 253);
        if pool.new {
            output::text(&format!("The cluster has no pool {name}, so it would be created.\n"))?;
        }
        if let Some(count) = pool.at_once.filter(|it| *it > 0) {
            output::text(&format!("The budgets of pool {name} let {count} go at once.\n"))?;
        }
        if pool.already_due > 0 {
            let count = pool.already_due;
            output::text(&format!(
                "Nodes of pool {name} that are due without the edit: {count}.\n"
            ))?;
        }
    }
    // The held nodes come first, because the table may be cut.
    let mut listed: Vec<_> = nodes.iter().collect();
    listed.sort_by_key(|it| it.holds.is_empty());
    let lines = listed.iter().map(|it| {
        let holds: Vec<_> = it.holds.iter().map(|hold| hold.message.as_str()).collect();
        let holds = if holds.is_empty() { "-".into() } else { holds.join("; ") };
        [it.node.clone(), it.pool.clone(), it.pods.to_string(), it.message.clone(), holds]
    });
    rows(["NODE", "POOL", "PODS", "WHY", "HELD BY"], lines.collect())?;
    output::text("\n")?;
    sizes([("before", before), ("after", after)])?;
    if !has_prices {
        output::text(
            "\nThis knows only the Nodes' own instance types. Pass --provider or --catalogue for the others, and for prices.\n",
        )?;
    }
    Ok(())
}
