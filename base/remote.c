#include "base/remote.h"

#include "base/log.h"

enum { MAX_WRITES = 4, MAX_READS = 3 };

const RemoteStore *remote_store;

bool remote_write_again(Status *status, int *tries) {
    if (*status != ERROR_UPLOAD_LOST)
        return false;
    if (++*tries == MAX_WRITES) {
        *status = fail(ERROR_SYSTEM, "%s (began it %d times)", error_message(), *tries);
        return false;
    }
    log_warning("%s; writing it again", error_message());
    return true;
}

bool remote_read_again(const char *path, Status status, int *tries) {
    return status == ERROR_INPUT && path_is_url(path) && ++*tries < MAX_READS;
}
