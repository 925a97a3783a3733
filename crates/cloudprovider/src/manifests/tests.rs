use serde_json::{Value, json};

use super::*;

fn names(text: &[u8]) -> Vec<String> {
    parse(text).unwrap().iter().map(|it| format!("{}/{}", it.kind(), it.name())).collect()
}

#[test]
fn lists_arrays_and_objects_mix() {
    let stream = "\
        items: [{metadata: {name: a}}]\nkind: NodeList\n---\n\
        # nothing\n---\n\
        {kind: List, items: null}\n---\n\
        [{kind: Pod, metadata: {name: b}}, {kind: List, items: [{kind: Node, metadata: {name: 7}}]}]\n---\n\
        kind: Service\nmetadata:\n  name: c\n  labels:\n";
    let expected = ["Node/a", "Pod/b", "Node/7", "Service/c"];
    assert_eq!(names(stream.as_bytes()), expected);
    let windows = format!("\u{feff}{}", stream.replace('\n', "\r\n"));
    assert_eq!(names(windows.as_bytes()), expected);
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(names(&utf16), expected);
}

#[test]
fn json_objects_may_follow_one_another() {
    let [a, b] = ["a", "b"].map(|name| json!({"kind": "Node", "metadata": {"name": name}}));
    let list = json!({"kind": "List", "items": [b]});
    for stream in [
        format!("{a}{b}"),
        format!("{a}\n{b}\n"),
        format!("\u{feff}{a:#}\r\n\r\n{list:#}\r\n"),
        format!("{a}\n---\n{b}"),
    ] {
        assert_eq!(names(stream.as_bytes()), ["Node/a", "Node/b"], "{stream}");
    }
    let error = parse(format!("{a}\n{b}\n{{\"kind\": ").as_bytes()).unwrap_err().to_string();
    assert!(error.contains("line 3"), "{error}");
}

#[test]
fn text_stays_as_it_was_written() {
    let text = "\
        metadata: {labels: {a: 1.30, b: no, c: , d: 007}, managedFields: [1]}\n\
        spec: {taints: [{key: k, value: true}], replicas: 2}\n\
        status: {conditions: [{status: True}]}";
    let expected = json!({
        "metadata": {"labels": {"a": "1.30", "b": "no", "c": "", "d": "007"}},
        "spec": {"taints": [{"key": "k", "value": "true"}], "replicas": 2},
        "status": {"conditions": [{"status": "True"}]},
    });
    assert_eq!(parse(text.as_bytes()).unwrap()[0].decode::<Value>().unwrap(), expected);
}

#[test]
fn other_kinds_may_use_the_names_of_text_fields_for_anything() {
    let text = "\
        apiVersion: example.com/v1\nkind: Other\nmetadata: {name: 1.30, labels: }\n\
        spec: {labels: [a], matchLabels: {properties: {type: object}}}";
    let found: Value = parse(text.as_bytes()).unwrap()[0].decode().unwrap();
    assert_eq!(found["metadata"], json!({"name": "1.30"}));
    assert_eq!(found["spec"]["labels"], json!(["a"]));
}

#[test]
fn what_is_not_objects_is_refused_with_its_place() {
    for text in ["a: 1\n b: [", "kind: Node\nkind: Node", "{\"a\": "] {
        let error = parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains("line "), "{text:?}: {error}");
    }
    assert!(parse(b"{}\n---\nNAME STATUS").unwrap_err().to_string().contains("document 2"));
    assert!(parse("[".repeat(100_000).as_bytes()).is_err());
    assert!(parse(b"kind: \xff\xfe\x00").is_err());
}

#[test]
fn an_alias_bomb_is_refused() {
    let mut wide = String::from("a0: &a0 [x, x, x, x, x, x, x, x, x]\n");
    for level in 1..12 {
        wide += &format!("a{level}: &a{level} [{}]\n", format!("*a{}, ", level - 1).repeat(9));
    }
    let long = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 17), "*a, ".repeat(40_000));
    // Each of these documents alone is harmless.
    let many = (wide.lines().take(4).collect::<Vec<_>>().join("\n") + "\n---\n").repeat(100);
    for bomb in [wide, long, many] {
        assert!(matches!(parse(bomb.as_bytes()), Err(ManifestError::Syntax(_))));
    }
}

#[test]
fn a_file_above_the_limit_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(SIZE_LIMIT as u64 + 1).unwrap();
    assert!(read(file.path()).unwrap_err().to_string().contains("256 MiB"));
}
