//! How to reach a server on loopback, as a client or as a kubeconfig.

use std::path::PathBuf;

use kube::{Client, Config};
use serde_json::json;

use crate::{Result, error::Context};

/// A loopback port, spoken to over TLS if it has credentials and over plain HTTP if not.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    pub(crate) port: u16,
    pub(crate) credentials: Option<Credentials>,
}

/// The certificate that a server must present, and the token that it accepts.
#[derive(Clone, Debug)]
pub(crate) struct Credentials {
    pub(crate) certificate_der: Vec<u8>,
    pub(crate) certificate_file: PathBuf,
    pub(crate) token: String,
}

impl Endpoint {
    pub(crate) fn plain(port: u16) -> Self {
        Self { port, credentials: None }
    }

    pub(crate) fn url(&self) -> String {
        let scheme = if self.credentials.is_some() { "https" } else { "http" };
        format!("{scheme}://127.0.0.1:{}", self.port)
    }

    /// Bypasses kube's kubeconfig loader, which would pick up `HTTPS_PROXY`.
    pub(crate) fn client(&self) -> Result<Client> {
        // With two providers compiled in, rustls panics rather than choose.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but kube uses it")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut config = Config::new(self.url().parse().step("parse the server's address")?);
        config.default_retry = false;
        config.disable_compression = true;
        // With no list at all, each client would load the system's roots.
        config.root_cert = Some(Vec::new());
        if let Some(credentials) = &self.credentials {
            config.root_cert = Some(vec![credentials.certificate_der.clone()]);
            config.auth_info.token = Some(credentials.token.clone().into());
        }
        Client::try_from(config).step("build a client")
    }

    pub(crate) fn kubeconfig(&self) -> String {
        let mut cluster = json!({"server": self.url()});
        let mut user = json!({});
        if let Some(credentials) = &self.credentials {
            cluster["certificate-authority"] =
                credentials.certificate_file.to_string_lossy().into();
            user["token"] = credentials.token.as_str().into();
        }
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "testbed",
            "clusters": [{"name": "testbed", "cluster": cluster}],
            "users": [{"name": "testbed", "user": user}],
            "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": "testbed"}}],
        });
        format!("{kubeconfig:#}\n")
    }
}
