//! Processes that put seccomp filters and Landlock rules on themselves.

use coppice_tests::*;

fn survives(rig: &Rig, setup: &str, check: &str) {
    ["calls.py", "confine.py"].into_iter().for_each(|file| rig.add_program(file));
    rig.python_survives(&format!("\n        from confine import *{setup}"), check);
}

#[apply(scenario)]
fn a_filter_that_kills_for_any_other_call_still_does(rig: &Rig) {
    rig.c_survives("allow_list.c");
}

#[apply(scenario)]
fn each_thread_and_child_keeps_just_its_own_filters(rig: &Rig) {
    let setup = "
        from concurrent.futures import ThreadPoolExecutor
        GETUID, SCHED_YIELD, SYNC = SYS.getuid, SYS.sched_yield, SYS.sync
        state = lambda: [min(call(number), 0) for number in (GETUID, SCHED_YIELD)]
        free, filtered = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        free.submit(state).result()
        same(seccomp({GETUID: ERRNO | 5}), 0)
        same(filtered.submit(seccomp, {SCHED_YIELD: ERRNO | 6}).result(), 0)
        heir = subprocess.Popen(['python3', '-c', 'from confine import *; input(); exit(-call(SYS.getuid))'], stdin=-1)";
    let check = "
        same([free.submit(state).result(), state(), filtered.submit(state).result()], [[0, 0], [-5, 0], [-5, -6]])
        heir.communicate(b'\\n')
        same(heir.returncode, 5)
        same(seccomp({SYNC: ERRNO | 7}, flags=ALL_THREADS), filtered.submit(threading.get_native_id).result())
        same(filtered.submit(seccomp, {SYNC: ERRNO | 7}, flags=ALL_THREADS).result(), 0)
        same([free.submit(state).result(), state(), call(SYNC)], [[-5, -6], [-5, -6], -7])";
    survives(rig, setup, check);
}

#[apply(scenario)]
fn landlock_rules_hold_and_follow_their_folders(rig: &Rig) {
    let setup = "
        import multiprocessing.pool
        for folder in ('both', 'first', 'neither', 'gone'): os.mkdir(folder)
        free = multiprocessing.pool.ThreadPool(1)
        first, second = ruleset(MAKE_FILE, BIND), ruleset(MAKE_FILE)
        for folder in ('/tmp', 'both', 'first', 'gone'): allow(first, folder)
        same(call(445, first, 2, struct.pack('2Q', BIND, 8001), 0), 0)
        allow(second, '/tmp')
        restrict(first)
        os.close(first)
        free.apply(os.rename, ['both', 'moved'])
        os.rmdir('gone')";
    let check = "
        same([can_create(folder) for folder in ('moved', 'first', 'neither')], [True, True, False])
        socket.socket().bind(('', 8001))
        same(libc.bind(libc.socket(2, 1, 0), struct.pack('=HH12x', 2, 99), 16), -1)
        allow(second, 'moved')
        restrict(second)
        same([can_create('moved'), can_create('first'), free.apply(can_create, ['neither'])], [True, False, True])";
    survives(rig, setup, check);
}

#[apply(scenario)]
fn landlock_rules_alone_decide_whether_an_old_folder_is_renamed(rig: &Rig) {
    rig.host("mkdir -p allowed/old forbidden/old; touch {allowed,forbidden}/old/file");
    let setup = "
        MAKE_FOLDER = 1 << 7
        rules = ruleset(MAKE_FOLDER)
        same(call(445, rules, 1, struct.pack('=Qi', MAKE_FOLDER, os.open('allowed', os.O_PATH)), 0), 0)
        restrict(rules)";
    let check = "
        same([call(SYS.renameat, -100, b'%s/old' % folder, -100, b'%s/new' % folder) for folder in (b'allowed', b'forbidden')], [0, -13])
        same([os.listdir('allowed/new'), os.listdir('forbidden/old')], [['file']] * 2)";
    survives(rig, setup, check);
}

#[apply(scenario)]
fn a_filter_against_mmap_leaves_a_map_following_its_file(rig: &Rig) {
    rig.write("file", "old");
    let setup = "
        view = mmap.mmap(os.open('file', os.O_RDONLY), 0, prot=mmap.PROT_READ)
        same(seccomp({SYS.mmap: ERRNO | 12}), 0)";
    survives(rig, setup, "os.write(os.open('file', os.O_WRONLY), b'new'); same(view[:], b'new')");
}

#[apply(scenario)]
fn landlock_rules_still_keep_an_open_file_from_being_truncated(rig: &Rig) {
    let setup = "
        TRUNCATE = 1 << 14
        rules = ruleset(TRUNCATE)
        same(call(445, rules, 1, struct.pack('=Qi', TRUNCATE, os.open('/tmp', os.O_PATH)), 0), 0)
        restrict(rules)
        files = [os.open(path, os.O_RDWR | os.O_CREAT) for path in ('kept', '/tmp/cut')]
        for file in files: os.write(file, b'before ')";
    let check = "
        same([call(SYS.ftruncate, file, 0) for file in files], [-errno.EACCES, 0])
        os.write(files[0], b'after')
        same(open('kept').read(), 'before after')";
    survives(rig, setup, check);
}

#[apply(scenario)]
fn processes_that_are_confining_themselves_during_steps_lose_nothing(rig: &Rig) {
    ["calls.py", "confine.py"].into_iter().for_each(|file| rig.add_program(file));
    let confining = "from confine import *\nwhile not os.path.exists('enough'):\n  if not os.fork():\n    \
        rules = ruleset(MAKE_FILE); allow(rules, '/tmp'); restrict(rules)\n    \
        os._exit((seccomp({SYS.getuid: ERRNO | 5}), call(SYS.getuid), can_create('.'), can_create('/tmp')) != (0, -5, False, True))\n  \
        assert os.wait()[1] == 0";
    rig.write("confining.py", confining);
    rig.run("new main");
    rig.exec(
        "main",
        &format!("python3 confining.py & a=$!; python3 confining.py & b=$!; {}", eventually("[ \"$(ls /tmp)\" ]")),
    );
    for step in 0..10 {
        rig.exec("main", ":");
        rig.run(&format!("fork main at-{step}"));
        rig.exec(&format!("at-{step}"), "touch enough; wait $a && wait $b");
    }
    rig.exec("main", "touch enough; wait $a && wait $b");
}
