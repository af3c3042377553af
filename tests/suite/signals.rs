//! Signal handlers without `SA_RESTART`, and the calls that wait for the daemon.

use coppice_tests::*;

fn survives(rig: &Rig, compiler: &str) {
    rig.compile(compiler, "signals.c", "subject");
    rig.subject_survives(&format!("SLOWNESS={} ./subject", std::env::var("SLOWNESS").as_deref().unwrap_or("1")));
}

#[apply(scenario)]
fn a_handler_fails_no_mediated_call_and_still_ends_waits(rig: &Rig) {
    survives(rig, "cc");
}

#[apply(scenario)]
fn nor_in_a_static_program(rig: &Rig) {
    survives(rig, "cc -static");
}

#[apply(scenario)]
fn nor_under_musl(rig: &Rig) {
    // Outline atomics are in a library that needs glibc.
    let atomics = if cfg!(target_arch = "aarch64") { "-mno-outline-atomics" } else { "" };
    survives(rig, &format!("musl-gcc {atomics} -idirafter /usr/include -idirafter /usr/include/$(uname -m)-linux-gnu"));
}

#[apply(scenario)]
fn nor_when_it_is_set_without_the_c_library(rig: &Rig) {
    survives(rig, "cc -DRAW");
}

#[apply(scenario)]
fn nor_in_a_fork_on_an_image(rig: &Rig) {
    rig.compile("cc", "signals.c", "subject");
    rig.make_images(r#"layout("oci", base(), layer(file("app/data")))"#);
    rig.run("new main --image ../oci");
    let project = rig.project.display();
    rig.exec(
        "main",
        &format!("cd {project}; ./subject & job=$!; until [ -s /tmp/ready ]; do kill -0 $job || exit; done"),
    );
    rig.run("fork main fork");
    rig.exec("fork", ": >/tmp/go; wait $job");
}

#[apply(scenario)]
fn a_python_timer_makes_no_file_vanish_and_still_ends_a_read(rig: &Rig) {
    let check = "
        ticks, wrong = [], 0
        signal.setitimer(signal.ITIMER_REAL, .0005, .0005)
        while len(ticks) < 300:
            wrong += not os.path.exists('config')
            os.replace('config', 'config')
        signal.setitimer(signal.ITIMER_REAL, 0)
        same(wrong, 0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, .02)
            os.read(os.pipe()[0], 1)
        except KeyboardInterrupt:
            pass";
    rig.python_survives("held = open('config', 'w'); signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))", check);
}

#[apply(scenario)]
fn nor_under_a_debugger(rig: &Rig) {
    let program = "import os, signal\n\
        open('file', 'w'); signal.signal(signal.SIGALRM, lambda *_: ticks.append(1)); ticks = []\n\
        signal.setitimer(signal.ITIMER_REAL, .001, .001)\n\
        while len(ticks) < 300: os.replace('file', 'file')\n\
        signal.setitimer(signal.ITIMER_REAL, 0)";
    rig.write("renames.py", program);
    rig.run("new main");
    rig.exec("main", "strace -e trace=none -o /dev/null python3 renames.py");
}

#[apply(scenario)]
fn a_stack_can_be_unwound_from_a_handler(rig: &Rig) {
    let program = r#"
        #include <execinfo.h>
        #include <signal.h>
        static void report(int signal) { void *frames[20]; backtrace_symbols_fd(frames, backtrace(frames, 20), 1); }
        void culprit(void) { raise(SIGUSR1); }
        int main(void) { sigaction(SIGUSR1, &(struct sigaction){.sa_handler = report}, 0); culprit(); }"#;
    rig.write("unwind.c", program);
    rig.host("cc -rdynamic -o unwind unwind.c");
    rig.run("new main");
    assert_eq!(rig.exec("main", "./unwind | grep -o 'culprit\\|(main'"), "culprit\n(main");
}

#[apply(scenario)]
fn programs_that_are_setting_handlers_during_steps_lose_nothing(rig: &Rig) {
    // Each is new, so its first handler has the daemon attach to it. The second does that from `vfork`.
    let program = r#"
        #include <spawn.h>
        #include <sys/wait.h>
        int main(void) {
            int child, status;
            char *words[] = {"sh", "-c", "trap 'exit 7' USR1; kill -USR1 $$", 0};
            return posix_spawnp(&child, "sh", 0, 0, words, 0) || wait(&status) != child || status != 7 << 8;
        }"#;
    rig.write("spawn.c", program);
    rig.host("cc -o spawn spawn.c");
    rig.run("new main");
    rig.exec("main", "(until [ -e enough ]; do ./spawn || exit 1; done) & job=$!");
    for step in 0..10 {
        rig.exec("main", ":");
        rig.run(&format!("fork main at-{step}"));
        rig.exec(&format!("at-{step}"), "touch enough; wait $job");
    }
    rig.exec("main", "touch enough; wait $job");
}
