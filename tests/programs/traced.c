// A process has one tracer at most, so nothing else can capture this child.
#include "subject.h"
#include <sys/prctl.h>
#include <sys/ptrace.h>

int main(void) {
    prctl(PR_SET_NAME, "debuggee");
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (;;) pause();
    }
    CHECK(ptrace(PTRACE_SEIZE, child, 0, 0) == 0);
    await_copies();
    CHECK(kill(child, 0) == 0);
    return survived();
}
