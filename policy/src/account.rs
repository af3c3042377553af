//! The user that coppice runs as.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use nix::unistd::{User, geteuid};

#[derive(Clone)]
pub struct Account {
    pub name: String,
    pub home: PathBuf,
}

/// None for a user who has none, as in some containers.
pub fn account() -> Option<Account> {
    static OF_A_DIRECTORY: LazyLock<Option<Account>> = LazyLock::new(ask_getent);
    let listed = User::from_uid(geteuid()).ok().flatten().map(|user| Account { name: user.name, home: user.dir });
    listed.or_else(|| OF_A_DIRECTORY.clone())
}

/// A static executable reads only `/etc/passwd`, which lacks the users of a directory such as LDAP.
fn ask_getent() -> Option<Account> {
    let mut getent = Command::new("getent");
    let output = getent.args(["passwd", &geteuid().to_string()]).stdin(Stdio::null()).output().ok()?;
    let line = String::from_utf8(output.stdout).ok()?;
    let [name, _, _, _, _, home, ..] = Vec::from_iter(line.split(':'))[..] else { return None };
    Some(Account { name: name.to_owned(), home: home.into() })
}
