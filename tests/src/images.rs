//! Makes images, and carries remote stores from one rig to another.

use std::process::Command;

use crate::{Rig, Running, tools};

/// What debootstrap made, as an archive.
pub fn debian() -> String {
    format!("{}/debian.tar", tools())
}

/// The same with PostgreSQL, `sshd`, `sudo`, `setfacl` and `setcap`, and without Python.
pub fn debian_with_services() -> String {
    format!("{}/services.tar", tools())
}

impl Rig {
    /// Runs Python code, which may be indented, beside the project with all that `programs/images.py` defines.
    #[track_caller]
    pub fn make_images(&self, code: &str) -> String {
        let library = include_str!("../programs/images.py");
        let code = format!("{library}\n{}", crate::survival::dedent(code));
        Running::start(self.program("python3").current_dir(&self.root).args(["-c", &code])).finish().ok()
    }

    /// Gives `other` a copy of this rig's `../remote`.
    #[track_caller]
    pub fn carry_remote_to(&self, other: &Self) {
        let owner = format!("{}:{}", other.user.uid, other.user.gid);
        let script = r#"cp -r remote "$0" && chown -R "$1" "$0/remote""#;
        Running::start(Command::new("sh").args(["-c", script]).arg(&other.root).arg(owner).current_dir(&self.root))
            .finish()
            .ok();
    }
}
