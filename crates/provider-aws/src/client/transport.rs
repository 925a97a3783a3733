//! Signs one request and sends it.

use std::time::{Duration, SystemTime};

use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4::SigningParams,
};
use aws_smithy_http_client::{
    Connector,
    proxy::ProxyConfig,
    tls::{Provider, rustls_provider::CryptoMode},
};
use aws_smithy_runtime_api::{
    box_error::BoxError,
    client::{
        http::{HttpConnector, HttpConnectorSettings},
        orchestrator::HttpRequest,
    },
};
use aws_smithy_types::body::SdkBody;
use http_body_util::BodyExt;
use serde_json::Value;

use super::{AwsError, Client, Service, form};

/// Longer than SQS's longest poll.
const TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const USER_AGENT: &str = concat!("joiner/", env!("CARGO_PKG_VERSION"));

pub(super) struct Request {
    pub(super) service: Service,
    pub(super) action: &'static str,
    path: String,
    headers: Vec<(&'static str, String)>,
    /// A request without one is a GET.
    body: String,
}

impl Request {
    pub(super) fn ec2(action: &'static str, input: &Value) -> Self {
        Self::form(Service::Ec2, action, form::encode(action, "2016-11-15", "", input))
    }

    pub(super) fn iam(action: &'static str, input: &Value) -> Self {
        Self::form(Service::Iam, action, form::encode(action, "2010-05-08", "member.", input))
    }

    fn form(service: Service, action: &'static str, body: String) -> Self {
        let kind = "application/x-www-form-urlencoded; charset=utf-8";
        Self {
            service,
            action,
            path: "/".into(),
            headers: vec![("content-type", kind.into())],
            body,
        }
    }

    pub(super) fn json(
        service: Service,
        (target, version): (&str, &str),
        action: &'static str,
        input: &Value,
    ) -> Self {
        let headers = vec![
            ("content-type", format!("application/x-amz-json-{version}")),
            ("x-amz-target", format!("{target}.{action}")),
        ];
        Self { service, action, path: "/".into(), headers, body: input.to_string() }
    }

    pub(super) fn describe_cluster(name: &str) -> Self {
        let name: String = form_urlencoded::byte_serialize(name.as_bytes()).collect();
        let (service, path) = (Service::Eks, format!("/clusters/{name}"));
        Self { service, action: "DescribeCluster", path, headers: Vec::new(), body: String::new() }
    }

    pub(super) fn only_reads(&self) -> bool {
        ["Describe", "Get", "List"].iter().any(|verb| self.action.starts_with(verb))
    }
}

/// HTTPS with the system's roots and the proxy that the environment names.
pub(super) fn connector(settings: Option<HttpConnectorSettings>) -> Connector {
    let default = || HttpConnectorSettings::builder().connect_timeout(CONNECT_TIMEOUT).build();
    let builder = Connector::builder().connector_settings(settings.unwrap_or_else(default));
    let builder = builder.proxy_config(ProxyConfig::from_env());
    builder.tls_provider(Provider::Rustls(CryptoMode::Ring)).build()
}

impl Client {
    pub(super) async fn send_once(&self, request: &Request) -> Result<String, AwsError> {
        let action = request.action;
        let signed = self.sign(request).await.map_err(|it| AwsError::not_sent(action, it))?;
        let exchange = async {
            let reply = self.http.call(signed).await?;
            let code = reply.headers().get("x-amzn-errortype").map(String::from);
            let status = reply.status();
            let body =
                reply.into_body().collect().await.map_err(anyhow::Error::from_boxed)?.to_bytes();
            anyhow::Ok((status, code, String::from_utf8(body.into())?))
        };
        match tokio::time::timeout(TIMEOUT, exchange).await {
            Ok(Ok((status, _, body))) if status.is_success() => Ok(body),
            Ok(Ok((status, code, body))) => {
                Err(AwsError::of_reply(action, status.as_u16(), code.as_deref(), &body))
            }
            Ok(Err(error)) => Err(AwsError::of_connection(action, error)),
            Err(_) => Err(AwsError::unknown(action, format_args!("no reply in {TIMEOUT:?}"))),
        }
    }

    async fn sign(&self, request: &Request) -> Result<HttpRequest, BoxError> {
        let (address, region) = request.service.endpoint(&self.config, &self.region)?;
        let url = address + &request.path;
        let method = if request.body.is_empty() { "GET" } else { "POST" };
        let headers = || request.headers.iter().map(|(name, value)| (*name, value.as_str()));
        let mut signed = http::Request::builder().method(method).uri(&url);
        // The signer panics on an address without a host.
        if signed.uri_ref().is_none_or(|it| it.scheme().is_none() || it.host().is_none()) {
            return Err(format!("the endpoint {url:?} is not a URL").into());
        }

        let identity = self.credentials.get(SystemTime::now()).await?.into();
        let params = SigningParams::builder().identity(&identity).region(region);
        let params = params.name(request.service.name()).time(SystemTime::now());
        let params = params.settings(SigningSettings::default()).build()?.into();
        let body = SignableBody::Bytes(request.body.as_bytes());
        let (added, _) =
            sign(SignableRequest::new(method, &url, headers(), body)?, &params)?.into_parts();
        for (name, value) in headers() {
            signed = signed.header(name, value);
        }
        for (name, value) in added.headers() {
            signed = signed.header(name, value);
        }
        let signed = signed.header("user-agent", USER_AGENT);
        Ok(signed.body(SdkBody::from(request.body.as_str()))?.try_into()?)
    }
}
