//! Tests of the public API, against real processes.

mod control_plane;
mod process;
mod proxy;

use std::{process::Command, time::Duration};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ObjectMeta;

const PATIENCE: Duration = Duration::from_secs(60);

fn config_map(name: &str) -> ConfigMap {
    let metadata = ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() };
    ConfigMap { metadata, ..ConfigMap::default() }
}

/// The first letter of the process's state, or `None` once it has ended.
fn state(pid: u32) -> Option<char> {
    let ps = Command::new("ps").args(["-o", "state=", "-p", &pid.to_string()]).output().unwrap();
    String::from_utf8_lossy(&ps.stdout).trim().chars().next().filter(|&state| state != 'Z')
}
