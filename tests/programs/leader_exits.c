// The first thread stays as a zombie while the others run, and /proc/PID then shows no memory or descriptors.
#include "subject.h"

#include <sys/prctl.h>
#include <sys/wait.h>

static void *carry_on(void *leader) {
    CHECK(pthread_join((pthread_t)leader, NULL) == 0);
    // This child is to end with the thread that made it, and not with the first.
    pid_t child = fork();
    if (child == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0) pause();
    await_copies();
    CHECK(waitpid(child, NULL, WNOHANG) == 0);
    CHECK(gettid() != getpid());
    exit(survived());
}

int main(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, carry_on, (void *)pthread_self()) == 0);
    pthread_exit(NULL);
}
