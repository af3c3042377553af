//! A step holds every change to files, and the host sees none.

use coppice_tests::*;

const DESCRIBE: &str = "python3 describe_tree.py . --times";

/// Runs `host` before `new` and each of `steps` after it, then compares every copy with the original.
fn is_captured(rig: &Rig, host: &str, steps: &[&str]) {
    rig.add_program("describe_tree.py");
    rig.host(host);
    let on_host = rig.host(DESCRIBE);
    rig.run("new main");
    assert_eq!(rig.exec("main", DESCRIBE), on_host, "the project as it was taken in");
    for step in steps {
        rig.exec("main", &format!("(set -e; {step})"));
    }
    let original = rig.exec("main", DESCRIBE);
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, DESCRIBE), original, "{branch}"));
    assert_eq!(rig.host(DESCRIBE), on_host, "the real folder changed");
}

#[apply(scenario)]
fn every_kind_of_change_is_captured(rig: &Rig) {
    is_captured(
        rig,
        "mkdir -p emptied/in removed/in to-file; touch emptied/in/f removed/in/f to-file/f to-folder to-link
         for name in edited cut mode dated deleted moved; do echo $name >$name; done; ln -s edited retargeted",
        &[
            "echo more >>edited; truncate -s 1 cut; chmod 4711 mode; touch -d 1965-02-03 dated; rm deleted",
            "mv moved elsewhere; ln -sfn cut retargeted; rm -r emptied removed to-file to-folder; mkdir -m 1770 emptied",
            "touch to-file; mkdir to-folder; ln -sf /absent to-link; mkfifo pipe; mkdir -p a/b/c; chmod 500 a/b",
        ],
    );
}

#[apply(scenario)]
fn odd_names_are_kept(rig: &Rig) {
    let make = r#"for name in $'\xff\xfe' $'two\nlines' ' ' -rf 'a:b,c\d' .wh.x 名前 $(printf %0255d 0); do
        mkdir -p -- "$PWD/$in/$name"; echo "$name" >"$PWD/$in/$name/$name"; done"#;
    is_captured(rig, &format!("in=old; {make}"), &[&format!("in=new; {make}"), "rm -r old/-rf; mv old/名前 new/moved"]);
}

#[apply(scenario)]
fn extended_attributes_are_kept(rig: &Rig) {
    is_captured(
        rig,
        "touch kept dropped; mkdir folder; setfattr -n user.old -v 1 kept dropped folder",
        &[
            "setfattr -n user.new -v 0x00ff kept folder; setfattr -x user.old dropped",
            "touch folder/inside; setfattr -n user.overlay.opaque -v y folder; setfattr -n user.empty kept",
        ],
    );
}

#[apply(scenario)]
fn a_tree_deeper_than_a_path_can_name_is_captured(rig: &Rig) {
    let descend = "name=$(printf %0200d 0); for _ in {1..30}; do mkdir -p $name; cd $name; done";
    rig.run("new main");
    rig.exec("main", &format!("({descend}; echo bottom >file)"));
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, &format!("({descend}; cat file)")), "bottom"));
}

#[apply(scenario)]
fn files_that_their_owner_cannot_read_are_captured(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "mkdir shut; echo inside >shut/file; chmod 0 shut/file shut");
    let open = "stat -c %a shut; chmod 700 shut; stat -c %a shut/file; chmod 600 shut/file; cat shut/file";
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, open), "0\n0\ninside"));
}

#[apply(scenario)]
fn a_sparse_file_keeps_its_holes(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "truncate -s 20G sparse; printf middle | dd of=sparse bs=1G seek=9 conv=notrunc status=none");
    let look = "stat -c %s sparse; tail -c +$((9 * 2**30 + 1)) sparse | head -c 6; (($(stat -c %b sparse) < 2048))";
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, look), format!("{}\nmiddle", 20u64 << 30)));
}

#[apply(scenario)]
fn folders_from_earlier_steps_can_be_renamed(rig: &Rig) {
    rig.write("imported/deep/file", "old");
    // Not with mv, which would hide EXDEV by copying.
    rig.python_survives(
        "os.makedirs('made/deep'); held = open('made/deep/file', 'w', 1)",
        r"
        os.rename('imported', 'made/within'); os.rename('made', 'renamed')
        held.write('new\n')
        same([open(f'renamed/{path}/file').read() for path in ('within/deep', 'deep')], ['old', 'new\n'])
        assert not os.path.exists('made') and not os.path.exists('imported')",
    );
}

#[apply(scenario)]
fn home_and_scratch_folders_are_captured_and_not_the_hosts(rig: &Rig) {
    rig.host("echo host >~/settings; touch ~/obsolete");
    rig.host("coppice new main --rw ~");
    let name = rig.root.file_name().unwrap().to_str().unwrap();
    rig.exec("main", &format!("rm ~/obsolete; echo branch | tee -a ~/settings /tmp/{name} /dev/shm/{name}"));
    let look = format!("echo $(ls ~; cat ~/settings /tmp/{name} /dev/shm/{name})");
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, &look), "settings host branch branch branch"));
    assert_eq!(rig.host(&format!("{look} 2>/dev/null")), "obsolete settings host");
}

#[apply(scenario)]
fn only_root_may_write_elsewhere_and_that_is_captured_too(rig: &Rig) {
    rig.run("new main");
    let wrote = rig.try_exec("main", "echo added >/etc/coppice-test").status == 0;
    assert_eq!(wrote, rig.user.is_root());
    rig.in_every_copy(|branch| assert_eq!(rig.try_exec(branch, "grep added /etc/coppice-test").status == 0, wrote));
    assert!(!std::fs::exists("/etc/coppice-test").unwrap());
}

#[apply(scenario)]
fn later_edits_on_the_host_do_not_show(rig: &Rig) {
    rig.write("file", "then");
    rig.run("new main");
    rig.host("echo now >file; touch extra");
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "ls; cat file"), "file\nthen"));
}

#[apply(scenario)]
fn writes_that_change_neither_size_nor_time_are_captured(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "echo 0 | tee plain >mapped; touch -d 2001-01-01 plain");
    let mapper = "import mmap; f = open('mapped', 'r+b'); m = mmap.mmap(f.fileno(), 0)
while True: m[:1] = input().encode(); print(flush=True)";
    rig.exec("main", &format!("coproc python3 -c \"{mapper}\""));
    for digit in ["1", "2", "3"] {
        let write = format!("echo {digit} | tee plain | cat >/dev/null; echo {digit} >&${{COPROC[1]}}");
        rig.exec("main", &format!("{write}; read -ru $COPROC; touch -d 2001-01-01 plain"));
        assert_eq!([rig.run("cat main plain"), rig.run("cat main mapped")], [digit, digit]);
    }
}

#[apply(scenario)]
fn more_changes_than_inotify_can_queue_are_all_captured(rig: &Rig) {
    rig.write("last", "old");
    rig.run("new main");
    rig.exec("main", "mkdir many");
    rig.exec("main", "seq -f many/%g 17000 | xargs touch; echo new >last; mkdir after");
    assert_eq!(rig.json("diff main@1 main").len(), 17002);
    rig.exec("main", "echo watched >after/file");
    rig.run("fork main copy");
    assert_eq!(rig.exec("copy", "ls many | wc -l; cat last after/file"), "17000\nnew\nwatched");
}

#[apply(scenario)]
fn a_long_chain_of_forks_keeps_every_generations_files(rig: &Rig) {
    rig.run("new g0");
    for generation in 0..40 {
        rig.exec(&format!("g{generation}"), &format!("rm -f newest*; touch newest{generation}; echo >>lines"));
        rig.run(&format!("fork g{generation} g{}", generation + 1));
        rig.run(&format!("discard g{generation}"));
    }
    assert_eq!(rig.exec("g40", "ls; wc -l <lines"), "lines\nnewest39\n40");
}

#[apply(scenario)]
fn a_write_through_a_map_that_came_and_went_is_captured(rig: &Rig) {
    let edit = "import mmap, sys\nf = open('db', 'r+b')\nfor line in sys.stdin.buffer:\n    \
                with mmap.mmap(f.fileno(), 0) as m: m[:3] = line[:3]\n    print(flush=True)";
    rig.write("edit.py", edit);
    rig.write("db", "old");
    rig.run("new main");
    rig.exec("main", "coproc python3 edit.py");
    for word in ["one", "two", "six"] {
        rig.exec("main", &format!("echo {word} >&${{COPROC[1]}}; read -ru $COPROC"));
        assert_eq!(rig.run("cat main db"), word);
    }
}

#[apply(scenario)]
fn writes_through_a_name_that_is_gone_are_captured(rig: &Rig) {
    rig.run("new main");
    rig.exec("main", "mkdir far; exec 7>>a 8>>b; ln a near; ln b far/away; rm a b; sleep .05");
    rig.exec("main", "echo one >&7; echo two >&8; exec 7>&- 8>&-");
    assert_eq!([rig.run("cat main near"), rig.run("cat main far/away")], ["one", "two"]);
}

#[apply(scenario)]
fn a_named_semaphore_has_its_latest_value(rig: &Rig) {
    let count = "import multiprocessing, sys\ns = multiprocessing.get_context('spawn').Semaphore(0)\n\
                 for _ in sys.stdin: s.release(); print(s.get_value(), flush=True)";
    rig.write("count.py", count);
    rig.run("new main");
    rig.exec("main", "coproc python3 count.py; ask() { echo >&${COPROC[1]}; read -ru $COPROC && echo $REPLY; }");
    assert_eq!([(); 3].map(|()| rig.exec("main", "ask")), ["1", "2", "3"]);
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "ask"), "4"));
}

#[apply(scenario)]
fn a_deleted_host_folder_stays_deleted_when_layers_merge(rig: &Rig) {
    rig.host("mkdir ~/cache; touch ~/cache/stale");
    rig.host("coppice new b0 --rw ~");
    rig.exec("b0", "rm -r ~/cache");
    for generation in 1..8 {
        rig.run(&format!("fork b{} b{generation}", generation - 1));
        assert_eq!(
            rig.exec(&format!("b{generation}"), &format!("mkdir -p ~/cache; touch {generation}; ls ~/cache")),
            ""
        );
    }
}

#[apply(scenario)]
fn a_folder_is_renamed_under_those_who_work_in_it(rig: &Rig) {
    rig.write("old/sub/first", "");
    let setup = "
        open('old/sub/second', 'w').close()
        held = os.open('old', os.O_RDONLY)
        worker = subprocess.Popen('read line; /bin/pwd; ls; echo >third', shell=True, cwd='old/sub', stdin=-1, stdout=-1)
        project = os.getcwd()";
    let check = "
        os.chdir('old')
        os.rename('../old', '../new')
        same(worker.communicate(b'\\n')[0].decode().split(), [f'{project}/new/sub', 'first', 'second'])
        same((os.getcwd(), os.listdir(held), os.get_inheritable(held)), (f'{project}/new', ['sub'], False))
        same(sorted(os.listdir('sub')), ['first', 'second', 'third'])";
    rig.python_survives(setup, check);
}

#[apply(scenario)]
fn a_folder_that_is_read_or_locked_is_renamed_unless_entries_would_be_lost(rig: &Rig) {
    rig.host("mkdir read locked long; touch read/{a,b,c} long/a-name-that-takes-room-{1..1000}");
    let check = "
        reader, lock = os.scandir('read'), os.open('locked', os.O_RDONLY)
        first = next(reader).name
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.rename('read', 'read-moved'); os.rename('locked', 'locked-moved')
        same(sorted([first, *(entry.name for entry in reader)]), ['a', 'b', 'c'])
        same(subprocess.call(['flock', '-n', 'locked-moved', 'true']), 1)
        try: os.rename('long', 'long-moved')
        except OSError as error: same(error.errno, errno.EXDEV)
        same(len(list(long)), 999)";
    rig.python_survives("long = os.scandir('long'); next(long)", check);
}

#[apply(scenario)]
fn a_changed_root_bounds_a_process_and_is_never_dropped(rig: &Rig) {
    rig.host("mkdir -p jail/tmp/old jail/second jail/inner; touch jail/tmp/old/file; ln -s /tmp jail/link");
    rig.run("new main");
    let jailed = |code: &str| format!("python3 -c \"import os, time; os.chroot('jail'); os.chdir('/'); {code}\"");
    if !rig.user.is_root() {
        return rig.try_exec("main", &jailed("")).complains(1, &["not permitted"]);
    }
    rig.exec("main", "mkdir /tmp/old");
    rig.run("fork main copy");
    rig.exec("copy", &jailed("os.rename('/tmp/old', '/tmp/new'); os.rename('../second', 'link/third')"));
    assert_eq!(rig.exec("copy", "echo jail/tmp/* /tmp/[no][el][wd]"), "jail/tmp/new jail/tmp/third /tmp/old");

    let waiting = jailed("os.mkfifo('ask'); open('ask').read(); os.mknod('/answer')");
    rig.exec("copy", &format!("{waiting} & {}", eventually("[ -e jail/ask ]")));
    rig.run("fork copy again");
    assert_eq!(rig.exec("again", ": >jail/ask; wait; ls jail/answer"), "jail/answer");
}

#[apply(scenario)]
fn a_folder_that_is_half_read_gives_each_entry_once(rig: &Rig) {
    rig.host("mkdir merged small; touch merged/old-{1..1500} small/old");
    let setup = "
        os.mkdir('new')
        for number in range(1500):
            os.mknod(f'new/{number:030}')
            os.mknod(f'merged/new-{number}')
        os.mknod('small/new')
        readers = {folder: os.scandir(folder) for folder in ('new', 'merged', 'small')}
        firsts = {folder: next(reader).name for folder, reader in readers.items()}";
    let check = "
        for folder, reader in readers.items():
            same(sorted([firsts[folder], *(entry.name for entry in reader)]), sorted(os.listdir(folder)))";
    rig.python_survives(setup, check);
}
