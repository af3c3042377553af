// Processes that share their descriptors, or their working directory, with others between and beside them that don't.
#include "subject.h"

#include <fcntl.h>
#include <linux/kcmp.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>

static _Atomic pid_t *pids;

static int start(int index, int flags) {
    pid_t pid = syscall(SYS_clone, flags | SIGCHLD, 0, 0, 0, 0);
    CHECK(pid >= 0);
    if (pid) pids[index] = pid;
    return !pid;
}

static int shares(int index, int kind) { return syscall(SYS_kcmp, getpid(), pids[index], kind, 0, 0) == 0; }

int main(void) {
    char text[8] = "";
    struct flock lock = {.l_type = F_WRLCK};
    int file = open("subject.h", O_RDWR), ends[2];
    pids = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(pipe(ends) == 0 && fcntl(file, F_SETLK, &lock) == 0 && mmap(NULL, 9, PROT_READ, MAP_PRIVATE, file, 0) != MAP_FAILED);
    if (start(0, CLONE_FILES)) {
        if (start(1, CLONE_FILES | CLONE_FS)) pause();
        if (start(2, 0)) {
            while (access("/tmp/go", F_OK) != 0) usleep(20000);
            _exit(fcntl(file, F_SETLK, &lock) == 0);
        }
        int status;
        CHECK(waitpid(pids[2], &status, 0) > 0 && status == 0);
        CHECK(syscall(SYS_kcmp, getpid(), pids[1], KCMP_FS, 0, 0) == 0 && dup2(ends[1], 99) == 99 && write(99, "ok", 2) == 2);
        pause();
    }
    if (start(3, CLONE_FS)) pause();
    while (!pids[1] || !pids[2]) usleep(1000);
    await_copies();

    CHECK(shares(0, KCMP_FILES) && shares(1, KCMP_FILES) && !shares(3, KCMP_FILES) && shares(3, KCMP_FS) && !shares(0, KCMP_FS));
    CHECK(read(ends[0], text, 8) == 2 && close(99) == 0);
    for (int number = ends[1] + 1; number < 200; number++) CHECK(fcntl(number, F_GETFD) == -1);
    return survived();
}
