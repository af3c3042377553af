//! Git repositories among a branch's files.
//!
//! A branch's git folder is untrusted, so git never runs in it on the host. Its refs and objects are copied into a
//! [`scratch`] repository that has neither its settings nor its hooks. What git makes of them there comes back as
//! files to write.

mod classifier;
mod command;
mod export;
mod files;
mod folders;
mod hidden;
mod history;
mod hooks;
mod ignore;
mod index;
mod join;
mod objects;
mod prepare;
mod refs;
mod scratch;
mod settings;
mod staging;

pub use classifier::{Class, Classifier};
pub use command::Git;
pub use export::{Exporter, NewCommit, head_has, head_in};
pub use files::{Files, MAX_FILE_BYTES, Stored};
pub use folders::{common_folder, git_folder_of, repository_around};
pub use hidden::Hider;
pub use history::under_way;
pub use hooks::Hooks;
pub use index::Hash;
pub use join::{Direction, Joiner, Plan, SYNC_SOURCE, UsersSide};
pub use prepare::{with_stats_of, without_signing};
pub use scratch::Write;
