//! The subject's requests, read from the API server's audit log.

use std::{
    collections::BTreeMap,
    fmt,
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom},
    path::PathBuf,
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use joiner_checker::Object;
use serde_json::Value;

pub(super) struct Request {
    pub(super) verb: String,
    /// With its subresource, as in `nodes/status`. Empty for discovery.
    pub(super) resource: String,
    pub(super) code: u64,
    pub(super) received: Timestamp,
}

impl Request {
    pub(super) fn is_write(&self) -> bool {
        !matches!(&*self.verb, "get" | "list" | "watch")
    }
}

/// The end of the audit log at some moment.
pub(super) struct LogPosition {
    log: PathBuf,
    offset: u64,
}

impl LogPosition {
    pub(super) fn new(log: PathBuf) -> Self {
        Self { offset: log.metadata().map_or(0, |it| it.len()), log }
    }

    /// The requests that were answered after this position, except those for Leases.
    pub(super) fn requests(&self) -> Result<Requests> {
        let mut log = BufReader::new(File::open(&self.log).context("cannot open the audit log")?);
        log.seek(SeekFrom::Start(self.offset))?;
        let mut requests = Vec::new();
        for line in log.lines() {
            // The first and the last line may have been cut while they were written.
            let Ok(entry) = serde_json::from_str::<Value>(&line?) else { continue };
            let path = [entry.text("/objectRef/resource"), entry.text("/objectRef/subresource")];
            if path[0] != "leases" {
                requests.push(Request {
                    verb: entry.text("/verb").into(),
                    resource: path.join("/").trim_end_matches('/').into(),
                    code: entry["responseStatus"]["code"].as_u64().unwrap_or_default(),
                    received: entry.text("/requestReceivedTimestamp").parse()?,
                });
            }
        }
        Ok(Requests(requests))
    }
}

pub(super) struct Requests(pub(super) Vec<Request>);

impl Requests {
    pub(super) fn count(&self, filter: impl Fn(&Request) -> bool) -> f64 {
        self.0.iter().filter(|request| filter(request)).count() as f64
    }

    /// Counts writes, without Events and conflicts.
    pub(super) fn writes(&self) -> f64 {
        self.count(|it| it.is_write() && it.resource != "events" && it.code != 409)
    }

    pub(super) fn conflicts(&self) -> f64 {
        self.count(|it| it.resource != "events" && it.code == 409)
    }

    pub(super) fn reads(&self) -> f64 {
        self.count(|it| matches!(&*it.verb, "get" | "list"))
    }
}

impl fmt::Display for Requests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut counts = BTreeMap::<_, usize>::new();
        for request in self.0.iter().filter(|it| it.verb != "watch" && !it.resource.is_empty()) {
            *counts.entry((&request.resource, &request.verb, request.code)).or_default() += 1;
        }
        counts.iter().try_for_each(|((resource, verb, code), count)| {
            write!(f, "\n{count:>16} {verb} {resource} ({code})")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_and_conflicts_are_not_writes() {
        let sent = [
            ("patch", "nodes", 200),
            ("patch", "nodes", 404),
            ("patch", "nodes", 409),
            ("create", "events", 201),
            ("list", "pods", 200),
            ("watch", "pods", 200),
        ];
        let request = |(verb, resource, code): (&str, &str, _)| Request {
            verb: verb.into(),
            resource: resource.into(),
            code,
            received: Timestamp::UNIX_EPOCH,
        };
        let requests = Requests(sent.map(request).into());
        assert_eq!([requests.writes(), requests.conflicts(), requests.reads()], [2.0, 1.0, 1.0]);
    }
}
