//! Odd shapes of sessions and groups, stopped processes, and what processes and threads hold of one another.

use coppice_tests::*;

/// Each process does what it is told over a socket of its own, so any history can be played.
const PUPPETS: &str = "
    import ctypes, random
    libc = ctypes.CDLL(None)
    def address(pid): return f'\\0puppet-{pid}'
    def obey():
        ear = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); ear.bind(address(os.getpid()))
        while True:
            order, sender = ear.recvfrom(99)
            try: result = eval(order)
            except OSError: result = None
            if result == 0 and order == b'os.fork()': ear.close(); return obey()
            ear.sendto(repr(result).encode(), sender)
    mouth = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); mouth.bind('')
    def tell(pid, order):
        until(lambda: address(pid)[1:] + '\\n' in open('/proc/net/unix').read())
        mouth.sendto(order.encode(), address(pid)); return eval(mouth.recv(99))
    fork = lambda pid: tell(pid, 'os.fork()')
    def end(pid):
        parent = stat(pid)[1]; tell(pid, '0'); os.kill(pid, 9)
        os.waitpid(pid, 0) if parent == os.getpid() else parent > 1 and tell(parent, f'os.waitpid({pid}, 0)')
        until(lambda: not os.path.exists(f'/proc/{pid}'))
    everyone = lambda: {int(pid): stat(pid)[1:] for pid in os.listdir('/proc') if pid.isdigit() and address(pid)[1:] + '\\n' in open('/proc/net/unix').read()}
";

fn shape_survives(rig: &Rig, history: &str) {
    let history = history.replace("\n        ", "\n    ");
    rig.python_survives(
        &format!("{PUPPETS}{history}\n    time.sleep(.2); before = everyone()"),
        "same(everyone(), before)",
    );
}

#[apply(scenario)]
fn sessions_that_were_inherited_adopted_or_left_are_kept(rig: &Rig) {
    shape_survives(
        rig,
        "
        # Each leaves the session that its child stays in.
        a = child(obey); b = fork(a); c = fork(b); tell(b, 'os.setsid()'); tell(a, 'os.setsid()'); fork(b)
        # A subreaper adopts from a session whose leader lives, and from one whose leader has gone.
        reaper = child(obey); tell(reaper, 'libc.prctl(36, 1, 0, 0, 0)')
        for is_gone in False, True:
            leader = fork(fork(reaper)); tell(leader, 'os.setsid()'); middle = fork(leader); fork(middle); fork(leader); end(middle)
            if is_gone: end(leader)
        # One that has founded a session passes on another, whose leader has gone, and init has adopted from that too.
        gone = child(obey); tell(gone, 'os.setsid()'); heir = fork(gone); fork(heir); fork(gone); tell(heir, 'os.setsid()'); end(gone)
        # The founder of a group moves to another.
        founder = child(obey); tell(founder, 'os.setpgid(0, 0)'); fork(founder); tell(founder, f'os.setpgid(0, {os.getpgid(0)})')",
    );
}

#[apply(scenario)]
fn a_tree_with_a_random_history_is_kept(rig: &Rig) {
    shape_survives(
        rig,
        "
        for seed in range(6):
            dice, alive = random.Random(seed), [child(obey)]
            for _ in range(16):
                pid, act = dice.choice(alive), dice.random()
                if act < .45: alive.append(fork(pid))
                elif act < .65: tell(pid, 'os.setsid()')
                elif act < .8: tell(pid, 'os.setpgid(0, 0)')
                elif len(alive) > 1: end(pid); alive.remove(pid)",
    );
}

#[apply(scenario)]
fn a_parent_learns_which_signal_stopped_a_child_and_that_one_was_continued(rig: &Rig) {
    rig.python_survives(
        "
        suspended, continued = child(), child()
        doomed = child(lambda: (threading.Thread(target=signal.pause).start(), signal.pause()))
        until(lambda: len(os.listdir(f'/proc/{doomed}/task')) == 2)
        os.setpgid(suspended, 0); os.kill(suspended, signal.SIGTSTP)
        for pid in continued, doomed: os.kill(pid, signal.SIGSTOP); os.waitpid(pid, os.WUNTRACED)
        os.kill(continued, signal.SIGCONT); os.kill(doomed, signal.SIGTERM)
        until(lambda: stat(suspended)[0] == 'T' and stat(continued)[0] == 'S')",
        "
        same(os.WSTOPSIG(os.waitpid(suspended, os.WUNTRACED)[1]), signal.SIGTSTP)
        same([os.waitpid(continued, os.WCONTINUED | os.WNOHANG) for _ in range(2)], [(continued, 0xffff), (0, 0)])
        same(stat(doomed)[0], 'T')
        os.kill(doomed, signal.SIGCONT); same(os.waitpid(doomed, 0)[1], signal.SIGTERM)",
    );
}

#[apply(scenario)]
fn processes_still_share_their_descriptors_and_working_directory(rig: &Rig) {
    rig.c_survives("sharers.c");
}

#[apply(scenario)]
fn descriptors_of_threads_namespaces_and_links_are_kept(rig: &Rig) {
    rig.python_survives(
        "
        held, done = [], threading.Event()
        def hold():
            held.extend([os.open('/proc/thread-self/stat', 0), os.open('/proc/thread-self', os.O_DIRECTORY)]); done.wait()
        thread = threading.Thread(target=hold); thread.start(); until(lambda: held)
        by_number = os.open(f'/proc/{thread.native_id}/stat', 0)
        own = os.open('/proc/thread-self/status', 0); os.read(own, 6)
        try: handle = os.pidfd_open(thread.native_id, os.O_EXCL)
        except OSError: handle = None
        spaces = {name: os.open(f'/proc/self/ns/{name}', 0) for name in ('net', 'mnt', 'pid', 'user', 'time')}
        os.symlink('nowhere', 'link'); link = os.open('link', os.O_PATH | os.O_NOFOLLOW)
        sharer = child(lambda: signal.sigwait([signal.SIGUSR1]) and 0)",
        "
        same([int(os.read(fd, 99).split()[0]) for fd in (held[0], by_number)], [thread.native_id] * 2)
        same(os.readlink(f'/proc/{sharer}/fd/{held[1]}'), f'/proc/{os.getpid()}/task/{thread.native_id}')
        same((os.read(own, 6), os.readlink('', dir_fd=link), os.get_inheritable(held[0])), (b'python', 'nowhere', False))
        for name, fd in spaces.items(): same(os.readlink(f'/proc/self/fd/{fd}'), os.readlink(f'/proc/self/ns/{name}'))
        if handle:
            same(select.select([handle], [], [], 0)[0], [])
            done.set(); same(select.select([handle], [], [], 30)[0], [handle])",
    );
}

#[apply(scenario)]
fn a_restored_pagemap_tells_no_physical_address(rig: &Rig) {
    rig.python_survives(
        "
        thread = threading.Thread(target=signal.pause, daemon=True); thread.start()
        maps = [os.open(f'/proc/self/{folder}pagemap', 0) for folder in ('', f'task/{thread.native_id}/')]",
        "
        for fd in maps:
            entry, = struct.unpack('Q', os.pread(fd, 8, id(maps) // mmap.PAGESIZE * 8))
            same((entry >> 63, entry % 2**55), (1, 0))",
    );
}

#[apply(scenario)]
fn a_file_still_signals_its_thread_or_group_with_its_own_number(rig: &Rig) {
    rig.python_survives(
        "
        F_SETSIG, F_GETSIG, F_SETOWN_EX, F_GETOWN_EX, RT = 10, 11, 15, 16, signal.SIGRTMIN
        signal.pthread_sigmask(signal.SIG_BLOCK, [RT])
        heard = []
        thread = threading.Thread(target=lambda: heard.append(signal.sigwaitinfo([RT]).si_status)); thread.start()
        (r, w), (other, unowned) = os.pipe(), os.pipe()
        os.dup2(r, 70); os.close(r)
        fcntl.fcntl(70, F_SETOWN_EX, struct.pack('ii', 0, thread.native_id)); fcntl.fcntl(70, F_SETSIG, RT)
        fcntl.fcntl(70, fcntl.F_SETFL, os.O_ASYNC); fcntl.fcntl(unowned, F_SETSIG, RT + 1)
        leader, member = child(), child(); os.setpgid(leader, 0); os.setpgid(member, leader); os.kill(leader, 9); os.waitpid(leader, 0)
        fcntl.fcntl(other, F_SETOWN_EX, struct.pack('ii', 2, leader))",
        "
        os.write(w, b'x'); thread.join(30)
        same((heard, fcntl.fcntl(unowned, F_GETSIG)), ([70], RT + 1))
        same(fcntl.fcntl(other, F_GETOWN_EX, bytes(8)), struct.pack('ii', 2, leader))",
    );
}

#[apply(scenario)]
fn a_process_that_has_left_its_terminal_stays_without(rig: &Rig) {
    rig.python_survives(
        "
        import termios
        (master, slave), (r, w) = os.openpty(), os.pipe()
        def lead():
            os.setsid(); fcntl.ioctl(slave, termios.TIOCSCTTY, 0)
            child(lambda: (os.write(w, b'%d %d' % (child(), fcntl.ioctl(slave, termios.TIOCNOTTY) or os.getpid())), signal.pause()))
            signal.pause()
        child(lead); fcntl.ioctl(slave, termios.TIOCEXCL)
        pids = os.read(r, 99).decode().split()
        has_terminal = lambda pid: open(f'/proc/{pid}/stat').read().split()[6] != '0'",
        "
        same(list(map(has_terminal, pids)), [True, False])
        TIOCGEXCL = 0x80045440; same(fcntl.ioctl(slave, TIOCGEXCL, bytes(4))[0], 1)",
    );
}
