//! What a client asks, and how it is refused.

use std::fmt;

use serde_json::{Value, json};

/// A kind of write.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Verb {
    Create,
    Update,
    Delete,
    Evict,
}

/// A request. The parts of its path that do not apply are empty.
#[derive(Debug, Default)]
pub(crate) struct Request {
    pub(super) method: http::Method,
    pub(super) api_version: String,
    pub(super) namespace: String,
    pub(super) plural: String,
    pub(super) name: String,
    pub(super) subresource: String,
    pub(super) content_type: String,
    query: Vec<(String, String)>,
    pub(super) body: Value,
}

impl Request {
    pub(super) fn parse(head: &http::request::Parts, body: &[u8]) -> Self {
        let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let content_type = head.headers.get(http::header::CONTENT_TYPE);
        let mut path = head.uri.path().split('/').skip(1);
        let length = if path.next() == Some("api") { 1 } else { 2 };
        let api_version = path.by_ref().take(length).collect::<Vec<_>>().join("/");
        let mut rest: Vec<_> = path.collect();
        let has_namespace = rest.len() > 2 && rest[0] == "namespaces";
        let namespace = has_namespace.then(|| rest.drain(..2).next_back()).flatten();
        let part = |index: usize| rest.get(index).copied().unwrap_or_default().to_owned();
        Self {
            method: head.method.clone(),
            api_version,
            namespace: namespace.unwrap_or_default().into(),
            plural: part(0),
            name: part(1),
            subresource: part(2),
            content_type: content_type.and_then(|it| it.to_str().ok()).unwrap_or_default().into(),
            query: query.into_owned().collect(),
            body: serde_json::from_slice(body).unwrap_or_default(),
        }
    }

    pub(super) fn parameter(&self, key: &str) -> Option<&str> {
        let found = self.query.iter().find(|(name, value)| name == key && !value.is_empty());
        found.map(|(_, value)| value.as_str())
    }

    pub(super) fn is_write(&self) -> bool {
        self.method != http::Method::GET
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { method, plural, name, subresource, body, .. } = self;
        write!(f, "{method} {plural}/{name} {subresource} {body}")
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Refusal {
    pub(crate) code: u16,
    reason: &'static str,
    message: String,
}

impl Refusal {
    pub(crate) fn new(code: u16, message: impl Into<String>) -> Self {
        let reason = match code {
            400 => "BadRequest",
            404 => "NotFound",
            409 => "Conflict",
            410 => "Expired",
            422 => "Invalid",
            429 => "TooManyRequests",
            _ => "",
        };
        Self { code, reason, message: message.into() }
    }

    pub(super) fn not_found(plural: &str, name: &str) -> Self {
        Self::new(404, format!("{plural} {name:?} not found"))
    }

    pub(super) fn exists(plural: &str, name: &str) -> Self {
        Self {
            reason: "AlreadyExists",
            ..Self::new(409, format!("{plural} {name:?} already exists"))
        }
    }

    /// Guessing an answer could hide a fault.
    pub(super) fn not_modelled(what: &str) -> Self {
        Self::new(501, format!("the simulated API server has no {what}"))
    }

    pub(super) fn status(&self) -> Value {
        let Self { code, reason, message } = self;
        json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message})
    }
}
