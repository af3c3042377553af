//! One small program for each further kind of kernel resource.

use coppice_tests::*;

#[apply(scenario)]
fn a_terminal_keeps_its_settings_and_both_queues(rig: &Rig) {
    rig.python_survives(
        "
        import termios
        unused = os.openpty()
        master, slave = os.openpty()
        for end in unused: os.close(end)
        fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack('4H', 31, 97, 0, 0))
        os.write(slave, b'shown\\n')
        os.write(master, b'one\\ntwo\\x04half')
        time.sleep(.1)
        name, settings = os.ttyname(slave), termios.tcgetattr(slave)",
        "
        same((os.ttyname(slave), termios.tcgetattr(slave), tuple(os.get_terminal_size(slave))), (name, settings, (97, 31)))
        same(os.read(master, 99), b'shown\\r\\none\\r\\ntwohalf')
        os.write(master, b' done\\n')
        same([os.read(slave, 99) for _ in range(3)], [b'one\\n', b'two', b'half done\\n'])",
    );
}

#[apply(scenario)]
fn control_c_reaches_the_foreground_job_of_a_terminal(rig: &Rig) {
    rig.python_survives(
        "
        import pty
        shell, master = pty.fork()
        if shell == 0: os.execvp('bash', ['bash', '--norc', '-i'])
        os.write(master, b'sleep 600; exit 9\\n')
        until(lambda: os.tcgetpgrp(master) not in (0, shell))
        job = os.tcgetpgrp(master)
        until(lambda: open(f'/proc/{job}/comm').read() == 'sleep\\n')",
        "
        same(os.tcgetpgrp(master), job)
        os.write(master, b'\\x03')
        until(lambda: os.tcgetpgrp(master) == shell)
        os.write(master, b'exit 5\\n')
        same(os.waitstatus_to_exitcode(os.waitpid(shell, 0)[1]), 5)",
    );
}

#[apply(scenario)]
fn inotify_watches_keep_their_numbers_and_follow_moved_folders(rig: &Rig) {
    rig.python_survives(
        "
        import ctypes
        libc = ctypes.CDLL(None)
        instance = libc.inotify_init()
        for name in 'abc': os.mkdir(name)
        a, b, c = (libc.inotify_add_watch(instance, name.encode(), 0x100) for name in 'abc')
        libc.inotify_rm_watch(instance, a)
        os.read(instance, 99)
        os.rename('c', 'moved')",
        "
        def event(path):
            open(path, 'w').close()
            bytes = os.read(instance, 99)
            return struct.unpack_from('i', bytes)[0], bytes[16:].rstrip(b'\\0')
        same([event('b/x'), event('moved/y')], [(b, b'x'), (c, b'y')])",
    );
}

#[apply(scenario)]
fn a_pidfd_names_the_same_process_living_or_dead(rig: &Rig) {
    rig.python_survives(
        "
        living, dead = subprocess.Popen(['sleep', '600']), subprocess.Popen(['true'])
        handles = [os.pidfd_open(process.pid) for process in (living, dead)]
        dead.wait()",
        "
        same(select.select(handles, [], [], 0)[0], handles[1:])
        signal.pidfd_send_signal(handles[0], signal.SIGTERM)
        same(living.wait(), -signal.SIGTERM)",
    );
}

#[apply(scenario)]
fn a_socket_still_signals_its_owner(rig: &Rig) {
    rig.python_survives(
        "
        near, far = socket.socketpair()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
        far.send(b'before')
        fcntl.fcntl(near, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(near, fcntl.F_SETFL, os.O_ASYNC)",
        "
        same(signal.sigpending(), set())
        far.send(b'after')
        same(signal.sigpending(), {signal.SIGIO})",
    );
}

#[apply(scenario)]
fn shared_memory_is_shared_within_a_branch_and_no_further(rig: &Rig) {
    rig.python_survives(
        "
        import ctypes
        libc = ctypes.CDLL(None)
        libc.shmat.restype = ctypes.c_void_p
        keyed, removed = libc.shmget(77, 8192, 0o1600), libc.shmget(0, 8192, 0o1600)
        views = [(ctypes.c_char * 8192).from_address(libc.shmat(id, None, 0)) for id in (keyed, removed)]
        libc.shmctl(removed, 0, None)
        file = os.memfd_create('shared')
        os.ftruncate(file, 8192)
        views += [mmap.mmap(-1, 8192), mmap.mmap(file, 8192)]
        for view in views: view[5000:5003] = b'old'
        wait, wake = os.pipe()
        if (writer := os.fork()) == 0:
            os.read(wait, 1)
            for view in views: view[5000:5003] = b'new'
            os._exit(0)",
        "
        same(([view[5000:5003] for view in views], libc.shmget(77, 0, 0)), ([b'old'] * 4, keyed))
        os.write(wake, b'!')
        os.waitpid(writer, 0)
        same(([view[5000:5003] for view in views], os.pread(file, 3, 5000)), ([b'new'] * 4, b'new'))",
    );
}

#[apply(scenario)]
fn a_descriptor_in_flight_arrives(rig: &Rig) {
    rig.python_survives(
        "
        near, far = socket.socketpair()
        reader, writer = os.pipe()
        os.write(writer, b'inside')
        far.send(b'first')
        socket.send_fds(far, [b'second'], [reader])
        os.close(reader)",
        "
        text, files, _, _ = socket.recv_fds(near, 99, 1)
        same((text, os.read(files[0], 99)), (b'firstsecond', b'inside'))",
    );
}

#[apply(scenario)]
fn datagrams_keep_their_bounds_and_senders(rig: &Rig) {
    rig.python_survives(
        "
        def bound(family, address):
            made = socket.socket(family, socket.SOCK_DGRAM)
            made.bind(address)
            return made
        pairs = [(bound(socket.AF_INET, ('127.0.0.1', 0)), bound(socket.AF_INET, ('127.0.0.1', 0))),
                 (bound(socket.AF_UNIX, 'near'), bound(socket.AF_UNIX, '/tmp/far'))]
        for near, far in pairs:
            for message in (b'one', b'two'): far.sendto(message, near.getsockname())",
        "
        for near, far in pairs:
            far.sendto(b'three', near.getsockname())
            same([near.recvfrom(99) for _ in range(3)], [(text, far.getsockname()) for text in (b'one', b'two', b'three')])",
    );
}

#[apply(scenario)]
fn connections_wait_in_order_whether_their_clients_stayed_or_left(rig: &Rig) {
    rig.python_survives(
        "
        server = socket.create_server(('127.0.0.1', 0))
        clients = [socket.create_connection(server.getsockname()) for _ in range(3)]
        ports = [client.getsockname() for client in clients]
        for number, client in enumerate(clients): client.sendall(b'%d' % number)
        clients[1].close()
        clients[2].shutdown(socket.SHUT_WR)",
        "
        accepted = [server.accept() for _ in range(3)]
        same([(end.recv(9), port) for end, port in accepted], list(zip([b'0', b'1', b'2'], ports)))
        same([accepted[1][0].recv(9), accepted[2][0].recv(9)], [b'', b''])
        accepted[2][0].send(b'reply')
        same(clients[2].recv(9), b'reply')",
    );
}

#[apply(scenario)]
fn locks_of_each_kind_are_still_held(rig: &Rig) {
    rig.python_survives(
        "
        whole, part = open('whole', 'w'), open('part', 'w')
        fcntl.flock(whole, fcntl.LOCK_EX)
        fcntl.lockf(part, fcntl.LOCK_EX, 10, 20)",
        "
        def can(call):
            script = 'import fcntl; how = fcntl.LOCK_EX | fcntl.LOCK_NB; fcntl.' + call
            return subprocess.run(['python3', '-c', script], stderr=subprocess.DEVNULL).returncode == 0
        calls = ['flock(open(\"whole\"), how)'] + [f'lockf(open(\"part\", \"a\"), how, 1, {at})' for at in (19, 20, 29, 30)]
        same([can(call) for call in calls], [False, True, False, False, True])",
    );
}

#[apply(scenario)]
fn timers_and_signal_descriptors_carry_on(rig: &Rig) {
    rig.c_survives("timers.c");
}

#[apply(scenario)]
fn a_step_outlives_an_upgrade_of_a_library_that_it_maps(rig: &Rig) {
    let build = |version| {
        rig.host(&format!(
            "echo 'int version(void) {{ return {version}; }}' | cc -shared -xc -o ~/new.so - && mv ~/new.so ~/lib.so"
        ))
    };
    build(1);
    rig.write("ask.py", "import ctypes, os, sys\nlib = ctypes.CDLL(os.path.expanduser('~/lib.so'))\nfor _ in sys.stdin: print(lib.version(), flush=True)");
    rig.host("coppice new main --ro ~/lib.so");
    rig.exec("main", "coproc python3 ask.py; ask() { echo >&${COPROC[1]}; read -ru $COPROC && echo $REPLY; }; ask");
    rig.run("daemon stop");
    build(2);
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "ask; echo | python3 ask.py"), "1\n2"));
}

#[apply(scenario)]
fn watches_on_different_filesystems_are_told_apart(rig: &Rig) {
    rig.host("mkdir -p ~/.pyenv/{0..99}");
    let setup = "
        import ctypes, glob
        libc, by_inode = ctypes.CDLL(None), {}
        for path in glob.glob(os.path.expanduser('~/.pyenv/*')) + glob.glob('/usr/share/*/') + ['/dev/pts', '/dev', '/sys', '/proc']:
            by_inode.setdefault(os.stat(path).st_ino, {})[os.stat(path).st_dev] = path
        paths = [path for each in by_inode.values() if len(each) > 1 for path in each.values()]
        assert len(paths) > 1
        watcher = libc.inotify_init()
        watch_all = lambda: [libc.inotify_add_watch(watcher, path.encode(), 0x100) for path in paths]
        numbers = watch_all()";
    rig.python_survives(setup, "same(watch_all(), numbers)");
}
