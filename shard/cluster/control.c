#include "shard/cluster/control.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "shard/cluster/control_thread.h"

/* How long a failed rank waits for the verdict before it goes by its own failure. */
static const double VERDICT_SECONDS = 3;

Status control_open(const Launch *launch, double timeout, Control **control) {
    Membership membership;
    Contact *contacts;
    TRY(rendezvous_meet(launch, timeout, &membership, &contacts));

    Status status = control_thread_start(&membership, contacts, timeout, control);
    free(contacts);
    TRY(status);
    log_set_quiet(membership.rank != 0);
    return OK;
}

const Membership *control_membership(const Control *control) {
    return &control->membership;
}

void control_attach(Control *control, Device *device) {
    pthread_mutex_lock(&control->mutex);
    control->device = device;
    if (device)
        device_fail(device, failure_raise(&control->verdict));
    pthread_mutex_unlock(&control->mutex);
}

void control_on_failure(Control *control, void (*record)(void *context, const char *cause),
                        void *context) {
    pthread_mutex_lock(&control->mutex);
    control->record = record;
    control->record_context = context;
    pthread_mutex_unlock(&control->mutex);
}

void control_mark(Control *control, int64_t step, const char *operation) {
    pthread_mutex_lock(&control->mutex);
    control->activity.count++;
    control->activity.place = 0;
    control->moved = clock_now();
    control->activity.step = step;
    snprintf(control->activity.operation, OPERATION_BYTES, "%s", operation);
    pthread_mutex_unlock(&control->mutex);
}

void control_mark_place(Control *control, int64_t place) {
    pthread_mutex_lock(&control->mutex);
    control->activity.place = place;
    control->moved = clock_now();
    pthread_mutex_unlock(&control->mutex);
}

void control_name_stages(Control *control, int pipeline_ranks, int chunks) {
    pthread_mutex_lock(&control->mutex);
    control->pipeline_ranks = pipeline_ranks;
    control->chunks = chunks;
    pthread_mutex_unlock(&control->mutex);
}

void control_send(Control *control, int to, const char *tag, const void *data, int64_t bytes) {
    assert(strlen(tag) < TAG_BYTES && bytes <= MAX_MESSAGE_BYTES);
    Header header = {
        .kind = MESSAGE_DATA, .from = control->membership.rank, .to = to, .bytes = bytes};
    snprintf(header.tag, sizeof header.tag, "%s", tag);
    pthread_mutex_lock(&control->mutex);
    control_thread_route(control, header, data);
    pthread_mutex_unlock(&control->mutex);
}

static void await_verdict(Control *control, Status status, const char *tag) {
    Failure own = {0};
    failure_keep(&own, status);
    control_thread_report(control, control->membership.rank, status, tag);
    double deadline = clock_now() + VERDICT_SECONDS;
    while (control->verdict.status == OK &&
           clock_wait(&control->changed, &control->mutex, deadline))
        continue;
    if (control->verdict.status != OK)
        return;
    failure_raise(&own);
    control->rank0_lost = true;
    control_thread_blame_stalled(control, 0);
    control_thread_decide(control, status);
}

Status control_receive(Control *control, int from, const char *tag, void **data, int64_t *bytes) {
    double deadline = clock_now() + control->timeout;
    Letter *letter;
    pthread_mutex_lock(&control->mutex);
    Wait wait = {control->waits, from, tag};
    control->waits = &wait;
    while (!(letter = control_thread_take(control, from, tag)) && control->verdict.status == OK)
        if (!clock_wait(&control->changed, &control->mutex, deadline))
            await_verdict(control,
                          fail(ERROR_TIMEOUT, "the ranks did not agree on '%s' in %g s", tag,
                               control->timeout),
                          from == ANY_RANK ? "" : tag);
    Wait **link = &control->waits;
    while (*link != &wait)
        link = &(*link)->next;
    *link = wait.next;
    Status status = letter ? OK : failure_raise(&control->verdict);
    pthread_mutex_unlock(&control->mutex);
    if (letter) {
        *data = letter->body;
        *bytes = letter->header.bytes;
        free(letter);
    }
    return status;
}

void control_discard(Control *control, const char *prefix) {
    pthread_mutex_lock(&control->mutex);
    control_thread_discard(control, prefix);
    pthread_mutex_unlock(&control->mutex);
}

static Status await_message(Control *control, int from, const char *tag) {
    void *data = NULL;
    int64_t bytes = 0;
    Status status = control_receive(control, from, tag, &data, &bytes);
    free(data);
    return status;
}

Status control_barrier(Control *control, const char *tag) {
    if (control->membership.rank != 0) {
        control_send(control, 0, tag, "", 0);
        return await_message(control, 0, tag);
    }
    for (int rank = 1; rank < control->membership.size; rank++)
        TRY(await_message(control, rank, tag));
    for (int rank = 1; rank < control->membership.size; rank++)
        control_send(control, rank, tag, "", 0);
    return OK;
}

Status control_conclude(Control *control, Status status) {
    if (status == OK)
        status = control_barrier(control, "the end");
    pthread_mutex_lock(&control->mutex);
    if (status != OK && control->verdict.status == OK)
        await_verdict(control, status, "");
    if (status != OK)
        status = control_thread_announce(control);
    /* Past the last agreement a rank may leave at any moment without that being a failure. */
    control->closing = status == OK;
    for (int i = 0; i < control->peer_count && status == OK; i++)
        if (!control->peers[i].gone)
            wire_send(&control->peers[i].wire, &(Header){.kind = MESSAGE_GOODBYE}, NULL);
    pthread_mutex_unlock(&control->mutex);
    return status;
}

void control_close(Control *control) {
    if (control)
        control_thread_stop(control);
}
