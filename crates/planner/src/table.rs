//! Reads a table of instance types, as a spreadsheet saves it.

use anyhow::{Context, Result, anyhow, bail, ensure};
use lifecycle_core::{
    Labels, Resources,
    text::{first_few, one_line},
};

use crate::{
    cells,
    columns::{Column, Mapping},
    limits::{MAX_RESOURCES, MAX_TYPE_VALUES},
};

const MAX_ROWS: usize = 200_000;
/// How far down the header may be, below a title.
const HEADER_LINES: usize = 20;
const DELIMITERS: [u8; 3] = *b"\t;,";

#[derive(Debug, Default)]
pub(crate) struct Table {
    pub(crate) rows: Vec<Row>,
    /// One line for the columns that were left out, and one for the rows.
    pub(crate) skipped: Vec<String>,
    /// The sign that its prices have.
    pub(crate) currency: Option<char>,
}

/// One offering of one instance type.
#[derive(Debug, Clone, Default, PartialEq)]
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

fn records(text: &str, delimiter: u8) -> csv::StringRecordsIntoIter<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
    builder.from_reader(text.as_bytes()).into_records()
}

fn quoted<'a>(titles: impl Iterator<Item = &'a str>, most: usize) -> String {
    let titles = titles.filter(|it| !it.is_empty()).map(|it| format!("{:?}", one_line(it, 60)));
    first_few(&titles.collect::<Vec<_>>(), most)
}

/// The header, and the records below it.
fn split<'a>(
    text: &'a str,
    mappings: &[Mapping],
) -> Result<(csv::StringRecord, csv::StringRecordsIntoIter<&'a [u8]>)> {
    let is_header = |record: &csv::StringRecord| {
        let has = |column| record.iter().any(|title| Column::of(title, mappings) == column);
        has(Column::Name) && has(Column::Price)
    };
    let found = DELIMITERS.iter().find_map(|&delimiter| {
        let mut records = records(text, delimiter);
        Some((records.by_ref().take(HEADER_LINES).flatten().find(is_header)?, records))
    });
    // Failing that, the header is probably the first of the lines that have the most cells.
    let header = found.as_ref().map(|it| it.0.clone()).or_else(|| {
        let lines =
            DELIMITERS.iter().flat_map(|&it| records(text, it).take(HEADER_LINES).flatten());
        lines.min_by_key(|line| std::cmp::Reverse(line.iter().filter(|it| !it.is_empty()).count()))
    });
    let header = header.context("it is empty")?;
    let columns = quoted(header.iter(), 100);
    if let Some(title) = mappings.iter().find_map(|it| it.missing_from(header.iter())) {
        bail!("it has no column {:?}; its columns are {columns}", one_line(title, 60));
    }
    found.with_context(|| {
        format!(
            "it has no header with the columns name and price, separated by commas, semicolons or tabs; \
             its columns are {columns}; say which is which, as in --column name='API Name' --column price='On Demand'"
        )
    })
}

pub(crate) fn parse(text: &str, mappings: &[Mapping]) -> Result<Table> {
    let (header, rest) = split(text, mappings)?;
    let columns: Vec<_> = header.iter().map(|title| Column::of(title, mappings)).collect();
    ensure!(columns.len() <= 1000, "it has more than 1000 columns");
    let resources = columns.iter().filter(|it| matches!(it, Column::Resource(_))).count();
    let labels = columns.iter().filter(|it| matches!(it, Column::Label(_))).count();
    ensure!(
        resources.max(labels) <= MAX_RESOURCES,
        "it has more than {MAX_RESOURCES} columns of resources or of labels"
    );
    let (mut table, mut unknown, mut unpriced) = (Table::default(), Vec::new(), Vec::new());
    for (at, (column, title)) in columns.iter().zip(&header).enumerate() {
        match column {
            Column::Other => unknown.extend(Some(title).filter(|it| !it.is_empty())),
            _ => ensure!(!columns[..at].contains(column), "the column {title:?} is given twice"),
        }
    }
    for record in rest {
        let record = record?;
        if record.iter().all(str::is_empty) || record == header {
            continue;
        }
        let (line, count) = (record.position().map_or(0, csv::Position::line), table.rows.len());
        ensure!(count + unpriced.len() < MAX_ROWS, "it has more than {MAX_ROWS} rows");
        ensure!(
            count * (resources + labels) < MAX_TYPE_VALUES,
            "it has more than {MAX_TYPE_VALUES} cells of resources and labels"
        );
        table.add(&columns, &record, line).with_context(|| format!("line {line}"))?;
        if table.rows.len() == count {
            let name =
                columns.iter().zip(&record).find(|it| *it.0 == Column::Name && !it.1.is_empty());
            unpriced.push(name.map_or(format!("line {line}"), |it| one_line(it.1, 100)));
        }
    }
    ensure!(!table.rows.is_empty(), "it has no row with a price below its header");
    if !unknown.is_empty() {
        table.skipped.push(format!(
            "skipped the columns {}; --column reads one, and a label's column is called label:KEY",
            quoted(unknown.into_iter(), 8)
        ));
    }
    if !unpriced.is_empty() {
        let (count, names) = (unpriced.len(), first_few(&unpriced, 3));
        table.skipped.push(format!("skipped the rows that have no price, {count} in all: {names}"));
    }
    Ok(table)
}

impl Table {
    /// Adds a row for each price in `record`.
    fn add(&mut self, columns: &[Column], record: &csv::StringRecord, line: u64) -> Result<()> {
        ensure!(
            record.iter().skip(columns.len()).all(str::is_empty),
            "it has more cells than the header; put a value that holds the separator in quotes"
        );
        let wrong = |what: &str, cell, fix| anyhow!("{what} is {:?}; {fix}", one_line(cell, 100));
        let filled = || columns.iter().zip(record).filter(|(_, cell)| !cell.is_empty());
        let mut prices = Vec::new();
        for (column, cell) in
            filled().filter(|it| matches!(it.0, Column::Price | Column::SpotPrice))
        {
            let price = cells::price(cell).map_err(|fix| wrong("the price", cell, fix))?;
            prices.extend(price.map(|it| (it, *column == Column::SpotPrice)));
            self.currency =
                self.currency.or(cell.chars().find(|it| cells::CURRENCIES.contains(it)));
        }
        if prices.is_empty() {
            return Ok(());
        }
        let mut row = Row { line, capacity_type: "on-demand".into(), ..Row::default() };
        for (column, cell) in filled() {
            match column {
                Column::Name => row.name = cell.into(),
                Column::Zone => row.zone = Some(cell.into()),
                Column::CapacityType => {
                    row.capacity_type = cell.to_lowercase().replace([' ', '_'], "-")
                }
                Column::Reservation => row.reservation_id = Some(cell.into()),
                Column::Remaining => {
                    let count =
                        cell.parse().map_err(|_| wrong("remaining", cell, "write a whole number"));
                    row.remaining = Some(count?);
                }
                Column::Label(key) => row.labels.set(key, cell),
                Column::Resource(name) => {
                    let amount = cells::amount(name, cell).map_err(|fix| wrong(name, cell, fix))?;
                    row.allocatable.set(name, amount);
                }
                Column::Price | Column::SpotPrice | Column::Other => {}
            }
        }
        ensure!(!row.name.is_empty(), "it has no name");
        self.rows.extend(prices.into_iter().map(|(price, is_spot)| Row {
            price,
            capacity_type: if is_spot { "spot".into() } else { row.capacity_type.clone() },
            ..row.clone()
        }));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use lifecycle_core::Quantity;

    use super::*;

    #[test]
    fn a_table_reads_the_same_however_it_was_saved() {
        let read = |text| {
            parse(text, &[]).map(|table| {
                table.rows.into_iter().map(|it| Row { line: 0, ..it }).collect::<Vec<_>>()
            })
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
            ("name,price\na,1\n,2", "line 3: it has no name"),
            ("Prices\ntype;cost\na;1", "its columns are \"type\", \"cost\"; say which"),
            ("name,price,memory\na,1,16", "add a unit"),
        ] {
            let error = format!("{:#}", read(text).unwrap_err());
            assert!(error.contains(part), "{error}");
        }
    }
}
