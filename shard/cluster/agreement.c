#include "shard/cluster/agreement.h"

#include <stddef.h>
#include <stdlib.h>

#include "base/memory.h"

/* Takes a message of at most `capacity` bytes, or of exactly that many if `exact`. */
static Status receive_into(Control *control, int from, const char *tag, void *to, int64_t capacity,
                           bool exact) {
    void *data = NULL;
    int64_t bytes = 0;
    TRY(control_receive(control, from, tag, &data, &bytes));
    bool fits = exact ? bytes == capacity : bytes <= capacity;
    if (fits && bytes > 0)
        memcpy(to, data, (size_t)bytes);
    free(data);
    return fits ? OK
                : fail(ERROR_PEER,
                       "rank %d answered '%s' in another form; use one build on every host", from,
                       tag);
}

static void send_to_all(Control *control, const char *tag, const void *data, int64_t bytes) {
    for (int rank = 1; rank < control_membership(control)->size; rank++)
        control_send(control, rank, tag, data, bytes);
}

Status agree_gather(Control *control, const char *tag, const void *mine, int64_t bytes, void *all) {
    const Membership *self = control_membership(control);
    control_send(control, 0, tag, mine, bytes);
    for (int rank = 0; self->rank == 0 && rank < self->size; rank++)
        TRY(receive_into(control, rank, tag, (char *)all + rank * bytes, bytes, true));
    return OK;
}

Status agree_broadcast(Control *control, const char *tag, void *data, int64_t bytes) {
    if (control_membership(control)->rank != 0)
        return receive_into(control, 0, tag, data, bytes, true);
    send_to_all(control, tag, data, bytes);
    return OK;
}

/* Rank 0 sends itself no ballot, so what it gets from itself is a result. */
void agree_cast(Control *control, const char *tag, const int64_t *values, int count) {
    if (control_membership(control)->rank != 0)
        control_send(control, 0, tag, values, count * (int64_t)sizeof *values);
}

Status agree_count(Control *control, const char *tag, int64_t *values, int count) {
    const Membership *self = control_membership(control);
    int64_t *theirs = NEW(int64_t, count);
    Status status = OK;
    for (int rank = 1; self->rank == 0 && rank < self->size && status == OK; rank++) {
        status = receive_into(control, rank, tag, theirs, count * (int64_t)sizeof *theirs, true);
        for (int i = 0; i < count && status == OK; i++)
            values[i] = max64(values[i], theirs[i]);
    }
    free(theirs);
    return status;
}

void agree_announce(Control *control, const char *tag, const int64_t *values, int count) {
    const Membership *self = control_membership(control);
    for (int rank = 0; self->rank == 0 && rank < self->size; rank++)
        control_send(control, rank, tag, values, count * (int64_t)sizeof *values);
}

Status agree_read(Control *control, const char *tag, int64_t *values, int count) {
    return receive_into(control, 0, tag, values, count * (int64_t)sizeof *values, true);
}

Status agree_on_maximum(Control *control, const char *tag, int64_t *values, int count) {
    agree_cast(control, tag, values, count);
    TRY(agree_count(control, tag, values, count));
    agree_announce(control, tag, values, count);
    return agree_read(control, tag, values, count);
}

Status agree_to_go_on(Control *control, const char *tag) {
    return control_barrier(control, tag);
}

/* Only as much of a Failure travels as it uses. */
static int64_t failure_bytes(const Failure *failure) {
    return (int64_t)(offsetof(Failure, message) + strlen(failure->message));
}

Status agree_on_outcome(Control *control, const char *tag, Status status, Failure *outcome) {
    const Membership *self = control_membership(control);
    if (self->rank != 0)
        error_context(status, "rank %d on %s", self->rank, host_name().text);
    *outcome = (Failure){0};
    failure_keep(outcome, status);
    if (self->rank != 0) {
        control_send(control, 0, tag, outcome, failure_bytes(outcome));
        *outcome = (Failure){0};
        return receive_into(control, 0, tag, outcome, sizeof *outcome - 1, false);
    }
    for (int rank = 1; rank < self->size; rank++) {
        Failure theirs = {0};
        TRY(receive_into(control, rank, tag, &theirs, sizeof theirs - 1, false));
        if (outcome->status == OK)
            *outcome = theirs;
    }
    send_to_all(control, tag, outcome, failure_bytes(outcome));
    return OK;
}
