#include "bucket/object.h"

#include <stdlib.h>

#include "bucket/listing.h"

enum { HTTP_PARTIAL = 206, HTTP_BAD_RANGE = 416 };

/* A 404 that gives no reason may come from a proxy whose server is away. */
static Status confirm_absence(const char *url) {
    bool listed;
    TRY(bucket_lists_key(url, &listed, &(Reply){0}));
    return listed ? fail(ERROR_SYSTEM, "the server lists it, but answered 404") : OK;
}

/* A reply to HEAD has no body, and so cannot tell a missing key from a missing bucket. */
Status object_find(const char *url, ObjectInfo *info) {
    *info = (ObjectInfo){0};
    Reply reply;
    char first;
    Status status = request_send(
        &(Request){"GET", url, .headers = {"range: bytes=0-0"}, .into = &first, .into_bytes = 1},
        &reply);
    if (request_found_nothing(&reply))
        return *reply.code.text ? OK : error_context(confirm_absence(url), "cannot open %s", url);
    if (reply.status == HTTP_BAD_RANGE) { /* it is empty */
        info->exists = true;
        return OK;
    }
    info->is_forbidden = reply.status == HTTP_FORBIDDEN;
    TRY(error_context(status, "cannot open %s", url));
    const char *total = strchr(reply.content_range.text, '/');
    *info = (ObjectInfo){.exists = true,
                         .bytes = total ? strtoll(total + 1, NULL, 10) : reply.bytes,
                         .etag = reply.etag,
                         .writer = reply.writer};
    return OK;
}

Status object_read(const char *url, const ObjectInfo *info, int64_t offset, void *data,
                   int64_t bytes) {
    if (bytes == 0)
        return OK;
    if (offset > info->bytes - bytes)
        return fail(ERROR_INPUT, "%s is cut short: it ends before byte %lld", url,
                    (long long)(offset + bytes));
    Path range =
        path_format("range: bytes=%lld-%lld", (long long)offset, (long long)(offset + bytes - 1));
    Reply reply;
    Status status = request_send(
        &(Request){"GET", url, .headers = {range.text}, .into = data, .into_bytes = bytes}, &reply);
    if (request_found_nothing(&reply) || reply.status == HTTP_BAD_RANGE ||
        (status == OK && strcmp(reply.etag.text, info->etag.text) != 0))
        return fail(ERROR_SYSTEM, "%s was replaced or deleted while it was being read", url);
    if (status == OK && (reply.bytes != bytes || (offset > 0 && reply.status != HTTP_PARTIAL)))
        status = fail(ERROR_SYSTEM, "the server sent other bytes than it was asked for");
    return error_context(status, "cannot read %s", url);
}

Status object_put(const char *url, const void *data, int64_t bytes) {
    return error_context(
        request_send(&(Request){"PUT", url, .body = data, .body_bytes = bytes}, &(Reply){0}),
        "cannot write %s", url);
}

Status object_delete(const char *url) {
    Reply reply;
    Status status = request_send(&(Request){.method = "DELETE", .url = url}, &reply);
    return request_found_nothing(&reply) ? OK : error_context(status, "cannot remove %s", url);
}
