//! Writes the forms that EC2 and IAM take.

use form_urlencoded::Serializer;
use serde_json::{Value, json};

/// One entry of a listing's `Filter`. EC2 reads `*` and `?` in a value as wildcards.
pub(crate) fn filter<T: AsRef<str>>(name: &str, values: impl IntoIterator<Item = T>) -> Value {
    let values: Vec<_> = values.into_iter().map(|it| Value::from(it.as_ref())).collect();
    json!({ "Name": name, "Value": values })
}

/// Tags as EC2 and IAM take them.
pub(crate) fn tag_list<K: AsRef<str>, V: AsRef<str>>(
    tags: impl IntoIterator<Item = (K, V)>,
) -> Value {
    let tag = |(key, value): (K, V)| json!({ "Key": key.as_ref(), "Value": value.as_ref() });
    tags.into_iter().map(tag).collect()
}

/// `{"A": [{"B": 1}]}` becomes `A.1.B=1`, with `before_index` before each index. Nulls are left out.
pub(super) fn encode(action: &str, version: &str, before_index: &str, input: &Value) -> String {
    let mut form = Serializer::new(String::new());
    form.append_pair("Action", action).append_pair("Version", version);
    for (name, value) in input.as_object().into_iter().flatten() {
        append(&mut form, name, value, before_index);
    }
    form.finish()
}

fn append(form: &mut Serializer<'_, String>, name: &str, value: &Value, before_index: &str) {
    match value {
        Value::Null => {}
        Value::String(text) => _ = form.append_pair(name, text),
        Value::Bool(_) | Value::Number(_) => _ = form.append_pair(name, &value.to_string()),
        Value::Array(items) => {
            for (item, index) in items.iter().filter(|it| !it.is_null()).zip(1..) {
                append(form, &format!("{name}.{before_index}{index}"), item, before_index);
            }
        }
        Value::Object(fields) => {
            for (field, value) in fields {
                append(form, &format!("{name}.{field}"), value, before_index);
            }
        }
    }
}

#[test]
fn lists_are_numbered_from_one_and_text_stays_text() {
    let input = json!({ "A": [null, { "B": true, "C": null }], "T": tag_list([("k", "a&b=c d")]) });
    assert_eq!(
        encode("Do", "1", "member.", &input),
        "Action=Do&Version=1&A.member.1.B=true&T.member.1.Key=k&T.member.1.Value=a%26b%3Dc+d"
    );
}
