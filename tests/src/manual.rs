//! Runs the commands that README.md and the pages in docs show.
//!
//! Each page gets a control plane of its own, set up like the sandbox, and its `sh` blocks run in
//! order. A `text` block right after one must be its standard output. An HTML comment on the line
//! before a block changes that:
//!
//! | Comment | Effect |
//! | --- | --- |
//! | `<!-- test: skip, REASON -->` | The block is not run, or the output is not compared |
//! | `<!-- test: until ready -->` | The command passes once `/readyz` does, and keeps running |
//! | `<!-- test: file NAME -->` | The block is saved as a file, for a later command to use |
//!
//! A page with the line `<!-- test: no sandbox -->` gets a control plane with only the CRDs.

use std::{fs, os::unix::fs::symlink, panic::AssertUnwindSafe, path::Path, process::Command};

use futures::{FutureExt, StreamExt, stream};
use testbed::{Process, Tool, free_port};

use crate::harness::*;

const SANDBOX_EXAMPLE: &str = include_str!("../../bins/joiner-sandbox/src/example.yaml");
const NO_SANDBOX: &str = "<!-- test: no sandbox -->";
const PAGES_AT_ONCE: usize = 2;

#[derive(Debug, PartialEq)]
enum Step {
    Save { name: String, text: String },
    Run { script: String, output: Option<String> },
    Start { script: String },
}

/// Reads a page's fenced blocks. A block that could hold unchecked commands is an error.
fn steps(page: &str) -> Result<Vec<Step>, String> {
    let (mut steps, mut lines) = (Vec::new(), page.lines().map(str::trim_end));
    let (mut previous, mut follows_run) = ("", false);
    while let Some(line) = lines.next() {
        let before = std::mem::replace(&mut previous, line).trim_start();
        let fence = line.trim_start();
        let Some(language) = fence.strip_prefix("```").or(fence.strip_prefix("~~~")) else {
            continue;
        };
        let indent = &line[..line.len() - fence.len()];
        let body = lines.by_ref().take_while(|line| line.trim_start() != &fence[..3]);
        let text: String =
            body.flat_map(|line| [line.strip_prefix(indent).unwrap_or(line), "\n"]).collect();
        let mark = before.strip_prefix("<!-- test: ").and_then(|it| it.strip_suffix(" -->"));
        let is_output = std::mem::replace(&mut follows_run, (language, mark) == ("sh", None));
        match (language, mark) {
            (_, Some(mark)) if mark.starts_with("skip, ") => {}
            ("yaml" | "json" | "csv", Some(mark)) if mark.starts_with("file ") => {
                steps.push(Step::Save { name: mark["file ".len()..].into(), text });
            }
            ("sh", Some("until ready")) => steps.push(Step::Start { script: text }),
            ("sh", None) => steps.push(Step::Run { script: text, output: None }),
            ("text", None) => {
                if is_output && let Some(Step::Run { output, .. }) = steps.last_mut() {
                    *output = Some(text);
                }
            }
            ("yaml" | "json", None) => {
                serde_saphyr::from_str::<serde_json::Value>(&text)
                    .map_err(|error| format!("{error} in:\n{text}"))?;
            }
            ("rust" | "rust,ignore" | "mermaid", None) => {}
            _ => return Err(format!("cannot run a {language:?} block marked {mark:?}:\n{text}")),
        }
    }
    Ok(steps)
}

/// Runs a page's blocks as one terminal would: each sees the variables that earlier ones set.
struct Terminal {
    home: tempfile::TempDir,
    /// Kept until the page ends, because dropping a block's shell kills its background jobs.
    shells: Vec<Process>,
}

impl Terminal {
    async fn open(world: &World) -> Self {
        let home = tempfile::tempdir().unwrap();
        for folder in ["bins", "charts", "examples"] {
            symlink(workspace().join(folder), home.path().join(folder)).unwrap();
        }
        let (joiner, helm) = (command("joiner"), Tool::Helm.locate().await.unwrap());
        let programs = [joiner.get_program().as_ref(), world.plane.kubectl(), &helm];
        let path = path_with(programs.map(|program| program.parent().unwrap()));
        let (path, kubeconfig) = (path.display(), world.plane.kubeconfig().display());
        let variables = format!("export PATH='{path}' KUBECONFIG='{kubeconfig}'");
        fs::write(home.path().join(".variables"), variables).unwrap();
        Self { home, shells: Vec::new() }
    }

    /// Runs `script` until it ends or, for a server, until it is ready. Returns its output.
    async fn run(&mut self, page: &str, script: &str, is_server: bool) -> String {
        let (home, number) = (self.home.path(), self.shells.len());
        let [metrics, health] = [(); 2].map(|()| free_port().unwrap());
        let wrapped = format!(
            ". ./.variables; set -a; exec >.out-{number}\n\
             BIND_ADDRESS=127.0.0.1 METRICS_PORT={metrics} HEALTH_PROBE_PORT={health}\n\
             {script}export -p >~/.variables"
        );
        let mut sh = Command::new("/bin/sh");
        sh.args(["-e", "-c", &wrapped]).current_dir(home).env_clear().env("HOME", home);
        let mut shell = Process::spawn(&mut sh, home.join(format!(".log-{number}"))).unwrap();
        let what = format!("{page} to get past:\n{script}");
        until(&what, async || match shell.try_wait().unwrap() {
            Some(status) => {
                assert!(
                    status.success() && !is_server,
                    "{page}: {status}\n{script}{}",
                    shell.log()
                );
                Ok(())
            }
            None if is_server && fetch(health, "/readyz").await.is_some() => Ok(()),
            None => Err(shell.log()),
        })
        .await;
        self.shells.push(shell);
        fs::read_to_string(home.join(format!(".out-{number}"))).unwrap()
    }
}

/// Does what `joiner-sandbox` does, in a control plane that the test controls.
async fn start_sandbox(world: &World) -> Running {
    let joiner = world.spawn("joiner run --provider=kwok --disable-leader-election").await;
    world.plane.apply(SANDBOX_EXAMPLE).await.unwrap();
    let is_up = |web: &serde_json::Value| web["status"]["readyReplicas"] == web["spec"]["replicas"];
    world.wait_for("deployments", "web", "to be ready", is_up).await;
    joiner
}

/// Follows the page from top to bottom, and returns how many steps it has.
async fn follow(path: &Path) -> usize {
    let page = path.file_name().unwrap().to_str().unwrap();
    let text = fs::read_to_string(path).unwrap();
    let steps = steps(&text).unwrap_or_else(|error| panic!("{page}: {error}"));
    if steps.is_empty() {
        return 0;
    }
    let world = World::with_scheduler().await;
    let _sandbox = if text.contains(NO_SANDBOX) { None } else { Some(start_sandbox(&world).await) };
    let mut terminal = Terminal::open(&world).await;
    for step in &steps {
        match step {
            Step::Save { name, text } => fs::write(terminal.home.path().join(name), text).unwrap(),
            Step::Start { script } => drop(terminal.run(page, script, true).await),
            Step::Run { script, output } => {
                let printed = terminal.run(page, script, false).await;
                if let Some(shown) = output {
                    assert_eq!(&printed, shown, "{page} shows other output for:\n{script}");
                }
            }
        }
    }
    steps.len()
}

#[tokio::test]
async fn every_command_in_the_manual_works() {
    let docs = fs::read_dir(workspace().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let docs = docs.filter(|path| path.extension().is_some_and(|it| it == "md"));
    let pages = stream::iter(Vec::from_iter(docs.chain([workspace().join("README.md")])));
    // A failing page does not stop the others, so that one run reports every broken page.
    let outcomes = pages
        .map(async |path| AssertUnwindSafe(follow(&path)).catch_unwind().await.map_err(|_| path));
    let outcomes: Vec<_> = outcomes.buffer_unordered(PAGES_AT_ONCE).collect().await;
    let steps: usize = outcomes.iter().flatten().sum();
    assert!(outcomes.iter().all(Result::is_ok) && steps > 0, "{outcomes:?}");
}

#[test]
fn a_block_is_run_unless_it_is_skipped_with_a_reason() {
    let run = Step::Run { script: "echo a\n".into(), output: Some("a\n".into()) };
    assert_eq!(steps("1. Run:\n\n   ```sh\n   echo a\n   ```\n```text\na\n```"), Ok(vec![run]));
    assert_eq!(steps("<!-- test: skip, it needs a machine -->\n```sh\nls\n```"), Ok(vec![]));
    for escaping in [
        "```bash\nls\n```",
        "```\nls\n```",
        "~~~console\nls\n~~~",
        "<!-- test: skip -->\n```sh\nls\n```",
        "<!-- test: skip, -->\n```sh\nls\n```",
        "```yaml\n{\n```",
    ] {
        assert!(steps(escaping).is_err(), "{escaping}");
    }
}

/// Joiner cannot see these settings of a vendor's provider, so only the manual can tell the user.
#[test]
fn the_manual_names_the_features_that_need_a_machine_set() {
    let page = fs::read_to_string(workspace().join("docs/cluster-api.md")).unwrap();
    for feature in ["NodeAntiAffinity", "NodeAutoPlacement", "Availability sets", "nodeReuse"] {
        assert!(page.contains(feature), "{feature}");
    }
}
