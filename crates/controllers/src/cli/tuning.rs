//! Turns the controllers' flags into arguments, and the arguments into [`Settings`].

use std::{collections::BTreeSet, time::Duration};

use clap::{
    Arg, ArgMatches,
    builder::{PossibleValuesParser, TypedValueParser},
    parser::ValueSource,
};
use cloudprovider::definition::switch;
use lifecycle_api::parse_duration;

use super::{
    Providers,
    flag::flag,
    karpenter::{self, Gates},
};
use crate::{
    Settings,
    rules::controls::parse_percent,
    runtime::{
        ControllerDef,
        definition::{Field, Flag, MIN_INTERVAL, MIN_SAVING},
    },
};

/// The flags that every controller takes.
const COMMON: &[Flag] = &[
    Flag(
        "request-timeout",
        Field::Time(|s| &mut s.request_timeout, MIN_INTERVAL),
        "How long one request to the API server may take",
    ),
    Flag(
        "watch-timeout",
        Field::Time(|s| &mut s.watch_timeout, Duration::from_secs(1)),
        "How long a watch lasts; a silent connection is noticed 5s after that",
    ),
    Flag(
        "leader-election-lease-duration",
        Field::Time(|s| &mut s.lease_duration, Duration::from_secs(1)),
        "How long a standby waits for a Lease that is not renewed",
    ),
];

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

fn applicable(controllers: &[&ControllerDef]) -> impl Iterator<Item = &'static Flag> {
    let mut seen = BTreeSet::new();
    let all =
        COMMON.iter().chain(&karpenter::FLAGS).chain(controllers.iter().flat_map(|def| def.flags));
    all.filter(move |Flag(name, ..)| seen.insert(*name))
}

pub(super) fn args(
    controllers: &[&ControllerDef],
    providers: Providers,
) -> impl Iterator<Item = Arg> {
    args_of(applicable(controllers), providers).chain(karpenter::args_without_effect())
}

fn args_of(
    flags: impl Iterator<Item = &'static Flag>,
    providers: Providers,
) -> impl Iterator<Item = Arg> {
    flags.map(move |Flag(name, field, help)| {
        let heading = if name.starts_with("metrics-") { "Serving" } else { "Tuning" };
        let (mut arg, mut help) = (flag(name).help_heading(heading), help.to_string());
        for provider in providers {
            for (_, timeout) in provider.timeouts.iter().filter(|(it, _)| it.flag() == *name) {
                help += &format!("; {} by default with {}", written(*timeout), provider.name);
                arg = arg.default_value_if(
                    "provider",
                    provider.name,
                    clap::builder::OsStr::from(written(*timeout)),
                );
            }
        }
        let (arg, defaults) = (arg.help(help), &mut Settings::default());
        match *field {
            Field::Time(field, least) => arg
                .value_name("DURATION")
                .default_value(written(*field(defaults)))
                .value_parser(move |text: &str| at_least(text, least)),
            Field::CountOrOff(_) => {
                arg.value_name("N").default_value("off").value_parser(|text: &str| {
                    (!is_off(text)).then(|| text.parse::<usize>()).transpose()
                })
            }
            Field::Switch(field) => {
                switch(arg).default_value(if *field(defaults) { "true" } else { "false" })
            }
            Field::Percent(field) => arg
                .value_name("PERCENT")
                .default_value(format!("{}%", *field(defaults) * 100.0))
                .value_parser(parse_percent),
            Field::Policy(words, _) => arg
                .value_name("POLICY")
                .default_value(words[0])
                .value_parser(PossibleValuesParser::new(words).map(move |it| it == words[1])),
            Field::Gates => arg.value_name("NAME=BOOL,...").value_parser(Gates::parse),
            Field::TimeOrOff(field) => arg
                .value_name("DURATION")
                .default_value(field(defaults).map_or("off".into(), written))
                .value_parser(|text: &str| {
                    (!is_off(text)).then(|| at_least(text, MIN_INTERVAL)).transpose()
                }),
        }
    })
}

/// YAML reads an unquoted `off` as `false`, which the chart then passes on.
fn is_off(text: &str) -> bool {
    matches!(text, "off" | "false")
}

pub(super) fn settings(controllers: &[&ControllerDef], matches: &ArgMatches) -> Settings {
    settings_of(applicable(controllers), matches)
}

fn settings_of(flags: impl Iterator<Item = &'static Flag>, matches: &ArgMatches) -> Settings {
    fn read<T: Copy + Send + Sync + 'static>(matches: &ArgMatches, name: &str, into: &mut T) {
        *into = matches.get_one(name).copied().unwrap_or(*into);
    }
    let (mut settings, mut gates, mut repair_flag) = (Settings::default(), None, None);
    for Flag(name, field, _) in flags {
        if *name == "node-repair" && matches.value_source(name) != Some(ValueSource::DefaultValue) {
            repair_flag = matches.get_one::<bool>(name).copied();
        }
        match field {
            Field::Time(field, _) => read(matches, name, field(&mut settings)),
            Field::CountOrOff(field) => read(matches, name, field(&mut settings)),
            Field::Switch(field) | Field::Policy(_, field) => {
                read(matches, name, field(&mut settings))
            }
            Field::Gates => gates = matches.get_one::<Gates>(name),
            Field::Percent(field) => read(matches, name, field(&mut settings)),
            Field::TimeOrOff(field) => read(matches, name, field(&mut settings)),
        }
    }
    gates.into_iter().for_each(|it| it.apply(&mut settings));
    // `--node-repair` holds even beside Karpenter's usual `NodeRepair=false`.
    if let Some(is_on) = repair_flag {
        (settings.node_repair, settings.repair_without_proof) = (is_on, is_on);
    }
    settings
}

/// The controllers' flags that decide which nodes are planned and which moves are made.
pub struct ConsolidationArgs(Settings);

fn of_plans() -> impl Iterator<Item = &'static Flag> {
    [&MIN_SAVING].into_iter().chain(&karpenter::FLAGS)
}

impl ConsolidationArgs {
    /// The default settings, with these flags applied.
    pub fn settings(&self) -> Settings {
        self.0.clone()
    }
}

impl clap::FromArgMatches for ConsolidationArgs {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(settings_of(of_plans(), matches)))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|read| *self = read)
    }
}

impl clap::Args for ConsolidationArgs {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(args_of(of_plans(), &[]))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn off_works_as_yaml_reads_it() {
        let all = [crate::Controller::Launch, crate::Controller::Provisioning];
        let all = all.map(crate::Controller::definition);
        for word in ["off", "false"] {
            let command = clap::Command::new("joiner").args(super::args(&all, &[]));
            let flags = ["joiner", "--initialization-timeout", word, "--max-nodes", word];
            let found = super::settings(&all, &command.get_matches_from(flags));
            assert_eq!((found.initialization_timeout, found.max_nodes), (None, None), "{word}");
        }
    }

    #[cfg(all(feature = "cluster-api", feature = "exec"))]
    #[test]
    fn cluster_api_has_a_longer_launch_timeout_unless_one_is_given() {
        let launch = crate::Controller::Launch;
        for (flags, minutes) in [
            ("--provider=exec", 5),
            ("--provider=cluster-api", 20),
            ("--provider=cluster-api --launch-timeout=5m", 5),
        ] {
            let command = crate::cli::Program::single(launch).command().no_binary_name(true);
            let matches = command.get_matches_from(flags.split(' '));
            let found = super::settings(&[launch.definition()], &matches).launch_timeout;
            assert_eq!(found.as_secs(), minutes * 60, "{flags}");
        }
    }
}
