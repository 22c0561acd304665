/* An LD_PRELOAD library that copies $LOG_DIRECTORY before each fsync of an SQLite file. Each
   snapshot in $SNAPSHOT_DIRECTORY is named "<index> <monotonic time> <synced file name>". */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static void take_snapshot(int fd) {
    static int snapshot_index;
    char fd_link[64];
    char path[4096] = "";
    char command[8192];
    struct timespec now;

    sprintf(fd_link, "/proc/self/fd/%d", fd);
    if (readlink(fd_link, path, sizeof path - 1) < 0 || !strstr(path, ".sqlite")) return;
    clock_gettime(CLOCK_MONOTONIC, &now);
    sprintf(command, "cp -r \"$LOG_DIRECTORY\" \"$SNAPSHOT_DIRECTORY/%05d %ld.%09ld %s\"",
            snapshot_index++, now.tv_sec, now.tv_nsec, strrchr(path, '/') + 1);
    if (system(command)) abort();
}

int fsync(int fd) {
    int (*libc_fsync)(int) = dlsym(RTLD_NEXT, "fsync");
    take_snapshot(fd);
    return libc_fsync(fd);
}

int fdatasync(int fd) { return fsync(fd); }
