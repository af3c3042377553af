//! Looks for what has taken a feature away: a sysctl, AppArmor, a container or a seccomp filter.

use std::io::ErrorKind;
use std::path::Path;

use super::features::{Feature, MEMORY_LIMITS, PID_LIMITS, SECCOMP, STORE, SYSTEM_FOLDERS, USER_NAMESPACES};
use super::probe::Lack;

const CONTAINER: &str = "this is a container, and those forbid it by default. Start it with these options:\n  \
    docker run --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
    --security-opt systempaths=unconfined\n\
    Podman takes unmask=ALL in place of systempaths=unconfined, and label=disable under SELinux";
const VOLUME: &str = "in a container, keep it on a volume that its user owns: \
    docker run -v coppice:/store -e COPPICE_HOME=/store";
const WHOLE: &str = "in a container, limit all its branches together: docker run --memory SIZE --pids-limit N";
const FILTER: &str = "start coppice outside the seccomp filter that it has inherited; in a systemd unit, remove \
    SystemCallFilter= and RestrictNamespaces=";
const LISTENER: &str = "coppice has inherited a seccomp filter with a listener, and a process can have only one. \
    Start it outside that sandbox. On WSL2, set networkingMode=nat in .wslconfig";
const COVERED: &str = "a new /proc or /sys is refused while a mount covers a part of the present one. Unmount that, \
    or remove options such as ProtectKernelTunables= from coppice's systemd unit";

/// A fix for each cause that may apply, the likeliest first.
pub fn advise(feature: &Feature, lack: &Lack, executable: &Path) -> Vec<String> {
    let is_refused = matches!(lack.errno, Some(libc::EPERM | libc::EACCES));
    // A filter may also pretend that the kernel has no such call.
    let may_be_filtered = is_filtered() && (is_refused || lack.was_killed || lack.errno == Some(libc::ENOSYS));
    let (of_a_container, of_a_filter) = match feature.name {
        STORE => (Some(VOLUME), None),
        MEMORY_LIMITS | PID_LIMITS => (Some(WHOLE), None),
        _ => ((is_refused || may_be_filtered).then_some(CONTAINER), may_be_filtered.then_some(FILTER)),
    };
    let mut own = match feature.name {
        USER_NAMESPACES => limits_on_user_namespaces(executable),
        SECCOMP if lack.errno == Some(libc::EBUSY) => vec![LISTENER.to_owned()],
        SYSTEM_FOLDERS if is_refused => vec![COVERED.to_owned()],
        _ => Vec::from_iter(lack.error.hint.clone()),
    };
    if own.is_empty() && !lack.was_killed {
        own.push(feature.fix.to_owned());
    }
    let of_a_container = of_a_container.filter(|_| is_in_container());
    of_a_container.map(str::to_owned).into_iter().chain(own).chain(of_a_filter.map(str::to_owned)).collect()
}

fn is_filtered() -> bool {
    let status = procfs::process::Process::myself().and_then(|process| process.status());
    status.is_ok_and(|status| status.seccomp.is_some_and(|mode| mode != 0))
}

fn is_in_container() -> bool {
    ["/.dockerenv", "/run/.containerenv"].iter().any(|mark| Path::new(mark).exists())
        || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

fn limits_on_user_namespaces(executable: &Path) -> Vec<String> {
    let read = |name: &str| std::fs::read_to_string(Path::new("/proc/sys").join(name.replace('.', "/")));
    let setting = |name, value| format!("  sudo sysctl {name}={value}    # a line in /etc/sysctl.d makes it last");
    let mut fixes = Vec::new();
    for (name, value) in [("user.max_user_namespaces", 10_000), ("kernel.unprivileged_userns_clone", 1)] {
        if read(name).is_ok_and(|now| now.trim() == "0") {
            fixes.push(format!("the sysctl {name} is 0. On the host, run:\n{}", setting(name, value)));
        }
    }
    let apparmor = "kernel.apparmor_restrict_unprivileged_userns";
    if read(apparmor).map_or_else(|error| error.kind() == ErrorKind::PermissionDenied, |now| now.trim() != "0") {
        // A profile goes by the file's own path, and not by a link's.
        let path = executable.canonicalize().unwrap_or_else(|_| executable.to_owned());
        let profile = format!("abi <abi/4.0>, profile coppice {path:?} flags=(unconfined) {{ userns, }}");
        fixes.push(format!(
            "AppArmor denies a user namespace its capabilities, as on Ubuntu since 24.04. Exempt this program:\n  \
             echo '{}' | sudo tee /etc/apparmor.d/coppice\n  \
             sudo apparmor_parser -r /etc/apparmor.d/coppice\n\
             or else every program:\n{}",
            profile.replace('\'', r"'\''"),
            setting(apparmor, 0)
        ));
    }
    fixes
}
