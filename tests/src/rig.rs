//! One test's folders, user and daemon.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal};
use serde_json::Value;

use crate::{Finished, Running, await_that, has_ended};

/// The root of the source tree.
pub const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// A range of subordinate ids for [`Rig::set_range`]. It is far from those that a machine gives out, so no other user's processes have these ids.
pub const USUAL_RANGE: &str = "1900000000:65536";

#[derive(Clone, Copy, PartialEq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    /// Not 65534, which is also how an id without a mapping shows.
    const ORDINARY: Self = Self { uid: 33, gid: 33 };

    pub fn caller() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() }
    }

    /// Root, for a test whose name ends in `as_root`. `scripts/test` leaves those out for other callers.
    pub fn root() -> Self {
        assert!(Self::caller().is_root(), "this test needs root: leave it out with `--skip as_root`");
        Self::caller()
    }

    /// A user without privileges: the caller, unless that is root.
    pub fn ordinary() -> Self {
        if Self::caller().is_root() { Self::ORDINARY } else { Self::caller() }
    }

    pub fn is_root(self) -> bool {
        self.uid == 0
    }
}

/// Dropping it stops the daemon and removes the folders.
pub struct Rig {
    pub user: User,
    /// Holds the three folders below, and the executable.
    pub root: PathBuf,
    /// Where commands start.
    pub project: PathBuf,
    pub home: PathBuf,
    pub store: PathBuf,
    /// The whole environment of every command.
    pub env: BTreeMap<&'static str, OsString>,
    /// The words before every command, which then becomes the rig's user by itself.
    wrapper: Vec<String>,
}

/// An executable of the workspace.
pub fn built(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name)
}

impl Rig {
    pub fn new(user: User) -> Self {
        // Not in /tmp: a branch has its own, which would hide the store whether or not coppice does.
        let root = tempfile::Builder::new().prefix("coppice-test-").tempdir_in("/var/tmp").unwrap().keep();
        let [project, home, store, bin] = ["project", "home", "store", "bin"].map(|name| root.join(name));
        for folder in [&root, &project, &home, &bin] {
            fs::create_dir_all(folder).unwrap();
            chown(folder, Some(user.uid), Some(user.gid)).unwrap();
        }
        let env = BTreeMap::from([
            ("PATH", format!("{}:/usr/bin:/bin", bin.display()).into()),
            ("LANG", "C.UTF-8".into()),
            ("OPENAI_API_KEY", crate::KEY.into()),
            ("HOME", home.clone().into()),
            ("COPPICE_HOME", store.clone().into()),
        ]);
        let mut rig = Self { user, root, project, home, store, env, wrapper: Vec::new() };
        // With this, root runs any test as a user who has subordinate ids.
        if std::env::var_os("COPPICE_TEST_RANGE").is_some() && !user.is_root() {
            rig.set_range(Some(USUAL_RANGE));
        }
        rig.install_as(
            &std::env::var_os("COPPICE").map_or_else(|| built("coppice"), PathBuf::from),
            "coppice".as_ref(),
        );
        rig
    }

    /// An ordinary user's rig, with these subordinate ids or none, whatever the machine gives that user.
    pub fn with_range(range: Option<&str>) -> Self {
        let mut rig = Self::new(User::ordinary());
        rig.set_range(range);
        rig
    }

    /// Later commands find `FIRST:COUNT` as the user's range, in a mount namespace of their own. Only root can give one.
    pub fn set_range(&mut self, range: Option<&str>) {
        let User { uid, gid } = self.user;
        if range.is_none() && !User::caller().is_root() {
            self.wrapper = ["setpriv", "--no-new-privs"].map(str::to_owned).into();
            return;
        }
        User::root();
        let table = self.root.join(format!("bin/subid-{}", range.unwrap_or_default()));
        fs::write(&table, range.map(|range| format!("{uid}:{range}\n")).unwrap_or_default()).unwrap();
        let script = format!(
            r#"mount --bind "$0" /etc/subuid; mount --bind "$0" /etc/subgid
            exec setpriv --reuid {uid} --regid {gid} --clear-groups env -u PWD -u SHLVL "$@""#
        );
        self.wrapper = ["unshare", "--mount", "sh", "-ec", &script, table.to_str().unwrap()].map(str::to_owned).into();
    }

    /// Puts an executable on the path of the rig's user.
    pub fn install(&self, executable: &Path) {
        self.install_as(executable, executable.file_name().unwrap());
    }

    fn install_as(&self, executable: &Path, name: &OsStr) {
        assert!(executable.is_file(), "there is no {}: run scripts/test", executable.display());
        let place = self.root.join("bin").join(name);
        if fs::hard_link(executable, &place).is_err() {
            // If this process wrote it, another test's child could inherit the descriptor and cause ETXTBSY.
            Running::start(Command::new("install").args([executable, &place]).stdin(Stdio::null())).finish().ok();
        }
    }

    /// A program on the host, as the rig's user, in the project, without input.
    pub fn program(&self, name: impl AsRef<OsStr>) -> Command {
        let mut words = self.wrapper.iter().map(OsStr::new).chain([name.as_ref()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words);
        command.current_dir(&self.project).env_clear().envs(&self.env);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if self.user != User::caller() && self.wrapper.is_empty() {
            // This drops the supplementary groups too.
            command.uid(self.user.uid).gid(self.user.gid);
        }
        command
    }

    pub fn coppice(&self, arguments: &[&str]) -> Command {
        let mut command = self.program(self.root.join("bin/coppice"));
        command.args(arguments);
        command
    }

    #[track_caller]
    pub fn try_arguments(&self, arguments: &[&str]) -> Finished {
        Running::start(&mut self.coppice(arguments)).finish()
    }

    /// Runs coppice with the words of `line`, in which each `_` stands for the next of `texts`.
    #[track_caller]
    pub fn try_with(&self, line: &str, texts: &[&str]) -> Finished {
        self.try_arguments(&words_of(line, texts))
    }

    /// Runs coppice with the words of `line` as its arguments.
    #[track_caller]
    pub fn try_run(&self, line: &str) -> Finished {
        self.try_arguments(&line.split_whitespace().collect::<Vec<_>>())
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.try_run(line).ok()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Vec<Value> {
        self.run(&format!("{line} --json")).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn try_exec(&self, branch: &str, command: &str) -> Finished {
        self.try_arguments(&["exec", branch, command])
    }

    #[track_caller]
    pub fn exec(&self, branch: &str, command: &str) -> String {
        self.try_exec(branch, command).ok()
    }

    /// Starts a command without waiting for it. Its input is a pipe that stays open until it is fed.
    #[track_caller]
    pub fn start_exec(&self, branch: &str, command: &str) -> Running {
        Running::start(self.coppice(&["exec", branch, command]).stdin(Stdio::piped()))
    }

    /// Runs a script outside any branch, up to its first failure. `coppice` is on its path.
    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        Running::start(self.program("bash").args(["-ec", script])).finish().ok()
    }

    /// Like [`Rig::host`], in a private mount namespace whose store is on `mount MOUNT $DISK`.
    #[track_caller]
    pub fn host_with_disk(&self, mount: &str, script: &str) -> String {
        let disk = self.root.join("disk").display().to_string();
        self.host_apart(
            "--mount",
            &format!(r#"export DISK={disk} COPPICE_HOME={disk}/store; mkdir "$DISK"; mount {mount} "$DISK""#),
            script,
        )
    }

    /// Like [`Rig::host`], in these namespaces of `unshare`, which `setup` has the capabilities to prepare.
    #[track_caller]
    pub fn host_apart(&self, namespaces: &str, setup: &str, script: &str) -> String {
        let (mut command, mut shed) = (self.program("unshare"), "");
        command.args(namespaces.split(' '));
        if !self.user.is_root() {
            command.args(["--map-current-user", "--keep-caps"]);
            shed = "setpriv --inh-caps=-all --ambient-caps=-all";
        }
        let outer = format!("{setup}\nexec {shed} bash -ec \"$0\"");
        let inner = format!("trap 'coppice daemon stop >&2 || :' EXIT\n{script}");
        Running::start(command.args(["bash", "-ec", &outer, &inner])).finish().ok()
    }

    /// Like [`Rig::host_apart`], for a script that starts servers. They get any port, end with the script, and never
    /// meet what another user's run left at a fixed path.
    #[track_caller]
    pub fn host_serving(&self, setup: &str, script: &str) -> String {
        let setup = format!("ip link set lo up; mount -t tmpfs none /tmp; mount -t tmpfs none /dev/shm\n{setup}");
        self.host_apart("--net --pid --fork --mount-proc --kill-child", &setup, script)
    }

    /// Writes a file of the real project folder, and the folders on its way.
    #[track_caller]
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        let file = self.project.join(path);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, contents).unwrap();
        for made in file.ancestors().take_while(|made| made.starts_with(&self.project)) {
            chown(made, Some(self.user.uid), Some(self.user.gid)).unwrap();
        }
    }

    /// Copies a file of `tests/programs` into the project.
    #[track_caller]
    pub fn add_program(&self, name: &str) {
        self.write(name, fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("programs").join(name)).unwrap());
    }

    /// Builds a C file of `tests/programs` in the project. `compiler` may include options.
    #[track_caller]
    pub fn compile(&self, compiler: &str, file: &str, executable: &str) {
        self.add_program("subject.h");
        self.add_program(file);
        self.host(&format!("{compiler} -Wall -Werror -o {executable} {file}"));
    }

    /// Copies folders of the checkout beside the project, where the rig's user can read them.
    #[track_caller]
    pub fn copy_from_checkout(&self, folders: &[&str]) {
        let mut copy = Command::new("cp");
        copy.args(["-r", "--no-preserve=mode"]).args(folders).arg(&self.root).current_dir(CHECKOUT);
        Running::start(&mut copy).finish().ok();
    }

    /// The commit id of a revision.
    #[track_caller]
    pub fn id(&self, rev: &str) -> String {
        column(&self.json(&format!("log {rev} -n 1")), "id").remove(0)
    }

    #[track_caller]
    pub fn daemon_pid(&self) -> u64 {
        self.json("daemon status")[0]["pid"].as_u64().unwrap()
    }

    #[track_caller]
    pub fn kill_daemon(&self) {
        let pid = self.daemon_pid();
        rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
        await_that("the daemon is dead", || has_ended(pid));
    }

    /// Waits until a process of the branch has this in its command line, and gives its pid on the host.
    #[track_caller]
    pub fn await_process(&self, branch: &str, command: &str) -> u64 {
        let mut found = None;
        await_that(&format!("{branch} runs {command}"), || {
            let mut processes = self.json(&format!("ps {branch}")).into_iter();
            found = processes.find(|process| process["command"].as_str().unwrap().contains(command));
            found.is_some()
        });
        found.unwrap()["host_pid"].as_u64().unwrap()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("daemon.log: {}", fs::read_to_string(self.store.join("daemon.log")).unwrap_or_default());
        }
        // Nothing here may panic. A daemon that won't stop is killed.
        let stop = r#"pid=$(timeout 20 coppice daemon status --json | grep -oP '"pid":\K\d+') || exit
            timeout 20 coppice daemon stop || kill -KILL "$pid""#;
        let _ = self.program("bash").current_dir("/").args(["-c", stop]).output();
        let _ = Command::new("chmod").args(["-R", "u+rwX"]).arg(&self.root).output();
        let _ = Command::new("rm").args(["-rf", "--one-file-system"]).arg(&self.root).output();
    }
}

/// The words of `line`, with each `_` replaced by the next of `texts`.
pub(crate) fn words_of<'a>(line: &'a str, texts: &[&'a str]) -> Vec<&'a str> {
    let mut texts = texts.iter().copied();
    line.split_whitespace().map(|word| if word == "_" { texts.next().unwrap() } else { word }).collect()
}

/// The folder of what `scripts/install-test-programs` has installed, where an ordinary user can reach it.
pub fn tools() -> String {
    let folder = format!("/var/tmp/coppice-test-programs-{}", User::caller().uid);
    assert!(Path::new(&folder).is_dir(), "there is no {folder}: run scripts/test");
    folder
}

/// One field of each object, as text.
pub fn column(rows: &[Value], field: &str) -> Vec<String> {
    rows.iter().map(|row| row[field].as_str().map_or_else(|| row[field].to_string(), str::to_owned)).collect()
}
