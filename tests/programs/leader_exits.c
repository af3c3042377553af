// The first thread stays as a zombie while the others run, and /proc/PID then shows no memory or descriptors.
#include "subject.h"

static void *carry_on(void *leader) {
    CHECK(pthread_join((pthread_t)leader, NULL) == 0);
    await_copies();
    CHECK(gettid() != getpid());
    exit(survived());
}

int main(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, carry_on, (void *)pthread_self()) == 0);
    pthread_exit(NULL);
}
