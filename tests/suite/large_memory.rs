//! A step reads only the written parts of large memory, so no way of writing to it may go unseen.

use coppice_tests::*;

/// Each makes `memory`, and `fd` where there is one.
const KINDS: [(&str, &str); 4] = [
    ("anonymous", "memory = mmap.mmap(-1, SIZE)"),
    ("memfd", "fd = os.memfd_create('m'); os.ftruncate(fd, SIZE); memory = mmap.mmap(fd, SIZE)"),
    (
        "file",
        "fd = os.open('/dev/shm/m', os.O_CREAT | os.O_RDWR); os.ftruncate(fd, SIZE); memory = mmap.mmap(fd, SIZE)",
    ),
    ("segment", "segment = libc.shmget(0, SIZE, 0o600); memory = at(libc.shmat(segment, None, 0))"),
];

/// Each changes the memory from offset `n` on, and lists the kinds that it is for. An empty list means all.
const WRITES: [(&str, &[&str]); 12] = [
    ("memory[n : n + 1] = b'a'", &[]),
    ("memory[n : n + 1] = b'b'; libc.madvise(address + n, 4096, mmap.MADV_DONTNEED)", &[]),
    ("libc.madvise(address + n, 4096, mmap.MADV_REMOVE)", &["anonymous", "memfd", "segment"]),
    ("libc.getrandom(address + n, 16, 0)", &[]),
    ("os.pwrite(os.open('/proc/self/mem', os.O_WRONLY), b'c', address + n)", &[]),
    ("briefly(lambda: ctypes.memset(address + n, 1, 9))", &[]),
    ("libc.mprotect(address, SIZE, 1); libc.mprotect(address, SIZE, 3); memory[n : n + 1] = b'd'", &[]),
    ("alias = libc.mremap(address, 0, SIZE, 1); ctypes.memset(alias + n, 2, 9); libc.munmap(alias, SIZE)", &[]),
    ("os.pwrite(fd, b'e', n)", &["memfd", "file"]),
    ("other = mmap.mmap(fd, SIZE); other[n] = 3; other.close()", &["memfd", "file"]),
    ("libc.fallocate(fd, 3, n, 4096)", &["memfd", "file"]),
    ("other = libc.shmat(segment, None, 0); ctypes.memset(other + n, 4, 9); libc.shmdt(other)", &["segment"]),
];

/// `ask CODE` has the program run that, and prints the memory's digest.
const ASK: &str = r#"ask() { echo "$1" >&${COPROC[1]}; read -ru $COPROC && echo $REPLY; }; ask"#;

const PROGRAM: &str = r#"
import ctypes, mmap, os, random, sys, zlib
SIZE, libc, pointer, size = 5 << 20, ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
libc.shmat.restype = libc.mremap.restype = pointer
libc.mremap.argtypes = [pointer, size, size, ctypes.c_int]
libc.madvise.argtypes = libc.mprotect.argtypes = libc.getrandom.argtypes = [pointer, size, ctypes.c_int]
libc.munmap.argtypes, libc.shmdt.argtypes = [pointer, size], [pointer]
at = lambda address: (ctypes.c_char * SIZE).from_address(address)
briefly = lambda work: os.waitpid(os.fork() or (work(), os._exit(0)), 0)
exec(sys.argv[1])
address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
memory[:] = random.Random(0).randbytes(SIZE)
for line in sys.stdin:
    exec(line)
    print(zlib.crc32(memory), flush=True)
"#;

#[apply(scenario)]
fn a_fork_has_each_write_to_large_shared_memory_however_it_was_made(rig: &Rig) {
    rig.write("shared.py", PROGRAM);
    for (kind, make) in KINDS {
        let ask = |branch: &str, line: &str| rig.exec(branch, &format!("ask \"{line}\""));
        rig.run(&format!("new {kind}"));
        let mut last = rig.exec(kind, &format!("coproc python3 shared.py \"{make}\"; {ASK}"));
        let writes = WRITES.iter().filter(|(_, kinds)| kinds.is_empty() || kinds.contains(&kind));
        for (number, (write, _)) in writes.enumerate() {
            // After a step in which nothing happened, the next relies on what the kernel has noted.
            rig.exec(kind, "sleep .03");
            let digest = ask(kind, &format!("n = {number} << 18; {write}"));
            assert_ne!(digest, last, "{kind}: {write}");
            rig.run(&format!("fork {} look", rig.id(kind)));
            assert_eq!(ask("look", ""), digest, "{kind}: {write}");
            rig.run("discard look");
            last = digest;
        }
    }
}

/// A large private heap is scanned in a quicker way, which has blind spots of its own.
#[apply(scenario)]
fn a_fork_has_each_change_to_a_large_private_heap(rig: &Rig) {
    rig.write("shared.py", PROGRAM.replace("5 << 20", "24 << 20"));
    rig.run("new main");
    let start = "coproc python3 shared.py 'memory = mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE)'";
    let mut last = rig.exec("main", &format!("{start}; {ASK}"));
    for (segment, change) in [
        "memory[n + 99999] ^= 1",
        "libc.madvise(address + n + 8192, 4096, mmap.MADV_DONTNEED)",
        "libc.madvise(address + n, 2 << 20, mmap.MADV_DONTNEED)",
        "libc.mmap(pointer(address + n), 2 << 20, 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 16, -1, 0)",
        "libc.syscall(25, pointer(address + n), 2 << 20, 2 << 20, 7, pointer(address + n + (2 << 20)))",
    ]
    .into_iter()
    .enumerate()
    {
        let digest = rig.exec("main", &format!("ask 'n = -address % (2 << 20) + ({segment} << 21); {change}'"));
        assert_ne!(digest, last, "{change}");
        rig.run(&format!("fork {} look", rig.id("main")));
        assert_eq!(rig.exec("look", "ask"), digest, "{change}");
        rig.run("discard look");
        last = digest;
    }
}

#[apply(scenario)]
fn equal_pages_that_several_steps_write_each_keep_their_place(rig: &Rig) {
    let program = "import mmap, sys\nm = mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE); m.madvise(mmap.MADV_NOHUGEPAGE)
for line in sys.stdin: m[(4 << 20) + int(line) * 8192] = 7; print(m[:].count(7), flush=True)";
    rig.write("equal.py", program);
    rig.run("new main");
    rig.exec("main", &format!("coproc python3 equal.py; {ASK} 0"));
    (1..5).for_each(|page| assert_eq!(rig.exec("main", &format!("ask {page}")), (page + 1).to_string()));
    rig.in_every_copy(|branch| assert_eq!(rig.exec(branch, "ask 5"), "6"));
}
