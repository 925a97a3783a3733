//! How a call to AWS fails.

use std::fmt::Display;

use hyper_util::client::legacy;
use lifecycle_core::text::one_line;
use serde::Deserialize;

use super::xml;

/// The most characters of AWS's own text that an error keeps.
const MESSAGE: usize = 600;
const THROTTLED: &[&str] = &[
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
];

/// Why a call failed.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum AwsError {
    /// AWS has refused the request, and done nothing.
    #[error("{action}: {code}: {message}")]
    Refused { action: &'static str, code: String, message: String },
    /// The request was never sent.
    #[error("{action} was not sent: {cause}")]
    NotSent { action: &'static str, cause: String },
    /// No connection could be made.
    #[error("{action} was not sent: {cause}")]
    Unreachable { action: &'static str, cause: String },
    /// The request may have taken effect.
    #[error("{action} failed: {cause}")]
    Unknown { action: &'static str, cause: String },
}

impl AwsError {
    pub(crate) fn refused(action: &'static str, code: &str, message: &str) -> Self {
        Self::Refused { action, code: one_line(code, 100), message: one_line(message, MESSAGE) }
    }

    pub(super) fn not_sent(action: &'static str, cause: impl Display) -> Self {
        Self::NotSent { action, cause: one_line(&cause.to_string(), MESSAGE) }
    }

    pub(crate) fn unknown(action: &'static str, cause: impl Display) -> Self {
        Self::Unknown { action, cause: one_line(&cause.to_string(), MESSAGE) }
    }

    /// The error of a request that got no complete reply.
    pub(super) fn of_connection(action: &'static str, error: anyhow::Error) -> Self {
        let cause = one_line(&format!("{error:#}"), MESSAGE);
        let mut causes = error.chain().filter_map(|it| it.downcast_ref::<legacy::Error>());
        if causes.any(legacy::Error::is_connect) {
            return Self::Unreachable { action, cause };
        }
        Self::Unknown { action, cause }
    }

    pub(super) fn unreadable(action: &'static str, cause: impl Display) -> Self {
        Self::unknown(action, format_args!("the reply cannot be read: {cause}"))
    }

    /// The error in a reply whose `status` is not a success. EKS has the code in a `header`.
    pub(super) fn of_reply(
        action: &'static str,
        status: u16,
        header: Option<&str>,
        body: &str,
    ) -> Self {
        #[derive(Default, Deserialize)]
        struct Json {
            #[serde(rename = "__type")]
            code: Option<String>,
            #[serde(alias = "Message")]
            message: Option<String>,
        }
        let json: Json = serde_json::from_str(body).unwrap_or_default();
        let code = json.code.or(header.map(Into::into)).or_else(|| xml::text_of(body, "Code"));
        // JSON's codes may look like `namespace#Code:address`.
        let code = code.as_deref().and_then(|it| it.split(':').next()?.rsplit('#').next());
        let message = json.message.or_else(|| xml::text_of(body, "Message")).unwrap_or_default();
        match code {
            Some(code) if (400..500).contains(&status) || THROTTLED.contains(&code) => {
                Self::refused(action, code, &message)
            }
            Some(code) => Self::unknown(action, format_args!("{code}: {message}")),
            None => Self::unknown(action, format_args!("HTTP {status}")),
        }
    }

    /// AWS's code of a refusal, such as `NoSuchEntity`.
    pub(crate) fn code(&self) -> Option<&str> {
        match self {
            Self::Refused { code, .. } => Some(code),
            _ => None,
        }
    }

    /// Whether AWS has refused the request with `code`.
    pub(crate) fn is(&self, code: &str) -> bool {
        self.code() == Some(code)
    }

    /// Whether it is certain that nothing was done.
    pub(crate) fn is_refusal(&self) -> bool {
        !matches!(self, Self::Unknown { .. })
    }

    pub(crate) fn is_throttled(&self) -> bool {
        self.code().is_some_and(|code| THROTTLED.contains(&code))
    }

    /// Whether the same request may work later.
    pub(crate) fn is_outage(&self) -> bool {
        self.is_throttled() || matches!(self, Self::Unreachable { .. } | Self::Unknown { .. })
    }

    pub(super) fn is_about_credentials(&self) -> bool {
        let codes = ["AuthFailure", "ExpiredToken", "ExpiredTokenException", "RequestExpired"];
        codes.iter().any(|code| self.is(code))
    }
}

impl From<AwsError> for cloudprovider::Error {
    fn from(error: AwsError) -> Self {
        if error.is_throttled() {
            Self::Throttled { retry_after: None }
        } else {
            Self::other(error)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_code_from_aws_makes_a_refusal() {
        let ec2 = |code| {
            format!(
                "<Response><Errors><Error><Code>{code}</Code><Message>a &lt;\nb</Message></Error>\
                 </Errors></Response>"
            )
        };
        let sqs = r#"{"__type":"com.amazonaws.sqs#QueueDoesNotExist","message":"no"}"#;
        for (status, header, body, expected) in [
            (403, None, ec2("UnauthorizedOperation"), Some("UnauthorizedOperation")),
            (503, None, ec2("RequestLimitExceeded"), Some("RequestLimitExceeded")),
            (500, None, ec2("InternalError"), None),
            (400, None, sqs.into(), Some("QueueDoesNotExist")),
            (404, Some("NotFoundException:http://a/#b"), "{}".into(), Some("NotFoundException")),
            (403, None, "<html>a proxy</html>".into(), None),
        ] {
            let error = AwsError::of_reply("Call", status, header, &body);
            assert_eq!(
                (error.code(), error.is_refusal()),
                (expected, expected.is_some()),
                "{body}"
            );
            assert!(!error.to_string().contains(['\n', '&']), "{error}");
        }
    }
}
