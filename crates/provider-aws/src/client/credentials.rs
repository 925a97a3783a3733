//! Keeps the credentials from AWS's chain until they are about to expire.

use std::time::{Duration, SystemTime};

use aws_credential_types::{
    Credentials,
    provider::{ProvideCredentials, SharedCredentialsProvider},
};
use aws_smithy_types::error::display::DisplayErrorContext;
use tokio::sync::Mutex;

/// Credentials are renewed this long before they expire.
const MARGIN: Duration = Duration::from_mins(5);
/// How long credentials without an expiry are kept, as their file may change.
const UNDATED: Duration = Duration::from_mins(15);
const BETWEEN_LOADS: Duration = Duration::from_secs(10);

pub(super) struct CredentialsCache {
    chain: Option<SharedCredentialsProvider>,
    /// With the time of the last load.
    kept: Mutex<Option<(Credentials, SystemTime)>>,
}

impl CredentialsCache {
    pub(super) fn new(chain: Option<SharedCredentialsProvider>) -> Self {
        Self { chain, kept: Mutex::default() }
    }

    pub(super) async fn get(&self, now: SystemTime) -> Result<Credentials, String> {
        let mut kept = self.kept.lock().await;
        if let Some((credentials, loaded)) = &*kept {
            let due = credentials.expiry().unwrap_or(*loaded + UNDATED + MARGIN);
            if now + MARGIN < due || now < *loaded + BETWEEN_LOADS {
                return Ok(credentials.clone());
            }
        }
        let chain = self.chain.as_ref().ok_or("there are no AWS credentials")?;
        let loaded = chain.provide_credentials().await;
        // An outage of STS need not stop calls while the old credentials are valid.
        let old = kept.take().map(|it| it.0).filter(|it| it.expiry().is_none_or(|end| now < end));
        let credentials = loaded.or_else(|error| {
            old.ok_or_else(|| {
                format!(
                    "there are no AWS credentials; give the service account a role, or set \
                     AWS_PROFILE: {}",
                    DisplayErrorContext(error)
                )
            })
        })?;
        *kept = Some((credentials.clone(), now));
        Ok(credentials)
    }

    /// Drops credentials that AWS has refused, unless they are new. Says whether it did.
    pub(super) async fn forget(&self) -> bool {
        let is_old = |it: &mut (_, SystemTime)| it.1 + BETWEEN_LOADS <= SystemTime::now();
        self.kept.lock().await.take_if(is_old).is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering};

    use aws_credential_types::provider::{error::CredentialsError, future};

    use super::*;

    /// Gives credentials that expire after one hour and after two, and then fails.
    #[derive(Debug, Default)]
    struct Sts(AtomicU32);

    impl ProvideCredentials for Sts {
        fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
        where
            Self: 'a,
        {
            let call = self.0.fetch_add(1, Ordering::Relaxed) + 1;
            let expiry = SystemTime::UNIX_EPOCH + Duration::from_hours(call.into());
            future::ProvideCredentials::ready(match call {
                ..=2 => Ok(Credentials::new(call.to_string(), "s", None, Some(expiry), "test")),
                _ => Err(CredentialsError::provider_error("down")),
            })
        }
    }

    #[tokio::test]
    async fn credentials_are_renewed_early_and_outlast_an_outage() {
        let cache = CredentialsCache::new(Some(SharedCredentialsProvider::new(Sts::default())));
        for (minute, expected) in
            [(0, Some("1")), (54, Some("1")), (56, Some("2")), (118, Some("2")), (121, None)]
        {
            let got = cache.get(SystemTime::UNIX_EPOCH + Duration::from_mins(minute)).await.ok();
            assert_eq!(got.as_ref().map(Credentials::access_key_id), expected, "{minute}");
        }
    }
}
