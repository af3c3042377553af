// Handlers without SA_RESTART: they fail no call that the daemon answers, and they still end the calls that wait.
// With -DRAW, actions are set through syscall(), whose call site can't be patched.
#include "subject.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/futex.h>
#include <linux/seccomp.h>
#include <spawn.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>

#define RESTORER 0x04000000

struct action {
    void *handler;
    unsigned long flags;
    void *restorer;
    unsigned long mask;
};

static _Atomic int signals;
static void *restorer;

#ifdef __aarch64__
// Here the C library may name no restorer, and unwinders know one by its instructions.
extern char own_restorer[];
__asm__(".text; .globl own_restorer; own_restorer: mov x8, 139; svc 0");
#define IS_RESTORER(address) (memcmp(address, own_restorer, 8) == 0)
#else
#define IS_RESTORER(address) ((address) == restorer)
#endif

static void count(int signal, siginfo_t *info, void *context) {
    CHECK(info->si_signo == signal && context && IS_RESTORER(__builtin_return_address(0)));
    signals++;
}

static struct action raw_action(int signal) {
    struct action old;
    CHECK(syscall(SYS_rt_sigaction, signal, NULL, &old, 8, 0) == 0);
    return old;
}

static void handle(int signal, int flags) {
#ifdef RAW
    struct action new = {count, (unsigned)flags | SA_SIGINFO | RESTORER, restorer, 0};
    CHECK(syscall(SYS_rt_sigaction, signal, &new, NULL, 8, 0) == 0);
#else
    CHECK(sigaction(signal, &(struct sigaction){.sa_sigaction = count, .sa_flags = flags | SA_SIGINFO}, NULL) == 0);
#endif
}

static void is_handled_with(int signal, void *handler, int flags) {
    struct sigaction old;
    struct action raw = raw_action(signal);
    CHECK(sigaction(signal, NULL, &old) == 0 && (void *)old.sa_sigaction == handler);
    CHECK((old.sa_flags & ~RESTORER) == (flags | SA_SIGINFO));
    CHECK(raw.handler == handler && (int)raw.flags == (flags | SA_SIGINFO | (restorer ? RESTORER : 0)));
    CHECK(!restorer || raw.restorer == restorer);
}

static void tick(long microseconds) {
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL) == 0);
}

static void mediated_calls_succeed(int file, ino_t inode) {
    struct stat status;
    int watcher = inotify_init();
    for (int until = signals + 400; signals < until;) {
        CHECK(stat("file", &status) == 0 && status.st_ino == inode && fstat(file, &status) == 0);
        CHECK(rename("folder", "moved") == 0 && rename("moved", "folder") == 0);
        CHECK(link("twin", "third") == 0 && unlink("third") == 0 && chmod("twin", 0600) == 0);
        CHECK(close(open("twin", O_WRONLY)) == 0 && truncate("twin", 1) == 0);
        CHECK(inotify_add_watch(watcher, "folder", IN_CREATE) >= 0);
        char *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        CHECK(page != MAP_FAILED && madvise(page, 1, MADV_DONTDUMP) == 0 && munmap(page, 1) == 0);
    }
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    struct sock_filter allow = BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
    for (int round = 0; round < 5; round++) {
        CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &(struct sock_fprog){1, &allow}) == 0);
        CHECK(close(syscall(444 /* landlock_create_ruleset */, &(unsigned long){1}, 8, 0)) == 0);
    }
}

#ifdef __aarch64__
// Any signal that comes just before the call's instruction finds the registers just as a restart leaves them.
static void calls_that_never_wait_succeed(int file) {
    char byte;
    for (int until = signals + 2000; signals < until;) CHECK(read(file, &byte, 0) == 0);
}
#else
// Between two of these nothing changes rcx, so a signal may find the registers just as a restart leaves them.
static void calls_that_never_wait_succeed(int file) {
    char byte;
    for (int until = signals + 2000; signals < until;) {
        for (int round = 0; round < 100; round++) {
            long result = SYS_read;
            __asm__ volatile("syscall" : "+a"(result) : "D"(file), "S"(&byte), "d"(0) : "rcx", "r11", "memory");
            CHECK(result == 0);
        }
    }
    // The same state, made on purpose: a handler that finds it must leave the call alone.
    long result = SYS_read;
    __asm__ volatile("lea 1f(%%rip), %%rcx; pushf; orl $0x100, (%%rsp); popf; nop; syscall; 1:"
                     "pushf; andl $~0x100, (%%rsp); popf"
                     : "+a"(result)
                     : "D"(file), "S"(&byte), "d"(0)
                     : "rcx", "r11", "memory");
    CHECK(result == 0);
}
#endif

#define INTERRUPTED(call) CHECK((call) == -1 && errno == EINTR)

static void waits_are_interrupted(void) {
    int ends[2], word = 0, listener = socket(AF_UNIX, SOCK_STREAM, 0), holder = open("file", O_RDWR);
    char bytes[getpagesize()];
    CHECK(pipe(ends) == 0 && fcntl(ends[1], F_SETPIPE_SZ, sizeof bytes) > 0);
    INTERRUPTED(read(ends[0], bytes, 1));
    CHECK(write(ends[1], bytes, sizeof bytes) == sizeof bytes);
    INTERRUPTED(write(ends[1], bytes, 1));
    CHECK(bind(listener, &(struct sockaddr){AF_UNIX}, sizeof(sa_family_t)) == 0 && listen(listener, 1) == 0);
    INTERRUPTED(accept(listener, NULL, NULL));
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    INTERRUPTED(recv(ends[0], bytes, 1, 0));
    INTERRUPTED(read(eventfd(0, 0), bytes, 8));
    INTERRUPTED(read(posix_openpt(O_RDWR | O_NOCTTY), bytes, 1));
    INTERRUPTED(syscall(SYS_futex, &word, FUTEX_WAIT, 0, NULL));
    INTERRUPTED(open("fifo", O_RDONLY));
    INTERRUPTED(open("fifo", O_WRONLY));
    INTERRUPTED(pause());
    struct flock whole = {.l_type = F_WRLCK};
    CHECK(flock(holder, LOCK_EX) == 0 && fcntl(holder, F_OFD_SETLK, &whole) == 0);
    INTERRUPTED(flock(open("file", O_RDONLY), LOCK_EX));
    INTERRUPTED(fcntl(open("file", O_RDWR), F_SETLKW, &whole));

    // Its child resets every handler, in memory that it shares with us.
    pid_t child;
    CHECK(posix_spawnp(&child, "sleep", NULL, NULL, (char *[]){"sleep", "100", NULL}, environ) == 0);
    INTERRUPTED(waitpid(child, NULL, 0));
    is_handled_with(SIGALRM, count, 0);
    handle(SIGALRM, SA_RESTART);
    is_handled_with(SIGALRM, count, SA_RESTART);
    CHECK(posix_spawnp(&child, "sleep", NULL, NULL, (char *[]){"sleep", "0.02", NULL}, environ) == 0);
    CHECK(waitpid(child, NULL, 0) == child);
}

int main(void) {
    // The kernel reports the C library's restorer for an action that nothing needs to wrap.
    CHECK(signal(SIGUSR1, SIG_IGN) != SIG_ERR);
    restorer = raw_action(SIGUSR1).flags & RESTORER ? raw_action(SIGUSR1).restorer : NULL;
#if defined(__aarch64__) && defined(RAW)
    restorer = own_restorer;
#endif
    handle(SIGALRM, 0);
    handle(SIGTRAP, 0);
    int file = open("file", O_RDWR | O_CREAT, 0600);
    struct stat status;
    CHECK(fstat(file, &status) == 0 && mkdir("folder", 0700) == 0 && mkfifo("fifo", 0600) == 0);
    CHECK(close(creat("twin", 0600)) == 0 && link("twin", "folder/twin") == 0);
    await_copies();

    is_handled_with(SIGALRM, count, 0);
    handle(SIGUSR2, SA_RESETHAND);
    CHECK(raise(SIGUSR2) == 0 && signals == 1);
    is_handled_with(SIGUSR2, SIG_DFL, SA_RESETHAND);
    CHECK(syscall(SYS_rt_sigaction, SIGALRM, 1, NULL, 8, 0) == -1 && errno == EFAULT);
    CHECK(sigaction(SIGKILL, &(struct sigaction){.sa_sigaction = count}, NULL) == -1 && errno == EINVAL);

    // An emulator takes longer over a signal than the shortest of these.
    long slowness = getenv("SLOWNESS") ? atol(getenv("SLOWNESS")) : 1;
    tick(100 * slowness);
    calls_that_never_wait_succeed(file);
    tick(500 * slowness);
    mediated_calls_succeed(file, status.st_ino);
    tick(2000 * slowness);
    waits_are_interrupted();
    tick(0);
    return survived();
}
