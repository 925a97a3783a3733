//! Reads the prices and amounts in a table's cells, with the units that price lists write.

use lifecycle_core::Quantity;

pub(crate) const CURRENCIES: [char; 4] = ['$', '€', '£', '¥'];
/// What may stand around a price per hour. Of two that overlap, the longer comes first.
const PRICE_WORDS: [&str; 10] =
    ["hourly", "perhour", "/hour", "/hr", "/h", "usd", "us", "eur", "gbp", "jpy"];

/// `None` for a cell without a number, such as `unavailable`. An error says how to write it.
pub(crate) fn price(cell: &str) -> Result<Option<f64>, &'static str> {
    if !cell.contains(char::is_numeric) {
        return Ok(None);
    }
    let mut text = cell.to_lowercase().replace(char::is_whitespace, "").replace(CURRENCIES, "");
    PRICE_WORDS.iter().for_each(|word| text = text.replace(word, ""));
    let number = with_point(&text).and_then(|it| it.parse().ok());
    number.map(Some).ok_or("write a price per hour, like 1234.5")
}

/// An amount of the resource `name`. An error says how to write it.
pub(crate) fn amount(name: &str, cell: &str) -> Result<Quantity, &'static str> {
    let text = cell.replace(char::is_whitespace, "");
    let is_bytes = ["memory", "ephemeral-storage"].contains(&name);
    let lower = text.to_ascii_lowercase();
    // A burstable type's cell goes on, as in `2 vCPUs for a 4h 48m burst`.
    let counted = ["vcpu", "cpu", "core", "gpu"].iter().find_map(|word| lower.find(word));
    let text = match counted {
        Some(end) if !is_bytes => &text[..end],
        _ => text.strip_suffix('B').filter(|_| is_bytes).unwrap_or(&text),
    };
    let amount = with_point(text).and_then(|it| it.parse::<Quantity>().ok());
    let amount = amount.ok_or("write a quantity such as 1.5, 500m or 16Gi")?;
    let is_small = !amount.is_zero() && amount < Quantity::whole(16 << 20);
    let has_unit = text.ends_with(char::is_uppercase) || text.ends_with('i');
    if is_bytes && is_small && !has_unit {
        return Err("that is bytes, so add a unit, as in 16Gi");
    }
    Ok(amount)
}

/// `number` with a decimal point, and without separators of thousands. `None` for one like 1,234,
/// where the comma may be either.
fn with_point(number: &str) -> Option<String> {
    let Some((whole, rest)) = number.rsplit_once(',') else { return Some(number.into()) };
    let digits = rest.chars().take_while(char::is_ascii_digit).count();
    match rest.contains('.') {
        true => (digits == 3).then(|| number.replace(',', "")),
        false => (digits != 3 || whole == "0" || whole.len() > 3)
            .then(|| format!("{}.{rest}", whole.replace('.', ""))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_price_is_read_only_where_it_is_clearly_one_per_hour() {
        for (cell, expected) in [
            ("$0.0960 hourly", Ok(Some(0.096))),
            ("US$ 0.096/hr", Ok(Some(0.096))),
            ("0,096 € per hour", Ok(Some(0.096))),
            ("$1,234.50", Ok(Some(1234.5))),
            ("1.234,50 EUR", Ok(Some(1234.5))),
            ("1204,608", Ok(Some(1204.608))),
            ("9.6E-2", Ok(Some(0.096))),
            ("unavailable", Ok(None)),
            ("N/A", Ok(None)),
            ("$70.08 monthly", Err(())),
            ("1,234", Err(())),
            ("1,5.0", Err(())),
        ] {
            assert_eq!(price(cell).map_err(drop), expected, "{cell}");
        }
    }

    #[test]
    fn an_amount_may_have_its_unit() {
        for (name, cell, expected) in [
            ("memory", "8 GiB", Some("8Gi")),
            ("memory", "0.5 GiB", Some("512Mi")),
            ("memory", "8 GB", Some("8G")),
            ("memory", "15Mi", Some("15Mi")),
            ("cpu", "2 vCPUs", Some("2")),
            ("cpu", "2 vCPUs for a 4h 48m burst", Some("2")),
            ("cpu", "1930m", Some("1930m")),
            ("nvidia.com/gpu", "4 GPUs", Some("4")),
            ("memory", "8", None),
            ("memory", "8 B", None),
            ("memory", "1,952 GiB", None),
            ("cpu", "8 GiB", None),
            ("cpu", "vCPUs", None),
        ] {
            assert_eq!(amount(name, cell).ok(), expected.map(|it| it.parse().unwrap()), "{cell}");
        }
    }
}
