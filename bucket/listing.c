#include "bucket/listing.h"

#include <stdlib.h>

#include "base/memory.h"
#include "bucket/request.h"
#include "bucket/url.h"
#include "bucket/xml.h"

static Status get_page(const char *url, const char *prefix, ListingKind kind, const char *token,
                       bool is_first, Reply *reply) {
    char *query =
        memory_format("%s%s%s%slist-type=2&%sprefix=%s", *token ? "continuation-token=" : "",
                      bucket_escape_value(token).text, *token ? "&" : "",
                      kind == LIST_ENTRIES ? "delimiter=%2F&" : "",
                      kind == LIST_ANY ? "max-keys=1&" : "", bucket_escape_value(prefix).text);
    Status status =
        request_send(&(Request){.method = "GET",
                                .url = path_format(URL_SCHEME "%s", bucket_name(url).text).text,
                                .query = query,
                                .answer = "ListBucketResult",
                                .is_first = is_first},
                     reply);
    free(query);
    return status;
}

/* A console's "create folder" makes an empty object whose key ends with a slash. */
static void add_names(const json_t *items, const char *field, const char *prefix, ListingKind kind,
                      Names *names) {
    for (size_t i = 0; i < json_array_size(items); i++) {
        const char *key = xml_text(json_array_get(items, i), field);
        if (strncmp(key, prefix, strlen(prefix)) != 0)
            continue;
        const char *name = key + strlen(prefix);
        int length = (int)(kind == LIST_ENTRIES ? strcspn(name, "/") : strlen(name));
        if (kind == LIST_ANY || (length && name[length - 1] != '/'))
            names_add(names, path_format("%.*s", length, name).text);
    }
}

Status bucket_list(const char *url, ListingKind kind, Names *names) {
    *names = (Names){0};
    Path token = {""}, prefix = bucket_prefix(url);
    Status status = OK;
    for (bool more = true; more && status == OK;) {
        Reply reply;
        TRY_OR_DONE(get_page(url, prefix.text, kind, token.text, false, &reply));
        add_names(json_object_get(reply.xml, "Contents"), "Key", prefix.text, kind, names);
        add_names(json_object_get(reply.xml, "CommonPrefixes"), "Prefix", prefix.text, kind, names);
        const char *next = xml_text(reply.xml, "NextContinuationToken");
        more = strcmp(xml_text(reply.xml, "IsTruncated"), "true") == 0 &&
               !(kind == LIST_ANY && names->count);
        if (more && (!*next || strcmp(next, token.text) == 0))
            status = fail(ERROR_SYSTEM, "the server cut the listing short, and gave no way on");
        token = path_format("%s", next);
        json_decref(reply.xml);
    }
    names_sort(names);
done:
    if (status != OK)
        names_free(names);
    return error_context(status, "cannot list %s", url);
}

/* A key comes before all that begin with it. */
Status bucket_lists_key(const char *url, bool *listed, Reply *reply) {
    Path key = bucket_key(url);
    Status status = get_page(url, key.text, LIST_ANY, "", false, reply);
    *listed = strcmp(xml_text(xml_child(reply->xml, "Contents"), "Key"), key.text) == 0;
    json_decref(reply->xml);
    reply->xml = NULL;
    return status;
}

Status bucket_check(const char *url) {
    TRY(bucket_url_check(url));
    Reply reply;
    Status status = get_page(url, bucket_prefix(url).text, LIST_ANY, "", true, &reply);
    json_decref(reply.xml);
    exchange_disconnect();
    return error_context(status != OK && request_was_refused(&reply) ? ERROR_INPUT : status,
                         "cannot list %s", url);
}
