#include "bucket/url.h"

#include <stdio.h>

#define UNRESERVED "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._"

/* S3 allows 1,024 bytes, and the names inside a checkpoint need some. */
enum { MAX_KEY_BYTES = 800, MAX_NAME_BYTES = 63 };

bool bucket_is_plain_name(const char *name) {
    size_t length = strlen(name);
    return length > 0 && length <= MAX_NAME_BYTES && *name != '.' &&
           strspn(name, UNRESERVED) == length;
}

Path bucket_name(const char *url) {
    const char *name = url + strlen(URL_SCHEME);
    return path_format("%.*s", (int)strcspn(name, "/"), name);
}

Path bucket_key(const char *url) {
    Path whole = path_absolute(url);
    const char *slash = strchr(whole.text + strlen(URL_SCHEME), '/');
    return path_format("%s", slash ? slash + 1 : "");
}

Path bucket_prefix(const char *url) {
    Path key = bucket_key(url);
    return path_format("%s%s", key.text, *key.text ? "/" : "");
}

Path bucket_url_of(const char *url, const char *key) {
    return path_format(URL_SCHEME "%s/%s", bucket_name(url).text, key);
}

Status bucket_url_check(const char *url) {
    if (strchr(bucket_name(url).text, ':') || strchr(bucket_name(url).text, '@'))
        return fail(ERROR_INPUT, "a bucket's URL is s3://BUCKET/PREFIX; keys go in "
                                 "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and a host in "
                                 "AWS_ENDPOINT_URL");
    if (!bucket_is_plain_name(bucket_name(url).text))
        return fail(ERROR_INPUT, "the URL %s names no bucket; write s3://BUCKET/PREFIX", url);
    Path parts = path_format("/%s", bucket_prefix(url).text);
    if (strstr(parts.text, "/./") || strstr(parts.text, "/../"))
        return fail(ERROR_INPUT, "the URL %s has . or .., which a bucket does not follow", url);
    for (const char *at = url; *at; at++)
        if ((unsigned char)*at < ' ')
            return fail(ERROR_INPUT, "the URL %s has a control character", url);
    return strlen(parts.text) > MAX_KEY_BYTES
               ? fail(ERROR_INPUT, "the URL %s is too long; a prefix has at most %d bytes", url,
                      MAX_KEY_BYTES)
               : OK;
}

static Path escape(const char *text, const char *kept) {
    Path escaped = {""};
    for (size_t at = 0; *text && at + sizeof "%00" <= sizeof escaped.text; text++)
        at += (size_t)sprintf(escaped.text + at, strchr(kept, *text) ? "%c" : "%%%02X",
                              (unsigned char)*text);
    return escaped;
}

Path bucket_escape_path(const char *text) {
    return escape(text, UNRESERVED "~/");
}

Path bucket_escape_value(const char *text) {
    return escape(text, UNRESERVED "~");
}
