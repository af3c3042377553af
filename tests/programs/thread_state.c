// Each thread has its own id, name, storage, signal mask, pending signals, alternate stack and right to `rdtsc`.
#include "subject.h"

#include <sys/prctl.h>

enum { THREADS = 4 };
static pthread_barrier_t barrier;
static __thread long own;

static void *hold_state(void *argument) {
    long number = own = (long)argument;
    pid_t tid = gettid();
    char name[16], found[16];
    stack_t stack = {.ss_sp = malloc(1 << 16), .ss_size = 1 << 16}, found_stack;
    sigset_t blocked, set;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGRTMIN + number);
    snprintf(name, sizeof name, "worker %d", (char)number);
    CHECK(pthread_setname_np(pthread_self(), name) == 0 && sigaltstack(&stack, NULL) == 0);
    CHECK(pthread_sigmask(SIG_SETMASK, &blocked, NULL) == 0);
    for (int value = 1; value <= 3; value++)
        CHECK(pthread_sigqueue(pthread_self(), SIGRTMIN + number, (union sigval){.sival_int = value}) == 0);
    int counter = number % 2 ? PR_TSC_SIGSEGV : PR_TSC_ENABLE, found_counter;
    CHECK(prctl(PR_SET_TSC, counter) == 0);
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);

    CHECK(prctl(PR_GET_TSC, &found_counter) == 0 && found_counter == counter);
    CHECK(own == number && gettid() == tid);
    CHECK(pthread_getname_np(pthread_self(), found, sizeof found) == 0 && strcmp(found, name) == 0);
    CHECK(sigaltstack(NULL, &found_stack) == 0 && found_stack.ss_sp == stack.ss_sp);
    CHECK(pthread_sigmask(SIG_SETMASK, NULL, &set) == 0);
    for (int other = 0; other < THREADS; other++) CHECK(sigismember(&set, SIGRTMIN + other) == (other == number));
    for (int value = 1; value <= 3; value++) {
        siginfo_t info;
        CHECK(sigtimedwait(&blocked, &info, &(struct timespec){0}) > 0 && info.si_value.sival_int == value);
    }
    return NULL;
}

int main(void) {
    pthread_t threads[THREADS];
    pthread_barrier_init(&barrier, NULL, THREADS + 1);
    for (long i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, hold_state, (void *)i) == 0);
    pthread_barrier_wait(&barrier);
    await_copies();
    pthread_barrier_wait(&barrier);
    for (int i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    return survived();
}
