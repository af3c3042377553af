//! Semaphores, message queues, leases and asynchronous I/O.

use coppice_tests::*;

#[apply(scenario)]
fn semaphores_keep_their_values_waiters_and_what_an_exit_undoes(rig: &Rig) {
    rig.python_survives(
        "
        import ctypes
        libc, UNDO, GETVAL, GETNCNT = ctypes.CDLL(None), 0x1000, 12, 14
        libc.semctl(libc.semget(0, 1, 0o600), 0, 0)
        sem = libc.semget(77, 4, 0o1640)
        op = lambda number, change, flags=0: same(libc.semop(sem, struct.pack('Hhh', number, change, flags), 1), 0)
        values = lambda: [libc.semctl(sem, number, GETVAL) for number in range(4)]
        op(0, 32767); op(2, 5)
        def hold():
            op(0, -32767, UNDO); op(1, 1234, UNDO); op(2, -1, UNDO)
            threading.Thread(target=signal.pause).start(); signal.pause()
        holder, waiter = child(hold), child(lambda: op(3, -1))
        until(lambda: values() == [0, 1234, 4, 0] and libc.semctl(sem, 3, GETNCNT) == 1)
        listing = lambda: [row.split()[:8] for row in open('/proc/sysvipc/sem')]
        before = listing()",
        "
        same((listing(), values(), libc.semget(77, 0, 0)), (before, [0, 1234, 4, 0], sem))
        op(3, 1); same(os.waitpid(waiter, 0)[1], 0)
        os.kill(holder, 9); os.waitpid(holder, 0)
        same(values(), [32767, 0, 5, 0])",
    );
}

#[apply(scenario)]
fn a_step_leaves_an_unused_set_of_semaphores_unused(rig: &Rig) {
    rig.python_survives(
        "
        import ctypes
        ctypes.CDLL(None).semget(77, 1, 0o1600)
        threaded = child(lambda: threading.Thread(target=signal.pause).start() or signal.pause())
        until(lambda: len(os.listdir(f'/proc/{threaded}/task')) == 2)",
        "
        os.kill(threaded, 9); os.waitpid(threaded, 0)
        names, values = map(str.split, open('/proc/sysvipc/sem'))
        same(values[names.index('otime')], '0')",
    );
}

#[apply(scenario)]
fn system_v_queues_keep_their_messages_in_order(rig: &Rig) {
    rig.python_survives(
        "
        import ctypes
        libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(9000)
        queue, sent = libc.msgget(5, 0o1600), [(3, b'first'), (1, b''), (3, b'x' * 8192)]
        for kind, text in sent: same(libc.msgsnd(queue, struct.pack('q', kind) + text, len(text), 0), 0)
        def receive(kind=0):
            length = libc.msgrcv(queue, buffer, 8192, ctypes.c_long(kind), 0)
            return struct.unpack_from('q', buffer)[0], buffer.raw[8 : 8 + length]
        waiter = child(lambda: receive(9) != (9, b'late'))",
        "
        same([receive() for _ in sent], sent)
        libc.msgsnd(libc.msgget(5, 0), struct.pack('q', 9) + b'late', 4, 0); same(os.waitpid(waiter, 0)[1], 0)",
    );
}

#[apply(scenario)]
fn posix_queues_keep_their_messages_and_notifications(rig: &Rig) {
    rig.python_survives(
        "
        import ctypes
        libc, buffer, priority = ctypes.CDLL(None), ctypes.create_string_buffer(64), ctypes.c_uint()
        make = lambda name: libc.mq_open(name, os.O_CREAT | os.O_RDWR, 0o640, struct.pack('8q', 0, 5, 64, 0, 0, 0, 0, 0))
        send = lambda queue, text, priority=0: same(libc.mq_send(queue, text, len(text), priority), 0)
        def receive(queue):
            length = libc.mq_receive(queue, buffer, 64, ctypes.byref(priority))
            return buffer.raw[:length], priority.value
        unlinked = make(b'/jobs'); send(unlinked, b'old'); libc.mq_unlink(b'/jobs')
        closed = make(b'/jobs'); send(closed, b'a'); send(closed, b'urgent', 7); send(closed, b'b'); os.close(closed)
        by_signal, by_thread, heard = make(b'/signal'), make(b'/thread'), []
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        same(libc.mq_notify(by_signal, struct.pack('qii48x', 0, signal.SIGUSR1, 0)), 0)
        hear = ctypes.CFUNCTYPE(None, ctypes.c_long)(heard.append)
        same(libc.mq_notify(by_thread, struct.pack('qiiP40x', 42, 0, 2, ctypes.cast(hear, ctypes.c_void_p).value)), 0)",
        "
        jobs = libc.mq_open(b'/jobs', os.O_RDONLY)
        same([receive(jobs) for _ in range(3)] + [receive(unlinked)], [(b'urgent', 7), (b'a', 0), (b'b', 0), (b'old', 0)])
        same(os.fstat(jobs).st_mode & 0o777, 0o640)
        send(by_signal, b''); same(signal.sigtimedwait([signal.SIGUSR1], 30).si_code, -3)
        send(by_thread, b''); until(lambda: heard == [42])",
    );
}

#[apply(scenario)]
fn queues_and_semaphores_outlast_every_process(rig: &Rig) {
    rig.run("new main");
    rig.try_exec(
        "main",
        "ipcmk -Q; ipcmk -S 2; python3 -c 'import ctypes; ctypes.CDLL(None).mq_open(b\"/q\", 66, 384, 0)'; exit",
    );
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "ipcs | grep -c ^0x; ls /dev/mqueue"), "2\nq"));
}

#[apply(scenario)]
fn leases_are_still_held_or_breaking(rig: &Rig) {
    rig.python_survives(
        "
        import ctypes
        F_SETSIG, RT = 10, signal.SIGRTMIN
        signal.pthread_sigmask(signal.SIG_BLOCK, [RT])
        def leased(name, kind):
            open(name, 'w').close()
            f = os.open(name, os.O_RDONLY if kind == fcntl.F_RDLCK else os.O_RDWR)
            fcntl.fcntl(f, F_SETSIG, RT); fcntl.fcntl(f, fcntl.F_SETLEASE, kind)
            return f
        def is_in_the_way(name, flags):
            try: os.close(os.open(name, flags | os.O_NONBLOCK))
            except BlockingIOError: return True
        # The descriptor that the signal names is where a child's status would be.
        named = lambda: signal.sigtimedwait([RT], 30).si_status
        shared, exclusive, breaking = leased('r', fcntl.F_RDLCK), leased('w', fcntl.F_WRLCK), leased('b', fcntl.F_WRLCK)
        assert is_in_the_way('b', os.O_RDONLY) and named() == breaking",
        "
        same([fcntl.fcntl(f, fcntl.F_GETLEASE) for f in (shared, exclusive)], [fcntl.F_RDLCK, fcntl.F_WRLCK])
        same((fcntl.fcntl(breaking, fcntl.F_GETLEASE), signal.sigpending()), (fcntl.F_RDLCK, set()))
        assert not is_in_the_way('r', os.O_RDONLY)
        assert is_in_the_way('r', os.O_WRONLY) and named() == shared
        assert is_in_the_way('w', os.O_RDONLY) and named() == exclusive",
    );
}

#[apply(scenario)]
fn a_pipe_keeps_its_packets(rig: &Rig) {
    rig.python_survives(
        "
        pipes = [os.pipe2(os.O_DIRECT) for _ in range(2)]
        for packet in b'one', b'2', b'three': os.write(pipes[0][1], packet)
        os.write(pipes[1][1], b'alone'); os.close(pipes[1][1])",
        "
        os.write(pipes[0][1], b'four')
        same([os.read(pipes[0][0], 99) for _ in range(4)], [b'one', b'2', b'three', b'four'])
        same([os.read(pipes[1][0], 2) for _ in range(2)], [b'al', b''])",
    );
}

#[apply(scenario)]
fn asynchronous_io_keeps_its_contexts_and_unread_events(rig: &Rig) {
    rig.c_survives("aio.c");
}

#[apply(scenario)]
fn a_segment_keeps_the_protection_of_each_part(rig: &Rig) {
    rig.python_survives(
        "
        import ctypes
        libc = ctypes.CDLL(None); libc.shmat.restype = ctypes.c_long
        start = libc.shmat(libc.shmget(0, 3 * 4096 + 1, 0o600), None, 0); ctypes.memset(start, 7, 4 * 4096)
        same(libc.mprotect(ctypes.c_long(start + 4096), 4096, mmap.PROT_READ), 0)
        parts = lambda: [line.split()[:3] for line in open('/proc/self/maps') if 'SYSV' in line]
        before = parts()",
        "same((parts(), len(before), set(ctypes.string_at(start, 4 * 4096))), (before, 3, {7}))",
    );
}
