/* What a folder of a bucket holds, through as many pages as the server makes of it. A folder that
 * holds nothing lists as empty. */
#pragma once

#include "base/path.h"
#include "bucket/request.h"

typedef enum {
    LIST_ENTRIES, /* its files and folders, as a file system has them */
    LIST_DEEP,    /* the paths of all objects beneath it */
    LIST_ANY,     /* one of those at least, if there are any */
} ListingKind;

/* Names from the folder on, in byte order. */
Status bucket_list(const char *url, ListingKind kind, Names *names);
/* Whether the bucket's listing has an object of exactly this key. Fails as request_send() does. */
Status bucket_lists_key(const char *url, bool *listed, Reply *reply);

/* The first request to a place that the user has named, which is less patient than later ones.
 * Settings that cannot work, keys that are refused and a missing bucket are ERROR_INPUT. */
Status bucket_check(const char *url);
