//! Replies that the proxy makes up, in the API server's format.

use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::body::Bytes;
use serde_json::{Value, json};

use crate::error::BoxError;

pub(super) type ReplyBody = UnsyncBoxBody<Bytes, BoxError>;
pub(super) type Reply = Response<ReplyBody>;

pub(super) fn failure(code: u16) -> Reply {
    let code = StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    json_reply(code, status(code).to_string().into())
}

/// A watch reports errors inside a successful response.
pub(super) fn expired_watch() -> Reply {
    json_reply(StatusCode::OK, expired_event())
}

pub(super) fn expired_event() -> Bytes {
    format!("{}\n", json!({"type": "ERROR", "object": status(StatusCode::GONE)})).into()
}

fn json_reply(code: StatusCode, body: Bytes) -> Reply {
    let mut reply = Response::new(Full::new(body).map_err(BoxError::from).boxed_unsync());
    *reply.status_mut() = code;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}

fn status(code: StatusCode) -> Value {
    let reason = match code.as_u16() {
        400 => "BadRequest",
        401 => "Unauthorized",
        403 => "Forbidden",
        404 => "NotFound",
        409 => "Conflict",
        410 => "Expired",
        422 => "Invalid",
        429 => "TooManyRequests",
        500 => "InternalError",
        503 => "ServiceUnavailable",
        504 => "Timeout",
        _ => "",
    };
    json!({
        "apiVersion": "v1",
        "kind": "Status",
        "metadata": {},
        "status": "Failure",
        "message": format!("{code}, injected by the testbed's proxy"),
        "reason": reason,
        "code": code.as_u16(),
    })
}
