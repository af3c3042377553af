// A filter that kills for any call but the few that this program makes, of which none is one that a step injects.
#include "subject.h"
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define ALLOW(name) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##name, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)

int main(void) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_ABS, 0), ALLOW(getrandom), ALLOW(openat), ALLOW(write), ALLOW(close),
#ifdef SYS_access
        ALLOW(access),
#else
        ALLOW(faccessat),
#endif
        ALLOW(clock_nanosleep), ALLOW(fstat), ALLOW(newfstatat), ALLOW(brk), ALLOW(clone), ALLOW(wait4),
        ALLOW(exit_group), BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {sizeof code / sizeof *code, code};
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == -1 && errno == EACCES);
    CHECK(prctl(PR_SET_DUMPABLE, 0) == 0 && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, NULL) == -1 && errno == EFAULT);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
    await_copies();
    int status, child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (!child) _exit(getppid());
    CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGSYS);
    return survived();
}
