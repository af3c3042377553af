//! Open files, pipes, epoll and eventfd.

use coppice_tests::*;

#[apply(scenario)]
fn descriptors_share_an_offset_only_if_they_did(rig: &Rig) {
    rig.write("digits", "0123456789");
    rig.python_survives(
        "
        first, apart = os.open('digits', os.O_RDONLY), os.open('digits', os.O_RDONLY)
        twin, (r, w) = os.dup(first), os.pipe()
        os.read(first, 2)
        reader = child(lambda: os.read(r, 1) and os.read(first, 3) and 0)",
        "
        os.write(w, b'.'); os.waitpid(reader, 0)
        same([os.read(fd, 1) for fd in (first, twin, apart)], [b'5', b'6', b'0'])",
    );
}

#[apply(scenario)]
fn descriptors_keep_their_numbers_and_flags(rig: &Rig) {
    rig.python_survives(
        "
        os.dup2(os.open('log', os.O_CREAT | os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), 700)
        os.open('.', os.O_PATH); os.open('/dev/null', os.O_RDWR); os.write(700, b'one ')
        flags = lambda fd: (fcntl.fcntl(fd, fcntl.F_GETFL), fcntl.fcntl(fd, fcntl.F_GETFD))
        table = lambda: (os.listdir('/proc/self/fd'), [flags(fd) for fd in (3, 4, 5, 700)])
        before = table()",
        "
        same(table(), before)
        os.write(700, b'two')
        same(open('log').read(), 'one two')",
    );
}

#[apply(scenario)]
fn a_deleted_file_stays_readable_and_deleted(rig: &Rig) {
    rig.write("imported", "from the project");
    rig.python_survives(
        "
        old, new = open('imported'), open('made', 'w+')
        new.write('from the branch'); new.seek(5)
        os.remove('imported'); os.remove('made')",
        "
        same((old.read(), new.read()), ('from the project', 'the branch'))
        assert not os.path.exists('imported') and not os.path.exists('made')",
    );
}

#[apply(scenario)]
fn pipes_keep_their_unread_bytes_and_their_ends(rig: &Rig) {
    rig.python_survives(
        "
        data, (r, w), (ended, closed), (gone, broken) = os.urandom(200_000), os.pipe(), os.pipe(), os.pipe()
        fcntl.fcntl(w, fcntl.F_SETPIPE_SZ, 1 << 18); os.write(w, data)
        os.write(closed, b'last'); os.close(closed); os.close(gone)
        os.mkfifo('fifo'); fifo = os.open('fifo', os.O_RDWR); os.write(fifo, b'named')",
        "
        same((os.read(r, 1 << 20), fcntl.fcntl(w, fcntl.F_GETPIPE_SZ)), (data, 1 << 18))
        same([os.read(ended, 9), os.read(ended, 9)], [b'last', b''])
        poll = select.poll(); poll.register(broken, 0)
        same(poll.poll(0), [(broken, select.POLLERR)])
        same(os.read(os.open('fifo', os.O_RDONLY), 9), b'named')",
    );
}

#[apply(scenario)]
fn an_eventfd_keeps_its_count_and_mode(rig: &Rig) {
    rig.python_survives(
        "plain, semaphore = os.eventfd(0), os.eventfd(2, os.EFD_SEMAPHORE); os.eventfd_write(plain, 1 << 40)",
        "
        same([os.eventfd_read(fd) for fd in (plain, semaphore, semaphore)], [1 << 40, 1, 1])
        same(select.select([plain, semaphore], [], [], 0)[0], [])",
    );
}

#[apply(scenario)]
fn epoll_keeps_what_it_watches(rig: &Rig) {
    rig.python_survives(
        "
        poller, ready, later, spent = select.epoll(), os.eventfd(1), os.eventfd(0), os.eventfd(1)
        poller.register(spent, select.EPOLLIN | select.EPOLLONESHOT); poller.poll(0)
        poller.register(ready, select.EPOLLIN); poller.register(later, select.EPOLLIN | select.EPOLLET)",
        "
        events = lambda: sorted(fd for fd, _ in poller.poll(0))
        same(events(), [ready])
        os.eventfd_write(later, 1)
        same([events(), events()], [[ready, later], [ready]])",
    );
}

#[apply(scenario)]
fn an_edge_triggered_epoll_reports_each_event_once(rig: &Rig) {
    rig.python_survives(
        "
        poller, EDGE = select.epoll(), select.EPOLLIN | select.EPOLLET
        told, untold = ([os.eventfd(0) for _ in range(300)] for _ in range(2))
        level, once, alone, (read_end, write_end), (ours, theirs) = os.eventfd(0), os.eventfd(0), os.eventfd(0), os.pipe(), socket.socketpair()
        for fd in [*told, *untold, read_end]: poller.register(fd, EDGE)
        poller.register(level, select.EPOLLIN); poller.register(once, select.EPOLLIN | select.EPOLLONESHOT)
        poller.register(alone, EDGE | select.EPOLLEXCLUSIVE); poller.register(ours, select.EPOLLOUT | select.EPOLLONESHOT)
        for fd in [*told, write_end]: os.eventfd_write(fd, 1)
        events = lambda: sorted(fd for fd, _ in poller.poll(0))
        same(len(events()), 302)
        for fd in [*untold, level, once, alone]: os.eventfd_write(fd, 1)",
        "
        same([events(), events()], [[*untold, level, once, alone], [level]])
        theirs.close(); os.eventfd_write(told[0], 1); os.close(write_end)
        same([events(), events()], [[told[0], level, read_end], [level]])",
    );
}

#[apply(scenario)]
fn a_file_lock_is_still_held(rig: &Rig) {
    rig.python_survives(
        "held = open('lock', 'w'); fcntl.flock(held, fcntl.LOCK_EX)",
        "
        is_free = lambda: subprocess.call(['flock', '-n', 'lock', 'true']) == 0
        assert not is_free()
        held.close()
        assert is_free()",
    );
}

#[apply(scenario)]
fn held_files_keep_their_inode_numbers(rig: &Rig) {
    rig.write("imported", "text");
    rig.python_survives(
        "
        files = [open('imported'), open('made', 'w'), open('/tmp/scratch', 'w')]
        numbers = [os.fstat(file.fileno()).st_ino for file in files]",
        "
        same([os.fstat(file.fileno()).st_ino for file in files], numbers)
        same([os.stat(file.name).st_ino for file in files], numbers)",
    );
}

/// Claude Code checks each command's output file in this way, and drops the output if the two differ.
#[apply(scenario)]
fn a_file_has_one_identity_however_it_is_reached(rig: &Rig) {
    rig.python_survives(
        "os.makedirs('/tmp/held/old'); held = os.open('/tmp/held', os.O_PATH); os.chdir('/tmp/held')",
        "
        file = open(f'/proc/self/fd/{held}/new', 'x')
        folders = ['/tmp/held', '/proc/self/cwd', f'/proc/self/fd/{held}', f'/dev/fd/{held}/', f'/proc/thread-self/fd/{held}']
        for path in [f'/proc/self/fd/{file.fileno()}', *(folder + '/new' for folder in folders)]:
            assert os.path.samestat(os.stat(path), os.fstat(file.fileno())), path
        for folder in folders:
            assert os.path.samestat(os.stat(folder), os.fstat(held)), folder
        os.rename(f'/proc/self/fd/{held}/old', f'/proc/self/fd/{held}/renamed')",
    );
}

#[apply(scenario)]
fn sqlite_commits_a_transaction_that_it_began_before_the_step(rig: &Rig) {
    rig.python_survives(
        "
        import sqlite3
        db = sqlite3.connect('notes.db')
        db.execute('create table notes(text)'); db.execute('insert into notes values (10)')",
        "
        db.commit(); db.execute('insert into notes values (20)'); db.commit()
        same(sqlite3.connect('notes.db').execute('select sum(text) from notes').fetchone(), (30,))",
    );
}

#[apply(scenario)]
fn a_terminal_is_closed_on_exec_only_where_it_was(rig: &Rig) {
    let setup = "
        TIOCGPTPEER = 0x5441
        master, usual = os.openpty()
        flagged = fcntl.ioctl(master, TIOCGPTPEER, os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC)
        copies = [os.dup2(usual, 50), os.dup2(flagged, 51)]";
    rig.python_survives(
        setup,
        "same([*map(os.get_inheritable, [usual, flagged, *copies])], [False, False, True, True])",
    );
}

#[apply(scenario)]
fn a_temporary_file_can_still_be_given_a_name(rig: &Rig) {
    let setup = "
        file = os.open('.', os.O_TMPFILE | os.O_RDWR, 0o640)
        os.write(file, b'before ')";
    let check = "
        os.write(file, b'after')
        os.link(f'/proc/self/fd/{file}', 'named', src_dir_fd=file, follow_symlinks=True)
        same([open('named').read(), os.stat('named').st_mode & 0o777], ['before after', 0o640])";
    rig.python_survives(setup, check);
}
