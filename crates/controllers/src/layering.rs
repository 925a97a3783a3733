//! Tests which modules import which. The compiler cannot, because they share a crate.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// From the bottom up. A module may import its own layer and those below it, but no controller
/// may import another.
const LAYERS: [&[&str]; 4] = [
    &["runtime", "rules", "store", "supply"],
    &["simulation"],
    &["reconcilers"],
    &["inspect", "cli", "operator"],
];

/// The lines of `source`, the file at `path` under `src`, that break the layering.
fn violations<'a>(path: &str, source: &'a str) -> Vec<&'a str> {
    let module = path.trim_end_matches(".rs").trim_end_matches("/mod");
    let module: Vec<_> = module.split('/').collect();
    let Some(layer) = LAYERS[..3].iter().position(|it| it.contains(&module[0])) else {
        return Vec::new();
    };
    let own = module.get(1).filter(|_| module[0] == "reconcilers");
    let mut forbidden: Vec<_> =
        LAYERS[layer + 1..].concat().iter().map(|name| format!("{name}::")).collect();
    // `Controller::definition` reaches every controller.
    forbidden.extend(["reconcilers".into(), ".definition()".into()]);
    let mut depth = module.len() - 1;
    let is_wrong = |line: &&str| {
        depth += usize::from(line.ends_with("mod tests {"));
        let mut code = line.split("//").next().unwrap_or_default().to_owned();
        if let Some(own) = own {
            code = code.replace(&format!("reconcilers::{own}"), "");
        }
        // Strings are dropped, and so are longer names that end in a forbidden one.
        let code: String = code.split('"').step_by(2).collect();
        let names = |name: &String| {
            let is_whole = |at| !code[..at].ends_with(|c: char| c.is_alphanumeric() || c == '_');
            code.match_indices(name).any(|(at, _)| name.starts_with('.') || is_whole(at))
        };
        forbidden.iter().any(names) || own.is_some() && code.contains(&"super::".repeat(depth))
    };
    source.lines().filter(is_wrong).collect()
}

fn files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

#[test]
fn no_module_imports_a_higher_layer_or_another_controller() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    assert!(
        LAYERS[..3]
            .concat()
            .iter()
            .all(|name| root.join(name).is_dir() || root.join(format!("{name}.rs")).is_file())
    );
    for file in files(root.clone()) {
        let path = file.strip_prefix(&root).unwrap().to_str().unwrap();
        assert_eq!(violations(path, &fs::read_to_string(&file).unwrap()), [""; 0], "{path}");
    }
}

#[test]
fn each_way_to_break_the_layering_is_found() {
    for (path, source, is_wrong) in [
        ("reconcilers/gc/mod.rs", "use crate::reconcilers::launch::DEF;", true),
        ("reconcilers/gc/mod.rs", "use crate::{reconcilers::{gc, launch}};", true),
        ("reconcilers/gc/mod.rs", "use crate::reconcilers::gc::sweep;", false),
        ("reconcilers/gc/mod.rs", "use super::launch;", true),
        ("reconcilers/kwok.rs", "use super::launch;", true),
        ("reconcilers/kwok.rs", "mod tests {\n    use super::*;", false),
        ("reconcilers/gc/sweep.rs", "use super::Collector;", false),
        ("reconcilers/gc/sweep.rs", "super::super::launch::run()", true),
        ("reconcilers/gc/sweep.rs", "Controller::Launch.definition()", true),
        ("reconcilers/gc/sweep.rs", "use crate::{rules::drain, simulation::Solution};", false),
        ("rules/drain.rs", "use crate::simulation::Solution;", true),
        ("rules/drain.rs", "Operator::new(\"reconcilers\") // reconcilers", false),
        ("runtime/api.rs", "use crate::reconcilers as all;", true),
        ("simulation/mod.rs", "    inspect::Status,", true),
        ("inspect/claim.rs", "use crate::reconcilers::launch;", false),
    ] {
        assert_eq!(!violations(path, source).is_empty(), is_wrong, "{path}: {source}");
    }
}
