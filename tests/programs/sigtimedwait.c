// The kernel doesn't restart sigtimedwait after a stop: it fails with EINTR.
#include "subject.h"

static sigset_t wanted;
static _Atomic pid_t waiter;

static void *wait_for_signal(void *unused) {
    waiter = gettid();
    CHECK(sigtimedwait(&wanted, NULL, &(struct timespec){.tv_sec = 600}) == SIGUSR1);
    return unused;
}

int main(void) {
    pthread_t thread;
    sigaddset(&wanted, SIGUSR1);
    CHECK(sigprocmask(SIG_BLOCK, &wanted, NULL) == 0);
    CHECK(pthread_create(&thread, NULL, wait_for_signal, NULL) == 0);
    await_asleep(&waiter);
    await_copies();
    CHECK(pthread_kill(thread, SIGUSR1) == 0 && pthread_join(thread, NULL) == 0);
    return survived();
}
