//! Karpenter's settings for AWS, under its flags and environment variables.

use std::time::Duration;

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use clap::{Arg, ArgAction, Args, Command, FromArgMatches};
use cloudprovider::definition::switch;
use lifecycle_api::parse_duration;

use crate::class::ClassSettings;

/// The provider's flags. Karpenter's chart sets unused variables to empty text, which means unset.
#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "AWS", mut_args(as_in_go))]
pub struct Settings {
    /// The cluster's name, which its instances are tagged with
    #[arg(long, env, value_name = "NAME")]
    cluster_name: Option<String>,
    /// Where new nodes reach the API server [default: what EKS says]
    #[arg(long, env, value_name = "URL")]
    cluster_endpoint: Option<String>,
    /// The certificates that new nodes trust, in base64 [default: what EKS says]
    #[arg(long, env, value_name = "BASE64")]
    cluster_ca_bundle: Option<String>,
    /// The SQS queue that has EC2's notices, or `off` [default: the cluster's name]
    #[arg(long, env, value_name = "NAME")]
    interruption_queue: Option<String>,
    /// Do not ask the Price List service, which has no VPC endpoint
    #[arg(long, env)]
    isolated_vpc: bool,
    /// Take Kubernetes' version from EKS, and not from the API server
    #[arg(long, env)]
    eks_control_plane: bool,
    /// The share of an instance's memory that its Node is assumed to lack
    #[arg(long, env, value_name = "SHARE", default_value = "0.075", value_parser = share)]
    vm_memory_overhead_percent: f64,
    /// How many network interfaces of an instance carry no pods
    #[arg(long, env, value_name = "COUNT", default_value = "0")]
    reserved_enis: u32,
    /// Has no effect, because Joiner does not test classes with EC2's dry runs
    #[arg(long, env)]
    disable_dry_run: bool,
    /// How often each class's images are looked up
    #[arg(long, env, value_name = "DURATION", default_value = "5m", value_parser = interval)]
    ami_refresh_interval: Duration,
    /// How often each class's subnets are looked up
    #[arg(long, env, value_name = "DURATION", default_value = "2m", value_parser = interval)]
    subnet_refresh_interval: Duration,
    /// Is refused, because Joiner does not support zonal shift
    #[arg(long, env)]
    enable_zonal_shift: bool,
    /// The opposite of the feature gate `ReservedCapacity`, which is a flag of the controllers.
    #[arg(skip)]
    pub(crate) ignores_reservations: bool,
}

impl Settings {
    /// The settings that `flags` give. The environment is not read.
    pub fn parse(flags: &[&str]) -> Result<Self> {
        let command = Self::augment_args(Command::new("aws").no_binary_name(true));
        let command = command.mut_args(|it| it.env(None));
        Ok(Self::from_arg_matches(&command.try_get_matches_from(flags)?)?)
    }

    pub(crate) fn cluster_name(&self) -> &str {
        self.cluster_name.as_deref().unwrap_or_default()
    }

    /// Karpenter's CloudFormation template names the queue after the cluster.
    pub(crate) fn queue(&self) -> Option<&str> {
        match self.interruption_queue.as_deref().unwrap_or_default() {
            "off" => None,
            "" => Some(self.cluster_name()),
            name => Some(name),
        }
    }

    pub(crate) fn for_classes(&self) -> ClassSettings {
        ClassSettings {
            cluster_name: self.cluster_name().into(),
            cluster_endpoint: self.cluster_endpoint.clone(),
            cluster_ca_bundle: self.cluster_ca_bundle.clone(),
            isolated_vpc: self.isolated_vpc,
            eks_control_plane: self.eks_control_plane,
            vm_memory_overhead_percent: self.vm_memory_overhead_percent,
            reserved_enis: self.reserved_enis,
            reserved_capacity: !self.ignores_reservations,
            ami_refresh_interval: self.ami_refresh_interval,
            subnet_refresh_interval: self.subnet_refresh_interval,
        }
    }

    /// Checks all that a catalogue does not need.
    pub(crate) fn validate(&self) -> Result<()> {
        let name = self.cluster_name();
        let [endpoint, bundle] = [&self.cluster_endpoint, &self.cluster_ca_bundle]
            .map(|it| it.as_deref().unwrap_or_default());
        ensure!(!name.is_empty(), "the aws provider needs the cluster's name; pass --cluster-name");
        // It goes into tags, filters and a URL.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        ensure!(
            name.len() <= 100 && name.chars().all(is_plain),
            "--cluster-name is {name:?}; use up to 100 letters, digits, '-', '_' and '.'"
        );
        let is_url = |it: http::Uri| it.scheme().is_some() && it.host().is_some();
        ensure!(
            endpoint.is_empty() || endpoint.parse().is_ok_and(is_url),
            "--cluster-endpoint is {endpoint:?}; give a URL that starts with https://"
        );
        ensure!(
            BASE64_STANDARD.decode(bundle.replace(['\r', '\n'], "")).is_ok(),
            "--cluster-ca-bundle is not base64; give certificate-authority-data from a kubeconfig"
        );
        ensure!(!self.enable_zonal_shift, "zonal shift is not supported; unset ENABLE_ZONAL_SHIFT");
        Ok(())
    }
}

fn as_in_go(arg: Arg) -> Arg {
    if matches!(arg.get_action(), ArgAction::SetTrue) { switch(arg) } else { arg }
}

fn share(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|it| (0.0..1.0).contains(it));
    share.ok_or("give a share from 0 to below 1, such as 0.075 for 7.5%")
}

fn interval(text: &str) -> Result<Duration, String> {
    let interval = parse_duration(text).map_err(|it| it.to_string())?;
    if interval < Duration::from_mins(1) { Err("give at least 1m".into()) } else { Ok(interval) }
}

#[test]
fn a_wrong_setting_is_named() {
    let check = |flag| Settings::parse(&["--cluster-name=a", flag])?.validate();
    for flag in ["--isolated-vpc", "--enable-zonal-shift=false", "--cluster-endpoint="] {
        check(flag).unwrap();
    }
    for (flag, expected) in [
        ("--cluster-endpoint=example.com", "--cluster-endpoint is"),
        ("--cluster-ca-bundle=-----BEGIN", "not base64"),
        ("--vm-memory-overhead-percent=7.5", "0.075 for 7.5%"),
        ("--vm-memory-overhead-percent=NaN", "0.075 for 7.5%"),
        ("--ami-refresh-interval=5s", "at least 1m"),
        ("--enable-zonal-shift", "not supported"),
    ] {
        let error = check(flag).unwrap_err().to_string();
        assert!(error.contains(expected), "{flag}: {error}");
    }
    for name in ["--cluster-name=", "--cluster-name=prod-*", "--cluster-name=a/b"] {
        assert!(Settings::parse(&[name]).unwrap().validate().is_err(), "{name}");
    }
}
