#include "bucket/request.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "bucket/url.h"
#include "bucket/xml.h"

/* Seconds from the first failure. The usual ones outlast a server's restart. */
static const double PATIENCE = 60, FIRST_PATIENCE = 15, BRIEF_PATIENCE = 2;
static const double FIRST_WAIT = 0.1, LONGEST_WAIT = 20, WARNING_SECONDS = 30;

static struct {
    pthread_mutex_t mutex;
    bool (*stops)(void *context);
    void *context;
    json_t *regions; /* by bucket, where the server has corrected ours */
    double quiet_until;
    atomic_bool is_down; /* a request has used up its patience, and none has succeeded since */
} shared = {.mutex = PTHREAD_MUTEX_INITIALIZER};

void request_stop_when(bool (*stops)(void *context), void *context) {
    pthread_mutex_lock(&shared.mutex);
    shared.stops = stops;
    shared.context = context;
    pthread_mutex_unlock(&shared.mutex);
}

static bool must_stop(void) {
    pthread_mutex_lock(&shared.mutex);
    bool stop = shared.stops && shared.stops(shared.context);
    pthread_mutex_unlock(&shared.mutex);
    return stop;
}

static Path region_of(const char *url, const BucketSettings *settings) {
    pthread_mutex_lock(&shared.mutex);
    const char *told = json_string_value(json_object_get(shared.regions, bucket_name(url).text));
    Path region = path_format("%s", told               ? told
                                    : settings->region ? settings->region
                                                       : DEFAULT_REGION);
    pthread_mutex_unlock(&shared.mutex);
    return region;
}

static bool learn_region(const char *url, const char *ours, const Reply *reply) {
    const char *named = xml_text(xml_child(reply->xml, "Error"), "Region");
    const char *theirs = *named ? named : reply->region.text;
    if (!bucket_is_plain_name(theirs) || strcmp(theirs, ours) == 0 ||
        (reply->status / 100 != 3 && reply->status != 400))
        return false;
    pthread_mutex_lock(&shared.mutex);
    if (!shared.regions)
        shared.regions = json_object();
    json_object_set_new(shared.regions, bucket_name(url).text, json_string(theirs));
    pthread_mutex_unlock(&shared.mutex);
    return true;
}

static bool may_pass(const Reply *reply) {
    static const char *const codes[] = {
        "RequestTimeout", "IncompleteBody",   "BadDigest", "XAmzContentSHA256Mismatch",
        "InternalError",  "OperationAborted", "SlowDown",  "ConditionalRequestConflict"};
    for (int i = 0; i < COUNT_OF(codes); i++)
        if (strcmp(reply->code.text, codes[i]) == 0)
            return true;
    long status = reply->status;
    if (status / 100 == 2)
        return !*reply->code.text || strcmp(reply->code.text, "ServiceUnavailable") == 0;
    return status == 408 || status == 429 || (status >= 500 && status != 501);
}

static const char *remedy_for(const char *code) {
    static const char *const remedies[][2] = {
        {"InvalidAccessKeyId", "; check AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL"},
        {"SignatureDoesNotMatch", "; check AWS_SECRET_ACCESS_KEY"},
        {"ExpiredToken", "; renew the keys and AWS_SESSION_TOKEN"},
        {"RequestTimeTooSkewed", "; set this host's clock"},
        {"NoSuchBucket", "; create the bucket, or check AWS_ENDPOINT_URL"},
        {"AccessDenied", "; check what the bucket's policy allows these keys"}};
    for (int i = 0; i < COUNT_OF(remedies); i++)
        if (strcmp(code, remedies[i][0]) == 0)
            return remedies[i][1];
    return "";
}

static Status judge(const Request *request, Reply *reply) {
    const json_t *error = xml_child(reply->xml, "Error");
    if (reply->status / 100 == 2 && !error &&
        (!request->answer || xml_child(reply->xml, request->answer)))
        return OK;
    snprintf(reply->code.text, sizeof reply->code.text, "%s", xml_text(error, "Code"));
    bool is_misread = request->is_optional && reply->status / 100 == 2 && !error;
    reply->is_transient = !is_misread && may_pass(reply);
    if (!error)
        return fail(ERROR_SYSTEM, "the server answered %ld, and not as S3 does", reply->status);
    return fail(ERROR_SYSTEM, "the server answered %ld %s (%.300s)%s", reply->status,
                reply->code.text, xml_text(error, "Message"), remedy_for(reply->code.text));
}

static Status try_once(const BucketSettings *settings, const Request *request, Reply *reply) {
    Status status = OK;
    bool moved = true;
    for (int turn = 0; turn < 2 && moved; turn++) {
        Path region = region_of(request->url, settings);
        TRY(exchange_make(settings, region.text, request, must_stop, reply));
        status = judge(request, reply);
        moved = status != OK && learn_region(request->url, region.text, reply);
        json_t *tree = reply->xml;
        reply->xml = status == OK && request->answer
                         ? json_incref((json_t *)xml_child(tree, request->answer))
                         : NULL;
        json_decref(tree);
    }
    return status;
}

static void warn_now_and_then(const char *url) {
    pthread_mutex_lock(&shared.mutex);
    bool is_due = clock_now() >= shared.quiet_until;
    if (is_due)
        shared.quiet_until = clock_now() + WARNING_SECONDS;
    pthread_mutex_unlock(&shared.mutex);
    if (is_due)
        log_warning("%s: %s; trying again", url, error_message());
}

static void back_off(int attempt, double deadline) {
    double jitter = random_uniform((uint64_t)gettid(), (uint64_t)(clock_now() * 1e9));
    double wait = fmin(ldexp(FIRST_WAIT, attempt), LONGEST_WAIT) * jitter;
    for (double end = fmin(clock_now() + wait, deadline); clock_now() < end && !must_stop();)
        clock_sleep(fmax(0, fmin(0.1, end - clock_now())));
}

Status request_send(const Request *request, Reply *reply) {
    *reply = (Reply){0};
    BucketSettings settings;
    Status status = bucket_settings_read(&settings);
    bool counts = settings.max_attempts && !request->is_brief;
    double patience = request->is_brief                     ? BRIEF_PATIENCE
                      : request->is_first || shared.is_down ? FIRST_PATIENCE
                                                            : PATIENCE;
    double deadline = INFINITY;
    for (int attempt = 1; status == OK; attempt++) {
        Status outcome = try_once(&settings, request, reply);
        if (attempt == 1 && !counts)
            deadline = clock_now() + patience;
        if (outcome == OK) {
            shared.is_down = false;
            break;
        }
        if (must_stop()) {
            reply->is_transient = true;
            status = fail(ERROR_SYSTEM, "the job is ending");
        } else if (!reply->is_transient) {
            status = outcome;
        } else if (attempt == settings.max_attempts || clock_now() >= deadline) {
            if (!request->is_brief)
                shared.is_down = true;
            status = fail(outcome, "%s (tried %d time%s)", error_message(), attempt,
                          attempt == 1 ? "" : "s");
        } else {
            if (attempt >= 4)
                warn_now_and_then(request->url);
            back_off(attempt, deadline);
        }
    }
    bucket_settings_free(&settings);
    return status == OK ? OK : ERROR_SYSTEM;
}

bool request_found_nothing(const Reply *reply) {
    return reply->status == HTTP_NOT_FOUND &&
           (!*reply->code.text || strcmp(reply->code.text, "NoSuchKey") == 0);
}

bool request_was_refused(const Reply *reply) {
    return !reply->is_transient;
}
