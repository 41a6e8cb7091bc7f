#include "bucket/copy.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "bucket/object.h"
#include "bucket/upload.h"
#include "bucket/url.h"

#define MAX_COPY_BYTES (5 * GIB)
#define BLOCK_BYTES (8 * MIB)
enum { COPIES_AT_ONCE = 8 };
enum { HTTP_BAD_REQUEST = 400, HTTP_NOT_ALLOWED = 405, HTTP_NOT_IMPLEMENTED = 501 };

static atomic_bool server_cannot_copy;

static Status download_and_upload(const char *from, const ObjectInfo *info, const char *to) {
    Status status = OK;
    Upload *upload = upload_open(to);
    upload_expect(upload, info->bytes);
    char *block = NEW(char, BLOCK_BYTES);
    for (int64_t offset = 0; offset < info->bytes; offset += BLOCK_BYTES) {
        int64_t bytes = min64(BLOCK_BYTES, info->bytes - offset);
        TRY_OR_DONE(object_read(from, info, offset, block, bytes));
        TRY_OR_DONE(upload_append(upload, block, bytes));
    }
    status = upload_finish(upload);
done:
    free(block);
    upload_close(upload);
    return status;
}

/* One at a time, since the plan counts the memory of one upload. */
static Status copy_through_here(const char *from, const ObjectInfo *info, const char *to) {
    Status status;
    int tries = 0;
#pragma omp critical(copy_through_here)
    do
        status = download_and_upload(from, info, to);
    while (remote_write_again(&status, &tries));
    return status;
}

/* A server that ignores the header has stored an empty object, and says that all is well. */
static bool says_it_cannot_copy(const Reply *reply) {
    return request_was_refused(reply) &&
           (reply->status / 100 == 2 || reply->status == HTTP_BAD_REQUEST ||
            reply->status == HTTP_NOT_ALLOWED || reply->status == HTTP_NOT_IMPLEMENTED);
}

Status copy_object(const char *from, const char *to) {
    ObjectInfo info;
    TRY(object_find(from, &info));
    if (!info.exists)
        return fail(ERROR_SYSTEM, "cannot copy %s: No such object", from);
    /* S3 would copy a large one in parts, but libcurl 7.88 signs the two headers that ask for that
     * in the wrong order. */
    if (info.bytes > MAX_COPY_BYTES || server_cannot_copy)
        return copy_through_here(from, &info, to);
    Path source =
        path_format("x-amz-copy-source: /%s", bucket_escape_path(from + strlen(URL_SCHEME)).text);
    Reply reply;
    Status status =
        request_send(&(Request){"PUT", to, .headers = {source.text}, .answer = "CopyObjectResult",
                                .is_optional = true, .is_slow = true},
                     &reply);
    json_decref(reply.xml);
    if (status == OK || !says_it_cannot_copy(&reply))
        return error_context(status, "cannot copy %s to %s", from, to);
    server_cannot_copy = true;
    return copy_through_here(from, &info, to);
}

Status copy_objects(const char *from, const char *to, const Names *names) {
    Failure failure = {0};
    bool failed = false;
#pragma omp parallel for schedule(dynamic) num_threads(COPIES_AT_ONCE)
    for (int i = 0; i < names->count; i++) {
        if (__atomic_load_n(&failed, __ATOMIC_RELAXED))
            continue;
        Status status =
            copy_object(path_join(from, names->items[i]).text, path_join(to, names->items[i]).text);
        if (status != OK && !__atomic_exchange_n(&failed, true, __ATOMIC_RELAXED))
            failure_keep(&failure, status);
    }
    return failure_raise(&failure);
}
