//! Installs moto and botocore, and runs the two scripts that use them.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use cloudprovider::digest::digest;
use testbed::{Process, free_port};

use super::lifecycle::{Variables, until};

fn source(file: &str) -> PathBuf {
    crate::workspace().join("xtask/src/aws").join(file)
}

fn finish(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("start {:?}", command.get_program()))?;
    ensure!(status.success(), "{:?} failed", command.get_args().collect::<Vec<_>>());
    Ok(())
}

pub(super) struct Python {
    program: PathBuf,
    variables: Variables,
}

impl Python {
    /// Keeps a virtual environment for each list of requirements in the user's cache folder.
    pub(super) fn install(variables: Variables) -> Result<Self> {
        let cache = dirs::cache_dir().context("found no cache folder; set XDG_CACHE_HOME")?;
        let (cache, requirements) = (cache.join("joiner/moto"), source("requirements.txt"));
        fs::create_dir_all(&cache)?;
        let lock = File::create(cache.join("lock"))?;
        lock.lock()?;
        let folder = cache.join(digest(&fs::read_to_string(&requirements)?));
        let (program, installed) = (folder.join("bin/python"), folder.join("installed"));
        if !installed.exists() || !program.exists() {
            finish(Command::new("python3").args(["-m", "venv", "--clear"]).arg(&folder))?;
            let pip =
                "-m pip install --quiet --disable-pip-version-check --no-compile --no-deps -r";
            finish(Command::new(&program).args(pip.split(' ')).arg(requirements))?;
            File::create(installed)?;
        }
        Ok(Self { program, variables })
    }

    fn script(&self, file: &str) -> Command {
        let mut python = Command::new(&self.program);
        python.arg(source(file)).env_clear().envs(self.variables.clone());
        python
    }

    /// Serves moto, or the endpoint `upstream`, and records the requests in `file`. Returns its URL.
    pub(super) async fn record(
        &self,
        file: &Path,
        upstream: Option<&str>,
    ) -> Result<(Process, String)> {
        let (mut script, port) = (self.script("record.py"), free_port()?);
        script.arg(port.to_string()).arg(file).args(upstream.and_then(|it| it.rsplit(':').next()));
        let mut process = Process::spawn(&mut script, file.with_extension("log"))?;
        let is_over =
            async || process.log().contains("listening") || !matches!(process.try_wait(), Ok(None));
        until("the recorder to start", is_over).await?;
        ensure!(process.try_wait()?.is_none(), "the recorder did not start:\n{}", process.log());
        Ok((process, format!("http://127.0.0.1:{port}")))
    }

    pub(super) fn compare(&self, records: &[PathBuf]) -> Result<()> {
        let provider = crate::workspace().join("crates/provider-aws/src");
        finish(self.script("compare.py").arg(provider).args(records))
    }
}
