// Spends most of its time inside connect.
#include "subject.h"
#include <netinet/in.h>

int main(void) {
    struct sockaddr_in inet = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *address = (struct sockaddr *)&inet;
    socklen_t length = sizeof inet;
    struct linger reset = {.l_onoff = 1};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, address, length) == 0 && listen(listener, 9) == 0);
    CHECK(getsockname(listener, address, &length) == 0);
    while (access("enough", F_OK) != 0) {
        int client = socket(AF_INET, SOCK_STREAM, 0);
        CHECK(connect(client, address, length) == 0);
        int server = accept(listener, NULL, NULL);
        CHECK(server >= 0 && setsockopt(client, SOL_SOCKET, SO_LINGER, &reset, sizeof reset) == 0);
        CHECK(close(client) == 0 && close(server) == 0);
    }
}
