#include "bucket/exchange.h"

#include <curl/curl.h>
#include <math.h>
#include <openssl/evp.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "bucket/url.h"
#include "bucket/xml.h"

enum { CONNECT_SECONDS = 10, STALL_SECONDS = 20, SLOW_SECONDS = 600, MAX_SECONDS = 3600 };
/* After the job has failed, the grace lets it tidy up with a server that answers. */
enum { BRIEF_SECONDS = 4, GRACE_SECONDS = 2 };
enum { MAX_XML_BYTES = 16 << 20, MAX_IDLE = 64 };
/* The first that signs the checksum that it is given, and not one of an empty body. */
enum { OLDEST_CURL = 0x075800 };

static struct {
    pthread_mutex_t mutex;
    CURL *handles[MAX_IDLE];
    int count;
} idle = {.mutex = PTHREAD_MUTEX_INITIALIZER};

static CURL *take_handle(void) {
    pthread_mutex_lock(&idle.mutex);
    CURL *curl = idle.count ? idle.handles[--idle.count] : curl_easy_init();
    pthread_mutex_unlock(&idle.mutex);
    return curl;
}

static void keep_handle(CURL *curl) {
    curl_easy_reset(curl);
    pthread_mutex_lock(&idle.mutex);
    if (idle.count < MAX_IDLE)
        idle.handles[idle.count++] = curl;
    else
        curl_easy_cleanup(curl);
    pthread_mutex_unlock(&idle.mutex);
}

void exchange_disconnect(void) {
    pthread_mutex_lock(&idle.mutex);
    while (idle.count)
        curl_easy_cleanup(idle.handles[--idle.count]);
    pthread_mutex_unlock(&idle.mutex);
}

typedef struct {
    CURL *curl;
    const Request *request;
    Reply *reply;
    char *text; /* a body that is not the object's */
    HeaderValue date, modified;
    double began;
    bool (*stops)(void);
} Exchange;

static size_t take_body(char *data, size_t size, size_t count, void *context) {
    Exchange *exchange = context;
    const Request *request = exchange->request;
    int64_t at = exchange->reply->bytes, end = at + (int64_t)(size * count);
    long status = 0;
    curl_easy_getinfo(exchange->curl, CURLINFO_RESPONSE_CODE, &status);
    bool is_object = request->into && status / 100 == 2;
    if (end > (is_object ? request->into_bytes : MAX_XML_BYTES))
        return 0;
    if (!is_object) {
        exchange->text = memory_resize(exchange->text, end + 1, 1);
        exchange->text[end] = '\0';
    }
    memcpy((is_object ? (char *)request->into : exchange->text) + at, data, size * count);
    exchange->reply->bytes = end;
    return size * count;
}

static size_t take_header(char *data, size_t size, size_t count, void *context) {
    Exchange *exchange = context;
    Reply *reply = exchange->reply;
    const struct {
        const char *name;
        HeaderValue *value;
    } wanted[] = {{"etag:", &reply->etag},
                  {"content-range:", &reply->content_range},
                  {"x-amz-bucket-region:", &reply->region},
                  {WRITER_HEADER ":", &reply->writer},
                  {"date:", &exchange->date},
                  {"last-modified:", &exchange->modified}};
    Path line = path_format("%.*s", (int)(size * count), data);
    for (int i = 0; i < COUNT_OF(wanted); i++)
        if (strncasecmp(line.text, wanted[i].name, strlen(wanted[i].name)) == 0)
            sscanf(line.text + strlen(wanted[i].name), " %255[^\r\n]", wanted[i].value->text);
    return size * count;
}

static int check_progress(void *context, curl_off_t to_get, curl_off_t got, curl_off_t to_send,
                          curl_off_t sent) {
    (void)to_get, (void)got, (void)to_send, (void)sent;
    const Exchange *exchange = context;
    return clock_now() - exchange->began > GRACE_SECONDS && exchange->stops();
}

/* AWS wants the bucket in the host's name, unless its dots would fail the certificate. Other stores
 * want it in the path. */
static char *address_of(const BucketSettings *settings, const char *region,
                        const Request *request) {
    Path bucket = bucket_name(request->url);
    Path endpoint = settings->endpoint ? path_format("%s", settings->endpoint)
                                       : path_format("https://s3.%s.amazonaws.com%s", region,
                                                     strncmp(region, "cn-", 3) == 0 ? ".cn" : "");
    Path key = bucket_escape_path(request->url + strlen(URL_SCHEME) + strlen(bucket.text));
    const char *host = strstr(endpoint.text, "://") + strlen("://"),
               *mark = request->query ? "?" : "", *query = request->query ? request->query : "";
    if (settings->virtual_hosts ||
        (!settings->endpoint && !settings->path_style && !strpbrk(bucket.text, "._")))
        return memory_format("%.*s%s.%s%s%s%s", (int)(host - endpoint.text), endpoint.text,
                             bucket.text, host, *key.text ? key.text : "/", mark, query);
    return memory_format("%s/%s%s%s%s", endpoint.text, bucket.text, key.text, mark, query);
}

/* The server checks the body against both digests. The first is signed, and the second is what
 * buckets with Object Lock insist on. */
static struct curl_slist *headers_of(const BucketSettings *settings, const Request *request) {
    unsigned char digest[EVP_MAX_MD_SIZE] = {0}, text[2 * EVP_MAX_MD_SIZE + 1] = "";
    unsigned bytes = 0;
    EVP_Digest(request->body, (size_t)request->body_bytes, digest, &bytes, EVP_sha256(), NULL);
    for (unsigned i = 0; i < bytes; i++)
        sprintf((char *)text + 2 * i, "%02x", digest[i]);
    struct curl_slist *headers =
        curl_slist_append(NULL, path_format("x-amz-content-sha256: %s", text).text);
    if (request->body_bytes &&
        EVP_Digest(request->body, (size_t)request->body_bytes, digest, &bytes, EVP_md5(), NULL)) {
        EVP_EncodeBlock(text, digest, (int)bytes);
        headers = curl_slist_append(headers, path_format("content-md5: %s", text).text);
    }
    if (settings->token) {
        char *header = memory_format("x-amz-security-token: %s", settings->token);
        headers = curl_slist_append(headers, header);
        free(header);
    }
    for (int i = 0; i < MAX_REQUEST_HEADERS; i++)
        if (request->headers[i])
            headers = curl_slist_append(headers, request->headers[i]);
    return headers;
}

static void set_limits(Exchange *exchange) {
    CURL *curl = exchange->curl;
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT,
                     (long)(exchange->request->is_brief ? BRIEF_SECONDS : MAX_SECONDS));
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 64L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME,
                     (long)(exchange->request->is_slow ? SLOW_SECONDS : STALL_SECONDS));
    /* libcurl would sign a header that turns "Expect: 100-continue" off, so it is not waited for.
     */
    curl_easy_setopt(curl, CURLOPT_EXPECT_100_TIMEOUT_MS, 1L);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, check_progress);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, exchange);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
}

static void set_identity(CURL *curl, const BucketSettings *settings, const char *region) {
    curl_easy_setopt(curl, CURLOPT_AWS_SIGV4, path_format("aws:amz:%s:s3", region).text);
    curl_easy_setopt(curl, CURLOPT_USERNAME, settings->key_id);
    curl_easy_setopt(curl, CURLOPT_PASSWORD, settings->secret);
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "tessera/" TESSERA_VERSION);
    if (settings->ca_bundle)
        curl_easy_setopt(curl, CURLOPT_CAINFO, settings->ca_bundle);
}

static CURLcode perform(Exchange *exchange, const char *address, struct curl_slist *headers) {
    CURL *curl = exchange->curl;
    const Request *request = exchange->request;
    FILE *body = NULL;
    if (*request->method == 'P') { /* PUT and POST */
        body = fmemopen((void *)(request->body ? request->body : ""), (size_t)request->body_bytes,
                        "r");
        if (!body)
            return CURLE_OUT_OF_MEMORY;
        curl_easy_setopt(curl, CURLOPT_UPLOAD, 1L);
        curl_easy_setopt(curl, CURLOPT_READDATA, body);
        curl_easy_setopt(curl, CURLOPT_INFILESIZE_LARGE, (curl_off_t)request->body_bytes);
    }
    curl_easy_setopt(curl, CURLOPT_URL, address);
    curl_easy_setopt(curl, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, request->method);
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, exchange);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, exchange);
    CURLcode result = curl_easy_perform(curl);
    if (body)
        fclose(body);
    return result;
}

static bool is_lasting(CURLcode result) {
    return result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE ||
           result == CURLE_URL_MALFORMAT || result == CURLE_WRITE_ERROR ||
           result == CURLE_ABORTED_BY_CALLBACK;
}

Status exchange_make(const BucketSettings *settings, const char *region, const Request *request,
                     bool (*stops)(void), Reply *reply) {
    *reply = (Reply){0};
    const curl_version_info_data *version = curl_version_info(CURLVERSION_NOW);
    if (version->version_num < OLDEST_CURL)
        return fail(ERROR_SYSTEM, "buckets need libcurl 7.88, and this is %s", version->version);
    Exchange exchange = {.curl = take_handle(),
                         .request = request,
                         .reply = reply,
                         .began = clock_now(),
                         .stops = stops};
    if (!exchange.curl)
        return fail(ERROR_SYSTEM, "libcurl cannot start");
    char cause[CURL_ERROR_SIZE] = "", *address = address_of(settings, region, request);
    struct curl_slist *headers = headers_of(settings, request);
    curl_easy_setopt(exchange.curl, CURLOPT_ERRORBUFFER, cause);
    set_limits(&exchange);
    set_identity(exchange.curl, settings, region);
    CURLcode result = perform(&exchange, address, headers);
    if (result == CURLE_OK)
        curl_easy_getinfo(exchange.curl, CURLINFO_RESPONSE_CODE, &reply->status);
    if (result == CURLE_OK && exchange.text)
        reply->xml = xml_parse(exchange.text, reply->bytes);
    time_t written = curl_getdate(exchange.modified.text, NULL);
    reply->age =
        written > 0 ? fmax(0, difftime(curl_getdate(exchange.date.text, NULL), written)) : 0;
    reply->is_transient = !is_lasting(result);
    keep_handle(exchange.curl);
    curl_slist_free_all(headers);
    free(exchange.text);
    free(address);
    if (result == CURLE_WRITE_ERROR)
        return fail(ERROR_SYSTEM, "the server sent more than it was asked for");
    return result == CURLE_OK
               ? OK
               : fail(ERROR_SYSTEM, "%s%s", *cause ? cause : curl_easy_strerror(result),
                      result == CURLE_PEER_FAILED_VERIFICATION
                          ? "; for a private authority, set AWS_CA_BUNDLE"
                          : "");
}
