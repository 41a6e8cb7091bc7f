/* The control thread: it moves messages, watches the peers and, on rank 0, settles the verdict. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "shard/cluster/control_internal.h"

static const double HEARTBEAT_SECONDS = 0.25;
/* A peer that has been silent for this long is the first suspect when a wait times out. */
static const double SILENCE_SECONDS = 0.75;
static const double SUSPICION_SECONDS = 0.3;
/* From the verdict to the forced end of a process whose main thread is stuck. */
static const double EXIT_SECONDS = 5;

void control_wake(const Control *control) {
    eventfd_write(control->wake, 1);
}

static void send_to(Control *control, Peer *peer, Header header, const void *body) {
    if (peer->gone)
        return;
    header.activity = control->activity;
    wire_send(&peer->wire, &header, body);
    if (peer->wire.out.used > 0)
        control_wake(control);
}

void control_route(Control *control, Header header, const void *body) {
    int rank = control->membership.rank;
    if (header.to != rank) {
        send_to(control, &control->peers[rank == 0 ? header.to : 0], header, body);
        return;
    }
    Letter *letter = NEW(Letter, 1);
    *letter = (Letter){.header = header, .body = NEW(char, header.bytes + 1)};
    if (header.bytes > 0)
        memcpy(letter->body, body, (size_t)header.bytes);
    *control->last_letter = letter;
    control->last_letter = &letter->next;
    pthread_cond_broadcast(&control->changed);
}

static Header failure_header(int kind, Status status) {
    return (Header){
        .kind = kind, .status = (int32_t)status, .bytes = (int64_t)strlen(error_message())};
}

void control_decide(Control *control, Status status) {
    if (control->verdict.status != OK)
        return;
    failure_keep(&control->verdict, status);
    control->verdict_time = clock_now();
    for (int i = 1; i < control->peer_count; i++)
        send_to(control, &control->peers[i], failure_header(MESSAGE_VERDICT, status),
                error_message());
    if (control->device)
        device_fail(control->device, status);
    pthread_cond_broadcast(&control->changed);
}

/* Agreements pass through rank 0, so one is held up by the rank that it waits for, or by itself. */
static int find_awaited(const Control *control, const char *tag) {
    for (const Wait *wait = control->waits; wait; wait = wait->next)
        if (wait->from != ANY_RANK && strncmp(wait->tag, tag, TAG_BYTES) == 0)
            return wait->from;
    return 0;
}

/* The rank that the others wait for: a silent one, else the one furthest behind. Among equals it is
 * the one whose message is missing or, with no tag, not the one that complained. Training goes on
 * beside a background save, so there a rank that is behind but moving is not the cause. */
static int find_stalled(Control *control, int complainer, const char *tag) {
    Peer *peers = control->peers;
    int stalled = tag[0] ? find_awaited(control, tag) : complainer;
    peers[0].activity = control->activity;
    peers[0].moved = control->moved;
    for (int rank = 0; rank < control->peer_count; rank++) {
        if (rank > 0 && clock_now() - peers[rank].heard > SILENCE_SECONDS)
            return rank;
        int64_t ahead = peers[rank].activity.count - peers[stalled].activity.count;
        if (tag[0] ? ahead < 0 && clock_now() - peers[rank].moved > control->timeout / 2
                   : ahead < 0 || (ahead == 0 && stalled == complainer))
            stalled = rank;
    }
    return stalled;
}

static Status blame_stalled(const Control *control, int rank) {
    const Peer *peer = &control->peers[rank];
    return error_context(ERROR_TIMEOUT, "rank %d on %s has stalled in %s at step %lld", rank,
                         peer->host.text, peer->activity.operation, (long long)peer->activity.step);
}

void control_report(Control *control, int rank, Status status, const char *tag) {
    if (control->membership.rank != 0) {
        Header header = failure_header(MESSAGE_REPORT, status);
        snprintf(header.tag, sizeof header.tag, "%s", tag);
        send_to(control, &control->peers[0], header, error_message());
        return;
    }
    if (control->membership.size == 1) {
        control_decide(control, status);
        return;
    }
    /* Bad input reads the same on every rank; rank 0's version needs no name in front. */
    if (status == ERROR_TIMEOUT)
        blame_stalled(control, find_stalled(control, rank, tag));
    else if (status != ERROR_INPUT || rank != 0)
        error_context(status, "rank %d on %s", rank, control->peers[rank].host.text);
    if (status != ERROR_PEER && (status != ERROR_INPUT || rank == 0)) {
        control_decide(control, status);
    } else if (control->suspicion.status == OK) {
        failure_keep(&control->suspicion, status);
        control->suspicion_time = clock_now();
    }
}

Status control_announce(Control *control) {
    const Membership *self = &control->membership;
    bool recorder = self->rank == (control->rank0_lost ? 1 : 0);
    if (!control->recorded) {
        control->recorded = true;
        if (recorder && control->record)
            control->record(control->record_context, control->verdict.message);
        launch_report_failure(control->verdict.message);
    }
    log_set_quiet(!recorder && (self->local_rank != 0 || self->one_host));
    return failure_raise(&control->verdict);
}

static void handle(Control *control, int index, const Header *header, const char *body) {
    Peer *peer = &control->peers[index];
    peer->heard = clock_now();
    if (header->activity.count != peer->activity.count)
        peer->moved = peer->heard;
    peer->activity = header->activity;
    Status status = header->status > OK && header->status <= ERROR_TIMEOUT ? (Status)header->status
                                                                           : ERROR_PEER;
    if (header->kind == MESSAGE_REPORT || header->kind == MESSAGE_VERDICT)
        error_set("%.*s", (int)header->bytes, body);

    if (header->kind == MESSAGE_DATA && header->to >= 0 && header->to < control->membership.size)
        control_route(control, *header, body);
    else if (header->kind == MESSAGE_REPORT)
        control_report(control, index, status, header->tag);
    else if (header->kind == MESSAGE_VERDICT)
        control_decide(control, status);
    else if (header->kind == MESSAGE_GOODBYE)
        peer->gone = true;
}

static void lose(Control *control, int rank, Status status) {
    control->peers[rank].gone = status == ERROR_PEER;
    control->rank0_lost |= rank == 0 && control->verdict.status == OK;
    control_decide(control, status);
}

static void serve_peer(Control *control, int rank, bool readable) {
    Peer *peer = &control->peers[rank];
    wire_flush(&peer->wire);
    if (readable)
        wire_fill(&peer->wire);
    Header header;
    const char *body;
    while (wire_next(&peer->wire, &header, &body))
        handle(control, rank, &header, body);
    if (peer->gone)
        return;
    if (peer->wire.broken) {
        lose(control, rank,
             fail(ERROR_PEER,
                  "rank %d on %s died in %s at step %lld; run the same command again to resume",
                  rank, peer->host.text, peer->activity.operation, (long long)peer->activity.step));
    } else if (clock_now() - peer->heard > control->timeout + SILENCE_SECONDS) {
        error_set("it has been silent for %g s", control->timeout);
        lose(control, rank, blame_stalled(control, rank));
    }
}

/* Behind a collective that hangs, every rank's host may be stuck in queueing more work, where it
 * reaches no wait that could time out. */
static void time_device_call(Control *control, bool suspended) {
    int64_t call = control->device ? device_open_call(control->device) : 0;
    if (call == 0 || call != control->device_call || suspended) {
        control->device_call = call;
        control->device_call_time = clock_now();
    } else if (clock_now() - control->device_call_time > control->timeout) {
        control->device_call_time = clock_now();
        control_report(control, control->membership.rank,
                       fail(ERROR_TIMEOUT,
                            "the device has taken no more work for %g s: it or the network has "
                            "stalled, or --timeout is too short",
                            control->timeout),
                       "");
    }
}

static void keep_time(Control *control, double *last_beat) {
    double now = clock_now();
    if (now - *last_beat >= HEARTBEAT_SECONDS) {
        *last_beat = now;
        for (int i = 0; i < control->peer_count; i++)
            if (control->peers[i].wire.out.used == 0)
                send_to(control, &control->peers[i], (Header){.kind = MESSAGE_HEARTBEAT}, NULL);
    }
    if (control->suspicion.status != OK && now - control->suspicion_time > SUSPICION_SECONDS)
        control_decide(control, failure_raise(&control->suspicion));
    if (control->verdict.status != OK && now - control->verdict_time > EXIT_SECONDS) {
        Status status = control_announce(control);
        log_error(error_message());
        _exit(error_exit_status(status));
    }
}

void *control_thread_run(void *argument) {
    Control *control = argument;
    int count = control->peer_count;
    struct pollfd *polled = NEW(struct pollfd, count + 1);
    double last_beat = 0;
    pthread_mutex_lock(&control->mutex);
    while (!control->closing) {
        for (int i = 0; i < count; i++) {
            const Peer *peer = &control->peers[i];
            polled[i] = (struct pollfd){peer->gone ? -1 : peer->wire.socket,
                                        POLLIN | (peer->wire.out.used > 0 ? POLLOUT : 0), 0};
        }
        polled[count] = (struct pollfd){control->wake, POLLIN, 0};
        pthread_mutex_unlock(&control->mutex);
        double before = clock_now();
        poll(polled, (nfds_t)count + 1, 100);
        if (polled[count].revents)
            eventfd_read(control->wake, &(eventfd_t){0});
        pthread_mutex_lock(&control->mutex);
        /* If this process was itself suspended, the silence says nothing about the peers. */
        bool suspended = clock_now() - before > 1;
        for (int i = 0; i < count && !control->closing; i++) {
            if (suspended)
                control->peers[i].heard = clock_now();
            if (!control->peers[i].gone)
                serve_peer(control, i, polled[i].revents & ~POLLOUT);
        }
        if (control->closing)
            break;
        time_device_call(control, suspended);
        keep_time(control, &last_beat);
    }
    pthread_mutex_unlock(&control->mutex);
    free(polled);
    return NULL;
}
