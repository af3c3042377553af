// Steps and forks change no register: not the vectors of a thread that computes, nor the keys that sign its pointers, nor any
// that a system call must leave alone.
#include "subject.h"

#include <stdatomic.h>
#include <sys/auxv.h>
#include <sys/epoll.h>

static _Atomic int is_over, ready;
// Room for the longest vectors that there are.
static unsigned char pattern[256], found[256];

static void *hold_vectors(void *unused) {
    size_t bytes = 16;
    ready++;
#ifdef __aarch64__
    if (getauxval(AT_HWCAP) & HWCAP_SVE)
        __asm__ volatile(".arch_extension sve; ldr z7, [%1]; 1: ldr w9, [%3]; cbz w9, 1b; str z7, [%2]; rdvl %0, 1"
                         : "=r"(bytes) : "r"(pattern), "r"(found), "r"(&is_over) : "x9", "v7", "memory");
    else
        __asm__ volatile("ldr q7, [%0]; 1: ldr w9, [%2]; cbz w9, 1b; str q7, [%1]"
                         :: "r"(pattern), "r"(found), "r"(&is_over) : "x9", "v7", "memory");
#else
    bytes = 32;
    __asm__ volatile("vmovdqu (%0), %%ymm7; 1: cmpl $0, (%2); je 1b; vmovdqu %%ymm7, (%1)"
                     :: "r"(pattern), "r"(found), "r"(&is_over) : "xmm7", "memory");
#endif
    CHECK(memcmp(pattern, found, bytes) == 0);
    return unused;
}

// The wait has a timeout, so a step makes it again with other arguments.
static void *wait_in_line(void *descriptor) {
    struct epoll_event event;
    ready++;
#ifdef __aarch64__
    register long result __asm__("x0") = (long)descriptor, number __asm__("x8") = SYS_epoll_pwait;
    register long list __asm__("x1") = (long)&event, most __asm__("x2") = 1, timeout __asm__("x3") = 1000000;
    register long mask __asm__("x4") = 0, seventh __asm__("x7") = 7, scratch __asm__("x16") = 16;
    long is_equal;
    __asm__ volatile("cmp x2, 1; svc 0; cset %8, eq"
                     : "+r"(result), "+r"(number), "+r"(list), "+r"(most), "+r"(timeout), "+r"(mask), "+r"(seventh),
                       "+r"(scratch), "=r"(is_equal) :: "memory", "cc");
    CHECK(number == SYS_epoll_pwait && seventh == 7 && scratch == 16 && is_equal);
#else
    long result = SYS_epoll_wait, list = (long)&event, most = 1;
    register long timeout __asm__("r10") = 1000000;
    __asm__ volatile("syscall" : "+a"(result), "+D"(descriptor), "+S"(list), "+d"(most), "+r"(timeout) :: "rcx", "r11", "memory");
#endif
    CHECK(result == 1 && list == (long)&event && most == 1 && timeout == 1000000);
    return NULL;
}

// Where the processor signs nothing, this is the pointer itself.
static unsigned long sign(unsigned long pointer) {
#ifdef __aarch64__
    register unsigned long value __asm__("x17") = pointer, salt __asm__("x16") = 5;
    __asm__ volatile("pacia1716" : "+r"(value) : "r"(salt));
    return value;
#else
    return pointer;
#endif
}

int main(void) {
    int ends[2], poller = epoll_create1(0);
    unsigned long signatures[8];
    pthread_t computer, waiter;
    CHECK(getrandom(pattern, sizeof pattern, 0) == sizeof pattern && pipe(ends) == 0);
    CHECK(epoll_ctl(poller, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){EPOLLIN}) == 0);
    for (int index = 0; index < 8; index++) signatures[index] = sign(index << 12);
    CHECK(pthread_create(&computer, NULL, hold_vectors, NULL) == 0);
    CHECK(pthread_create(&waiter, NULL, wait_in_line, (void *)(long)poller) == 0);
    while (ready < 2) usleep(1000);
    await_copies();

    is_over = 1;
    CHECK(write(ends[1], "", 1) == 1 && pthread_join(computer, NULL) == 0 && pthread_join(waiter, NULL) == 0);
    for (int index = 0; index < 8; index++) CHECK(signatures[index] == sign(index << 12));
    return survived();
}
