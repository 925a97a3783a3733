//! Verifies Signature Version 4.

use http::request::Parts;
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use ring::{digest, hmac};

use super::{
    ACCESS_KEY, READER_KEY, REGION, SECRET_KEY,
    refusal::{Answer, Refusal},
};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const MAX_SKEW_SECONDS: i64 = 300;

/// What the `Authorization` header says.
#[derive(Default)]
pub(super) struct Claim<'a> {
    pub(super) key: &'a str,
    pub(super) service: &'a str,
    scope: &'a str,
    headers: &'a str,
    signature: &'a str,
}

pub(super) fn header<'a>(head: &'a Parts, name: &str) -> &'a str {
    head.headers.get(name).and_then(|it| it.to_str().ok()).unwrap_or_default()
}

impl<'a> Claim<'a> {
    pub(super) fn of(head: &'a Parts) -> Option<Self> {
        let fields = header(head, "authorization").strip_prefix(ALGORITHM)?;
        let field = |name| fields.split(',').find_map(|it| it.trim().strip_prefix(name));
        let (key, scope) = field("Credential=")?.split_once('/')?;
        let (headers, signature) = (field("SignedHeaders=")?, field("Signature=")?);
        Some(Self { key, service: scope.split('/').nth(2)?, scope, headers, signature })
    }

    pub(super) fn verify(&self, head: &Parts, body: &[u8]) -> Answer<()> {
        let refuse = |why: &str| {
            let (status, code) = match self.service {
                "ec2" => (401, "AuthFailure"),
                _ => (403, "SignatureDoesNotMatch"),
            };
            Err(Refusal::new(status, code, why).into_mistake())
        };
        if ![ACCESS_KEY, READER_KEY].contains(&self.key) {
            return refuse("The access key is missing or unknown");
        }
        let date = header(head, "x-amz-date");
        let signed = DateTime::strptime("%Y%m%dT%H%M%SZ", date)
            .and_then(|it| TimeZone::UTC.to_timestamp(it));
        if !signed
            .is_ok_and(|at| Timestamp::now().duration_since(at).as_secs().abs() <= MAX_SKEW_SECONDS)
        {
            return refuse("The signature has expired, or has no date");
        }
        let regions: &[&str] = match self.service {
            "pricing" => &["us-east-1", "eu-central-1", "ap-south-1"],
            // SDKs sign for their own region when they are given an endpoint.
            "iam" => &["us-east-1", REGION],
            _ => &[REGION],
        };
        let day = date.get(..8).unwrap_or_default();
        if !regions
            .iter()
            .any(|it| self.scope == format!("{day}/{it}/{}/aws4_request", self.service))
        {
            return refuse(&format!(
                "The credential must be scoped to today and one of {regions:?}"
            ));
        }
        let is_signed = |name: &str| self.headers.split(';').any(|it| it == name);
        let names = head.headers.keys().map(http::HeaderName::as_str);
        let mut needed = names.filter(|it| *it == "host" || it.starts_with("x-amz-"));
        if !needed.all(is_signed) {
            return refuse("Host and every X-Amz header must be signed");
        }
        if self.signature != signature(head, body, self.scope, self.headers, SECRET_KEY) {
            return refuse("The signature does not match the request");
        }
        Ok(())
    }
}

/// No request of the simulation has a query, or a path that needs escaping.
pub(super) fn signature(
    head: &Parts,
    body: &[u8],
    scope: &str,
    headers: &str,
    secret: &str,
) -> String {
    let line = |name| {
        format!("{name}:{}\n", header(head, name).split_whitespace().collect::<Vec<_>>().join(" "))
    };
    let lines: String = headers.split(';').map(line).collect();
    let (method, path, query) =
        (&head.method, head.uri.path(), head.uri.query().unwrap_or_default());
    let request = format!("{method}\n{path}\n{query}\n{lines}\n{headers}\n{}", sha256(body));
    let text = format!(
        "{ALGORITHM}\n{}\n{scope}\n{}",
        header(head, "x-amz-date"),
        sha256(request.as_bytes())
    );
    let sign = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    hex(&scope.split('/').chain([text.as_str()]).fold(format!("AWS4{secret}").into_bytes(), sign))
}

fn sha256(bytes: &[u8]) -> String {
    hex(digest::digest(&digest::SHA256, bytes).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
