/* Preloaded, it stands for an NFS client that remembers in vain having looked for a folder.
 *
 * Paths that contain $STALE_NAME are not found until $STALE_SECONDS after the first look that would
 * have succeeded. As on NFS, mkdir() goes to the server regardless.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

int stale_access(const char *path, int mode) __asm__("access");
int stale_stat(const char *path, struct stat *info) __asm__("stat");
int stale_open(const char *path, int flags, ...) __asm__("open");

static bool is_hidden(const char *path) {
    static _Atomic time_t first_seen;
    const char *name = getenv("STALE_NAME"), *seconds = getenv("STALE_SECONDS");
    if (!name || !seconds || !strstr(path, name))
        return false;
    if (!first_seen && REAL(access)(path, F_OK) == 0)
        first_seen = time(NULL);
    errno = ENOENT;
    return !first_seen || time(NULL) - first_seen <= strtol(seconds, NULL, 10);
}

int stale_access(const char *path, int mode) {
    return is_hidden(path) ? -1 : REAL(access)(path, mode);
}

int stale_stat(const char *path, struct stat *info) {
    return is_hidden(path) ? -1 : REAL(stat)(path, info);
}

int stale_open(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return is_hidden(path) ? -1 : REAL(open)(path, flags, mode);
}
