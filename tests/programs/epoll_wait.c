// The kernel doesn't restart epoll_wait after a stop: it fails with EINTR.
#include "subject.h"
#include <sys/epoll.h>
#include <sys/eventfd.h>

static int poller;
static _Atomic pid_t waiter;

static void *wait_for_event(void *unused) {
    struct epoll_event event;
    waiter = gettid();
    CHECK(epoll_wait(poller, &event, 1, 600000) == 1 && event.data.u64 == 0x1122334455667788);
    return unused;
}

int main(void) {
    int bell = eventfd(0, 0);
    struct epoll_event event = {.events = EPOLLIN, .data.u64 = 0x1122334455667788};
    pthread_t thread;
    poller = epoll_create1(0);
    CHECK(epoll_ctl(poller, EPOLL_CTL_ADD, bell, &event) == 0);
    CHECK(pthread_create(&thread, NULL, wait_for_event, NULL) == 0);
    await_asleep(&waiter);
    await_copies();
    CHECK(eventfd_write(bell, 1) == 0 && pthread_join(thread, NULL) == 0);
    return survived();
}
