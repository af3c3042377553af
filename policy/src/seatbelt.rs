//! A policy as a profile for macOS's `sandbox-exec`. It has never been run there.
//!
//! In a profile the last rule that matches decides. The project and the home folder are parameters, since they lie
//! elsewhere on a Mac.

use std::path::Path;

use coppice_trace::OsText;

use crate::Policy;
use crate::credentials::CREDENTIALS;

const OPENING: &str = r#"; Made by coppice, and never run on macOS. It confines a program. Recording and forking need Linux.
; sandbox-exec -D PROJECT="$(pwd -P)" -D HOME="$HOME" -D TMP="$(cd "$TMPDIR" && pwd -P)" -f THIS_FILE PROGRAM
(version 1)
(deny default)
(allow process-exec process-fork sysctl-read pseudo-tty ipc-posix-sem ipc-posix-shm)
(allow signal process-info* (target same-sandbox))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow file-read*)
(allow file-write-data file-ioctl (literal "/dev/null" "/dev/tty" "/dev/ptmx") (regex #"^/dev/(ttys|fd/)[0-9]+$"))
; Writes reach the real folders, so the home folder takes none.
(allow file-write* (subpath (param "PROJECT")) (subpath (param "TMP")))"#;

/// A path can still be resolved through a private folder, since that takes only its metadata.
const PRIVATE: &str = r#"(deny file-read* (subpath "/Users") (subpath "/private/var/root") (subpath (param "HOME")))
(allow file-read-metadata (subpath "/Users") (subpath (param "HOME")))
(allow file-read* (subpath (param "PROJECT")) (subpath (param "TMP")))"#;

fn quoted(path: &Path) -> String {
    format!("\"{}\"", path.to_string_lossy().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

fn under(parameter: &str, rest: &Path) -> String {
    match rest.as_os_str().is_empty() {
        true => format!("(param \"{parameter}\")"),
        false => format!("(string-append (param \"{parameter}\") {})", quoted(&Path::new("/").join(rest))),
    }
}

#[doc(hidden)]
impl Policy {
    fn on_a_mac(&self, path: &Path) -> String {
        let roots = [("PROJECT", Some(&self.project)), ("HOME", self.home.as_ref())];
        let inside = roots.into_iter().find_map(|(name, root)| Some(under(name, path.strip_prefix(root?).ok()?)));
        inside.unwrap_or_else(|| quoted(path))
    }

    /// The profile, and what it can't express.
    pub fn seatbelt(&self) -> (String, Vec<String>) {
        let (mut lines, mut gaps, project) = (vec![OPENING.to_owned()], Vec::new(), self.project.path());
        let rule = |rule: &str, filter: &str, path: &Path| format!("({rule} ({filter} {}))", self.on_a_mac(path));
        if let Some(view) = &self.view {
            lines.push(PRIVATE.to_owned());
            let (visibility, home) = (view.visibility(), self.home.as_ref().map(OsText::path));
            let shown_home = home.filter(|home| !visibility.is_private(home));
            lines.extend(shown_home.map(|home| rule("allow file-read*", "subpath", home)));
            // What this host has outside the home folder is no guide to a Mac.
            let is_inside =
                |path: &Path| home.into_iter().chain([project]).any(|up| path != up && path.starts_with(up));
            for (path, is_private) in view.rules().filter(|(path, _)| is_inside(path) && path != project) {
                lines.push(rule(if is_private { "deny file-read*" } else { "allow file-read*" }, "subpath", &path));
            }
            gaps.push("it has no copy of git's and other tools' settings; set GIT_CONFIG_GLOBAL=/dev/null".to_owned());
        }
        lines.extend(self.volumes.iter().map(|path| rule("allow file-write*", "subpath", path.path())));
        let at_the_project = [(project, self.access.is_read_only(project))];
        let (inside, outside): (Vec<_>, Vec<_>) =
            self.access.rules().filter(|(path, _)| *path != project).partition(|(path, _)| path.starts_with(project));
        for (path, is_read_only) in outside.into_iter().chain(at_the_project).chain(inside) {
            lines.push(rule(if is_read_only { "deny file-write*" } else { "allow file-write*" }, "subpath", path));
        }
        lines.extend(self.hidden.iter().map(|path| rule("deny file-read* file-write*", "subpath", path.path())));
        // A rule is about a path, so moving a folder above it would get round it.
        let protected = self.access.read_only.iter().chain(&self.hidden);
        let above =
            protected.flat_map(|path| path.path().ancestors().skip(1).filter(|folder| folder.starts_with(project)));
        lines.extend(
            above
                .collect::<std::collections::BTreeSet<_>>()
                .into_iter()
                .map(|folder| rule("deny file-write-unlink", "literal", folder)),
        );
        let shown = self.view.iter().flat_map(|view| &view.shown);
        let is_asked_for = |name: &str| {
            self.home.iter().any(|home| shown.clone().any(|path| path.path().starts_with(home.path().join(name))))
        };
        let secrets = CREDENTIALS.iter().chain(&["Library/Keychains"]).filter(|name| !is_asked_for(name));
        lines.extend(
            secrets.map(|name| format!("(deny file-read* file-write* (subpath {}))", under("HOME", Path::new(name)))),
        );

        for host in &self.hosts {
            if host.loopback_addresses().next().is_none() {
                gaps.push(format!("{host} stays closed, since Seatbelt can name no host but localhost"));
                continue;
            }
            let port = host.port().map_or("*".to_owned(), |port| port.to_string());
            lines.push(format!("(allow network-outbound (remote tcp \"localhost:{port}\"))"));
        }
        gaps.extend(
            (self.memory.is_some() || self.pids.is_some())
                .then(|| "it has no limits on memory or processes".to_owned()),
        );
        gaps.extend((self.gates.len() + self.reviews.len() > 0).then(|| "it has no gate or review".to_owned()));
        (lines.join("\n") + "\n", gaps)
    }
}
