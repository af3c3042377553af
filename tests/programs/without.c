// without FEATURE... -- PROGRAM ARGUMENT...: runs a program on what seems a kernel that lacks those features.
#include "subject.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/prctl.h>

#define FAIL(errno) (SECCOMP_RET_ERRNO | (errno))

// A call gets the verdict if that argument, under the mask, has that value.
static const struct rule {
    const char *feature;
    unsigned call, verdict, argument, mask, value;
} rules[] = {
    {"landlock", SYS_landlock_create_ruleset, FAIL(EOPNOTSUPP)},
    {"killable-waits", SYS_seccomp, FAIL(EINVAL), 1, 32, 32},
    {"a-free-listener", SYS_nfsservctl, SECCOMP_RET_USER_NOTIF},
    {"unshare", SYS_unshare, FAIL(EPERM)},
    // The namespace seems to be made, and nothing in it is allowed.
    {"capabilities", SYS_unshare, FAIL(0), 0, CLONE_NEWUSER, CLONE_NEWUSER},
    {"time-namespaces", SYS_unshare, FAIL(EINVAL), 0, CLONE_NEWTIME, CLONE_NEWTIME},
    {"mount", SYS_mount, FAIL(EACCES)},
    {"pivot_root", SYS_pivot_root, FAIL(EPERM)},
    {"inotify", SYS_inotify_init1, FAIL(EMFILE)},
    {"ptrace", SYS_ptrace, FAIL(EPERM)},
    {"kcmp", SYS_kcmp, FAIL(ENOSYS)},
    {"pidfd_getfd", SYS_pidfd_getfd, FAIL(EPERM)},
    {"clone3", SYS_clone3, FAIL(ENOSYS)},
    {"userfaultfd", SYS_userfaultfd, FAIL(ENOSYS)},
    {"userfaultfd-on-pain-of-death", SYS_userfaultfd, SECCOMP_RET_KILL_PROCESS},
    {"async-protection", SYS_ioctl, FAIL(EINVAL), 1, ~0u, 0xc018aa3f},
    {"pagemap-scan", SYS_ioctl, FAIL(ENOTTY), 1, ~0u, 0xc0606610},
    {"handoff", SYS_ioctl, FAIL(EINVAL), 1, ~0u, 0x40082104},
    {"watches", SYS_inotify_add_watch, FAIL(ENOSPC)},
    {"thread-pidfds", SYS_pidfd_open, FAIL(EINVAL), 1, 0200, 0200},
    {"barrier-lists", SYS_membarrier, FAIL(EINVAL), 0, ~0u, 1 << 9},
    {"packet-sockets", SYS_socket, FAIL(EAFNOSUPPORT), 0, ~0u, AF_PACKET},
    {"tcp-repair", SYS_setsockopt, FAIL(EPERM), 2, ~0u, TCP_REPAIR},
};

static void install(const struct rule *rule) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ, rule->call, 0, 4),
        BPF_STMT(BPF_LD | BPF_ABS, 16 + 8 * rule->argument),
        BPF_STMT(BPF_ALU | BPF_AND, rule->mask),
        BPF_JUMP(BPF_JMP | BPF_JEQ, rule->value, 0, 1),
        BPF_STMT(BPF_RET, rule->verdict),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof code / sizeof *code, code};
    int flags = rule->verdict == SECCOMP_RET_USER_NOTIF ? SECCOMP_FILTER_FLAG_NEW_LISTENER : 0;
    int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter);
    CHECK(listener >= 0 && (!flags || dup(listener) >= 0));
}

int main(int count, char **words) {
    CHECK(geteuid() == 0 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    for (words++; strcmp(*words, "--") != 0; words++) {
        const struct rule *rule = rules;
        while (strcmp(rule->feature, *words) != 0) CHECK(++rule < rules + sizeof rules / sizeof *rules);
        install(rule);
    }
    execvp(words[1], words + 1);
    CHECK(!"it started");
}
