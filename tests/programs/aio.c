// A context whose ring has gone round, with unread events, and a thread that waits on another while direct writes go on.
#include "subject.h"

#include <fcntl.h>
#include <linux/aio_abi.h>

static aio_context_t quiet, busy;
static _Atomic long written, seen, is_over;
static char *block;
static int file;

static void submit(aio_context_t context, int opcode, long tag) {
    struct iocb request = {.aio_data = tag, .aio_lio_opcode = opcode, .aio_fildes = file};
    request.aio_buf = (long)block, request.aio_nbytes = 4096, request.aio_offset = tag % 16 * 4096;
    CHECK(syscall(SYS_io_submit, context, 1, &(struct iocb *){&request}) == 1);
}

static long take(aio_context_t context) {
    struct io_event event;
    CHECK(syscall(SYS_io_getevents, context, 1, 1, &event, NULL) == 1 && event.res == 4096);
    return event.data;
}

static void *write_on(void *unused) {
    while (!is_over) {
        submit(busy, IOCB_CMD_PWRITE, written++);
        while (seen < written) usleep(100);
    }
    return NULL;
}

static void *take_all(void *unused) {
    for (;; seen++) CHECK(take(busy) == seen);
}

int main(void) {
    pthread_t writer, taker;
    CHECK((block = aligned_alloc(4096, 4096)) && (file = open("data", O_CREAT | O_RDWR | O_DIRECT, 0600)) >= 0);
    CHECK(ftruncate(file, 16 * 4096) == 0 && syscall(SYS_io_setup, 8, &quiet) == 0 && syscall(SYS_io_setup, 500, &busy) == 0);
    unsigned slots = ((unsigned *)quiet)[1];
    for (long tag = 0; tag < 2 * slots - 2; tag++) submit(quiet, IOCB_CMD_PREAD, tag), take(quiet);
    for (long tag = 0; tag < 5; tag++) submit(quiet, IOCB_CMD_PREAD, tag);
    CHECK(pthread_create(&writer, NULL, write_on, NULL) == 0 && pthread_create(&taker, NULL, take_all, NULL) == 0);
    await_copies();

    for (long then = seen; seen < then + 20;) usleep(100);
    is_over = 1;
    CHECK(pthread_join(writer, NULL) == 0);
    for (long tag = 0; tag < 5; tag++) CHECK(take(quiet) == tag);
    for (long tag = 0; tag < 2 * slots; tag++) {
        submit(quiet, IOCB_CMD_PREAD, tag);
        CHECK(take(quiet) == tag);
    }
    CHECK(syscall(SYS_io_destroy, quiet) == 0);
    return survived();
}
