/* Preloaded into an engine's process, this stands between SQLite and the disk.
 *
 * FAULT_AT=n and FAULT_ERRNO=e: from the nth sync after the file FAULT_ARMED is made,
 * writes and syncs fail with e until the file FAULT_ENDS exists.
 * FAULT_ERRNO=0 cuts the power at that sync instead. SYNCED is a folder that gets each file as of its last sync.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <unistd.h>

static int syncs;

static const char *store_file(int fd, char *path) {
    char link[64];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t length = readlink(link, path, 4095);
    path[length < 0 ? 0 : length] = 0;
    const char *name = strrchr(path, '/');
    return name && (!strcmp(name, "/aioflow.db") || !strcmp(name, "/aioflow.db-wal")) ? name : NULL;
}

static int failing(void) {
    if (access(getenv("FAULT_ARMED"), F_OK) || syncs < atoi(getenv("FAULT_AT")) || !access(getenv("FAULT_ENDS"), F_OK))
        return 0;
    errno = atoi(getenv("FAULT_ERRNO"));
    if (!errno)
        kill(getpid(), SIGKILL);
    return 1;
}

int fdatasync(int fd) {
    char path[4096], copy[4096];
    const char *name = store_file(fd, path);
    if (!name)
        return 0;
    syncs += !access(getenv("FAULT_ARMED"), F_OK);
    if (failing())
        return -1;
    snprintf(copy, sizeof copy, "%s%s", getenv("SYNCED"), name);
    int out = open(copy, O_WRONLY | O_CREAT | O_TRUNC, 0600);
    off_t offset = 0;
    while (sendfile(out, fd, &offset, 1 << 24) > 0) {}
    return close(out);
}

int fsync(int fd) { return fdatasync(fd); }

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset) {
    char path[4096];
    ssize_t (*real)(int, const void *, size_t, off64_t) = dlsym(RTLD_NEXT, "pwrite64");
    return store_file(fd, path) && failing() ? -1 : real(fd, data, size, offset);
}
