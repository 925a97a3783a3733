//! Says what each column of a table of instance types holds.

use std::str::FromStr;

#[derive(Clone, PartialEq)]
pub(crate) enum Column {
    Name,
    Price,
    SpotPrice,
    Zone,
    CapacityType,
    Reservation,
    Remaining,
    Resource(String),
    Label(String),
    Other,
}

/// One `--column`.
#[derive(Clone)]
pub(crate) struct Mapping {
    column: Column,
    title: String,
}

/// A title without the case and the spacing that exports and people vary.
fn plain(title: &str) -> String {
    title.to_lowercase().replace(|c: char| c.is_whitespace() || "_-".contains(c), "")
}

impl FromStr for Mapping {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('=').filter(|(_, title)| !plain(title).is_empty());
        let (name, title) = parts.ok_or("write it like name='API Name'")?;
        match Column::called(name.trim()) {
            Column::Other => Err(
                "the columns are name, price, spotPrice, zone, capacityType, reservationID, remaining, cpu, memory, pods, ephemeral-storage, a resource such as nvidia.com/gpu, and label:KEY",
            ),
            column => Ok(Self { column, title: title.trim().into() }),
        }
    }
}

impl Mapping {
    /// Its title, if `titles` lack that.
    pub(crate) fn missing_from<'a>(
        &self,
        mut titles: impl Iterator<Item = &'a str>,
    ) -> Option<&str> {
        (!titles.any(|it| plain(it) == plain(&self.title))).then_some(&self.title)
    }
}

impl Column {
    /// A column that `mappings` take from another title is not taken from its usual one too.
    pub(crate) fn of(title: &str, mappings: &[Mapping]) -> Self {
        let usual = Self::called(title);
        match mappings.iter().find(|it| plain(&it.title) == plain(title)) {
            Some(mapping) => mapping.column.clone(),
            None if mappings.iter().any(|it| it.column == usual) => Self::Other,
            None => usual,
        }
    }

    fn called(title: &str) -> Self {
        match (&*plain(title), title.split_once(':')) {
            ("name", _) => Self::Name,
            ("price", _) => Self::Price,
            ("spotprice", _) => Self::SpotPrice,
            ("zone", _) => Self::Zone,
            ("capacitytype", _) => Self::CapacityType,
            ("reservationid", _) => Self::Reservation,
            ("remaining", _) => Self::Remaining,
            (name @ ("cpu" | "memory" | "pods"), _) => Self::Resource(name.into()),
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
