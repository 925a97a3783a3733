//! Runs the script once, within bounds on time and output.

use std::{
    io,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use cloudprovider::Error;
use lifecycle_core::text::one_line;
use rustix::{
    io::Errno,
    process::{Pid, Signal, kill_process_group},
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
    time::{Instant, timeout},
};

const MAX_OUTPUT: usize = 32 << 20;
/// With these three limits an error fits into the 1,000 bytes of an event or a log line, so the end
/// of standard error, which usually has the cause, is never cut off.
const TAIL: usize = 512;
const MAX_COMMAND: usize = 120;
const MAX_PROBLEM: usize = 230;
/// How long output is read after the exit. A process left in the background keeps the pipes open.
const READ_AFTER_EXIT: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Verb {
    Info,
    InstanceTypes,
    Create,
    Get,
    List,
    Delete,
    Interruptions,
}

impl Verb {
    fn as_str(self) -> &'static str {
        match self {
            Self::Info => "info",
            Self::InstanceTypes => "instance-types",
            Self::Create => "create",
            Self::Get => "get",
            Self::List => "list",
            Self::Delete => "delete",
            Self::Interruptions => "interruptions",
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("was not started, because it had no time left")]
    NoTimeLeft,
    #[error("could not be started: {0}; give the path of an executable file with a #! line")]
    Start(io::Error),
    #[error("could not be read from or waited for: {0}")]
    Io(#[from] io::Error),
    #[error("was killed after {0:?}; make it faster or raise --exec-timeout")]
    Timeout(Duration),
    #[error("was killed for printing more than {} MiB; log to standard error", MAX_OUTPUT >> 20)]
    TooMuchOutput,
    #[error("failed ({0})")]
    Exit(ExitStatus),
    #[error("gave a reply that is not valid: {0}")]
    Reply(String),
}

impl Failure {
    /// Whether the script was not started, for want of time, processes, memory or files.
    fn is_overload(&self) -> bool {
        let shortages = [Errno::AGAIN, Errno::NOMEM, Errno::MFILE, Errno::NFILE];
        match self {
            Self::NoTimeLeft => true,
            Self::Start(error) => {
                Errno::from_io_error(error).is_some_and(|it| shortages.contains(&it))
            }
            _ => false,
        }
    }
}

pub(crate) struct Script {
    command: PathBuf,
    timeout: Duration,
}

#[derive(Default)]
struct Output {
    stdout: Vec<u8>,
    stderr_tail: Vec<u8>,
}

/// Kills the script's process group unless the script has ended by itself.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        // A child has an ID until it is reaped, and until then nothing else can take that ID.
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            kill_process_group(group, Signal::KILL).ok();
        }
    }
}

impl Script {
    pub(crate) fn new(command: PathBuf, timeout: Duration) -> Self {
        Self { command, timeout }
    }

    /// Runs `verb` and passes its reply through `read`. The timeout counts from `began`.
    pub(crate) async fn call<R: DeserializeOwned, T>(
        &self,
        verb: Verb,
        input: &Value,
        began: Instant,
        read: impl FnOnce(R) -> Result<T, String>,
    ) -> Result<T, Error> {
        let mut output = Output::default();
        let ended = self.run(verb, input, began, &mut output).await;
        let stderr = &end_of(&String::from_utf8_lossy(&output.stderr_tail), TAIL);
        let failure = match ended {
            Ok(status) if status.success() => match decode(&output.stdout).and_then(read) {
                Ok(reply) => return Ok(reply),
                Err(problem) => Failure::Reply(one_line(&problem, MAX_PROBLEM)),
            },
            Ok(status) => match typed_error(verb, status, &output.stdout, stderr) {
                Some(error) => return Err(error),
                None => Failure::Exit(status),
            },
            Err(failure) => failure,
        };
        let command = end_of(&self.command.to_string_lossy(), MAX_COMMAND);
        if failure.is_overload() {
            tracing::warn!("`{command} {}` {failure}", verb.as_str());
            return Err(Error::Throttled { retry_after: None });
        }
        let said = if stderr.is_empty() { "" } else { "; it said: " };
        Err(Error::other(format!("`{command} {}` {failure}{said}{stderr}", verb.as_str())))
    }

    async fn run(
        &self,
        verb: Verb,
        input: &Value,
        began: Instant,
        output: &mut Output,
    ) -> Result<ExitStatus, Failure> {
        let left = || self.timeout.saturating_sub(began.elapsed());
        if left().is_zero() {
            return Err(Failure::NoTimeLeft);
        }

        let mut command = Command::new(&self.command);
        command.arg(verb.as_str()).process_group(0);
        super::environment::pass_to(&mut command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut script = Running(command.spawn().map_err(Failure::Start)?);
        let exchange = exchange(&mut script.0, format!("{input}\n"), output);
        timeout(left(), exchange).await.map_err(|_| Failure::Timeout(self.timeout))?
    }
}

async fn exchange(
    child: &mut Child,
    input: String,
    output: &mut Output,
) -> Result<ExitStatus, Failure> {
    let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
    let ((mut stdin, stdout), stderr) = pipes.ok_or_else(|| io::Error::other("it has no pipes"))?;
    let write = async move {
        // A script that has no use for its input may close it.
        stdin.write_all(input.as_bytes()).await.ok();
        Ok(())
    };
    let mut talk = std::pin::pin!(async {
        let reply = read_all(stdout, &mut output.stdout);
        tokio::try_join!(write, reply, read_tail(stderr, &mut output.stderr_tail))
    });
    tokio::select! {
        talked = &mut talk => {
            talked?;
            Ok(child.wait().await?)
        }
        status = child.wait() => {
            if let Ok(talked) = timeout(READ_AFTER_EXIT, talk).await {
                talked?;
            }
            Ok(status?)
        }
    }
}

async fn read_all(mut pipe: impl AsyncRead + Unpin, all: &mut Vec<u8>) -> Result<(), Failure> {
    while pipe.read_buf(all).await? > 0 {
        if all.len() > MAX_OUTPUT {
            return Err(Failure::TooMuchOutput);
        }
    }
    Ok(())
}

async fn read_tail(mut pipe: impl AsyncRead + Unpin, tail: &mut Vec<u8>) -> Result<(), Failure> {
    tail.reserve(16 << 10);
    while pipe.read_buf(tail).await? > 0 {
        tail.drain(..tail.len().saturating_sub(TAIL));
    }
    Ok(())
}

/// The last `most` bytes of `text`, on one line.
fn end_of(text: &str, most: usize) -> String {
    let start = text.ceil_char_boundary(text.len().saturating_sub(most));
    one_line(&text[start..], most).trim().into()
}

fn decode<R: DeserializeOwned>(stdout: &[u8]) -> Result<R, String> {
    if stdout.trim_ascii().is_empty() {
        return Err("it printed nothing; print one JSON value".into());
    }
    let mut json = serde_json::Deserializer::from_slice(stdout);
    let reply = serde_path_to_error::deserialize(&mut json).map_err(|error| error.to_string())?;
    json.end().map_err(|error| format!("{error}; print one JSON value"))?;
    Ok(reply)
}

/// A typed error counts only for the verbs that can have it: `NotFound` from `list` must not be
/// read as an empty cloud.
fn typed_error(verb: Verb, status: ExitStatus, stdout: &[u8], stderr: &str) -> Option<Error> {
    // A script without an exit code was killed by a signal, so its output may be incomplete.
    status.code()?;
    let reply: Value = serde_json::from_slice(stdout).ok()?;
    let reason = if stderr.is_empty() { "the script gave no reason" } else { stderr }.into();
    match (reply["error"].as_str()?, verb) {
        ("NotFound", Verb::Get | Verb::Delete) => Some(Error::NotFound),
        ("InsufficientCapacity", Verb::Create) => {
            let scope = serde_json::from_value(reply["scope"].clone());
            Some(match (scope, serde_json::from_value(reply["soldOut"].clone())) {
                (Ok(scope), _) => Error::Shortage(scope, reason),
                (_, Ok(offerings)) => Error::SoldOut(offerings, reason),
                _ => Error::InsufficientCapacity(reason),
            })
        }
        ("Refused", Verb::Create) => Some(Error::Refused(reason)),
        ("NodeClassNotReady", Verb::Create | Verb::InstanceTypes) => {
            Some(Error::ClassNotReady(reason))
        }
        (
            "Throttled",
            Verb::InstanceTypes | Verb::Create | Verb::Get | Verb::List | Verb::Delete,
        ) => {
            let seconds = reply["retryAfterSeconds"].as_f64().filter(|seconds| *seconds >= 0.0);
            let delay = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
            Some(Error::Throttled { retry_after: seconds.map(delay) })
        }
        _ => None,
    }
}
