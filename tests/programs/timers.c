// A timerfd, a POSIX timer whose id isn't the first, an interval timer, and a signalfd inside an epoll.
#include "subject.h"

#include <signal.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <time.h>

int main(void) {
    struct itimerspec at_once = {.it_value.tv_nsec = 1}, in_an_hour = {.it_value.tv_sec = 3600}, left;
    int expired = timerfd_create(CLOCK_MONOTONIC, 0), waiting = timerfd_create(CLOCK_MONOTONIC, 0);
    CHECK(timerfd_settime(expired, 0, &at_once, NULL) == 0 && timerfd_settime(waiting, 0, &in_an_hour, NULL) == 0);
    struct itimerval alarm = {.it_value.tv_sec = 3600};
    CHECK(setitimer(ITIMER_REAL, &alarm, NULL) == 0);

    sigset_t set;
    CHECK(sigemptyset(&set) == 0 && sigaddset(&set, SIGUSR2) == 0 && sigprocmask(SIG_BLOCK, &set, NULL) == 0);
    int signals = signalfd(-1, &set, 0), epoll = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN};
    CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, signals, &event) == 0);
    struct sigevent notice = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR2, .sigev_value.sival_int = 42};
    timer_t first, second;
    CHECK(timer_create(CLOCK_MONOTONIC, &notice, &first) == 0 && timer_create(CLOCK_MONOTONIC, &notice, &second) == 0);
    CHECK(timer_delete(first) == 0 && timer_settime(second, 0, &in_an_hour, NULL) == 0);

    await_copies();
    uint64_t ticks;
    CHECK(read(expired, &ticks, sizeof ticks) == sizeof ticks && ticks == 1);
    CHECK(timerfd_gettime(waiting, &left) == 0 && left.it_value.tv_sec > 3000 && left.it_value.tv_sec < 3600);
    CHECK(timer_gettime(second, &left) == 0 && left.it_value.tv_sec > 3000 && left.it_value.tv_sec < 3600);
    CHECK(getitimer(ITIMER_REAL, &alarm) == 0 && alarm.it_value.tv_sec > 3000);
    struct signalfd_siginfo info;
    CHECK(timer_settime(second, 0, &at_once, NULL) == 0 && epoll_wait(epoll, &event, 1, 20000) == 1);
    CHECK(read(signals, &info, sizeof info) == sizeof info && info.ssi_int == 42);
    return survived();
}
