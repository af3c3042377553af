// A stop cuts a blocking transfer short once part of it is done, and many programs never look at the count.
#include "subject.h"
#include <sys/socket.h>
#include <sys/uio.h>

enum { SIZE = 1 << 20 };
enum way { WRITE_PIPE, WRITEV_PIPE, WRITE, WRITEV, WRITEV_ONE, SENDMSG, RECVMSG, WAYS };
static unsigned char sent[SIZE], received[SIZE], gathered[SIZE];

struct channel {
    enum way way;
    int ends[2];
    _Atomic pid_t caller;
    pthread_t thread;
    ssize_t done;
};

static void *transfer_once(void *argument) {
    struct channel *channel = argument;
    unsigned char *at = channel->way == RECVMSG ? gathered : sent;
    struct iovec parts[] = {{at, 7}, {at + 7, 0}, {at + 7, 300000}, {at + 300007, 3}, {at + 300010, SIZE - 300010}};
    struct msghdr header = {.msg_iov = parts, .msg_iovlen = 5};
    int fd = channel->ends[1];
    channel->caller = gettid();
    switch (channel->way) {
    case WRITE_PIPE: case WRITE: CHECK(write(fd, sent, SIZE) == SIZE); break;
    case WRITEV_PIPE: case WRITEV: CHECK(writev(fd, parts, 5) == SIZE); break;
    case WRITEV_ONE: CHECK(writev(fd, &(struct iovec){sent, SIZE}, 1) == SIZE); break;
    case SENDMSG: CHECK(sendmsg(fd, &header, 0) == SIZE); break;
    default: CHECK(recvmsg(fd, &header, MSG_WAITALL) == SIZE);
    }
    CHECK(parts[2].iov_base == at + 7 && parts[2].iov_len == 300000 && header.msg_iov == parts);
    return NULL;
}

// Plays the other end until that many bytes have passed.
static void advance(struct channel *channel, ssize_t to) {
    for (ssize_t count; channel->done < to; channel->done += count) {
        ssize_t done = channel->done;
        count = channel->way == RECVMSG ? write(channel->ends[0], sent + done, to - done)
                                        : read(channel->ends[0], received, to - done);
        CHECK(count > 0 && (channel->way == RECVMSG || memcmp(sent + done, received, count) == 0));
    }
}

static struct channel channels[WAYS];

// Keeps the transfers moving a little, so that later steps find them in other parts.
static void *trickle(void *unused) {
    for (ssize_t to = 0; to < SIZE / 2 && access("/tmp/go", F_OK) != 0; to += 20000, usleep(30000))
        for (int way = 0; way < WAYS; way++) advance(&channels[way], to);
    return unused;
}

int main(void) {
    for (int i = 0; i < SIZE; i++) sent[i] = i % 251;
    for (struct channel *each = channels; each < channels + WAYS; each++) {
        each->way = each - channels;
        CHECK((each->way <= WRITEV_PIPE ? pipe(each->ends) : socketpair(AF_UNIX, SOCK_STREAM, 0, each->ends)) == 0);
        if (each->way == RECVMSG) advance(each, 100);
        CHECK(pthread_create(&each->thread, NULL, transfer_once, each) == 0);
        await_asleep(&each->caller);
    }
    pthread_t trickler;
    CHECK(pthread_create(&trickler, NULL, trickle, NULL) == 0);
    await_copies();
    CHECK(pthread_join(trickler, NULL) == 0);
    for (struct channel *each = channels; each < channels + WAYS; each++) {
        advance(each, SIZE);
        CHECK(pthread_join(each->thread, NULL) == 0);
    }
    CHECK(memcmp(sent, gathered, SIZE) == 0);
    return survived();
}
