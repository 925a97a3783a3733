//! `joiner node replace`, `joiner node label` and `joiner node annotate`.

use anyhow::{Result, bail, ensure};
use controllers::cli::output;
use controllers::{NodeControl, Requester, cli::ConnectionArgs};
use kube::ResourceExt;
use lifecycle_api::{ApiVersion, keys};
use lifecycle_core::names;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Sets and removes labels
    Label(Args),
    /// Sets and removes annotations
    Annotate(Args),
    /// Launches a replacement within the pool's budgets, and then drains the Node
    Replace(ReplaceArgs),
}

#[derive(clap::Args)]
pub(crate) struct ReplaceArgs {
    /// The Node's name
    node: String,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The Node's name
    node: String,
    /// key=value sets a key, and key- removes it
    #[arg(required = true, value_name = "KEY=VALUE|KEY-")]
    changes: Vec<String>,
    /// Has no effect, since a key is always set; taken so that kubectl's command lines work
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    connection: ConnectionArgs,
}

/// Each key with its new value, or none to remove it.
fn parse(changes: &[String], is_label: bool) -> Result<Vec<(&str, Option<&str>)>> {
    let mut parsed = Vec::new();
    for change in changes {
        let (key, value) = match (change.split_once('='), change.strip_suffix('-')) {
            (Some((key, value)), _) => (key, Some(value)),
            (None, Some(key)) => (key, None),
            (None, None) => bail!("{change:?} is neither key=value nor key-"),
        };
        // Unlike a label's, an annotation's prefix may have capitals.
        ensure!(
            names::is_label_key(&if is_label { key.into() } else { key.to_lowercase() }),
            "{key:?} is not a valid key"
        );
        if let Some(value) = value.filter(|value| is_label && !names::is_label_value(value)) {
            bail!(
                "{value:?} is not a valid label value: up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
            );
        }
        let is_contradicted =
            |(other, earlier): &(&str, Option<&str>)| *other == key && *earlier != value;
        ensure!(
            !parsed.iter().any(is_contradicted),
            "{key:?} is given twice, with different changes"
        );
        parsed.push((key, value));
    }
    Ok(parsed)
}

async fn replace(ReplaceArgs { node, connection }: ReplaceArgs) -> Result<()> {
    let name = node.strip_prefix("node/").unwrap_or(&node);
    ensure!(names::is_object_name(name), "{node:?} is not a valid name for a Node");
    let control = NodeControl::new(connection.connect().await?);
    let before = control.get(name).await?;
    let is_managed = ApiVersion::ALL.iter().any(|version| {
        before.labels().contains_key(version.pool_label())
            && before.owner_references().iter().any(|it| it.kind == version.claim_kind())
    });
    ensure!(
        is_managed,
        "the Node {name} does not belong to a claim of a pool, so Joiner cannot replace it"
    );
    let mut after = before.clone();
    after.annotations_mut().insert(keys::REPLACE.into(), "true".into());
    control.update(&Requester::named("joiner node replace"), &before, &after).await?;
    output::text(&format!(
        "node/{name} will be replaced; `joiner explain {name}` shows how far that is\n"
    ))
}

pub(crate) async fn run(command: Command) -> Result<()> {
    let (args, is_label, verb, done) = match command {
        Command::Label(args) => (args, true, "label", "labeled"),
        Command::Annotate(args) => (args, false, "annotate", "annotated"),
        Command::Replace(args) => return replace(args).await,
    };
    let changes = parse(&args.changes, is_label)?;
    ensure!(names::is_object_name(&args.node), "{:?} is not a valid name for a Node", args.node);
    let control = NodeControl::new(args.connection.connect().await?);
    let before = control.get(&args.node).await?;
    let mut after = before.clone();
    let map = if is_label { after.labels_mut() } else { after.annotations_mut() };
    for (key, value) in changes {
        match value {
            Some(value) => map.insert(key.into(), value.into()),
            None => map.remove(key),
        };
    }
    let updated =
        control.update(&Requester::named(format!("joiner node {verb}")), &before, &after).await?;
    output::text(&format!(
        "node/{} {}\n",
        args.node,
        if updated == before { "unchanged" } else { done }
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_follow_kubectls_syntax() {
        for (words, is_label, expected) in [
            ("a=b c- d=", true, Ok(vec![("a", Some("b")), ("c", None), ("d", Some(""))])),
            ("Example.com/a=b=c-", false, Ok(vec![("Example.com/a", Some("b=c-"))])),
            ("a=b=c", true, Err("not a valid label value")),
            ("a", true, Err("neither key=value nor key-")),
            ("=b", false, Err("not a valid key")),
            ("a=b a-", true, Err("given twice")),
        ] {
            let words: Vec<_> = words.split(' ').map(String::from).collect();
            match (parse(&words, is_label), expected) {
                (Err(error), Err(part)) => assert!(error.to_string().contains(part), "{error}"),
                (parsed, expected) => assert_eq!(parsed.ok(), expected.ok()),
            }
        }
    }
}
