//! Checks a request's parameters against `requests.txt`, and nests them.

use std::{
    collections::{BTreeMap, HashMap},
    iter::Peekable,
    sync::LazyLock,
};

use serde_json::{Map, Value};

use super::{
    Tags,
    refusal::{Answer, Refusal},
};

/// Parameters as the query protocols send them, such as `Filter.1.Name`.
pub(super) type Form = BTreeMap<String, String>;

struct Member {
    name: &'static str,
    is_required: bool,
    is_list: bool,
    /// What follows the name, such as `:b`.
    kind: &'static str,
    members: Vec<Member>,
}

static REQUESTS: LazyLock<HashMap<&str, Vec<Member>>> = LazyLock::new(|| {
    let lines = include_str!("requests.txt").lines().filter(|line| !line.starts_with('#'));
    let mut words = lines.flat_map(str::split_whitespace).peekable();
    std::iter::from_fn(|| Some((words.next()?, parse_members(&mut words)))).collect()
});

fn parse_members(words: &mut Peekable<impl Iterator<Item = &'static str>>) -> Vec<Member> {
    let mut members = Vec::new();
    if words.next_if_eq(&"{").is_some() {
        while let Some(word) = words.next().filter(|word| *word != "}") {
            let (head, kind) = word.split_at(word.find([':', '=']).unwrap_or(word.len()));
            members.push(Member {
                name: head.trim_end_matches(['!', '[', ']']),
                is_required: head.contains('!'),
                is_list: head.ends_with("[]"),
                kind,
                members: parse_members(words),
            });
        }
    }
    members
}

/// The input of `action`, or `None` if the simulation does not have it.
pub(super) fn decode(service: &str, action: &str, mut form: Form) -> Option<Answer> {
    let members = REQUESTS.get(format!("{service}:{action}").as_str())?;
    let input = structure(members, "", &mut form);
    Some(input.and_then(|input| form.keys().next().map_or(Ok(input), |key| Err(unknown(key)))))
}

fn unknown(key: &str) -> Refusal {
    Refusal::mistake("UnknownParameter", format!("The parameter {key} is not recognized"))
}

fn structure(members: &[Member], prefix: &str, form: &mut Form) -> Answer {
    let mut object = Map::new();
    for member in members {
        let (name, key) =
            (member.name.trim_end_matches(".member"), format!("{prefix}{}", member.name));
        let value = if member.is_list {
            // Some SDKs send an empty list as a name without a value.
            let bare = format!("{prefix}{name}");
            if form.get(&bare).is_some_and(String::is_empty) {
                form.remove(&bare);
            }
            let items =
                (1..).map_while(|i| single(member, &format!("{key}.{i}"), form).transpose());
            let items = items.collect::<Answer<Vec<_>>>()?;
            (!items.is_empty()).then(|| items.into())
        } else {
            single(member, &key, form)?
        };
        match value {
            Some(value) => drop(object.insert(name.into(), value)),
            None if member.is_required => {
                let message = format!("The request must contain the parameter {key}");
                return Err(Refusal::mistake("MissingParameter", message));
            }
            None => {}
        }
    }
    Ok(object.into())
}

fn single(member: &Member, key: &str, form: &mut Form) -> Answer<Option<Value>> {
    if !member.members.is_empty() {
        let prefix = format!("{key}.");
        let is_given =
            form.range(prefix.clone()..).next().is_some_and(|it| it.0.starts_with(&prefix));
        return is_given.then(|| structure(&member.members, &prefix, form)).transpose();
    }
    let Some(text) = form.remove(key) else { return Ok(None) };
    let value = match member.kind.split_at_checked(1) {
        None => Some(text.as_str().into()),
        Some(("=", values)) => values.split('|').find(|it| *it == text).map(Value::from),
        Some((_, "b")) => text.parse::<bool>().ok().map(Value::from),
        Some((_, "d")) => text.parse::<f64>().ok().map(Value::from),
        Some((_, range)) => {
            let bounds =
                range.split_once("..").and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
            let (least, most) = bounds.unwrap_or((0, i32::MAX));
            text.parse().ok().filter(|it| (least..=most).contains(it)).map(Value::from)
        }
    };
    let invalid = || Refusal::invalid(format!("Value ({text}) for parameter {key} is invalid"));
    value.map(Some).ok_or_else(invalid)
}

/// Adds a JSON request to `form`, as a query protocol would have sent it.
pub(super) fn flatten(key: &str, value: &Value, form: &mut Form) {
    let dot = if key.is_empty() { "" } else { "." };
    match value {
        Value::Null => {}
        Value::Object(members) => {
            members.iter().for_each(|(name, it)| flatten(&format!("{key}{dot}{name}"), it, form));
        }
        Value::Array(items) => {
            items.iter().zip(1..).for_each(|(it, i)| flatten(&format!("{key}.{i}"), it, form));
        }
        scalar => drop(form.insert(key.into(), plain(scalar))),
    }
}

/// A scalar without JSON's quotes.
pub(super) fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// Reads members that may be absent.
pub(super) trait Input {
    fn text(&self) -> &str;
    fn items(&self) -> &[Value];

    fn texts(&self) -> Vec<&str> {
        self.items().iter().map(Input::text).collect()
    }

    /// A list of keys and values.
    fn tags(&self) -> Answer<Tags> {
        let mut tags = Tags::new();
        for tag in self.items() {
            let (key, value) = (tag["Key"].text(), tag["Value"].text());
            let fits = (1..=128).contains(&key.chars().count()) && value.chars().count() <= 256;
            let is_new = tags.insert(key.into(), value.into()).is_none();
            if !fits || !is_new || key.starts_with("aws:") || tags.len() > 50 {
                let message =
                    format!("The tag {key:?} is too long, repeated, reserved or the 51st");
                return Err(Refusal::invalid(message));
            }
        }
        Ok(tags)
    }

    /// What a list of tag specifications gives one type of resource.
    fn tags_of(&self, resource: &str) -> Answer<Tags> {
        let mut found = self.items().iter().filter(|it| it["ResourceType"] == resource);
        match (found.next(), found.next()) {
            (first, None) => first.map_or(Ok(Tags::new()), |it| it["Tag"].tags()),
            _ => Err(Refusal::invalid(format!("{resource} has two tag specifications"))),
        }
    }
}

impl Input for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }
}
