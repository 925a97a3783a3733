//! The exec provider's command: this program again, passing one call on to the soak's cloud.

use std::{
    env,
    io::{self, Read, Write},
    net::Shutdown,
    os::unix::net::UnixStream,
    path::Path,
    process::ExitCode,
};

use anyhow::Context;

/// Names the cloud's socket. Joiner hands its environment down to the command.
pub(crate) const SOCKET_VARIABLE: &str = "JOINER_SOAK_SOCKET";

/// Sends the verb, a newline and the input. The answer is the exit code as a byte, then the output.
pub(crate) fn run(socket: &Path) -> anyhow::Result<ExitCode> {
    let mut call = format!("{}\n", env::args().nth(1).context("no verb was given")?).into_bytes();
    io::stdin().read_to_end(&mut call)?;
    let mut cloud = UnixStream::connect(socket).context("connect to the soak's cloud")?;
    cloud.write_all(&call)?;
    cloud.shutdown(Shutdown::Write)?;
    let mut answer = Vec::new();
    cloud.read_to_end(&mut answer)?;
    let (code, output) = answer.split_first().context("the cloud did not answer")?;
    io::stdout().write_all(output)?;
    Ok(ExitCode::from(*code))
}
