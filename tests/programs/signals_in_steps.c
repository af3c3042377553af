// Signals keep coming while steps are taken, until the file `enough` is there. Each ends the wait that it finds, and a wait that
// one has ended is never taken for one that a step has.
#include "subject.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/time.h>

static _Atomic int signals;

// What it leaves in the first register is no descriptor.
static long count(int signal) {
    signals++;
    return 999;
}

int main(int arguments, char **unused) {
    struct epoll_event event;
    int poller = epoll_create1(0), flags = arguments > 1 ? SA_ONSTACK : 0;
    CHECK(sigaltstack(&(stack_t){.ss_sp = malloc(1 << 18), .ss_size = 1 << 18}, NULL) == 0);
    CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = (void *)count, .sa_flags = flags}, NULL) == 0);
    write_token("/tmp/ready");
    for (int round = 0; access("enough", F_OK) != 0; round++) {
        int before = signals;
        CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 3000}, {0, 3000}}, NULL) == 0);
        switch (round % 4) {
        case 0: CHECK(pause() == -1 && errno == EINTR); break;
        case 1: CHECK(usleep(1000000000) == -1 && errno == EINTR); break;
        case 2: CHECK(poll(NULL, 0, 1000000) == -1 && errno == EINTR); break;
        case 3: CHECK(epoll_wait(poller, &event, 1, 1000000) == -1 && errno == EINTR); break;
        }
        CHECK(signals > before);
    }
    return 0;
}
