//! Plain JSON requests, straight to the API server.

use anyhow::{Context, Result};
use http::{Method, Request, header::CONTENT_TYPE};
use joiner_checker::Object;
use serde_json::{Value, json};

/// Each call gives `None` if the object is gone or has changed, which churn makes routine.
pub(crate) struct Api(pub(crate) kube::Client);

impl Api {
    async fn send(
        &self,
        method: Method,
        url: &str,
        form: &str,
        body: &Value,
    ) -> Result<Option<Value>> {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request = Request::builder().method(&method).uri(url);
        let request = request.header(CONTENT_TYPE, format!("application/{form}")).body(body)?;
        match self.0.request(request).await {
            Ok(reply) => Ok(Some(reply)),
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(None),
            Err(error) => Err(error).with_context(|| format!("{method} {url}")),
        }
    }

    pub(crate) async fn get(&self, url: &str) -> Result<Option<Value>> {
        self.send(Method::GET, url, "json", &Value::Null).await
    }

    pub(crate) async fn create(&self, url: &str, object: &Value) -> Result<Value> {
        let created = self.send(Method::POST, url, "json", object).await?;
        created.with_context(|| format!("cannot create {} in {url}", object.name()))
    }

    pub(crate) async fn merge(&self, url: &str, patch: &Value) -> Result<Option<Value>> {
        self.send(Method::PATCH, url, "merge-patch+json", patch).await
    }

    /// Adds to lists such as finalizers and conditions, where a merge would replace them.
    pub(crate) async fn extend(&self, url: &str, patch: &Value) -> Result<Option<Value>> {
        self.send(Method::PATCH, url, "strategic-merge-patch+json", patch).await
    }

    /// Applies a JSON Patch, which can take one entry out of a list.
    pub(crate) async fn edit(&self, url: &str, steps: &Value) -> Result<Option<Value>> {
        self.send(Method::PATCH, url, "json-patch+json", steps).await
    }

    pub(crate) async fn delete(&self, url: &str) -> Result<()> {
        self.send(Method::DELETE, url, "json", &json!({"gracePeriodSeconds": 0})).await.map(drop)
    }

    /// The revision that etcd is at now.
    pub(crate) async fn revision(&self) -> Result<u64> {
        let list = self.get("/api/v1/namespaces/default/limitranges").await?;
        Ok(list.context("cannot read the current revision")?.revision())
    }
}
