/* Requests that concern one whole object. Failures are as base/remote.h has them. */
#pragma once

#include "bucket/request.h"

/* One version of an object. Zeroed, it is no object. */
typedef struct {
    bool exists;
    bool is_forbidden; /* why object_find() failed */
    int64_t bytes;
    HeaderValue etag, writer;
} ObjectInfo;

/* An object that is not there is no failure. */
Status object_find(const char *url, ObjectInfo *info);
/* Fails if the object is no longer that version. */
Status object_read(const char *url, const ObjectInfo *info, int64_t offset, void *data,
                   int64_t bytes);
Status object_put(const char *url, const void *data, int64_t bytes);
Status object_delete(const char *url);
