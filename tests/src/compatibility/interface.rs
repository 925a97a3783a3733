//! The released flags, variables and metrics remain. Additions are allowed.

use std::collections::{BTreeSet, HashMap};

use controllers::declared::METRICS;

use super::{RELEASES, recording};
use crate::harness::*;

/// The file of every release, one after the other.
fn of_all_releases(file: &str) -> String {
    RELEASES.map(|release| recording(release, file)).concat()
}

/// Maps each flag in the output of `-h` to its words, in the notation of `flags.txt`.
fn flags_in(help: &str) -> HashMap<&str, Vec<String>> {
    let mut flags = HashMap::<_, Vec<_>>::new();
    let mut flag = "";
    for line in help.lines().map(str::trim) {
        if line.starts_with('<') {
            flag = "ARGUMENT";
        } else if line.starts_with('-') {
            let names = line.split([' ', ',', '[']).filter(|word| !word.is_empty());
            let names: Vec<_> = names.take_while(|word| word.starts_with('-')).collect();
            flag = names.last().unwrap();
            flags.insert(flag, names.into_iter().map(String::from).collect());
        }
        let between = |start, end| Some(line.split_once(start)?.1.split_once(end)?.0);
        let words = flags.entry(flag).or_insert_with(|| vec![flag.into()]);
        words.extend(between("[env: ", '=').map(|variable| format!("${variable}")));
        let values = between("[possible values: ", ']').into_iter().flat_map(|it| it.split(", "));
        words.extend(values.map(|value| format!("={value}")));
    }
    flags
}

#[tokio::test]
async fn every_released_command_keeps_its_flags() {
    let (mut program, mut help, mut missing) = ("", String::new(), Vec::new());
    let recorded = of_all_releases("flags.txt");
    for line in recorded.lines() {
        if line.starts_with(' ') {
            let words: Vec<_> = line.split_whitespace().map(String::from).collect();
            let today = flags_in(&help).remove(words[0].as_str()).unwrap_or_default();
            let lost = words.iter().filter(|word| !today.contains(word));
            missing.extend(lost.map(|word| format!("{program} {}: {word}", words[0])));
        } else {
            let printed = finish(command(&format!("{line} -h"))).await;
            assert!(printed.is_success, "{line}: {}", printed.err);
            (program, help) = (line, printed.out);
        }
    }
    assert!(missing.is_empty(), "{missing:#?}");
}

#[tokio::test]
async fn every_released_variable_without_a_flag_is_still_read() {
    // No file or object has this name, so a command that reads it fails and quotes it.
    const WRONG: &str = "No_Such_Name";
    let world = World::on(World::plane()).await;
    for line in of_all_releases("variables.txt").lines().collect::<BTreeSet<_>>() {
        let (variable, line) = line.split_once(' ').unwrap();
        let mut command = command(line);
        // HOME keeps a command that ignores KUBECONFIG away from the user's own cluster.
        command.env("HOME", world.plane.dir()).env("KUBECONFIG", world.plane.kubeconfig());
        command.env(variable, WRONG);
        let printed = finish(command).await;
        assert!(!printed.is_success && printed.err.contains(WRONG), "{variable}: {printed:?}");
    }

    let mut counter = command("joiner-counter");
    counter.env("HOSTNAME", "some-pod");
    let _counter = world.spawn_command(counter, world.plane.kubeconfig()).await;
    world
        .wait_all("leases", 1, |lease| text(lease, "/spec/holderIdentity").starts_with("some-pod"))
        .await;
}

#[test]
fn every_released_metric_keeps_its_type_and_labels() {
    for line in of_all_releases("metrics.txt").lines() {
        let words: Vec<_> = line.split(' ').collect();
        let (name, shape, labels) = (words[0], words[1], &words[2..]);
        let metric = METRICS.iter().flat_map(|group| group.1).find(|metric| metric.name == name);
        let metric = metric.unwrap_or_else(|| panic!("{name} is gone"));
        assert_eq!(format!("{:?}", metric.shape), shape, "{name}");
        assert!(labels.iter().all(|label| metric.labels.contains(label)), "{line}: {metric:?}");
    }
}
