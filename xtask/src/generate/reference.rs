//! The reference manual: flags, commands, metrics and permissions.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    fmt::Write,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use clap::Arg;
use cloudprovider::Reach;
use controllers::{
    Controller,
    cli::{BUILT_IN, Program},
    declared::{METRICS, Metric, Subject, permissions},
};

const INTRODUCTION: &str = "\
# Reference

[Flags](#flags) · [Commands](#commands) · [Metrics](#metrics) · [Permissions](#permissions)

## Flags

`joiner run` takes all of these. A binary `joiner-<controller>` takes those that name its
controller. Each flag is also an environment variable, in upper case with `_`: `--gc-interval` is
`GC_INTERVAL`. The flag wins. Durations are written like `90s` or `1h30m`.
";

const ABOUT_METRICS: &str = "
## Metrics

Names that do not start with `joiner_` are Karpenter's. Those that speak of machines, provisioners
or deprovisioning belong to v1alpha5. Apart from the first group, only a leader exports them.

A gauge's series go when their object goes. Counters and histograms appear with their first event,
stay until the process ends, and name nothing smaller than a pool. The conditions of NodeClaims and
Nodes have a `name` only with `--metrics-per-node`.
";

const ABOUT_PERMISSIONS: &str = "
## Permissions

The chart grants these. A process that runs several controllers needs all of theirs. Only the admission
plugin `OwnerReferencesPermissionEnforcement` asks for the rights on `finalizers`. With that plugin,
registration also needs `delete` on Nodes, which the chart's value `ownerReferencesEnforced` grants.

The Cluster's namespace is in Cluster API's management cluster. There, `CLUSTER` stands for the Cluster's
name, and `KIND` and `GROUP` for each kind of infrastructure machine and bootstrap config.
";

pub(super) fn page() -> Result<String> {
    let mut page = INTRODUCTION.to_owned();
    flags(&mut page)?;
    page.push_str("\n## Commands\n\nThe tables above explain the flags that a command shares with `joiner run`.\n");
    crate::cargo::build_all()?;
    commands(&mut page, "joiner", &[])?;
    commands(&mut page, "joiner-sandbox", &[])?;
    page.push_str(ABOUT_METRICS);
    metrics(&mut page)?;
    page.push_str(ABOUT_PERMISSIONS);
    Controller::ALL.iter().try_for_each(|controller| grants(&mut page, *controller))?;
    Ok(page)
}

fn table(page: &mut String, title: &str, columns: &[&str]) -> Result<()> {
    let rule = " --- |".repeat(columns.len());
    Ok(writeln!(page, "\n### {title}\n\n| {} |\n|{rule}", columns.join(" | "))?)
}

fn flags(page: &mut String) -> Result<()> {
    let all = Program::all("run").command();
    let mut sections = BTreeMap::<_, Vec<&Arg>>::new();
    for arg in all.get_arguments() {
        // What has no heading comes first.
        sections.entry(arg.get_help_heading().map(str::to_lowercase)).or_default().push(arg);
    }
    let binaries: Vec<_> =
        Controller::ALL.iter().map(|it| (it.name(), Program::single(*it).command())).collect();
    let with_provider = Controller::ALL.iter().filter(|it| it.needs_provider());
    let with_provider: Vec<_> = with_provider.map(|it| it.name()).collect();
    let (last, others) = with_provider.split_last().context("no controller needs a provider")?;
    writeln!(page, "\nThe controllers with a provider are {} and {last}.", others.join(", "))?;
    for args in sections.values() {
        let title = args.first().and_then(|arg| arg.get_help_heading()).unwrap_or("General");
        table(page, title, &["Flag", "Default", "Controllers", "Meaning"])?;
        for arg in args {
            let takers = binaries.iter().filter(|(_, it)| it.get_arguments().any(|it| it == *arg));
            let takers = match takers.map(|(name, _)| *name).collect::<Vec<_>>() {
                names if names.len() == binaries.len() => "all".into(),
                names if names == with_provider => "those with a provider".into(),
                names if names.is_empty() => "`joiner run` only".into(),
                names => names.join(", "),
            };
            let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
            let (help, stated) = help.split_once(" [default: ").unwrap_or((&help, ""));
            let default = match arg.get_default_values() {
                [value, ..] => format!("`{}`", value.to_string_lossy()),
                [] => stated.trim_end_matches(']').replace('~', "\\~"),
            };
            writeln!(page, "| `{}` | {default} | {takers} | {help} |", usage(arg))?;
        }
    }
    Ok(())
}

fn usage(arg: &Arg) -> String {
    let (name, choices) = (arg.get_long().unwrap_or_default(), arg.get_possible_values());
    let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
    match arg.get_value_names() {
        _ if arg.is_require_equals_set() => format!("--{name}"),
        Some([value, ..]) if choices.is_empty() => format!("--{name} {value}"),
        _ => format!("--{name} {}", choices.join("\\|")),
    }
}

/// The help of each command under `path`. It is asked of the binary, which alone knows it.
fn commands(page: &mut String, binary: &str, path: &[&str]) -> Result<()> {
    let mut program = Command::new(env::current_exe()?.with_file_name(binary));
    let output = program.args(path).arg("-h").env_clear().output()?;
    let line = [&[binary], path].concat().join(" ");
    ensure!(output.status.success(), "`{line} -h` failed");
    let help = String::from_utf8(output.stdout)?;
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    if names.is_empty() {
        let help = help.lines().map(str::trim_end).collect::<Vec<_>>().join("\n");
        let (own, shared) = without_shared_flags(&help);
        writeln!(page, "\n### {line}\n\n```text\n{own}\n```")?;
        if !shared.is_empty() {
            writeln!(page, "\nIt also takes {}.", listed_flags(&shared))?;
        }
    }
    let mut below = names.into_iter().filter(|name| !["run", "help"].contains(name));
    below.try_for_each(|name| commands(page, binary, &[path, &[name]].concat()))
}

/// Splits off the sections of `help` that the tables of flags explain, and names their flags.
fn without_shared_flags(help: &str) -> (String, Vec<&str>) {
    let run = Program::all("run").command();
    let headings = BTreeSet::from_iter(run.get_arguments().filter_map(Arg::get_help_heading));
    let (shared, own): (Vec<_>, Vec<_>) = (help.split("\n\n"))
        .partition(|it| it.split_once(":\n").is_some_and(|(title, _)| headings.contains(title)));
    let lines = shared.into_iter().flat_map(str::lines);
    let first_words = lines.filter_map(|line| line.trim_start().split([' ', '[']).next());
    (own.join("\n\n"), first_words.filter(|word| word.starts_with("--")).collect())
}

/// Names the flags, but those of the providers as one if all are there.
fn listed_flags(names: &[&str]) -> String {
    let of_providers = BUILT_IN.iter().flat_map(|it| it.flags());
    let of_providers: Vec<_> =
        of_providers.filter_map(|it| Some(format!("--{}", it.get_long()?))).collect();
    let has_all = of_providers.iter().all(|it| names.contains(&it.as_str()));
    let others = names.iter().filter(|it| !has_all || of_providers.iter().all(|flag| flag != *it));
    let others: Vec<_> = others.map(|it| format!("`{it}`")).collect();
    others.join(", ") + if has_all { " and each provider's flags" } else { "" }
}

fn metrics(page: &mut String) -> Result<()> {
    for (title, section) in METRICS {
        table(page, &format!("From {title}"), &["Name", "Type", "Labels", "Meaning"])?;
        for Metric { name, shape, labels, help } in *section {
            let shape = format!("{shape:?}").to_lowercase();
            writeln!(page, "| `{name}` | {shape} | {} | {help} |", labels.join(", "))?;
        }
    }
    Ok(())
}

fn grants(page: &mut String, controller: Controller) -> Result<()> {
    let mut providers = BUILT_IN.to_vec();
    providers.sort_by_key(|it| it.name);
    let needs = providers.iter().map(|it| permissions(controller, it).unwrap_or_default());
    let needs: Vec<_> = needs.collect();
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    let subjects = BTreeSet::from_iter(needs.iter().flat_map(BTreeMap::keys));
    for subject @ Subject { reach, group, resource, name } in subjects {
        let verbs: Vec<_> = (needs.iter())
            .map(|all| Vec::from_iter(all.get(subject).into_iter().flatten().copied()).join(", "))
            .collect();
        let dot = if group.is_empty() { "" } else { "." };
        let name = name.as_ref().map(|name| format!(" named `{name}`")).unwrap_or_default();
        let (resource, part) = resource.split_at(resource.find('/').unwrap_or(resource.len()));
        rows.entry((reach, verbs)).or_default().push(format!("{resource}{dot}{group}{part}{name}"));
    }
    let titles: Vec<_> = providers.iter().map(|it| format!("With {}", it.name)).collect();
    let columns = ["Where", "Resources"].into_iter().chain(titles.iter().map(String::as_str));
    table(page, &format!("joiner-{controller}"), &columns.collect::<Vec<_>>())?;
    for ((reach, verbs), resources) in rows {
        let place = match reach {
            Reach::Cluster => "cluster".into(),
            Reach::Home => "own namespace".into(),
            Reach::Namespace(name) => format!("`{name}`"),
            Reach::Management => "the Cluster's namespace".into(),
        };
        writeln!(page, "| {place} | {} | {} |", resources.join(", "), verbs.join(" | "))?;
    }
    Ok(())
}
