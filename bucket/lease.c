#include "bucket/lease.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/host/host.h"
#include "base/log.h"
#include "base/memory.h"
#include "bucket/request.h"

static const double BEAT_SECONDS = 2, STALE_SECONDS = 10, POLL_SECONDS = 0.5;
static const bool BRIEFLY = true, PATIENTLY = false;
enum { MAX_BYTES = 4096, HTTP_PRECONDITION_FAILED = 412, HTTP_NOT_IMPLEMENTED = 501 };

struct Lease {
    Path url, place;
    uint64_t token;
    _Atomic double renewed; /* when the last write that succeeded began */
    atomic_bool is_lost;
    pthread_t heart;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool releasing;
};

/* The object as it was read, and the last reply. */
typedef struct {
    bool exists, is_foreign, holder_is_gone;
    uint64_t token;
    HeaderValue etag, host;
    Reply reply;
} Sighting;

/* Processes that agree on this can look for each other by their ids. "" if it is not known. */
static Path process_space(void) {
    char boot[64] = "";
    struct stat space;
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    bool known = file && fscanf(file, "%63s", boot) == 1 && stat("/proc/self/ns/pid", &space) == 0;
    if (file)
        fclose(file);
    return known
               ? path_format("%s %llu %s", boot, (unsigned long long)space.st_ino, host_name().text)
               : (Path){""};
}

static void describe_holder(const json_t *holder, Sighting *seen) {
    const char *space = "", *host = "";
    json_int_t process = 0;
    seen->is_foreign = json_need_hex(holder, "token", &seen->token) != OK ||
                       json_unpack((json_t *)holder, "{s:s, s:s, s:I}", "host", &host, "space",
                                   &space, "process", &process) != 0;
    snprintf(seen->host.text, sizeof seen->host.text, "%s", host);
    seen->holder_is_gone = *space && strcmp(space, process_space().text) == 0 && process > 0 &&
                           kill((pid_t)process, 0) != 0 && errno == ESRCH;
}

static Status look(const Lease *lease, bool is_brief, Sighting *seen) {
    char text[MAX_BYTES];
    *seen = (Sighting){0};
    Status status = request_send(&(Request){"GET", lease->url.text, .into = text,
                                            .into_bytes = sizeof text, .is_brief = is_brief},
                                 &seen->reply);
    if (status != OK)
        return request_found_nothing(&seen->reply) ? OK : status;
    seen->exists = true;
    seen->etag = seen->reply.etag;
    json_t *holder = NULL;
    if (seen->reply.bytes == 0) /* it was copied here from a disk */
        seen->holder_is_gone = true;
    else if (json_parse(text, seen->reply.bytes, &holder) == OK)
        describe_holder(holder, seen);
    else
        seen->is_foreign = true;
    json_decref(holder);
    return OK;
}

/* Leaves `won` false if the object is no longer as it was seen. A store without conditional writes
 * is left with the look before each. */
static Status write_over(Lease *lease, bool is_brief, Sighting *seen, bool *won) {
    double began = clock_now();
    json_t *holder =
        json_pack("{s:o, s:o, s:o, s:i, s:f}", "token", json_hex(lease->token), "host",
                  json_text(host_name().text), "space", json_text(process_space().text), "process",
                  (int)getpid(), "beat", began);
    char *text = json_print(holder);
    json_decref(holder);
    Path condition = seen->exists ? path_format("if-match: %s", seen->etag.text)
                                  : path_format("if-none-match: *");
    Request request = {"PUT",
                       lease->url.text,
                       .headers = {condition.text},
                       .body = text,
                       .body_bytes = (int64_t)strlen(text),
                       .is_brief = is_brief};
    Status status = request_send(&request, &seen->reply);
    request.headers[0] = NULL;
    if (seen->reply.status == HTTP_NOT_IMPLEMENTED)
        status = request_send(&request, &seen->reply);
    free(text);
    if ((*won = status == OK))
        lease->renewed = began;
    return seen->reply.status == HTTP_PRECONDITION_FAILED || request_found_nothing(&seen->reply)
               ? OK
               : status;
}

/* A write can lose to this lease's own: on another thread, or in a try whose reply was lost. One
 * that is missing after a silence may have been taken and released meanwhile. */
static Status renew(Lease *lease, bool is_brief) {
    bool won = false;
    for (int turn = 0; turn < 5 && !won; turn++) {
        Sighting seen;
        TRY(look(lease, is_brief, &seen));
        if (seen.exists ? seen.token != lease->token : clock_now() - lease->renewed > STALE_SECONDS)
            lease->is_lost = true;
        TRY(lease_check(lease));
        TRY(write_over(lease, is_brief, &seen, &won));
    }
    return won ? OK : fail(ERROR_SYSTEM, "the server refuses its conditional writes");
}

static void *beat(void *context) {
    Lease *lease = context;
    pthread_mutex_lock(&lease->mutex);
    while (!lease->releasing && !lease->is_lost) {
        if (clock_wait(&lease->changed, &lease->mutex, clock_now() + BEAT_SECONDS))
            continue;
        pthread_mutex_unlock(&lease->mutex);
        (void)renew(lease, BRIEFLY);
        pthread_mutex_lock(&lease->mutex);
    }
    pthread_mutex_unlock(&lease->mutex);
    return NULL;
}

static Status refuse(const Lease *lease, const Sighting *seen) {
    if (seen->is_foreign)
        return fail(ERROR_INPUT,
                    "Tessera did not write %s, and needs that name; give another prefix",
                    lease->url.text);
    return fail(ERROR_INPUT,
                "another job is running in %s, on %s; stop it first, or give another prefix",
                lease->place.text, seen->host.text);
}

static Status contend(Lease *lease, Sighting *seen) {
    TRY(look(lease, PATIENTLY, seen));
    Sighting first = *seen;
    double deadline = clock_now() + STALE_SECONDS - first.reply.age;
    bool won = false, announced = false;
    for (int turn = 0; turn < 2 * STALE_SECONDS / POLL_SECONDS; turn++) {
        bool is_held = seen->exists && seen->token != lease->token && !seen->holder_is_gone;
        if (seen->is_foreign || (is_held && strcmp(seen->etag.text, first.etag.text) != 0))
            return refuse(lease, seen);
        if (!is_held || clock_now() > deadline)
            TRY(write_over(lease, PATIENTLY, seen, &won));
        if (won)
            return OK;
        if (is_held && !announced)
            log_info("%s is locked; waiting up to %.0f s for a sign of life from its job on %s",
                     lease->place.text, STALE_SECONDS, seen->host.text);
        announced |= is_held;
        clock_sleep(POLL_SECONDS);
        TRY(look(lease, PATIENTLY, seen));
    }
    return fail(ERROR_SYSTEM, "the server refuses its conditional writes");
}

Status lease_take(const char *url, const char *place, Lease **taken) {
    Lease *lease = NEW(Lease, 1);
    lease->url = path_absolute(url);
    lease->place = path_format("%s", place);
    pthread_mutex_init(&lease->mutex, NULL);
    clock_condition_init(&lease->changed);
    Sighting seen = {0};
    Status status = getentropy(&lease->token, sizeof lease->token) == 0
                        ? contend(lease, &seen)
                        : fail_errno(ERROR_SYSTEM, "no random numbers");
    if (status == OK && pthread_create(&lease->heart, NULL, beat, lease) != 0)
        status = fail(ERROR_SYSTEM, "cannot start a thread");
    if (status == OK) {
        *taken = lease;
        return OK;
    }
    free(lease);
    if (status != ERROR_SYSTEM)
        return status;
    return error_context(request_was_refused(&seen.reply) ? ERROR_INPUT : status, "cannot write %s",
                         url);
}

Status lease_check(const Lease *lease) {
    return lease->is_lost
               ? fail(ERROR_SYSTEM,
                      "another job has taken %s over, so this one writes nothing more there",
                      lease->place.text)
               : OK;
}

Status lease_confirm(Lease *lease) {
    TRY(lease_check(lease));
    if (clock_now() - lease->renewed < STALE_SECONDS / 2)
        return OK;
    Status status = renew(lease, PATIENTLY);
    return lease->is_lost ? status : error_context(status, "cannot write %s", lease->url.text);
}

void lease_release(Lease *lease) {
    if (!lease)
        return;
    pthread_mutex_lock(&lease->mutex);
    lease->releasing = true;
    pthread_cond_signal(&lease->changed);
    pthread_mutex_unlock(&lease->mutex);
    pthread_join(lease->heart, NULL);
    Failure cause = {0}; /* the message that the caller may be about to return */
    failure_keep(&cause, ERROR_SYSTEM);
    Sighting seen;
    if (look(lease, BRIEFLY, &seen) == OK && seen.token == lease->token)
        (void)request_send(&(Request){"DELETE", lease->url.text, .is_brief = true}, &seen.reply);
    (void)failure_raise(&cause);
    pthread_cond_destroy(&lease->changed);
    pthread_mutex_destroy(&lease->mutex);
    free(lease);
}
