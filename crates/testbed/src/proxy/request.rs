//! What an HTTP request means to Kubernetes.

use http::{Method, Uri};
use serde_json::Value;
use tokio::time::Instant;

/// A Kubernetes API verb.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Verb {
    /// Reads one object, or a path such as `/version`.
    Get,
    /// Reads a collection.
    List,
    /// Streams changes.
    Watch,
    /// `POST`. An eviction is a create on the `eviction` subresource of `pods`.
    Create,
    /// `PUT`.
    Update,
    /// Any kind of patch, server-side apply included.
    Patch,
    /// Deletes one object or, without a name, a collection.
    Delete,
}

/// A request that reached the proxy. Text fields that do not apply are empty.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// What it does.
    pub verb: Verb,
    /// The plural name, such as `nodes`. Empty for discovery and health checks.
    pub resource: String,
    /// Such as `status` or `eviction`.
    pub subresource: String,
    /// The namespace in the path.
    pub namespace: String,
    /// The object's name, which for a create comes from the body.
    pub name: String,
    /// The body if it is JSON, and null otherwise.
    pub body: Value,
    /// The path and query as sent.
    pub uri: String,
    /// When the proxy received it.
    pub arrived: Instant,
    /// The status code of the proxy's reply, once it has one.
    pub code: Option<u16>,
    /// The API server's status code, once it has answered, even if a rule withheld that answer.
    pub server_code: Option<u16>,
}

impl Request {
    /// Whether it has this verb and resource, with any subresource or none.
    pub fn is(&self, verb: Verb, resource: &str) -> bool {
        self.verb == verb && self.resource == resource
    }

    /// Whether it is a create, update, patch or delete.
    pub fn is_write(&self) -> bool {
        !matches!(self.verb, Verb::Get | Verb::List | Verb::Watch)
    }

    pub(super) fn parse(method: &Method, uri: &Uri, body: &[u8], arrived: Instant) -> Self {
        let segments: Vec<_> = uri.path().split('/').filter(|it| !it.is_empty()).collect();
        let scoped = match segments.as_slice() {
            ["api", _, rest @ ..] | ["apis", _, _, rest @ ..] => rest,
            _ => &[],
        };
        let (namespace, target) = match scoped {
            // A Namespace's own subresources look like resources inside it.
            ["namespaces", _] | ["namespaces", _, "status" | "finalize"] => ("", scoped),
            ["namespaces", namespace, rest @ ..] => (*namespace, rest),
            _ => ("", scoped),
        };
        let [resource, mut name, subresource] =
            [0, 1, 2].map(|index| target.get(index).copied().unwrap_or_default());

        let mut query = uri.query().unwrap_or_default().split('&');
        let verb = match *method {
            Method::POST => Verb::Create,
            Method::PUT => Verb::Update,
            Method::PATCH => Verb::Patch,
            Method::DELETE => Verb::Delete,
            _ if resource.is_empty() || !name.is_empty() => Verb::Get,
            _ if query.any(|pair| matches!(pair, "watch=true" | "watch=1")) => Verb::Watch,
            _ => Verb::List,
        };
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        if verb == Verb::Create && name.is_empty() {
            name = body["metadata"]["name"].as_str().unwrap_or_default();
        }
        Self {
            verb,
            resource: resource.to_owned(),
            subresource: subresource.to_owned(),
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            body,
            uri: uri.to_string(),
            arrived,
            code: None,
            server_code: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Verb::*, *};

    #[test]
    fn parses_verb_and_target() {
        // Expected: namespace, resource, name, subresource.
        let cases = [
            ("GET /version", Get, ",,,"),
            ("GET /apis/apps/v1", Get, ",,,"),
            ("GET /api/v1/nodes?limit=500", List, ",nodes,,"),
            ("GET /api/v1/nodes?watch=false", List, ",nodes,,"),
            ("GET /api/v1/nodes?&watch=true&resourceVersion=1", Watch, ",nodes,,"),
            ("GET /api/v1/namespaces", List, ",namespaces,,"),
            ("GET /api/v1/namespaces/a", Get, ",namespaces,a,"),
            ("PUT /api/v1/namespaces/a/finalize", Update, ",namespaces,a,finalize"),
            ("POST /api/v1/namespaces/a/pods?", Create, "a,pods,from-body,"),
            ("POST /api/v1/namespaces/a/pods/p/eviction", Create, "a,pods,p,eviction"),
            ("PATCH /apis/example.com/v1/things/t/status", Patch, ",things,t,status"),
            ("DELETE /apis/apps/v1/namespaces/a/deployments", Delete, "a,deployments,,"),
        ];
        for (line, verb, target) in cases {
            let (method, uri) = line.split_once(' ').unwrap();
            let body = br#"{"metadata": {"name": "from-body"}}"#;
            let (method, uri) = (method.parse().unwrap(), uri.parse().unwrap());
            let it = Request::parse(&method, &uri, body, Instant::now());
            let actual = [it.namespace, it.resource, it.name, it.subresource].join(",");
            assert_eq!((it.verb, actual.as_str()), (verb, target), "{line}");
        }
    }
}
