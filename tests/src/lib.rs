//! Drives the real `coppice` executable, each test with a store, a home folder and a project of its own.
//!
//! ```text
//! #[apply(scenario)]
//! fn a_pipe_keeps_its_bytes(rig: &Rig) {
//!     rig.python_survives("r, w = os.pipe(); os.write(w, b'x')", "assert os.read(r, 9) == b'x'");
//! }
//! ```
//!
//! The executable is the one built beside the tests (`cargo build`), or else `$COPPICE`.

mod git;
mod images;
mod jobs;
mod judge;
mod model;
mod process;
mod replies;
mod rig;
mod sessions;
mod survival;
mod tmux;
mod vendor;
mod waiting;

pub use git::GIT_STATE;
pub use images::{debian, debian_with_services};
pub use macro_rules_attribute::apply;
pub use model::{Asked, KEY, Line, Model};
pub use process::{Finished, Running};
pub use replies::{End, THOUGHT};
pub use rig::{CHECKOUT, Rig, USUAL_RANGE, User, built, column, tools};
pub use sessions::{Latch, keep_their_prefix};
pub use tmux::Tmux;
pub use vendor::{REFRESH, Vendor};
pub use waiting::{await_that, eventually, has_ended, wall_clock};

/// Shell text that starts a job which can't be captured, and waits until that is so.
pub const UNCAPTURABLE: &str = "read < <(exec python3 -uc 'import socket, time; a, b = socket.socketpair(); a.send(bytes(1), socket.MSG_OOB); print(); time.sleep(600)');";

/// Like [`scenario`], for one that takes long or in which root is no different. Root runs it as itself only with
/// `--include-ignored`.
#[macro_export]
macro_rules! rootless_scenario {
    ($(#[$attribute:meta])* fn $name:ident($rig:ident: $type:ty) $body:block) => {
        $(#[$attribute])*
        fn $name($rig: $type) $body

        mod $name {
            #[test]
            #[ignore = "it runs as an ordinary user"]
            fn as_root() {
                super::$name(&mut $crate::Rig::new($crate::User::root()));
            }

            #[test]
            fn as_ordinary_user() {
                super::$name(&mut $crate::Rig::new($crate::User::ordinary()));
            }
        }
    };
}

/// Makes two tests of a function that takes a [`Rig`]: root and other users get different sandboxes.
#[macro_export]
macro_rules! scenario {
    ($(#[$attribute:meta])* fn $name:ident($rig:ident: $type:ty) $body:block) => {
        $(#[$attribute])*
        fn $name($rig: $type) $body

        mod $name {
            #[test]
            fn as_root() {
                super::$name(&mut $crate::Rig::new($crate::User::root()));
            }

            #[test]
            fn as_ordinary_user() {
                super::$name(&mut $crate::Rig::new($crate::User::ordinary()));
            }
        }
    };
}
