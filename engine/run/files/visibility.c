#include "engine/run/files/visibility.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/host/host.h"

/* NFS's acdirmax is 60 s by default. */
static const double PATIENCE_SECONDS = 120, POLL_SECONDS = 0.1;

/* The first folder on the way to it that cannot be seen. */
static Path first_unseen(const char *folder) {
    Path unseen = path_absolute(folder);
    for (Path above; above = path_parent(unseen.text), !path_exists(above.text);)
        unseen = above;
    return unseen;
}

/* A lookup may be answered from the client's cache, but mkdir never is. */
static bool exists_on_server(const char *path) {
    if (mkdir(path, 0700) != 0)
        return errno == EEXIST || errno == ENOENT || errno == ESTALE;
    rmdir(path);
    return false;
}

/* Opening a folder makes the client ask whether it has changed, and forget its names if so. */
static void refresh(const char *folder) {
    int descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0)
        close(descriptor);
}

Status folder_await(const char *folder) {
    for (double deadline = clock_now() + PATIENCE_SECONDS; !path_is_folder(folder);) {
        Path unseen = first_unseen(folder);
        if (!exists_on_server(unseen.text) || clock_now() > deadline)
            return fail(ERROR_INPUT,
                        "%s, which rank 0 has made, is not there on %s; all ranks must share the "
                        "run's file system",
                        folder, host_name().text);
        refresh(path_parent(unseen.text).text);
        clock_sleep(POLL_SECONDS);
    }
    return OK;
}
