// Changes its root, and gives up the right to change it again. The test renames its working directory meanwhile.
#include "subject.h"
#include <fcntl.h>

int main(void) {
    char path[64];
    unsigned header[2] = {0x20080522, 0}, none[6] = {0};
    CHECK(chroot("jail") == 0 && chdir("/old/deep") == 0 && syscall(SYS_capset, header, none) == 0);
    await_copies();
    CHECK(access("/../mark", F_OK) == 0 && access("/usr", F_OK) != 0 && chroot("/") != 0);
    CHECK(getcwd(path, sizeof path) && strcmp(path, "/new/deep") == 0);
    CHECK(fcntl(3, F_GETFD) < 0 && fcntl(4, F_GETFD) < 0 && fcntl(5, F_GETFD) < 0);
    return survived();
}
