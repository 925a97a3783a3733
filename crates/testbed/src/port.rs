//! Ports for servers that cannot be handed an open socket.

use std::{
    collections::VecDeque,
    fs,
    hash::{BuildHasher, RandomState},
    net::{Ipv4Addr, TcpListener},
    ops::Range,
};

use parking_lot::Mutex;

use crate::{Result, error::Context};

/// Below the kernel's ephemeral range, so that no outgoing connection takes a port before its
/// server binds it or while that server restarts.
const PORTS: Range<u16> = 12_000..32_000;
const REMEMBERED: usize = 2_000;
const ATTEMPTS: usize = 200;

/// Returns a loopback port that is free now and that this process has not handed out lately.
///
/// Another process can still take it first, though that is unlikely.
pub fn free_port() -> Result<u16> {
    static RECENT: Mutex<VecDeque<u16>> = Mutex::new(VecDeque::new());

    let mut recent = RECENT.lock();
    let port = (0..ATTEMPTS)
        .map(|_| PORTS.start + (random() % PORTS.len() as u64) as u16)
        .filter(|port| !recent.contains(port))
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok())
        .ok_or("every port tried was refused; check that the loopback interface is up")
        .step("find a free port")?;
    recent.push_front(port);
    recent.truncate(REMEMBERED);
    Ok(port)
}

/// Fails unless this network namespace has only loopback, for a `program` that listens on every
/// interface.
pub fn require_only_loopback(program: &str) -> Result<()> {
    let table = |name| fs::read_to_string(format!("/proc/net/{name}"));
    let has_route = table("route").step("read the routes")?.lines().count() > 1;
    let has_address = table("if_inet6").unwrap_or_default().lines().any(|it| !it.ends_with(" lo"));
    let is_alone = (!has_route && !has_address).then_some(());
    is_alone
        .ok_or("it needs a network namespace with only loopback")
        .step(format!("start {program}"))
}

/// Keyed by the operating system, so two tests that seed their generators alike still differ.
pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(())
}
