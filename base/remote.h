/* Paths that begin with s3:// name objects in a bucket. base/path and base/file hand them to this
 * table, so that what reads or writes a folder serves a bucket too. A folder there is the prefix of
 * some object's key; it needs no making. A file appears when it is finished.
 *
 * ERROR_INPUT means that the store has answered that there is no such object. All else that goes
 * wrong is ERROR_SYSTEM, so that it is never taken for damage, or in a write ERROR_UPLOAD_LOST. */
#pragma once

#include <stdint.h>
#include <string.h>

#include "base/error.h"

#define URL_SCHEME "s3://"

static inline bool path_is_url(const char *path) {
    return strncmp(path, URL_SCHEME, strlen(URL_SCHEME)) == 0;
}

struct Names;
typedef struct RemoteFile RemoteFile;
typedef struct Lease Lease;

typedef struct {
    /* Where the store does not answer, both say true, and the thread's next call that has a Status
     * fails with the cause. */
    bool (*exists)(const char *url);
    bool (*is_folder)(const char *url);
    Status (*list)(const char *url, struct Names *names);
    Status (*remove)(const char *url);
    /* Copies a file or a folder, and then removes it. Unlike a rename, it can be cut short. */
    Status (*move)(const char *from, const char *to);

    /* In these two, ERROR_INPUT is a refusal. The first writes and removes an object. The second
     * takes one as the lock of `place`, as bucket/lease.h describes. */
    Status (*try_writing)(const char *url);
    Status (*lock)(const char *url, const char *place, Lease **lease);
    Status (*confirm)(Lease *lease);
    void (*unlock)(Lease *lease);

    Status (*open)(const char *url, RemoteFile **file, int64_t *bytes);
    Status (*read)(const RemoteFile *file, int64_t offset, void *data, int64_t bytes);
    Status (*create)(const char *url, RemoteFile **file);
    void (*expect)(RemoteFile *file, int64_t bytes);
    Status (*append)(RemoteFile *file, const void *data, int64_t bytes);
    Status (*finish)(RemoteFile *file);
    void (*close)(RemoteFile *file);
} RemoteStore;

/* Set by whoever admits a URL, before any other thread starts. */
extern const RemoteStore *remote_store;

/* Conditions for a do-while loop, which counts its tries from 0. The first is for writing a whole
 * file: a lost upload is begun again, and after the last try becomes ERROR_SYSTEM. */
bool remote_write_again(Status *status, int *tries);
/* For reading and checking: bytes can be damaged on their way from a bucket, so what seems damaged
 * there is fetched again. */
bool remote_read_again(const char *path, Status status, int *tries);
