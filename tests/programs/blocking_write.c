// A stop cuts a blocking write short once part of it is done, and many programs never look at the count.
#include "subject.h"
#include <sys/socket.h>

enum { SIZE = 1 << 20 };
static unsigned char sent[SIZE], received[SIZE];

struct channel {
    int ends[2];
    _Atomic pid_t writer;
    pthread_t thread;
};

static void *write_once(void *argument) {
    struct channel *channel = argument;
    channel->writer = gettid();
    CHECK(write(channel->ends[1], sent, SIZE) == SIZE);
    return NULL;
}

int main(void) {
    static struct channel channels[2];
    for (int i = 0; i < SIZE; i++) sent[i] = i % 251;
    CHECK(pipe(channels[0].ends) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, channels[1].ends) == 0);
    for (struct channel *each = channels; each < channels + 2; each++) {
        CHECK(pthread_create(&each->thread, NULL, write_once, each) == 0);
        await_asleep(&each->writer);
    }
    await_copies();
    for (struct channel *each = channels; each < channels + 2; each++) {
        for (ssize_t done = 0, got; done < SIZE; done += got)
            CHECK((got = read(each->ends[0], received + done, SIZE - done)) > 0);
        CHECK(pthread_join(each->thread, NULL) == 0 && memcmp(sent, received, SIZE) == 0);
    }
    return survived();
}
