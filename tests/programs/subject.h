// A subject's main sets something up, calls await_copies(), CHECKs it, and returns survived().
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CHECK(condition)                                                              \
    do {                                                                              \
        if (!(condition)) {                                                           \
            fprintf(stderr, "%s:%d: %s (errno: %m)\n", __FILE__, __LINE__, #condition); \
            _exit(1);                                                                 \
        }                                                                             \
    } while (0)

static unsigned long token;

static inline void write_token(const char *path) {
    FILE *file = fopen(path, "w");
    CHECK(file && fprintf(file, "%lx", token) > 0 && fclose(file) == 0);
}

static inline void await_copies(void) {
    CHECK(syscall(SYS_getrandom, &token, sizeof token, 0) == sizeof token);
    write_token("/tmp/ready");
    while (access("/tmp/go", F_OK) != 0) CHECK(usleep(20000) == 0);
}

static inline int survived(void) {
    write_token("/tmp/verdict");
    return 0;
}

// Returns once the thread whose id will appear in *tid sleeps in the kernel.
static inline void await_asleep(_Atomic pid_t *tid) {
    for (char path[64], state = 0; state != 'S'; usleep(1000)) {
        if (!*tid) continue;
        snprintf(path, sizeof path, "/proc/%d/stat", *tid);
        FILE *file = fopen(path, "r");
        CHECK(file && fscanf(file, "%*d %*s %c", &state) == 1);
        fclose(file);
    }
}
