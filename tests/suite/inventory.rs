//! The engine's table of what a process can set is true of the running kernel, entry by entry.

use coppice_tests::*;

fn add_inventory(rig: &Rig) {
    let read = |folder| std::fs::read_to_string(format!("{CHECKOUT}/checkpoint/src/{folder}/inventory.txt")).unwrap();
    rig.write("inventory.txt", read(".") + &read(&format!("arch/{}", std::env::consts::ARCH)));
    ["calls.py", "inventory.py"].into_iter().for_each(|file| rig.add_program(file));
}

#[apply(scenario)]
fn each_socket_option_is_kept_on_each_kind_of_socket(rig: &Rig) {
    add_inventory(rig);
    rig.python_survives(
        "
        from inventory import *
        held, untried = set_each_option()
        # An older kernel lacks some.
        fresh = [(LEVELS[name], make()[0], table(name)) for make, lists in KINDS.values() for name in lists.split()]
        known = {name for level, s, entries in fresh for n, (_, name) in entries.items() if type(get(s, level, n)) is bytes}
        same(untried & known - {'SO_PASSSEC'}, set())
        before = describe(held)",
        "same(describe(held) ^ before, set())",
    );
}

#[apply(scenario)]
fn what_the_table_lacks_or_rules_out_cannot_be_set(rig: &Rig) {
    add_inventory(rig);
    rig.run("new main");
    rig.exec("main", "python3 -c 'from inventory import *; check_the_rest_is_out_of_reach()'");
    let unlisted = "python3 -c 'from inventory import *; print(writable_files() - set(table(\"proc\")))'";
    assert_eq!(rig.exec("main", unlisted), "set()");
}

#[apply(scenario)]
fn each_setting_of_a_thread_or_process_is_kept(rig: &Rig) {
    add_inventory(rig);
    rig.python_survives(
        "
        from inventory import *
        word = ctypes.c_long()
        prctl = lambda *given: call(SYS.prctl, *given, *[0] * (5 - len(given)))
        through = lambda option: (prctl(option, ctypes.byref(word)), word.value)
        own = lambda name: Path('/proc/self', name)
        # Each has how to set it and how to read it. The other entries have tests of their own, or would stop Python.
        settings = {
            'PR_SET_PDEATHSIG': (lambda: prctl(1, 28), lambda: through(2)),
            'PR_SET_KEEPCAPS': (lambda: prctl(8, 1), lambda: prctl(7)),
            'PR_SET_NAME': (lambda: prctl(15, b'renamed'), own('comm').read_text),
            'PR_SET_TIMERSLACK': (lambda: prctl(29, 1234), lambda: prctl(30)),
            'PR_MCE_KILL': (lambda: prctl(33, 1, 1), lambda: prctl(34)),
            'PR_SET_CHILD_SUBREAPER': (lambda: prctl(36, 1), lambda: through(37)),
            'PR_SET_NO_NEW_PRIVS': (lambda: prctl(38, 1), lambda: prctl(39)),
            'PR_SET_THP_DISABLE': (lambda: prctl(41, 1, 2) and prctl(41, 1), lambda: prctl(42)),
            'PR_SET_SPECULATION_CTRL': (lambda: prctl(53, 0, 4), lambda: prctl(52, 0)),
            'PR_SET_MDWE': (lambda: prctl(65, 1), lambda: prctl(66)),
            'PR_SET_MEMORY_MERGE': (lambda: prctl(67, 1), lambda: prctl(68)),
            'oom_score_adj': (lambda: own('oom_score_adj').write_text('777') and 0, own('oom_score_adj').read_text),
            'coredump_filter': (lambda: own('coredump_filter').write_text('0x17') and 0, own('coredump_filter').read_text),
            'ioprio_set': (lambda: call(SYS.ioprio_set, 1, 0, 3 << 13), lambda: call(SYS.ioprio_get, 1, 0)),
            'set_mempolicy': (lambda: call(SYS.set_mempolicy, 4, 0, 0), lambda: (call(SYS.get_mempolicy, ctypes.byref(word), 0, 0, 0, 0), word.value)),
            'mlockall': (lambda: call(SYS.mlockall, 2 | 4), lambda: flags_of_a_new_map() & {'lo', 'lf'}),
        }
        def flags_of_a_new_map():
            with mmap.mmap(-1, 4096) as new:
                start = '%x-' % ctypes.addressof(ctypes.c_char.from_buffer(new))
                return set(own('smaps').read_text().partition(start)[2].partition('VmFlags:')[2].splitlines()[0].split())
        elsewhere = 'DUMPABLE SECCOMP SECUREBITS MM VMA TSC PTRACER'.split()
        elsewhere = {'PR_CAPBSET_DROP', 'PR_CAP_AMBIENT', 'PR_PAC_RESET_KEYS', 'PR_PAC_SET_ENABLED_KEYS', *('PR_SET_' + name for name in elsewhere)}
        listed = {name for fate, name in table('prctl').values() if fate in (*CAPTURED, 'replayed')}
        same(listed - elsewhere - set(settings), set())
        for name, (change, read) in settings.items():
            usual = read()
            # A kernel or a CPU may lack it.
            assert change() < 0 or read() != usual, name
        try: own('loginuid').write_text(str(os.getuid()))
        except OSError: pass
        read_all = lambda: [(name, read()) for name, (_, read) in settings.items()] + [p.read_text() for p in own('').glob('loginuid')]
        before = read_all()",
        "
        same([pair for pair in zip(read_all(), before) if pair[0] != pair[1]], [])
        own('oom_score_adj').write_text('500')",
    );
}

#[apply(scenario)]
fn each_flag_of_a_mapping_is_kept_and_none_is_added(rig: &Rig) {
    add_inventory(rig);
    rig.python_survives(
        "
        from inventory import *
        libc.syscall.restype = ctypes.c_long
        PRIVATE, SHARED, SIZE, maps = 0x22, 0x21, 1 << 16, {}
        def add(name, flags=PRIVATE, then=lambda start: 0, size=SIZE):
            for is_written in False, True:
                start = call(SYS.mmap, 0, size + 2 * mmap.PAGESIZE, 0, PRIVATE, -1, 0) + mmap.PAGESIZE
                if call(SYS.mmap, start, size, 3, flags | 0x10, -1, 0) > 0:
                    ctypes.memset(start, 1, size * is_written)
                    then(start)
                    maps[name, is_written] = start
        for name, flags in dict(plain=PRIVATE, nr=PRIVATE | 0x4000, lo=PRIVATE | 0x2000, gd=PRIVATE | 0x100, sh=SHARED).items():
            add(name, flags)
        for name, advice in dict(rr=1, sr=2, dc=10, mg=12, hg=14, nh=15, dd=16, wf=18).items():
            add(name, then=lambda start: call(SYS.madvise, start, SIZE, advice))
        add('lf', then=lambda start: call(SYS.mlock2, start, SIZE, 1))
        add('sl', then=lambda start: call(462, start, SIZE, 0))
        add('named', then=lambda start: call(SYS.prctl, 0x53564d41, 0, start, SIZE, b'mine'))
        add('large', size=24 << 20)
        fates = table('mapping')
        def described():
            entries = Path('/proc/self/smaps').read_text().split('VmFlags:')
            flags, names = {}, {}
            for head, tail in zip(entries, entries[1:]):
                line = next(line for line in head.splitlines() if line[:1] in '0123456789abcdef' and '-' in line)
                low, high = (int(part, 16) for part in line.split()[0].split('-'))
                kept = {flag for flag in tail.splitlines()[0].split() if fates[flag][0] == 'always'}
                flags |= {key: (kept, 'mine' in line) for key, start in maps.items() if low <= start < high}
            return flags
        before = described()
        assert all(name in flags for (name, _), (flags, _) in before.items() if name in ('nr', 'lo', 'lf', 'sr', 'dc'))",
        "same([(key, now, before[key]) for key, now in described().items() if now != before[key]], [])",
    );
}
