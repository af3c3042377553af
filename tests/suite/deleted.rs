//! Files, folders and processes that are gone, and that a process still holds.

use coppice_tests::*;

#[apply(scenario)]
fn a_deleted_file_keeps_its_name_holes_and_attributes(rig: &Rig) {
    rig.python_survives(
        "
        def deleted(path, *offsets):
            f = os.open(path, os.O_CREAT | os.O_RDWR, 0o640)
            for offset in offsets: os.pwrite(f, b'x', offset)
            os.setxattr(f, 'user.note', b'kept'); os.unlink(path)
            return f
        os.makedirs('gone/too')
        files = [deleted('small', 0, 1 << 17), deleted('large', 1 << 16, 9 << 20), deleted('gone/too/f', 0), deleted('taken', 0)]
        files += [deleted('taken', 5), deleted('/dev/shm/é', 0), os.memfd_create('/like/a/path')]
        os.ftruncate(files[0], 200_000); os.pwrite(files[-1], b'x', 1 << 16)
        os.removedirs('gone/too'); open('taken', 'w').write('another')
        m = mmap.mmap(files[1], 4096)
        def extents(f, at=0):
            try: start = os.lseek(f, at, os.SEEK_DATA)
            except OSError: return []
            return [(start, end := os.lseek(f, start, os.SEEK_HOLE))] + extents(f, end)
        kind = lambda f: subprocess.check_output(['stat', '-fc%T', f'/proc/{os.getpid()}/fd/{f}'])
        describe = lambda f: (os.readlink(f'/proc/self/fd/{f}'), extents(f), os.fstat(f)[:7], os.listxattr(f), kind(f))
        before, listing = list(map(describe, files)), sorted(os.listdir())",
        "
        for f, was in zip(files, before): same(describe(f), was)
        same((open('taken').read(), sorted(os.listdir())), ('another', listing))
        assert os.getcwd() + '/large (deleted)' in open('/proc/self/maps').read()
        m[:2] = b'ok'; same(open(f'/proc/self/fd/{files[1]}', 'r+b').read(2), b'ok')",
    );
}

#[apply(scenario)]
fn a_deleted_working_directory_keeps_its_name_and_its_parent(rig: &Rig) {
    rig.python_survives(
        "
        top = os.getcwd()
        os.makedirs('a/b/c'); os.mkdir('a/again'); open('a/beside', 'w')
        deep, again = os.open('a/b/c', 0), os.open('a/again', 0)
        os.rmdir('a/b/c'); os.rmdir('a/again'); os.mkdir('a/again'); os.chdir('a/b'); os.chmod('.', 0o710); os.rmdir('../b')
        changed = os.stat('..').st_mtime_ns",
        "
        same([os.readlink(f'/proc/self/{link}') for link in ('cwd', f'fd/{deep}')], [f'{top}/a/b (deleted)', f'{top}/a/b/c (deleted)'])
        same((sorted(os.listdir('..')), os.listdir('.'), os.stat('..').st_mtime_ns), (['again', 'beside'], [], changed))
        same((os.stat('.').st_mode & 0o777, os.listdir(again)), (0o710, [])); os.stat('../beside', dir_fd=again)
        try: open('new', 'w'); assert False
        except FileNotFoundError: pass",
    );
}

#[apply(scenario)]
fn a_deleted_fifo_and_a_file_with_another_name_are_kept(rig: &Rig) {
    rig.python_survives(
        "
        os.mkfifo('fifo', 0o641); fifo = os.open('fifo', os.O_RDWR); os.write(fifo, b'ok'); os.unlink('fifo')
        os.mkfifo('unread'); reader = os.open('unread', os.O_NONBLOCK); writer = os.open('unread', os.O_WRONLY)
        os.write(writer, b'waits'); os.close(reader)
        linked = open('first', 'w'); os.makedirs('far/away'); os.link('first', 'far/away/second'); os.unlink('first')
        os.mkfifo('unopened'); patient = os.open('unopened', os.O_NONBLOCK)
        one = open('one', 'w'); os.link('one', 'two'); two = open('two'); os.unlink('one'); os.unlink('two')",
        "
        same((os.readlink(f'/proc/self/fd/{fifo}'), os.fstat(fifo).st_mode), (os.getcwd() + '/fifo (deleted)', 0o10641))
        same((os.read(fifo, 9), os.read(os.open('unread', 0), 9)), (b'ok', b'waits'))
        same(select.select([patient], [], [], 0)[0], [])
        one.write('both'); one.flush(); same(two.read(), 'both')
        linked.write('through'); linked.flush(); same(open('far/away/second').read(), 'through')",
    );
}

#[apply(scenario)]
fn a_memfd_can_still_be_run_and_keeps_its_seals(rig: &Rig) {
    rig.python_survives(
        "
        program = os.memfd_create('sleep', 0); os.write(program, open('/bin/sleep', 'rb').read())
        run = lambda seconds: subprocess.Popen(['sleep', seconds], executable=f'/proc/self/fd/{program}', close_fds=False)
        running = run('600')
        sealed = os.memfd_create('sealed', os.MFD_ALLOW_SEALING); os.ftruncate(sealed, 4096); m = mmap.mmap(sealed, 0)
        FUTURE_WRITE = 16; fcntl.fcntl(sealed, fcntl.F_ADD_SEALS, FUTURE_WRITE | fcntl.F_SEAL_SEAL)",
        "
        same((running.poll(), run('0').wait()), (None, 0))
        m[:2] = b'ok'
        same((os.pread(sealed, 2, 0), fcntl.fcntl(sealed, fcntl.F_GET_SEALS)), (b'ok', FUTURE_WRITE | fcntl.F_SEAL_SEAL))",
    );
}

#[apply(scenario)]
fn a_watch_on_a_deleted_file_still_hears_of_it(rig: &Rig) {
    rig.python_survives(
        "
        import ctypes
        libc, MODIFY, DELETE_SELF = ctypes.CDLL(None), 2, 0x400
        f, watcher = open('watched', 'w'), libc.inotify_init()
        number = libc.inotify_add_watch(watcher, b'watched', MODIFY | DELETE_SELF); os.unlink('watched')",
        "
        f.write('x'); f.flush(); same(struct.unpack('iI8x', os.read(watcher, 16)), (number, MODIFY))
        f.close(); same(struct.unpack('iI8x', os.read(watcher, 16)), (number, DELETE_SELF))",
    );
}

#[apply(scenario)]
fn descriptors_of_reaped_processes_still_tell_them_apart(rig: &Rig) {
    rig.python_survives(
        "
        first, second, living = child(), child(), child()
        handles = [os.pidfd_open(pid) for pid in (first, first, second, living)]
        status = os.open(f'/proc/{first}/status', 0)
        for pid in first, second: os.kill(pid, 9); os.waitpid(pid, 0)
        def ending(handle):
            try: return fcntl.ioctl(handle, 0xc040ff0b, struct.pack('Q56x', 8))[60:]
            except OSError: pass
        describe = lambda: ([os.fstat(handle).st_ino for handle in handles], ending(handles[0]))
        before = describe()",
        "
        same(describe(), before)
        same(os.fstat(os.pidfd_open(living)).st_ino, before[0][3])
        same(select.select(handles, [], [], 0)[0], handles[:3])
        assert os.readlink(f'/proc/self/fd/{status}').startswith(f'/proc/{first}/status')
        try: os.read(status, 9); assert False
        except ProcessLookupError: pass",
    );
}
