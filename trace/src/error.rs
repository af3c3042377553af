use std::io;
use std::path::{Path, PathBuf};

use crate::{Id, MAX_DEPTH};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this {what} has format version {found}, and this coppice reads versions up to {known}")]
    Newer { what: &'static str, found: u32, known: u32 },
    #[error("the store has no object {0}")]
    Missing(Id),
    #[error("object {0} is damaged: its bytes don't match its id")]
    Damaged(Id),
    #[error("malformed {what}: {why}")]
    Malformed { what: &'static str, why: String },
    #[error("{} lies more than {MAX_DEPTH} folders deep", .0.display())]
    TooDeep(PathBuf),
    #[error("{} leads through too many symbolic links", .0.display())]
    TooManyLinks(PathBuf),
    #[error("the store would exceed its quota of {}", bytesize::ByteSize(*.0))]
    OverQuota(u64),
    #[error("{}: {cause}", .path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the store's index is damaged: {0}")]
    DamagedIndex(String),
    #[error("the store's index failed: {0}")]
    Index(String),
}

impl Error {
    pub(crate) fn malformed(what: &'static str, why: impl ToString) -> Self {
        Self::Malformed { what, why: why.to_string() }
    }

    /// Names the file that a bare I/O error is about.
    pub fn at(self, path: &Path) -> Self {
        match self {
            Self::Io(cause) => Self::File { path: path.to_owned(), cause },
            other => other,
        }
    }

    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Io(cause) | Self::File { cause, .. } => Some(cause.kind()),
            _ => None,
        }
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}
