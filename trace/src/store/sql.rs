//! How ids and errors cross into and out of SQLite.

use rusqlite::types::{Assign, FromSql, FromSqlResult, ToSql, ValueRef};

use crate::{Error, Id};

#[doc(hidden)]
impl ToSql for Id {
    fn to_sql(&self, parameter: Assign) -> rusqlite::Result<()> {
        self.0.to_sql(parameter)
    }
}

#[doc(hidden)]
impl FromSql for Id {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        FromSql::column_result(value).map(Self)
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::ErrorCode::*;
        match error.sqlite_error_code() {
            Some(DiskFull) => rustix::io::Errno::NOSPC.into(),
            Some(
                SystemIoFailure | CannotOpen | PermissionDenied | ReadOnly | OutOfMemory | TooBig | DatabaseBusy
                | DatabaseLocked,
            ) => Self::Index(error.to_string()),
            // Every statement is fixed, so a missing column or a value of the wrong type is damage too.
            _ => Self::DamagedIndex(error.to_string()),
        }
    }
}
