//! Reads a table of instance types, as a spreadsheet saves it.

use anyhow::{Context, Result, anyhow, bail, ensure};
use lifecycle_core::{Labels, Quantity, Resources, text::one_line};

use crate::{
    limits::{MAX_RESOURCES, MAX_TYPE_VALUES},
    warning::warn,
};

const MAX_ROWS: usize = 200_000;
/// How far down the header may be, below a title.
const HEADER_LINES: usize = 20;

/// One offering of one instance type.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Row {
    pub(crate) line: u64,
    pub(crate) name: String,
    pub(crate) price: f64,
    pub(crate) zone: Option<String>,
    pub(crate) capacity_type: String,
    pub(crate) reservation_id: Option<String>,
    pub(crate) remaining: Option<u32>,
    pub(crate) allocatable: Resources,
    pub(crate) labels: Labels,
}

#[derive(PartialEq)]
enum Column {
    Name,
    Price,
    Zone,
    CapacityType,
    Reservation,
    Remaining,
    Resource(String),
    Label(String),
    Other,
}

impl Column {
    fn of(title: &str) -> Self {
        let lower = title.to_lowercase();
        match (&*lower.replace([' ', '_', '-'], ""), title.split_once(':')) {
            ("name", _) => Self::Name,
            ("price", _) => Self::Price,
            ("zone", _) => Self::Zone,
            ("capacitytype", _) => Self::CapacityType,
            ("reservationid", _) => Self::Reservation,
            ("remaining", _) => Self::Remaining,
            ("cpu" | "memory" | "pods", _) => Self::Resource(lower),
            ("ephemeralstorage", _) => Self::Resource("ephemeral-storage".into()),
            (_, Some((word, key))) if word.trim().eq_ignore_ascii_case("label") => {
                Self::Label(key.trim().into())
            }
            _ if title.starts_with("hugepages-")
                || title.split_once('/').is_some_and(|it| it.0.contains('.')) =>
            {
                Self::Resource(title.into())
            }
            _ => Self::Other,
        }
    }
}

fn records(text: &str, delimiter: u8) -> csv::StringRecordsIntoIter<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
    builder.from_reader(text.as_bytes()).into_records()
}

fn is_header(record: &csv::StringRecord) -> bool {
    [Column::Name, Column::Price]
        .iter()
        .all(|it| record.iter().any(|title| Column::of(title) == *it))
}

pub(crate) fn parse(text: &str) -> Result<Vec<Row>> {
    let (header, rest) = (b"\t;,".iter())
        .find_map(|&delimiter| {
            let mut records = records(text, delimiter);
            Some((records.by_ref().take(HEADER_LINES).flatten().find(is_header)?, records))
        })
        .context("it has no header with the columns name and price, separated by commas, semicolons or tabs")?;
    let columns: Vec<_> = header.iter().map(Column::of).collect();
    ensure!(columns.len() <= 1000, "it has more than 1000 columns");
    let resources = columns.iter().filter(|it| matches!(it, Column::Resource(_))).count();
    let labels = columns.iter().filter(|it| matches!(it, Column::Label(_))).count();
    ensure!(
        resources.max(labels) <= MAX_RESOURCES,
        "it has more than {MAX_RESOURCES} columns of resources or of labels"
    );
    for (at, (column, title)) in columns.iter().zip(&header).enumerate() {
        match column {
            Column::Other if title.is_empty() => {}
            Column::Other => warn(&format!(
                "the column {title:?} is skipped; a label's column is called label:KEY"
            )),
            _ => ensure!(!columns[..at].contains(column), "the column {title:?} is given twice"),
        }
    }
    let mut rows = Vec::new();
    for record in rest {
        let record = record?;
        if record.iter().all(str::is_empty) || record == header {
            continue;
        }
        let line = record.position().map_or(0, csv::Position::line);
        ensure!(rows.len() < MAX_ROWS, "it has more than {MAX_ROWS} rows");
        ensure!(
            rows.len() * (resources + labels) < MAX_TYPE_VALUES,
            "it has more than {MAX_TYPE_VALUES} cells of resources and labels"
        );
        rows.push(Row { line, ..row(&columns, &record).with_context(|| format!("line {line}"))? });
    }
    ensure!(!rows.is_empty(), "it has no row below its header");
    Ok(rows)
}

fn row(columns: &[Column], record: &csv::StringRecord) -> Result<Row> {
    ensure!(
        record.iter().skip(columns.len()).all(str::is_empty),
        "it has more cells than the header; put a value that holds the separator in quotes"
    );
    let (mut row, mut price) = (Row { capacity_type: "on-demand".into(), ..Row::default() }, None);
    for (column, cell) in columns.iter().zip(record).filter(|(_, cell)| !cell.is_empty()) {
        let wrong = |what: &str, fix: &str| anyhow!("{what} is {:?}; {fix}", one_line(cell, 100));
        match column {
            Column::Name => row.name = cell.into(),
            Column::Zone => row.zone = Some(cell.into()),
            Column::CapacityType => {
                row.capacity_type = cell.to_lowercase().replace([' ', '_'], "-")
            }
            Column::Reservation => row.reservation_id = Some(cell.into()),
            Column::Remaining => {
                let count = cell.parse().map_err(|_| wrong("remaining", "write a whole number"));
                row.remaining = Some(count?);
            }
            Column::Label(key) => row.labels.set(key, cell),
            Column::Price => {
                let number = with_point(
                    cell.trim_matches(|c: char| c.is_whitespace() || "$€£¥".contains(c)),
                );
                let number = number.and_then(|it| it.parse().ok());
                price = Some(number.ok_or_else(|| wrong("the price", "write it like 1234.5"))?);
            }
            Column::Resource(name) => {
                let amount =
                    with_point(&cell.replace(' ', "")).and_then(|it| it.parse::<Quantity>().ok());
                let amount = amount
                    .ok_or_else(|| wrong(name, "write a quantity such as 1.5, 500m or 16Gi"))?;
                let is_bytes = ["memory", "ephemeral-storage"].contains(&name.as_str());
                let is_small = !amount.is_zero() && amount < Quantity::whole(16 << 20);
                if is_bytes
                    && is_small
                    && !cell.ends_with(char::is_uppercase)
                    && !cell.ends_with('i')
                {
                    return Err(wrong(name, "that is bytes, so add a unit, as in 16Gi"));
                }
                row.allocatable.set(name, amount);
            }
            Column::Other => {}
        }
    }
    match price {
        _ if row.name.is_empty() => bail!("it has no name"),
        None => bail!("{} has no price", one_line(&row.name, 100)),
        Some(price) => Ok(Row { price, ..row }),
    }
}

/// `number` with a decimal point in place of a decimal comma. `None` for one like 1,234, where the
/// comma may separate thousands.
fn with_point(number: &str) -> Option<String> {
    let Some((whole, rest)) = number.split_once(',') else { return Some(number.into()) };
    let decimals = rest.chars().take_while(char::is_ascii_digit).count();
    (decimals != 3 || whole == "0").then(|| format!("{whole}.{rest}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_reads_the_same_however_it_was_saved() {
        let read = |text| {
            parse(text)
                .map(|rows| rows.into_iter().map(|it| Row { line: 0, ..it }).collect::<Vec<_>>())
        };
        let clean = read("name,price,cpu,memory,label:a/b\nsmall,0.125,1.5,4Gi,x\n").unwrap();
        assert_eq!((clean[0].price, clean[0].allocatable.amount("cpu").millis()), (0.125, 1500));
        for text in [
            "Prices;;\r\n\r\nName;Price;CPU;Memory;label:a/b\r\n;;\r\nsmall;0,125 €;1,5;4 Gi;x\r\n",
            "label:a/b\tmemory\tcpu\tprice\tname\tnotes\t\nx\t4Gi\t1500m\t$0.125\t small \tcheap\t\n",
            "\"name\",\"price\",cpu,memory,label:a/b,Capacity Type\nsmall,\"0,125\",1.5,4Gi,x,On Demand",
        ] {
            assert_eq!(read(text).unwrap(), clean, "{text}");
        }
        let tiny = read("name,price,memory\nnano,1,15Mi").unwrap();
        assert_eq!(tiny[0].allocatable.amount("memory"), Quantity::whole(15 << 20));
        for (text, part) in [
            ("type,cost\na,1", "no header with the columns name and price"),
            ("name,price\n", "no row"),
            ("name,price,Price\na,1,2", "\"Price\" is given twice"),
            ("name;price\na;1,234", "line 2: the price is \"1,234\""),
            ("name,price\na,0,5", "line 2: it has more cells"),
            ("name,price\na,1\nb,", "line 3: b has no price"),
            ("name,price,memory\na,1,16", "add a unit"),
        ] {
            let error = format!("{:#}", read(text).unwrap_err());
            assert!(error.contains(part), "{error}");
        }
    }
}
