//! The first write to a file from before the fork goes to a copy. Whatever held the file before must follow.

use coppice_tests::*;

const READER: &str = "
        def mapped(file): return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        def shell(command): subprocess.run(command, shell=True, check=True)
        def write(name): shell(f'printf new 1<>{name}')";

/// Each name is a file that holds `old` when the branch is made.
fn survives(rig: &Rig, names: &str, setup: &str, check: &str) {
    rig.host(&format!("for name in {names}; do printf old >$name; done"));
    rig.python_survives(&format!("{READER}{setup}"), check);
}

#[apply(scenario)]
fn a_read_only_map_sees_a_later_write(rig: &Rig) {
    let setup = "
        names = ['plain', 'moved', 'chmodded', 'truncated', 'reopened', 'linked']
        names.append(os.path.expanduser('~/.cargo/registry/file'))
        maps = [mapped(open(name)) for name in names]
        same({each[:] for each in maps}, {b'old'})";
    let check = "
        maps.append(mapped(open('later')))
        shell('mv moved away; chmod 600 chmodded; ln linked twin; printf new >truncated')
        for name in ['plain', 'away', 'chmodded', 'twin', '~/.cargo/registry/file', 'later']: write(name)
        file = open('reopened')
        os.write(os.open(f'/proc/self/fd/{file.fileno()}', os.O_WRONLY), b'new')
        same([each[:] for each in maps], [b'new'] * 8)";
    rig.host("mkdir -p ~/.cargo/registry");
    survives(rig, "plain moved chmodded truncated reopened linked ~/.cargo/registry/file later", setup, check);
}

#[apply(scenario)]
fn so_does_a_map_of_a_descriptor_from_before_the_first_write(rig: &Rig) {
    let check = "
        write('written'); os.chmod('chmodded', 0o600)
        maps = [mapped(file) for file in files]
        write('chmodded')
        same([each[:] for each in maps], [b'new'] * 2)
        same([file.read() for file in files], ['new'] * 2)";
    survives(rig, "written chmodded", "\n        files = [open('written'), open('chmodded')]", check);
}

#[apply(scenario)]
fn a_map_follows_a_writer_that_was_restored_with_it(rig: &Rig) {
    let setup = "
        import ctypes
        libc = ctypes.CDLL(None); libc.mmap.restype = ctypes.c_void_p
        reader = mapped(open('file'))
        file = os.open('file', os.O_RDWR)
        writer = libc.mmap(None, 3, mmap.PROT_READ, mmap.MAP_SHARED, file, 0)
        os.close(file)";
    let check = "
        same(libc.mprotect(ctypes.c_void_p(writer), 3, mmap.PROT_WRITE), 0)
        ctypes.memmove(writer, b'new', 3)
        same((reader[:], open('file').read()), (b'new', 'new'))";
    survives(rig, "file", setup, check);
    assert_eq!(rig.run("cat fork file"), "new");
}

#[apply(scenario)]
fn a_sqlite_reader_sees_each_commit_and_keeps_its_locks(rig: &Rig) {
    let create = "create table t (v); insert into t values (1)";
    rig.host(&format!("python3 -c \"import sqlite3; sqlite3.connect('db').executescript('{create}')\""));
    let setup = r#"
        import sqlite3
        reader = sqlite3.connect('file:db?mode=ro', uri=True, isolation_level=None)
        reader.execute('pragma mmap_size = 100000000')
        read = lambda: reader.execute('select v from t').fetchall()
        same(read(), [(1,)])"#;
    let check = r#"
        update = "import sqlite3; sqlite3.connect('db', 0, isolation_level=None).execute('update t set v = v + 1')"
        commit = lambda: subprocess.run(['python3', '-c', update], capture_output=True, text=True).stderr
        reader.execute('begin'); read()
        assert 'database is locked' in commit()
        reader.execute('commit')
        same((commit(), read()), ('', [(2,)]))"#;
    rig.python_survives(setup, check);
}

#[apply(scenario)]
fn locks_watches_and_advice_outlast_it(rig: &Rig) {
    let setup = "
        import ctypes
        libc, file = ctypes.CDLL(None), open('file')
        view = mapped(file); view.madvise(mmap.MADV_DONTFORK)
        fcntl.flock(file, fcntl.LOCK_SH); fcntl.lockf(file, fcntl.LOCK_SH)
        watcher = libc.inotify_init1(os.O_NONBLOCK)
        same(libc.inotify_add_watch(watcher, b'file', 8), 1)";
    let check = r#"
        write('file')
        same((view[:], struct.unpack('2i', os.read(watcher, 16)[:8])), (b'new', (1, 8)))
        late = mapped(file)
        for kind in ('flock', 'lockf'):
            take = f"import fcntl; fcntl.{kind}(open('file', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
            assert b'BlockingIOError' in subprocess.run(['python3', '-c', take], capture_output=True).stderr, kind
        same(open('/proc/self/smaps').read().count(' dc '), 1)"#;
    survives(rig, "file", setup, check);
}

#[apply(scenario)]
fn a_write_through_another_name_is_seen(rig: &Rig) {
    rig.host("for name in mapped open watched; do printf old >$name; ln $name $name.twin; done");
    let setup = "
        import ctypes
        libc = ctypes.CDLL(None); libc.mmap.restype = ctypes.c_void_p
        with open('mapped') as file: view = libc.mmap(None, 3, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)";
    let check = "
        file, watcher = open('open'), libc.inotify_init1(os.O_NONBLOCK)
        same(libc.inotify_add_watch(watcher, b'watched', 2), 1)
        for name in ('mapped', 'open', 'watched'): write(f'{name}.twin')
        same((ctypes.string_at(view, 3), file.read()), (b'new', 'new'))
        same(struct.unpack('2i', os.read(watcher, 16)[:8]), (1, 2))";
    rig.python_survives(&format!("{READER}{setup}"), check);
}

#[apply(scenario)]
fn a_reader_that_may_no_longer_open_the_file_follows_it(rig: &Rig) {
    ["calls.py", "confine.py"].into_iter().for_each(|file| rig.add_program(file));
    let check = "
        from confine import restrict, ruleset
        READ_FILE, file = 1 << 2, open('file')
        restrict(ruleset(READ_FILE))
        count = len(os.listdir('/proc/self/fd'))
        os.write(os.open('file', os.O_WRONLY), b'new')
        same([view[:], mapped(file)[:], len(os.listdir('/proc/self/fd'))], [b'new', b'new', count + 1])";
    survives(rig, "file", "\n        view = mapped(open('file'))", check);
}

#[apply(scenario)]
fn a_reader_copies_nothing(rig: &Rig) {
    survives(rig, "weights", "\n        view = mapped(open('weights'))", "same(mapped(open('weights'))[:], view[:])");
    rig.exec("from-disk", "touch written");
    let copies = |name| rig.host(&format!("find ../store -path '*/upper/*' -name {name} 2>/dev/null | wc -l; :"));
    rig.exec("from-disk", "python3 -c \"import mmap, os; mmap.mmap(os.open('weights', 0), 0, prot=1)\"");
    assert_eq!([copies("weights"), copies("written")], ["0", "1"]);
}
