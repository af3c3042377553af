use std::io;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What went wrong, with its cause and, where there is one, the next step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{message}")]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    pub hint: Option<String>,
    /// All that stand in the way of a merge or an apply.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<String>,
    /// Linux's number for the cause, if that is a branch's file or program, or a timeout.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub errno: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request makes no sense, whatever the store holds.
    Invalid,
    NotFound,
    /// The request is at odds with how things are now.
    Conflict,
    Failed,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hint: None, paths: Vec::new(), errno: None }
    }

    /// For a branch's file or program.
    #[doc(hidden)]
    pub fn of_io(subject: &str, error: &io::Error) -> Self {
        let kind = if error.kind() == io::ErrorKind::NotFound { ErrorKind::NotFound } else { ErrorKind::Conflict };
        let cause = error.to_string();
        let cause = cause.split(" (os error").next().unwrap_or_default();
        Self { errno: error.raw_os_error(), ..Self::new(kind, format!("{subject}: {cause}")) }
    }

    #[doc(hidden)]
    pub fn with_errno(self, errno: i32) -> Self {
        Self { errno: Some(errno), ..self }
    }

    #[doc(hidden)]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    #[doc(hidden)]
    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    #[doc(hidden)]
    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    #[doc(hidden)]
    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Adds another way out to the hint that it has.
    #[doc(hidden)]
    pub fn or_hint(self, other: &str) -> Self {
        let hint = self.hint.as_ref().map_or_else(|| other.to_owned(), |hint| format!("{hint}; or {other}"));
        self.hint(hint)
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let own = error.downcast_ref::<Self>();
        let hint = error.chain().find_map(hint_for).map(str::to_owned).or_else(|| own?.hint.clone());
        Self {
            kind: own.map_or(ErrorKind::Failed, |own| own.kind),
            message: format!("{error:#}"),
            hint,
            errno: own.and_then(|own| own.errno),
            paths: own.map(|own| own.paths.clone()).unwrap_or_default(),
        }
    }
}

fn hint_for(cause: &(dyn std::error::Error + 'static)) -> Option<&'static str> {
    use coppice_trace::Error as Trace;
    let kind = match cause.downcast_ref::<Trace>() {
        Some(Trace::Newer { .. }) => return Some("a newer coppice wrote it; upgrade coppice"),
        Some(Trace::Damaged(_) | Trace::Missing(_)) => {
            return Some("`coppice verify` lists the steps that this affects");
        }
        Some(Trace::DamagedIndex(_)) => {
            return Some(
                "run `coppice daemon stop` and move index.db out of the store; the next command rebuilds it from the packs",
            );
        }
        Some(Trace::OverQuota(_)) => {
            return Some(
                "discard branches and run `coppice gc --keep 0`, or raise it with `coppice config quota SIZE`",
            );
        }
        Some(error) => error.io_kind(),
        None => {
            let errno = cause.downcast_ref::<rustix::io::Errno>().map(|errno| errno.kind());
            cause.downcast_ref::<io::Error>().map(io::Error::kind).or(errno)
        }
    };
    matches!(kind, Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
        .then_some("the disk is full, and every earlier step is intact; free some space, as with `coppice gc` or `thin`, and try again")
}
