//! What the daemon does for each request of the API.

mod attach;
mod branches;
mod collect;
mod compensation;
mod create;
mod diff;
mod exec;
mod graph;
mod history;
mod images;
mod import;
mod merge;
mod patch;
mod permissions;
mod ports;
mod present;
mod reach;
mod record;
mod replay;
mod review;
mod revisions;
mod rollback;
mod run;
mod saves;
mod sleep;
mod steps;
mod stop;
mod transfer;
mod undo;
mod verify;
mod watch;

pub use ports::Forward;
pub use revisions::check_name;
pub use transfer::Remotes;
