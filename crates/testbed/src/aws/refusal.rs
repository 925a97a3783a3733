//! The errors that the simulation answers with.

pub(super) type Answer<T = serde_json::Value> = Result<T, Refusal>;

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Refusal {
    pub(super) status: u16,
    pub(super) code: &'static str,
    pub(super) message: String,
    pub(super) is_mistake: bool,
}

impl Refusal {
    /// One that a correct client can meet too.
    pub(super) fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into(), is_mistake: false }
    }

    pub(super) fn mistake(code: &'static str, message: impl Into<String>) -> Self {
        Self::new(400, code, message).into_mistake()
    }

    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self::mistake("InvalidParameterValue", message)
    }

    pub(super) fn denied(service: &str, why: &str) -> Self {
        let (status, code) = match service {
            "ec2" => (403, "UnauthorizedOperation"),
            "iam" | "sqs" => (403, "AccessDenied"),
            "eks" => (403, "AccessDeniedException"),
            _ => (400, "AccessDeniedException"),
        };
        Self::new(status, code, format!("You are not authorized to perform this operation: {why}"))
    }

    pub(super) fn throttled(service: &str) -> Self {
        let (status, code) = match service {
            "ec2" => (503, "RequestLimitExceeded"),
            "iam" => (400, "Throttling"),
            "sqs" => (403, "RequestThrottled"),
            "eks" => (429, "TooManyRequestsException"),
            _ => (400, "ThrottlingException"),
        };
        Self::new(status, code, "Request limit exceeded.")
    }

    pub(super) fn into_mistake(self) -> Self {
        Self { is_mistake: true, ..self }
    }
}
