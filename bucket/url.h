/* s3://BUCKET/KEY. A key is taken as it is written: nothing in it is an escape. */
#pragma once

#include "base/path.h"

/* Refuses what names no bucket, or a key that HTTP would take for another. */
Status bucket_url_check(const char *url);
/* Whether it could be a bucket's or a region's name, and so part of a host's. */
bool bucket_is_plain_name(const char *name);

Path bucket_name(const char *url);
/* Without doubled slashes, or one at either end. */
Path bucket_key(const char *url);
/* The key with a slash after it, unless it is empty: what the keys in that folder begin with. */
Path bucket_prefix(const char *url);
/* The URL of another key in the same bucket, exactly as that is. */
Path bucket_url_of(const char *url, const char *key);

/* Percent-encoded as Signature Version 4 wants it, in a path or in a query. */
Path bucket_escape_path(const char *text);
Path bucket_escape_value(const char *text);
