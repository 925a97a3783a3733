//! The IDs, filters and pages that all of EC2's listings share.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Account, Tags,
    refusal::{Answer, Refusal},
    shape::{Input, plain},
};

const MAX_FILTER_VALUES: usize = 200;
pub(super) static NO_TAGS: Tags = Tags::new();

/// One kind of listing.
pub(super) struct Search {
    /// The name of the list in the answer.
    pub(super) set: &'static str,
    /// The parameter that names items, the filter that does, and the code if a named one is missing.
    pub(super) ids: (&'static str, &'static str, &'static str),
    /// Each other filter, with the path of its field in an item.
    pub(super) filters: &'static [(&'static str, &'static str)],
    pub(super) has_tags: bool,
    /// The most items in a page, whatever the request says.
    pub(super) most: usize,
}

impl Search {
    /// `identify` gives an item's ID and tags, or `None` to hide it.
    pub(super) fn run<'a, T>(
        &self,
        account: &Account,
        input: &Value,
        items: &'a [T],
        identify: impl Fn(&'a T) -> Option<(&'a str, &'a Tags)>,
        render: impl Fn(&T) -> Value,
    ) -> Answer {
        let (parameter, id_filter, not_found) = self.ids;
        let (ids, filters) = (input[parameter].texts(), input["Filter"].items());
        self.check(filters)?;
        if !ids.is_empty() && !input["MaxResults"].is_null() {
            let message = format!("The parameter {parameter} cannot be used with MaxResults");
            return Err(Refusal::mistake("InvalidParameterCombination", message));
        }
        require_all(not_found, &ids, |id| items.iter().filter_map(&identify).any(|it| it.0 == id))?;

        let accepts = |filter: &Value, text: &str| {
            filter["Value"].items().iter().any(|it| matches(it.text(), text))
        };
        let select = |item: &'a T| {
            let (id, tags) = identify(item).filter(|it| ids.is_empty() || ids.contains(&it.0))?;
            let passes = |filter: &Value| match filter["Name"].text() {
                "tag-key" => tags.keys().any(|key| accepts(filter, key)),
                name if name == id_filter => accepts(filter, id),
                name => name
                    .strip_prefix("tag:")
                    .is_none_or(|key| tags.get(key).is_some_and(|it| accepts(filter, it))),
            };
            let mut value = filters.iter().all(passes).then(|| render(item))?;
            let has_field = |filter: &Value| {
                self.path(filter)
                    .is_none_or(|path| fields(&value, path).iter().any(|it| accepts(filter, it)))
            };
            filters.iter().all(has_field).then(|| value.take())
        };
        let most = if ids.is_empty() { self.most.min(account.page_size) } else { usize::MAX };
        let (found, next) =
            page(self.set, &input["NextToken"], &input["MaxResults"], most, items, select)?;
        Ok(json!({self.set: found, "nextToken": next}))
    }

    fn path(&self, filter: &Value) -> Option<&'static str> {
        self.filters.iter().find(|it| filter["Name"] == it.0).map(|it| it.1)
    }

    fn check(&self, filters: &[Value]) -> Answer<()> {
        for filter in filters {
            let name = filter["Name"].text();
            let is_tag = self.has_tags && (name == "tag-key" || name.starts_with("tag:"));
            if name.is_empty() || !is_tag && name != self.ids.1 && self.path(filter).is_none() {
                return Err(Refusal::invalid(format!("The filter '{name}' is invalid")));
            }
        }
        if filters.iter().map(|it| it["Value"].items().len()).sum::<usize>() > MAX_FILTER_VALUES {
            let message = format!("A call can have at most {MAX_FILTER_VALUES} filter values");
            return Err(Refusal::mistake("FilterLimitExceeded", message));
        }
        Ok(())
    }
}

/// One missing ID fails the whole request.
pub(super) fn require_all(
    code: &'static str,
    ids: &[&str],
    exists: impl Fn(&str) -> bool,
) -> Answer<()> {
    let missing: Vec<_> = ids.iter().copied().filter(|id| !exists(id)).collect();
    let message = match missing.as_slice() {
        [] => return Ok(()),
        [id] => format!("The ID '{id}' does not exist"),
        ids => format!("The IDs '{}' do not exist", ids.join(", ")),
    };
    Err(Refusal::new(400, code, message))
}

/// The selected items from `token` on, and the token of the next page. Like AWS's own, a token has
/// characters that a form must escape.
pub(super) fn page<'a, T>(
    kind: &str,
    token: &Value,
    wanted: &Value,
    most: usize,
    items: &'a [T],
    select: impl Fn(&'a T) -> Option<Value>,
) -> Answer<(Vec<Value>, Option<String>)> {
    let start = token
        .as_str()
        .map_or(Some(0), |it| it.strip_prefix(kind)?.strip_prefix("+/=")?.parse().ok());
    let start =
        start.ok_or_else(|| Refusal::mistake("InvalidNextToken", "The token is not valid"))?;
    let size = wanted.as_u64().map_or(most, |it| most.min(it as usize)).max(1);
    let mut found =
        items.iter().enumerate().skip(start).filter_map(|(i, it)| Some((i, select(it)?)));
    let page = found.by_ref().take(size).map(|it| it.1).collect();
    Ok((page, found.next().map(|(i, _)| format!("{kind}+/={i}"))))
}

/// The scalars at `path`, through any lists.
fn fields(value: &Value, path: &str) -> Vec<String> {
    match value {
        Value::Null => Vec::new(),
        Value::Array(items) => items.iter().flat_map(|it| fields(it, path)).collect(),
        scalar if path.is_empty() => vec![plain(scalar)],
        object => {
            let (name, rest) = path.split_once('/').unwrap_or((path, ""));
            fields(&object[name], rest)
        }
    }
}

/// `*` is any text, `?` is at most one character, and a backslash escapes either.
pub(super) fn matches(pattern: &str, text: &str) -> bool {
    let (mut pattern, mut rest) = (pattern.chars(), text.chars());
    match pattern.next() {
        None => text.is_empty(),
        Some('*') => {
            (0..=text.len()).filter_map(|i| text.get(i..)).any(|it| matches(pattern.as_str(), it))
        }
        Some('?') => {
            matches(pattern.as_str(), text)
                || rest.next().is_some() && matches(pattern.as_str(), rest.as_str())
        }
        Some(first) => {
            let literal = if first == '\\' { pattern.next() } else { Some(first) };
            literal == rest.next() && matches(pattern.as_str(), rest.as_str())
        }
    }
}

/// EC2 leaves an empty set of tags out.
pub(super) fn tag_set(tags: &Tags) -> Option<Vec<Value>> {
    (!tags.is_empty())
        .then(|| tags.iter().map(|(key, value)| json!({"key": key, "value": value})).collect())
}

pub(super) fn time(at: Timestamp) -> String {
    format!("{at:.3}")
}
