//! Calls AWS. Credentials, regions and signatures come from AWS's own crates.
//!
//! An input is JSON with the names that go on the wire, and a reply is any type that serde reads.
//! Every call may be sent more than once, so it must be safe to repeat.

mod credentials;
mod endpoint;
mod error;
pub(crate) mod form;
mod limits;
mod transport;
mod xml;

use std::time::Duration;

use aws_config::{BehaviorVersion, SdkConfig};
use backon::{BackoffBuilder, ExponentialBuilder};
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::{credentials::CredentialsCache, endpoint::Service, limits::Limits, transport::Request};
pub(crate) use self::{
    error::AwsError,
    form::{filter, tag_list},
    xml::{Items, Tags},
};

const ATTEMPTS: usize = 4;

/// A connection to the services of one region.
pub(crate) struct Client {
    config: SdkConfig,
    region: String,
    http: aws_smithy_http_client::Connector,
    credentials: CredentialsCache,
    limits: Limits,
}

/// Reads the region, the credentials and the endpoints as every AWS tool does.
pub async fn load_config() -> SdkConfig {
    let http = aws_smithy_http_client::Builder::new()
        .build_with_connector_fn(|settings, _| transport::connector(settings.cloned()));
    aws_config::defaults(BehaviorVersion::latest()).http_client(http).load().await
}

impl Client {
    pub(crate) fn new(config: SdkConfig) -> anyhow::Result<Self> {
        let Some(region) = config.region().map(ToString::to_string) else {
            anyhow::bail!("the aws provider needs a region; set AWS_REGION");
        };
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        anyhow::ensure!(
            !region.is_empty() && region.chars().all(is_plain),
            "{region:?} is not a region; set AWS_REGION to one such as us-east-1"
        );
        let credentials = CredentialsCache::new(config.credentials_provider());
        let (http, limits) = (transport::connector(None), Limits::default());
        Ok(Self { config, region, http, credentials, limits })
    }

    pub(crate) fn region(&self) -> &str {
        &self.region
    }

    /// Calls EC2. `T` has the children of the reply's root element.
    pub(crate) async fn ec2<T: DeserializeOwned>(
        &self,
        action: &'static str,
        input: &Value,
    ) -> Result<T, AwsError> {
        xml::read(action, &self.send(Request::ec2(action, input)).await?)
    }

    /// Every page of a listing of EC2. `input` should have `MaxResults`, unless it names IDs.
    pub(crate) async fn ec2_pages<T: DeserializeOwned>(
        &self,
        action: &'static str,
        mut input: Value,
    ) -> Result<Vec<T>, AwsError> {
        let mut pages = Vec::new();
        loop {
            let text = self.send(Request::ec2(action, &input)).await?;
            pages.push(xml::read(action, &text)?);
            match xml::text_of(&text, "nextToken") {
                Some(token) if input["NextToken"] == token => {
                    return Err(AwsError::unknown(action, "a page names itself as the next"));
                }
                Some(token) => input["NextToken"] = token.into(),
                None => return Ok(pages),
            }
        }
    }

    /// Calls IAM. `T` has the children of the reply's root element, such as `GetRoleResult`.
    pub(crate) async fn iam<T: DeserializeOwned>(
        &self,
        action: &'static str,
        input: &Value,
    ) -> Result<T, AwsError> {
        xml::read(action, &self.send(Request::iam(action, input)).await?)
    }

    pub(crate) async fn ssm<T: DeserializeOwned>(
        &self,
        action: &'static str,
        input: &Value,
    ) -> Result<T, AwsError> {
        self.json(Request::json(Service::Ssm, ("AmazonSSM", "1.1"), action, input)).await
    }

    pub(crate) async fn sqs<T: DeserializeOwned>(
        &self,
        action: &'static str,
        input: &Value,
    ) -> Result<T, AwsError> {
        self.json(Request::json(Service::Sqs, ("AmazonSQS", "1.0"), action, input)).await
    }

    /// Calls the Price List service, in the nearest region that has it.
    pub(crate) async fn pricing<T: DeserializeOwned>(
        &self,
        action: &'static str,
        input: &Value,
    ) -> Result<T, AwsError> {
        let protocol = ("AWSPriceListService", "1.1");
        self.json(Request::json(Service::Pricing, protocol, action, input)).await
    }

    /// Calls EKS's DescribeCluster.
    pub(crate) async fn describe_cluster<T: DeserializeOwned>(
        &self,
        name: &str,
    ) -> Result<T, AwsError> {
        self.json(Request::describe_cluster(name)).await
    }

    async fn json<T: DeserializeOwned>(&self, request: Request) -> Result<T, AwsError> {
        let action = request.action;
        let text = self.send(request).await?;
        serde_json::from_str(if text.is_empty() { "{}" } else { &text })
            .map_err(|error| AwsError::unreadable(action, error))
    }

    /// Sends `request` within the rate limits, and again after a failure that may pass.
    async fn send(&self, request: Request) -> Result<String, AwsError> {
        let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(200));
        let mut delays = delays.with_jitter().with_max_times(ATTEMPTS - 1).build();
        let mut in_doubt = None;
        loop {
            self.limits.wait(request.service, request.action).await;
            let error = match self.send_once(&request).await {
                Ok(text) => return Ok(text),
                Err(error) => error,
            };
            tracing::debug!("{error}");
            let is_stale = error.is_about_credentials() && self.credentials.forget().await;
            let Some(delay) = delays.next().filter(|_| is_stale || error.is_outage()) else {
                // A refusal of the repeat does not show that the first request did nothing.
                return Err(match in_doubt {
                    Some(first) if error.is_refusal() && !request.only_reads() => first,
                    _ => error,
                });
            };
            if !error.is_refusal() {
                in_doubt = Some(error);
            }
            tokio::time::sleep(delay).await;
        }
    }
}

/// The settings for a simulated account at `endpoint`. Nothing is read from the environment.
#[cfg(test)]
pub(crate) fn local_config(endpoint: &str) -> SdkConfig {
    use aws_credential_types::{Credentials, provider::SharedCredentialsProvider};
    use testbed::aws::{ACCESS_KEY, REGION, SECRET_KEY};

    let credentials = Credentials::new(ACCESS_KEY, SECRET_KEY, None, None, "test");
    let config = SdkConfig::builder().region(aws_config::Region::new(REGION));
    let config = config.credentials_provider(SharedCredentialsProvider::new(credentials));
    config.endpoint_url(endpoint).build()
}
