//! Where each service is.

use aws_config::SdkConfig;
use aws_types::service_config::ServiceConfigKey;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Service {
    Ec2,
    Eks,
    Iam,
    Pricing,
    Sqs,
    Ssm,
}

/// The start of a partition's regions, its domain, and the region that has its IAM.
const PARTITIONS: &[(&str, &str, &str)] = &[
    ("cn-", "amazonaws.com.cn", "cn-north-1"),
    ("us-gov-", "amazonaws.com", "us-gov-west-1"),
    ("us-iso-", "c2s.ic.gov", "us-iso-east-1"),
    ("us-isob-", "sc2s.sgov.gov", "us-isob-east-1"),
    ("us-isof-", "csp.hci.ic.gov", "us-isof-south-1"),
    ("eu-isoe-", "cloud.adc-e.uk", "eu-isoe-west-1"),
    ("eusc-", "amazonaws.eu", "eusc-de-east-1"),
];

impl Service {
    /// Its name in a signature and in the settings.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Ec2 => "ec2",
            Self::Eks => "eks",
            Self::Iam => "iam",
            Self::Pricing => "pricing",
            Self::Sqs => "sqs",
            Self::Ssm => "ssm",
        }
    }

    /// Its address without a final slash, and the region to sign for.
    pub(super) fn endpoint<'a>(
        self,
        config: &SdkConfig,
        region: &'a str,
    ) -> Result<(String, &'a str), String> {
        let (host, region) = self.host(region);
        let key = ServiceConfigKey::builder().service_id(self.name());
        let key = key.env("AWS_ENDPOINT_URL").profile("endpoint_url").build().ok();
        let own = config.service_config().zip(key).and_then(|(it, key)| it.load_config(key));
        if let Some(url) = own.as_deref().or(config.endpoint_url()) {
            return Ok((url.trim_end_matches('/').into(), region));
        }
        if config.use_fips() == Some(true) || config.use_dual_stack() == Some(true) {
            return Err(format!(
                "FIPS and dual-stack endpoints must be named; set AWS_ENDPOINT_URL_{}",
                self.name().to_uppercase()
            ));
        }
        Ok((format!("https://{host}"), region))
    }

    fn host(self, region: &str) -> (String, &str) {
        let partition = PARTITIONS.iter().find(|it| region.starts_with(it.0));
        let &(prefix, domain, home) = partition.unwrap_or(&("", "amazonaws.com", "us-east-1"));
        match (self, prefix) {
            (Self::Iam, "") => (format!("iam.{domain}"), home),
            (Self::Iam, "us-gov-") => (format!("iam.us-gov.{domain}"), home),
            (Self::Iam, _) => (format!("iam.{home}.{domain}"), home),
            (Self::Pricing, _) => {
                let nearest = match (prefix, region.split('-').next()) {
                    ("cn-", _) => "cn-northwest-1",
                    ("", Some("ap")) => "ap-south-1",
                    ("", Some("eu")) => "eu-central-1",
                    _ => home,
                };
                (format!("api.pricing.{nearest}.{domain}"), nearest)
            }
            _ => (format!("{}.{region}.{domain}", self.name()), region),
        }
    }
}

#[test]
fn each_partition_has_its_hosts() {
    use Service::*;
    for (service, region, host, signed) in [
        (Ec2, "eu-west-1", "ec2.eu-west-1.amazonaws.com", "eu-west-1"),
        (Sqs, "cn-north-1", "sqs.cn-north-1.amazonaws.com.cn", "cn-north-1"),
        (Iam, "eu-west-1", "iam.amazonaws.com", "us-east-1"),
        (Iam, "us-gov-east-1", "iam.us-gov.amazonaws.com", "us-gov-west-1"),
        (Iam, "cn-northwest-1", "iam.cn-north-1.amazonaws.com.cn", "cn-north-1"),
        (Pricing, "sa-east-1", "api.pricing.us-east-1.amazonaws.com", "us-east-1"),
        (Pricing, "eu-west-1", "api.pricing.eu-central-1.amazonaws.com", "eu-central-1"),
    ] {
        let found = service.endpoint(&SdkConfig::builder().build(), region);
        assert_eq!(found, Ok((format!("https://{host}"), signed)));
    }
    let fips = SdkConfig::builder().use_fips(true).build();
    assert!(Ssm.endpoint(&fips, "us-east-1").unwrap_err().ends_with("AWS_ENDPOINT_URL_SSM"));
}
