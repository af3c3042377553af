//! Overlayfs copies up one name at a time, and inotify reports one name: both lose track of hard links.

use coppice_tests::*;

#[apply(scenario)]
fn they_remain_one_file(rig: &Rig) {
    rig.host("mkdir far; echo 1 >old; ln old far/old");
    rig.run("new main");
    rig.exec("main", "echo 1 >new; ln new far/new");
    rig.in_every_copy(|branch| {
        rig.exec(branch, "echo 2 | tee -a old new");
        assert_eq!(rig.exec(branch, "echo $(cat far/old far/new; stat -c %h old new)"), "1 2 1 2 2 2", "{branch}");
        assert_eq!(rig.run(&format!("cat {branch} far/old")), "1\n2", "{branch}");
    });
}

#[cfg(target_arch = "x86_64")]
#[apply(scenario)]
fn no_rare_call_splits_them(rig: &Rig) {
    rig.host("echo 1 >a; ln a b");
    rig.run("new main");
    // futimesat, then setxattrat and removexattrat.
    let script = "import ctypes, os
call = ctypes.CDLL(None, use_errno=True).syscall
print(call(261, -100, b'a', (ctypes.c_long * 4)(5, 0, 7, 0)), int(os.stat('b').st_mtime), end='')
for number in 463, 466: print('', call(number, -100, b'a', 0, b'user.x', None, 0), ctypes.get_errno(), end='')";
    assert_eq!(rig.exec("main", &format!("python3 -c \"{script}\"")), "0 7 -1 38 -1 38");
}

#[apply(scenario)]
fn a_write_through_a_name_that_is_then_removed_is_captured(rig: &Rig) {
    rig.run("new main");
    let mut lost = Vec::new();
    for write in [
        "echo new >far/twin; rm far/twin",
        "echo new >far/twin; rm -r far",
        "mv far/twin moved; echo new >moved; rm moved",
        "mv far moved; echo new >moved/twin; rm -r moved",
        "exec 7>far/twin; rm far/twin; echo new >&7; exec 7>&-",
    ] {
        // The twin comes first, since writes through the overlay are reported under a file's first name.
        rig.exec("main", "rm -f file; mkdir -p far; echo old >far/twin; ln far/twin file");
        rig.exec("main", write);
        if rig.run("cat main file") != "new" {
            lost.push(write);
        }
    }
    assert!(lost.is_empty(), "the step missed these writes: {lost:#?}");
}

#[apply(scenario)]
fn removing_one_name_lowers_the_count_of_the_others(rig: &Rig) {
    rig.host("touch removed replaced; ln removed first; ln replaced second");
    rig.run("new main");
    rig.exec("main", "rm removed; touch new; mv new replaced");
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "stat -c %h first second"), "1\n1", "{branch}"));
}

#[apply(scenario)]
fn a_new_name_for_an_old_file_has_its_inode_number(rig: &Rig) {
    rig.write("old", "text");
    rig.run("new main");
    rig.in_every_copy(|branch| {
        assert_eq!(rig.exec(branch, "ln old new; stat -c %d:%i old new | uniq | wc -l"), "1", "{branch}");
    });
}
