//! Steps with a process that can't be captured.

use coppice_tests::*;

/// `main@1` is complete and `main@2` isn't. Returns how the second command ended; its output is the tracer's token.
fn start_tracing(rig: &Rig) -> Finished {
    rig.compile("cc", "traced.c", "traced");
    rig.run("new main");
    rig.exec("main", "mark=set");
    rig.try_exec("main", &format!("echo second >file; ./traced & {}; cat /tmp/ready", eventually("[ -s /tmp/ready ]")))
}

#[apply(scenario)]
fn an_incomplete_step_names_the_process(rig: &Rig) {
    let done = start_tracing(rig);
    assert!(done.status == 0 && done.stderr.starts_with("warning: ") && done.stderr.contains("debuggee"), "{done}");
    assert_eq!(column(&rig.json("log main"), "complete"), ["true", "true", "false"]);
    assert!(rig.run("show main").contains("debuggee"));
}

#[apply(scenario)]
fn an_incomplete_step_is_restored_only_with_files_only(rig: &Rig) {
    start_tracing(rig);
    rig.try_run("fork main copy").fails(1, &["debuggee", "hint: ", "--files-only"]);
    rig.try_run("rollback main main@2").fails(1, &["debuggee", "--files-only"]);
    assert_eq!(column(&rig.json("ls"), "name"), ["main"]);
    rig.run("fork main copy --files-only");
    assert_eq!(rig.exec("copy", "cat file; echo ${mark-unset}; pgrep debuggee || :"), "second\nunset");
    rig.run("fork main@1 earlier");
    assert_eq!(rig.exec("earlier", "echo $mark"), "set");
}

#[apply(scenario)]
fn the_live_branch_is_unharmed_and_becomes_complete_again(rig: &Rig) {
    let token = start_tracing(rig).ok();
    let finish = format!("touch /tmp/go; wait; {}; cat /tmp/verdict", eventually("! pgrep debuggee >/dev/null"));
    assert_eq!(rig.exec("main", &finish), token);
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "echo $mark"), "set"));
}

#[apply(scenario)]
fn coming_back_from_an_incomplete_step_says_what_was_lost(rig: &Rig) {
    start_tracing(rig);
    rig.kill_daemon();
    let done = rig.try_exec("main", "cat file");
    assert!(done.ok() == "second" && done.stderr.contains("debuggee"), "{done}");
}

/// Runs each Python setup in a branch of its own, and expects the fork to be refused with the given words.
fn each_is_refused(rig: &Rig, cases: &[(&str, &str)]) {
    for (index, (setup, words)) in cases.iter().enumerate() {
        let prelude = "import ctypes, fcntl, os, socket, struct, time\nlibc = ctypes.CDLL(None)";
        rig.write("holder.py", format!("{prelude}\n{setup}\nopen('ready', 'w')\ntime.sleep(600)"));
        rig.run(&format!("new case-{index}"));
        rig.exec(&format!("case-{index}"), &format!("python3 holder.py & {}", eventually("[ -e ready ]")));
        rig.try_run(&format!("fork case-{index} copy")).fails(1, &[words]);
    }
}

#[apply(scenario)]
fn confinement_that_cannot_be_restored_is_never_dropped(rig: &Rig) {
    ["calls.py", "confine.py"].into_iter().for_each(|file| rig.add_program(file));
    // It is a child that is left, which never made the call itself.
    let too_long =
        "from confine import *\nassert seccomp(dict.fromkeys(range(500, 2545), KILL)) == 0\nif os.fork(): os._exit(0)";
    let scoped = "from confine import *\nrestrict(ruleset(scopes=SIGNALS))\nos.fork()";
    each_is_refused(
        rig,
        &[(too_long, "(python3) may have confined itself"), (scoped, "(python3) held a Landlock scope")],
    );
}

#[apply(scenario)]
fn edges_that_cannot_be_told_are_refused(rig: &Rig) {
    let start = "import select\npoller, ready = select.epoll(), [os.eventfd(1), os.eventfd(1)]\n";
    let closed = "poller.register(ready[0], select.EPOLLET); os.dup(ready[0]); os.close(ready[0])";
    let alike = "for fd in ready: libc.epoll_ctl(poller.fileno(), 1, fd, struct.pack('=IQ', select.EPOLLIN | select.EPOLLET, 7))";
    let cases = [(closed, "a descriptor that it has closed"), (alike, "under one name")];
    let cases = cases.map(|(setup, words)| (format!("{start}{setup}"), words));
    each_is_refused(rig, &cases.each_ref().map(|(setup, words)| (&**setup, *words)));
}

/// A machine may allow no dumps, and the zombie's status then has no such flag to lose.
#[apply(scenario)]
fn a_zombie_never_loses_the_flag_of_its_core_dump(rig: &Rig) {
    let program = "import os, resource, time
if not os.fork(): resource.setrlimit(resource.RLIMIT_CORE, resource.getrlimit(resource.RLIMIT_CORE)[1:] * 2); os.abort()
print(os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT).si_code == os.CLD_DUMPED, flush=True); time.sleep(600)";
    rig.run("new main");
    let done = rig.try_exec("main", &format!("head -1 <(python3 -c '{program}')"));
    assert_eq!(done.stderr.contains("had dumped core"), done.ok() == "True", "{done}");
}

/// Submits an `IOCB_CMD_POLL` for a pipe that stays empty.
const POLLING: &str = "context = ctypes.c_long(); libc.syscall(206, 1, ctypes.byref(context))
request = ctypes.create_string_buffer(struct.pack('16xHxxIQ32x', 5, os.pipe()[0], 1))
assert libc.syscall(209, context, 1, ctypes.byref(ctypes.pointer(request))) == 1";

#[apply(scenario)]
fn what_cannot_be_captured_is_named(rig: &Rig) {
    let unaccepted = "s, c = socket.socket(1), socket.socket(1); s.bind('s'); s.listen(); c.connect('s'); c.send(b'x')";
    each_is_refused(
        rig,
        &[
            ("s = socket.socket(16, 3); s.send(struct.pack('IHH12x', 20, 18, 0x301))", "netlink messages"),
            ("libc.inotify_add_watch(libc.inotify_init(), b'.', 0x100)", "inotify events"),
            (unaccepted, "yet to accept"),
            ("a, b = socket.socketpair(); a.send(b'x', socket.MSG_OOB)", "urgent data"),
            ("f = open('leased', 'w'); fcntl.fcntl(f, fcntl.F_SETLEASE, fcntl.F_WRLCK); os.unlink('leased')", "lease"),
            (
                "r, w = os.pipe2(os.O_DIRECT); os.write(w, b'one'); fcntl.fcntl(w, fcntl.F_SETFL, 0); os.write(w, b'two')",
                "packets",
            ),
            ("s = socket.socket(2, 2); s.sendto(b'x', socket.MSG_MORE, ('127.0.0.1', 9))", "half of a datagram"),
            (
                "s = socket.socket(2, 2); s.bind(('', 9)); s.setsockopt(0, 8, 1); s.sendto(b'x', ('127.0.0.1', 9))",
                "control data",
            ),
            (
                "s = socket.create_server(('', 9)); s.listen(0); c = [socket.socket(2, 0o4001) for _ in 'ab']; [it.connect_ex(('', 9)) for it in c]",
                "opening",
            ),
            ("import termios; m, s = os.openpty(); termios.tcflow(s, termios.TCOOFF)", "output was stopped"),
            (
                "import threading; threading.Thread(target=lambda: (libc.unshare(0x200), time.sleep(600))).start(); time.sleep(.2)",
                "its own",
            ),
            (
                "libc.clone(libc.pause, ctypes.byref(s := ctypes.create_string_buffer(9999), 9000), 0x111, 0)",
                "shared its memory",
            ),
            (POLLING, "asynchronous I/O"),
        ],
    );
}
