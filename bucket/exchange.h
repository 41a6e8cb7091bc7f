/* One request to S3 and its reply, through libcurl, which signs it. Any thread may make one, and
 * connections are kept for the next. */
#pragma once

#include "base/json.h"
#include "base/path.h"
#include "bucket/settings.h"

enum { MAX_REQUEST_HEADERS = 3 };

typedef struct {
    const char *method;
    const char *url; /* s3://BUCKET, with exactly the key if the request has one */
    /* libcurl before 8.3 signs it as it stands, so its names are in order, each has its '=', and
     * its values are escaped. May be NULL. */
    const char *query;
    const char *headers[MAX_REQUEST_HEADERS];
    const void *body;
    int64_t body_bytes;
    /* Where the bytes of an object go, and how many are wanted; NULL for a reply in XML. */
    void *into;
    int64_t into_bytes;
    const char *answer; /* the root of the XML that success brings; NULL if it brings none */
    bool is_optional;   /* not every store knows it, so success without the answer is final */
    bool is_slow;       /* the server may work on it for minutes */
    bool is_first;      /* it finds out whether the settings lead anywhere, so it gives up sooner */
    bool is_brief;      /* a heartbeat, or tidying up after a failure: worth only a few seconds */
} Request;

typedef struct {
    char text[256];
} HeaderValue;

typedef struct {
    long status;       /* HTTP's; 0 where no whole reply came */
    bool is_transient; /* after a failure: another try may do better */
    int64_t bytes;     /* of the body */
    json_t *xml;       /* NULL where the body is none */
    HeaderValue code;  /* S3's name for its error */
    HeaderValue etag, content_range, region, writer;
    double age; /* seconds since the object was written, by the server's clock; 0 if not known */
} Reply;

/* The metadata by which an upload knows its own object. */
#define WRITER_HEADER "x-amz-meta-tessera-upload"

/* Fails only where no whole reply came. Release the reply's `xml` either way. An exchange that
 * drags on ends once `stops` says so. */
Status exchange_make(const BucketSettings *settings, const char *region, const Request *request,
                     bool (*stops)(void), Reply *reply);
/* Closes the kept connections, as a process must before it forks. */
void exchange_disconnect(void);
