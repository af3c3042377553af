//! Errors in E2B's shapes.

use axum::body::Bytes;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use coppice_runtime::{Error, ErrorKind};
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Reply;

#[derive(Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn unsupported(what: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::NOT_IMPLEMENTED, format!("coppice doesn't support {what}"))
    }

    /// What `envd`'s proxy says of a sandbox that isn't running. The SDKs look for these words.
    pub fn gone() -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "The sandbox was not found")
    }

    pub fn refused(refusal: &coppice_runtime::api::Refusal) -> Self {
        Self::new(StatusCode::FORBIDDEN, format!("refused by {}: {}", refusal.by, refusal.reason))
    }

    /// As the REST API has it.
    pub fn to_json(&self) -> Value {
        json!({ "code": self.status.as_u16(), "message": self.message })
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match (error.errno.map(Errno::from_raw_os_error), error.kind) {
            (_, ErrorKind::Invalid) => StatusCode::BAD_REQUEST,
            (_, ErrorKind::NotFound) => StatusCode::NOT_FOUND,
            (Some(Errno::ACCESS | Errno::PERM | Errno::ROFS), _) => StatusCode::FORBIDDEN,
            (Some(Errno::NOSPC | Errno::DQUOT), _) => StatusCode::INSUFFICIENT_STORAGE,
            (Some(_), _) => StatusCode::BAD_REQUEST,
            // The SDKs take 409 to mean that what was asked for is so already.
            (_, ErrorKind::Conflict) => StatusCode::UNPROCESSABLE_ENTITY,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error.message + &error.hint.map(|hint| format!(" ({hint})")).unwrap_or_default())
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Error::from(error).into()
    }
}

pub fn json_response(status: StatusCode, value: &Value) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        json_response(self.status, &self.to_json())
    }
}

/// An empty body stands for an empty object.
pub fn parse<T: DeserializeOwned>(body: &Bytes) -> Reply<T> {
    serde_json::from_slice(if body.is_empty() { b"{}" } else { body })
        .map_err(|cause| Failure::invalid(format!("malformed request: {cause}")))
}

/// Refuses each of these fields that asks for anything, so that nothing seems to be done that isn't.
pub fn refuse_rest(fields: &serde_json::Map<String, Value>, ignored: &[&str]) -> Reply<()> {
    let is_empty = |value: &Value| [json!(null), json!(false), json!(""), json!([]), json!({})].contains(value);
    match fields.iter().find(|(name, value)| !is_empty(value) && !ignored.contains(&name.as_str())) {
        Some((name, _)) => Err(Failure::unsupported(name)),
        None => Ok(()),
    }
}
