//! CPU, memory and hardware, from Linux's /proc.

use std::{fs, thread, time::Duration};

use anyhow::{Context, Result};

/// `USER_HZ` is 100 on every architecture that Kubernetes runs on.
const TICK: Duration = Duration::from_millis(10);

fn read(path: &str) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {path}"))
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim()))
}

fn mebibytes(path: &str, name: &str) -> Result<f64> {
    let amount = field(&read(path)?, name).and_then(|it| it.strip_suffix(" kB")?.parse().ok());
    amount.map(|kib: f64| kib / 1024.0).with_context(|| format!("{path} has no {name}"))
}

/// The most that the process has ever had resident, in MiB.
pub(super) fn peak_rss(pid: u32) -> Result<f64> {
    mebibytes(&format!("/proc/{pid}/status"), "VmHWM")
}

/// User and system time so far.
pub(super) fn cpu(pid: u32) -> Result<Duration> {
    let stat = read(&format!("/proc/{pid}/stat"))?;
    let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ticks = after_name.skip(11).take(2).map(str::parse::<u32>).sum::<Result<u32, _>>()?;
    let threads = fs::read_dir(format!("/proc/{pid}/task"))?.filter_map(|thread| {
        let times = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        times.split(' ').next()?.parse().ok().map(Duration::from_nanos)
    });
    // Both err low: ticks are coarse, and the exact times lack the threads that have ended.
    Ok((TICK * ticks).max(threads.sum()))
}

pub(super) fn hardware() -> Result<String> {
    let (cores, cpus) = (thread::available_parallelism()?, read("/proc/cpuinfo")?);
    let model = field(&cpus, "model name").unwrap_or(std::env::consts::ARCH);
    let memory = mebibytes("/proc/meminfo", "MemTotal")? / 1024.0;
    Ok(format!("{cores} cores of {model} with {memory:.0} GiB, under Linux"))
}
