//! What is kept ready for forks changes nothing but their speed.

use std::time::Duration;

use coppice_tests::*;

/// The resident bytes of each child or grandchild of the daemon that has this name.
fn helpers(rig: &Rig, name: &str) -> Vec<u64> {
    let zygotes = format!("$(pgrep -d, -P {0}),{0}", rig.daemon_pid());
    let sizes = rig.host(&format!("ps -o comm=,rss= --ppid {zygotes} | awk '$1 == \"{name}\" {{ print $2 }}'"));
    sizes.lines().map(|size| size.parse::<u64>().unwrap() << 10).collect()
}

#[apply(scenario)]
fn no_clock_runs_in_a_fork_that_was_prepared_ahead(rig: &Rig) {
    rig.add_program("clocks.py");
    rig.run("new main");
    rig.exec("main", &format!("python3 clocks.py >report & {}", eventually("[ -e ready ]")));
    let stepped = wall_clock();
    rig.run("fork main@1 first");
    await_that("a third sandbox stands by", || helpers(rig, "coppice-init").len() == 3);
    std::thread::sleep(Duration::from_secs(2));
    let away = wall_clock() - stepped;
    rig.run("fork main@1 second");
    assert_eq!(rig.exec("second", &format!("echo {away} >away; mv away go; wait; cat report")), "on time");
}

#[apply(scenario)]
fn warm_memory_is_bounded_and_forks_outlive_it(rig: &Rig) {
    let heap = "python3 -c 'import os, time; heap = os.urandom(40 << 20); open(\"ready\", \"w\"); time.sleep(600)'";
    rig.run("new main");
    rig.run("config warm-memory 100M");
    for step in 1..=4 {
        rig.exec("main", &format!("kill $job; rm -f ready; {heap} & job=$!; {}", eventually("[ -e ready ]")));
        rig.run(&format!("fork main at-{step}"));
    }
    let big_zygotes = || helpers(rig, "coppice-zygote").into_iter().filter(|bytes| *bytes > 40 << 20).count();
    await_that("two steps are warm", || big_zygotes() == 2);
    rig.run("config warm-memory 1M");
    await_that("none is", || big_zygotes() == 0);
    rig.run("fork main@1 again");
    ["at-1", "at-4", "again"].into_iter().for_each(|branch| _ = rig.exec(branch, "kill $job"));
}

#[apply(scenario)]
fn reseeded_forks_draw_other_numbers_and_plain_ones_the_same(rig: &Rig) {
    let program = "import mmap, os, random, signal\n\
        signal.signal(62, lambda *_: random.seed())\n\
        state = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE); state.madvise(18); state[0] = 7\n\
        open('ready', 'w'); open('ask').read(); print(random.random(), state[0])";
    rig.write("draw.py", program);
    rig.run("new main");
    rig.exec("main", &format!("mkfifo ask; RANDOM=1; python3 draw.py >drawn & {}", eventually("[ -e ready ]")));
    let draws = |options: &str, name: &str| {
        rig.run(&format!("fork main@1 {name} -n 2 {options}"));
        [1, 2].map(|number| {
            rig.run(&format!("resume {name}-{number}"));
            let words = rig.exec(&format!("{name}-{number}"), ": >ask; wait; echo $RANDOM.$RANDOM $(<drawn)");
            <[String; 3]>::try_from(words.split(' ').map(str::to_owned).collect::<Vec<_>>()).unwrap()
        })
    };
    let [a, b] = draws("", "plain");
    assert!(a == b && a[2] == "0", "{a:?} {b:?}");
    for [a, b] in [draws("--reseed", "fresh"), draws("--reseed --paused", "later")] {
        assert!(a[0] != b[0] && a[1] != b[1] && a[2] == "0", "{a:?} {b:?}");
    }
}

#[apply(scenario)]
fn guard_pages_still_fault(rig: &Rig) {
    let setup = "
        area = mmap.mmap(-1, 3 << 12, mmap.MAP_PRIVATE)
        area[0] = area[2 << 12] = 1
        area.madvise(102, 1 << 12, 1 << 12)";
    let check = "
        same((area[0], area[2 << 12]), (1, 1))
        same(os.WTERMSIG(os.waitpid(child(lambda: area[1 << 12]), 0)[1]), signal.SIGSEGV)";
    rig.python_survives(setup, check);
}

#[apply(scenario)]
fn a_deleted_file_of_the_project_is_still_one_with_its_map(rig: &Rig) {
    rig.write("both", [b'.'; 4096]);
    rig.python_survives(
        "file = os.open('both', os.O_RDWR); view = mmap.mmap(file, 4096); os.unlink('both')",
        "view[:3] = b'new'; same(os.pread(file, 4, 0), b'new.')",
    );
}

#[apply(scenario)]
fn what_one_process_wrote_over_a_deleted_file_stays_its_own(rig: &Rig) {
    let setup = "
        import ctypes
        libc = ctypes.CDLL(None)
        libc.mmap.restype = ctypes.c_void_p
        with open('data', 'w+b', 0) as file:
            file.write(b'f' * 8192)
            page = (ctypes.c_char * 8192).from_address(libc.mmap(None, 8192, 3, mmap.MAP_PRIVATE, file.fileno(), 0))
        os.unlink('data')
        go, tell = os.pipe()
        other = child(lambda: os.read(go, 1) and page[0][0])
        page[0] = b'p'";
    let check = "
        os.write(tell, b'x')
        same((page[0], page[4096], os.WEXITSTATUS(os.waitpid(other, 0)[1])), (b'p', b'f', ord('f')))";
    rig.python_survives(setup, check);
}
