//! Process trees, signals, threads and memory.

use coppice_tests::*;

#[apply(scenario)]
fn pids_groups_and_sessions_are_kept(rig: &Rig) {
    rig.python_survives(
        "
        leader, member = child(), child()
        os.setpgid(leader, leader); os.setpgid(member, leader)
        apart = child(lambda: (os.setsid(), child(), signal.pause()))
        until(lambda: os.getsid(apart) == apart)
        family = lambda: [(pid, stat(pid)[1:]) for pid in (os.getpid(), leader, member, apart)]
        before = family()",
        "
        same(family(), before)
        os.killpg(leader, signal.SIGTERM)
        same([os.waitpid(pid, 0)[1] for pid in (leader, member)], [signal.SIGTERM] * 2)",
    );
}

#[apply(scenario)]
fn an_orphan_keeps_the_session_of_its_dead_leader(rig: &Rig) {
    rig.python_survives(
        "
        r, w = os.pipe()
        def daemonise():
            os.setsid(); os.write(w, b'%d' % child())
        leader = child(daemonise)
        os.waitpid(leader, 0)
        orphan = int(os.read(r, 20))",
        "same(stat(orphan)[1:], (1, leader, leader))",
    );
}

#[apply(scenario)]
fn zombies_keep_their_status(rig: &Rig) {
    rig.python_survives(
        "
        import ctypes
        PR_SET_DUMPABLE = 4
        undumpable = child(lambda: ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) or 5)
        statuses = {child(lambda: 0): 0, child(lambda: 7): 7 << 8, undumpable: 5 << 8, (killed := child()): 9}
        os.kill(killed, signal.SIGKILL)
        until(lambda: all(stat(pid)[0] == 'Z' for pid in statuses))",
        "same(dict(os.waitpid(pid, os.WNOHANG) for pid in statuses), statuses)",
    );
}

#[apply(scenario)]
fn a_stopped_job_stays_stopped_until_it_is_continued(rig: &Rig) {
    rig.python_survives(
        "
        job = child(lambda: os.kill(os.getpid(), signal.SIGSTOP) or 5)
        os.waitpid(job, os.WUNTRACED)",
        "
        same(stat(job)[0], 'T')
        os.kill(job, signal.SIGCONT)
        same(os.waitpid(job, 0), (job, 5 << 8))",
    );
}

#[apply(scenario)]
fn a_stop_is_reported_to_the_parent_exactly_once(rig: &Rig) {
    rig.python_survives(
        "
        reported, unreported = child(), child()
        for pid in reported, unreported: os.kill(pid, signal.SIGSTOP)
        os.waitpid(reported, os.WUNTRACED)
        until(lambda: stat(unreported)[0] == 'T')",
        "same([os.waitpid(pid, os.WUNTRACED | os.WNOHANG)[0] for pid in (reported, unreported)], [0, unreported])",
    );
}

#[apply(scenario)]
fn pending_signals_reach_their_handlers_once_unblocked(rig: &Rig) {
    rig.python_survives(
        "
        heard = []
        for number in signal.SIGUSR1, signal.SIGCHLD, signal.SIGCONT:
            signal.signal(number, lambda number, _: heard.append(number))
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1)
        child()",
        "
        same((heard, signal.sigpending()), ([], {signal.SIGUSR1}))
        os.kill(os.getpid(), signal.SIGUSR2)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
        same(heard, [signal.SIGUSR1])",
    );
}

#[apply(scenario)]
fn each_thread_keeps_its_own_state(rig: &Rig) {
    rig.c_survives("thread_state.c");
}

#[apply(scenario)]
fn no_register_changes(rig: &Rig) {
    rig.c_survives("registers.c");
}

#[apply(scenario)]
fn signals_and_steps_are_never_taken_for_each_other(rig: &Rig) {
    rig.compile("cc -O2", "signals_in_steps.c", "subject");
    rig.run("new main");
    rig.exec("main", &format!("./subject & a=$!; ./subject on-stack & b=$!; {}", eventually("[ -s /tmp/ready ]")));
    for _ in 0..40 {
        rig.exec("main", ":");
    }
    rig.in_every_copy(|branch| drop(rig.exec(branch, "touch enough; wait $a && wait $b")));
}

#[apply(scenario)]
fn limits_timers_and_clocks_carry_on(rig: &Rig) {
    rig.python_survives(
        "
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 200))
        niceness, start = os.nice(3), time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, 1000, 7)",
        "
        same((resource.getrlimit(resource.RLIMIT_NOFILE), os.nice(0)), ((100, 200), niceness))
        left, interval = signal.getitimer(signal.ITIMER_REAL)
        assert 0 < left < 1000 and interval == 7 and time.monotonic() > start",
    );
}

#[apply(scenario)]
fn private_memory_stays_private_and_shared_memory_shared(rig: &Rig) {
    rig.python_survives(
        "
        page = mmap.PAGESIZE
        private, shared = mmap.mmap(-1, 2 * page, mmap.MAP_PRIVATE), mmap.mmap(-1, 2 * page)
        private[:] = shared[:] = b'a' * 2 * page
        r, w = os.pipe()
        def scribble():
            os.read(r, 1); private[0] = shared[0] = ord('b')
        scribbler = child(scribble)",
        r"
        os.write(w, b'.'); os.waitpid(scribbler, 0)
        same((private[:2], shared[:2]), (b'aa', b'ba'))
        private.madvise(mmap.MADV_DONTNEED, 0, page)
        same(private[page - 1 : page + 1], b'\0a')",
    );
}

#[apply(scenario)]
fn a_tree_that_never_stops_forking_is_captured_whole(rig: &Rig) {
    rig.run("new main");
    rig.exec(
        "main",
        "churn() { until [ -e enough ]; do [ $(echo $1 | cat | cat) = $1 ] && /bin/true || return; done; echo $1; }
         churn a >a & churn b >b &",
    );
    for step in 0..12 {
        rig.exec("main", ":");
        rig.run(&format!("fork main at{step}"));
        assert_eq!(rig.exec(&format!("at{step}"), "touch enough; wait; cat a b"), "a\nb");
    }
    assert_eq!(rig.exec("main", "touch enough; wait; cat a b"), "a\nb");
}

#[apply(scenario)]
fn a_step_does_not_interrupt_epoll_wait(rig: &Rig) {
    rig.c_survives("epoll_wait.c");
}

#[apply(scenario)]
fn a_step_does_not_interrupt_sigtimedwait(rig: &Rig) {
    rig.c_survives("sigtimedwait.c");
}

#[apply(scenario)]
fn a_step_does_not_cut_a_blocking_write_short(rig: &Rig) {
    rig.c_survives("blocking_write.c");
}

#[apply(scenario)]
fn steps_do_not_put_off_a_timeout(rig: &Rig) {
    rig.add_program("timeouts.py");
    rig.run("new main");
    for kind in ["dumpable", "undumpable"] {
        rig.exec("main", &format!("rm -f ready; python3 timeouts.py {kind} >ended & {}", eventually("[ -e ready ]")));
        rig.run("rollback main main");
        // Each look is a step.
        await_that("the calls have timed out", || !rig.exec("main", "cat ended").is_empty());
        assert_eq!(rig.exec("main", "wait; cat ended"), "EAGAIN EAGAIN EAGAIN 0 3");
    }
}

#[apply(scenario)]
fn a_changed_root_is_kept_on_an_image(rig: &Rig) {
    rig.make_images(r#"layout("oci", base())"#);
    rig.write("jail/mark", "inside");
    rig.compile("cc", "rooted.c", "rooted");
    rig.host("mkdir -p jail/tmp jail/old/deep");
    rig.run("new main --image ../oci");
    let ready = eventually("[ -s jail/tmp/ready ]");
    let token = rig.exec("main", &format!("./rooted 2>errors & {ready}; cat jail/tmp/ready"));
    let ask = "mv jail/old jail/new; : >jail/tmp/go; wait; cat errors jail/tmp/verdict";
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, ask), token));
}

#[apply(scenario)]
fn an_undumpable_process_follows_a_renamed_folder(rig: &Rig) {
    let setup = "
        import ctypes
        os.mkdir('old')
        folder = os.open('old', os.O_RDONLY)
        same(ctypes.CDLL(None).prctl(4, 0, 0, 0, 0), 0)";
    let check = "
        os.rename('old', 'new')
        os.mkdir('inner', dir_fd=folder)
        same([os.listdir('new'), os.get_inheritable(folder)], [['inner'], False])";
    rig.python_survives(setup, check);
}

#[apply(scenario)]
fn a_process_whose_first_thread_has_exited_carries_on(rig: &Rig) {
    rig.c_survives("leader_exits.c");
}

#[apply(scenario)]
fn a_process_outlives_its_executable_and_its_folder(rig: &Rig) {
    rig.python_survives(
        "
        subprocess.check_call('mkdir doomed; cp /bin/cat doomed', shell=True)
        cat = subprocess.Popen('./cat', cwd='doomed', stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        subprocess.check_call(['rm', '-r', 'doomed'])",
        "same((cat.communicate(b'alive')[0], cat.returncode, os.path.exists('doomed')), (b'alive', 0, False))",
    );
}

#[apply(scenario)]
fn memory_is_as_it_was_at_each_step(rig: &Rig) {
    rig.memory_survives_shuffling(12);
}
