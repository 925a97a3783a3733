//! The flags behind [`Settings`], and which controllers each one applies to.

use std::time::Duration;

use clap::{Arg, ArgMatches, builder::BoolishValueParser};
use lifecycle_api::parse_duration;

use crate::{Controller, Controller::*, Settings};

enum Field {
    /// With the least that makes sense.
    Time(fn(&mut Settings) -> &mut Duration, Duration),
    TimeOrOff(fn(&mut Settings) -> &mut Option<Duration>),
    CountOrOff(fn(&mut Settings) -> &mut Option<usize>),
    Switch(fn(&mut Settings) -> &mut bool),
}

struct Flag {
    name: &'static str,
    /// Empty for all.
    used_by: &'static [Controller],
    field: Field,
    help: &'static str,
}

const SECOND: Duration = Duration::from_secs(1);
const INSTANT: Duration = Duration::from_millis(10);

const FLAGS: &[Flag] = &[
    Flag {
        name: "request-timeout",
        used_by: &[],
        field: Field::Time(|s| &mut s.request_timeout, INSTANT),
        help: "How long one request to the API server may take",
    },
    Flag {
        name: "watch-timeout",
        used_by: &[],
        field: Field::Time(|s| &mut s.watch_timeout, SECOND),
        help: "How long a watch lasts; a silent connection is noticed 5s after that",
    },
    Flag {
        name: "leader-election-lease-duration",
        used_by: &[],
        field: Field::Time(|s| &mut s.lease_duration, SECOND),
        help: "How long a standby waits for a Lease that is not renewed",
    },
    Flag {
        name: "launch-timeout",
        used_by: &[Launch],
        field: Field::Time(|s| &mut s.launch_timeout, INSTANT),
        help: "How long a claim may stay unlaunched",
    },
    Flag {
        name: "registration-timeout",
        used_by: &[Launch],
        field: Field::Time(|s| &mut s.registration_timeout, INSTANT),
        help: "How long a launched claim may stay unregistered",
    },
    Flag {
        name: "initialization-timeout",
        used_by: &[Launch],
        field: Field::TimeOrOff(|s| &mut s.initialization_timeout),
        help: "How long a registered claim may stay uninitialized",
    },
    Flag {
        name: "gc-interval",
        used_by: &[Gc],
        field: Field::Time(|s| &mut s.gc_interval, INSTANT),
        help: "How often the cloud's instances are compared with the claims",
    },
    Flag {
        name: "gc-grace",
        used_by: &[Launch, Gc, Termination],
        field: Field::Time(|s| &mut s.gc_grace, Duration::ZERO),
        help: "How long the cloud may take to show a new instance",
    },
    Flag {
        name: "min-drain-time",
        used_by: &[Termination],
        field: Field::Time(|s| &mut s.min_drain_time, Duration::ZERO),
        help: "How long a drain lasts at least",
    },
    Flag {
        name: "batch-idle-duration",
        used_by: &[Provisioning],
        field: Field::Time(|s| &mut s.batch_idle, Duration::ZERO),
        help: "How long without a new pending pod ends a batch",
    },
    Flag {
        name: "batch-max-duration",
        used_by: &[Provisioning],
        field: Field::Time(|s| &mut s.batch_max, Duration::ZERO),
        help: "How long a batch lasts at most",
    },
    Flag {
        name: "max-nodes",
        used_by: &[Provisioning],
        field: Field::CountOrOff(|s| &mut s.max_nodes),
        help: "The most nodes over all pools",
    },
    Flag {
        name: "min-empty-time",
        used_by: &[Disruption],
        field: Field::Time(|s| &mut s.min_empty_time, Duration::ZERO),
        help: "How long a node must be empty at least before it is removed",
    },
    Flag {
        name: "replacement-timeout",
        used_by: &[Disruption],
        field: Field::Time(|s| &mut s.replacement_timeout, INSTANT),
        help: "How long a replacement may take before the old node is kept",
    },
    Flag {
        name: "instance-type-grace",
        used_by: &[Disruption],
        field: Field::Time(|s| &mut s.instance_type_grace, Duration::ZERO),
        help: "How old a claim must be before a missing instance type counts as drift",
    },
    Flag {
        name: "node-repair",
        used_by: &[Disruption],
        field: Field::Switch(|s| &mut s.node_repair),
        help: "Replace nodes that the provider's policies call unhealthy",
    },
    Flag {
        name: "repair-toleration",
        used_by: &[Disruption],
        field: Field::TimeOrOff(|s| &mut s.repair_toleration),
        help: "How long a node may be unhealthy, in place of the provider's times",
    },
    Flag {
        name: "dry-run",
        used_by: &[Disruption],
        field: Field::Switch(|s| &mut s.dry_run),
        help: "Have disruption log what it would do and change nothing; other controllers still act",
    },
    #[cfg(feature = "kwok")]
    Flag {
        name: "kwok-heartbeat",
        used_by: &[Kwok],
        field: Field::Time(|s| &mut s.kwok_heartbeat, INSTANT),
        help: "How often the stand-in kubelet renews each Node's Lease",
    },
];

/// A flag with its environment variable.
pub(super) fn flag(name: &'static str) -> Arg {
    Arg::new(name).long(name).env(name.to_uppercase().replace('-', "_"))
}

/// A flag that is true when given bare, and also takes `=true` or `=false` as Go's flags do.
pub(super) fn switch(arg: Arg) -> Arg {
    let arg =
        arg.action(clap::ArgAction::Set).num_args(0..=1).require_equals(true).value_name("BOOL");
    arg.default_value("false")
        .default_missing_value("true")
        .hide_possible_values(true)
        .value_parser(BoolishValueParser::new())
}

fn at_least(text: &str, least: Duration) -> Result<Duration, String> {
    let duration = parse_duration(text).map_err(|error| error.to_string())?;
    if duration < least { Err(format!("it must be at least {least:?}")) } else { Ok(duration) }
}

fn written(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ 60.. if seconds % 60 == 0 => format!("{}m", seconds / 60),
        _ => format!("{duration:?}"),
    }
}

fn applicable(controllers: &[Controller]) -> impl Iterator<Item = &'static Flag> {
    FLAGS.iter().filter(|flag| {
        flag.used_by.is_empty() || flag.used_by.iter().any(|user| controllers.contains(user))
    })
}

pub(super) fn args(controllers: &[Controller]) -> impl Iterator<Item = Arg> {
    applicable(controllers).map(|Flag { name, field, help, .. }| {
        let (arg, defaults) =
            (flag(name).help(help).help_heading("Tuning"), &mut Settings::default());
        match *field {
            Field::Time(field, least) => arg
                .value_name("DURATION")
                .default_value(written(*field(defaults)))
                .value_parser(move |text: &str| at_least(text, least)),
            Field::CountOrOff(_) => {
                arg.value_name("N").default_value("off").value_parser(|text: &str| {
                    (text != "off").then(|| text.parse::<usize>()).transpose()
                })
            }
            Field::Switch(_) => switch(arg),
            Field::TimeOrOff(field) => arg
                .value_name("DURATION")
                .default_value(field(defaults).map_or("off".into(), written))
                .value_parser(|text: &str| {
                    (text != "off").then(|| at_least(text, INSTANT)).transpose()
                }),
        }
    })
}

pub(super) fn settings(controllers: &[Controller], matches: &ArgMatches) -> Settings {
    fn read<T: Copy + Send + Sync + 'static>(matches: &ArgMatches, name: &str, into: &mut T) {
        *into = matches.get_one(name).copied().unwrap_or(*into);
    }
    let mut settings = Settings::default();
    for Flag { name, field, .. } in applicable(controllers) {
        match field {
            Field::Time(field, _) => read(matches, name, field(&mut settings)),
            Field::CountOrOff(field) => read(matches, name, field(&mut settings)),
            Field::Switch(field) => read(matches, name, field(&mut settings)),
            Field::TimeOrOff(field) => read(matches, name, field(&mut settings)),
        }
    }
    settings
}
