#include "shard/cluster/control_thread.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/path.h"
#include "shard/cluster/signals.h"

static const double HEARTBEAT_SECONDS = 0.25;
/* A peer that has been silent for this long is the first suspect when a wait times out. */
static const double SILENCE_SECONDS = 0.75;
static const double SUSPICION_SECONDS = 0.3;
/* From the verdict to the forced end of a process whose main thread is stuck. */
static const double EXIT_SECONDS = 5;
/* The same after a signal: long enough for every rank to hear of it before any is gone. */
static const double INTERRUPTED_EXIT_SECONDS = 0.5;

static void wake(const ControlThread *thread) {
    eventfd_write(thread->wake, 1);
}

static void send_to(ControlThread *thread, Peer *peer, Header header, const void *body) {
    if (peer->gone)
        return;
    header.activity = thread->activity;
    wire_send(&peer->wire, &header, body);
    if (peer->wire.out.used > 0)
        wake(thread);
}

void control_thread_route(ControlThread *thread, Header header, const void *body) {
    int rank = thread->membership.rank;
    if (header.to != rank) {
        send_to(thread, &thread->peers[rank == 0 ? header.to : 0], header, body);
        return;
    }
    Letter *letter = NEW(Letter, 1);
    *letter = (Letter){.header = header, .body = NEW(char, header.bytes + 1)};
    if (header.bytes > 0)
        memcpy(letter->body, body, (size_t)header.bytes);
    Letter **end = &thread->letters[header.from];
    while (*end)
        end = &(*end)->next;
    *end = letter;
    pthread_cond_broadcast(&thread->changed);
}

static Letter *unlink_letter(Letter **link) {
    Letter *letter = *link;
    *link = letter->next;
    return letter;
}

Letter *control_thread_take(ControlThread *thread, int from, const char *tag) {
    int end = from == ANY_RANK ? thread->membership.size : from + 1;
    for (int sender = from == ANY_RANK ? 0 : from; sender < end; sender++)
        for (Letter **link = &thread->letters[sender]; *link; link = &(*link)->next)
            if (strcmp((*link)->header.tag, tag) == 0)
                return unlink_letter(link);
    return NULL;
}

void control_thread_discard(ControlThread *thread, const char *prefix) {
    for (int sender = 0; sender < thread->membership.size; sender++)
        for (Letter **link = &thread->letters[sender]; *link;) {
            if (strncmp((*link)->header.tag, prefix, strlen(prefix)) != 0) {
                link = &(*link)->next;
                continue;
            }
            Letter *letter = unlink_letter(link);
            free(letter->body);
            free(letter);
        }
}

static Header failure_header(int kind, Status status) {
    return (Header){
        .kind = kind, .status = (int32_t)status, .bytes = (int64_t)strlen(error_message())};
}

void control_thread_decide(ControlThread *thread, Status status) {
    if (thread->verdict.status != OK)
        return;
    failure_keep(&thread->verdict, status);
    thread->verdict_time = clock_now();
    for (int i = 1; i < thread->peer_count; i++)
        send_to(thread, &thread->peers[i], failure_header(MESSAGE_VERDICT, status),
                error_message());
    if (thread->device)
        device_fail(thread->device, status);
    pthread_cond_broadcast(&thread->changed);
}

static Path name_of(const ControlThread *thread, int rank) {
    Path name = path_format("rank %d on %s", rank, thread->peers[rank].host.text);
    if (thread->pipeline_ranks <= 1)
        return name;
    int first = rank / (thread->membership.size / thread->pipeline_ranks);
    name = path_format("%s (pipeline stage%s %d", name.text, thread->chunks > 1 ? "s" : "", first);
    for (int chunk = 1; chunk < thread->chunks; chunk++)
        name = path_format("%s, %d", name.text, first + chunk * thread->pipeline_ranks);
    return path_format("%s)", name.text);
}

/* Negative if the first is behind. */
static int64_t lead_of(const Activity *activity, const Activity *other) {
    return activity->count != other->count ? activity->count - other->count
                                           : activity->place - other->place;
}

/* Agreements pass through rank 0, so one is held up by the rank that it waits for, or by itself. */
static int find_awaited(const ControlThread *thread, const char *tag) {
    for (const Wait *wait = thread->waits; wait; wait = wait->next)
        if (wait->from != ANY_RANK && strncmp(wait->tag, tag, TAG_BYTES) == 0)
            return wait->from;
    return 0;
}

/* The rank that the others wait for: a silent one, else the one furthest behind. Among equals it is
 * the one whose message is missing or, with no tag, not the one that complained. Training goes on
 * beside a background save, so there a rank that is behind but moving is not the cause. */
static int find_stalled(ControlThread *thread, int complainer, const char *tag) {
    Peer *peers = thread->peers;
    int stalled = tag[0] ? find_awaited(thread, tag) : complainer;
    peers[0].activity = thread->activity;
    peers[0].moved = thread->moved;
    for (int rank = 0; rank < thread->peer_count; rank++) {
        if (rank > 0 && clock_now() - peers[rank].heard > SILENCE_SECONDS)
            return rank;
        int64_t ahead = lead_of(&peers[rank].activity, &peers[stalled].activity);
        if (tag[0] ? ahead < 0 && clock_now() - peers[rank].moved > thread->timeout / 2
                   : ahead < 0 || (ahead == 0 && stalled == complainer))
            stalled = rank;
    }
    return stalled;
}

Status control_thread_blame_stalled(const ControlThread *thread, int rank) {
    const Peer *peer = &thread->peers[rank];
    return error_context(ERROR_TIMEOUT, "%s has stalled in %s at step %lld",
                         name_of(thread, rank).text, peer->activity.operation,
                         (long long)peer->activity.step);
}

void control_thread_report(ControlThread *thread, int rank, Status status, const char *tag) {
    if (thread->membership.rank != 0) {
        Header header = failure_header(MESSAGE_REPORT, status);
        snprintf(header.tag, sizeof header.tag, "%s", tag);
        send_to(thread, &thread->peers[0], header, error_message());
        return;
    }
    if (thread->membership.size == 1) {
        control_thread_decide(thread, status);
        return;
    }
    /* Bad input reads the same on every rank; rank 0's version needs no name in front. */
    if (status == ERROR_TIMEOUT)
        control_thread_blame_stalled(thread, find_stalled(thread, rank, tag));
    else if (status != ERROR_INPUT || rank != 0)
        error_context(status, "%s", name_of(thread, rank).text);
    if (status != ERROR_PEER && (status != ERROR_INPUT || rank == 0)) {
        control_thread_decide(thread, status);
    } else if (thread->suspicion.status == OK) {
        failure_keep(&thread->suspicion, status);
        thread->suspicion_time = clock_now();
    }
}

Status control_thread_announce(ControlThread *thread) {
    const Membership *self = &thread->membership;
    bool recorder = self->rank == (thread->rank0_lost ? 1 : 0);
    if (!thread->recorded) {
        thread->recorded = true;
        if (recorder && thread->record && thread->verdict.status != ERROR_INTERRUPTED)
            thread->record(thread->record_context, thread->verdict.message);
        launch_report_failure(thread->verdict.message);
    }
    log_set_quiet(!recorder && (self->local_rank != 0 || self->one_host));
    return failure_raise(&thread->verdict);
}

static bool is_rank(const ControlThread *thread, int rank) {
    return rank >= 0 && rank < thread->membership.size;
}

static void handle(ControlThread *thread, int index, const Header *header, const char *body) {
    Peer *peer = &thread->peers[index];
    peer->heard = clock_now();
    if (lead_of(&header->activity, &peer->activity) != 0)
        peer->moved = peer->heard;
    peer->activity = header->activity;
    Status status = header->status > OK && header->status <= ERROR_INTERRUPTED
                        ? (Status)header->status
                        : ERROR_PEER;
    if (header->kind == MESSAGE_REPORT || header->kind == MESSAGE_VERDICT)
        error_set("%.*s", (int)header->bytes, body);

    if (header->kind == MESSAGE_DATA && is_rank(thread, header->from) &&
        is_rank(thread, header->to))
        control_thread_route(thread, *header, body);
    else if (header->kind == MESSAGE_REPORT)
        control_thread_report(thread, index, status, header->tag);
    else if (header->kind == MESSAGE_VERDICT)
        control_thread_decide(thread, status);
    else if (header->kind == MESSAGE_GOODBYE)
        peer->gone = true;
}

static void lose(ControlThread *thread, int rank, Status status) {
    thread->peers[rank].gone = status == ERROR_PEER;
    thread->rank0_lost |= rank == 0 && thread->verdict.status == OK;
    control_thread_decide(thread, status);
}

static void serve_peer(ControlThread *thread, int rank, bool readable) {
    Peer *peer = &thread->peers[rank];
    wire_flush(&peer->wire);
    if (readable)
        wire_fill(&peer->wire);
    Header header;
    const char *body;
    while (wire_next(&peer->wire, &header, &body))
        handle(thread, rank, &header, body);
    if (peer->gone)
        return;
    if (peer->wire.broken) {
        lose(thread, rank,
             fail(ERROR_PEER, "%s died in %s at step %lld; run the same command again to resume",
                  name_of(thread, rank).text, peer->activity.operation,
                  (long long)peer->activity.step));
    } else if (clock_now() - peer->heard > thread->timeout + SILENCE_SECONDS) {
        error_set("it has been silent for %g s", thread->timeout);
        lose(thread, rank, control_thread_blame_stalled(thread, rank));
    }
}

/* Behind a collective that hangs, every rank's host may be stuck in queueing more work, where it
 * reaches no wait that could time out. */
static void time_device_call(ControlThread *thread, bool suspended) {
    int64_t call = thread->device ? device_open_call(thread->device) : 0;
    if (call == 0 || call != thread->device_call || suspended) {
        thread->device_call = call;
        thread->device_call_time = clock_now();
    } else if (clock_now() - thread->device_call_time > thread->timeout) {
        thread->device_call_time = clock_now();
        control_thread_report(
            thread, thread->membership.rank,
            fail(ERROR_TIMEOUT,
                 "the device has taken no more work for %g s: it or the network has "
                 "stalled, or --timeout is too short",
                 thread->timeout),
            "");
    }
}

/* The main thread may be anywhere: in a library's connect, or reading weights. This rank does not
 * wait for rank 0's word, which may be stuck too. */
static void heed_signal(ControlThread *thread) {
    if (thread->verdict.status != OK || signals_check_start() == OK)
        return;
    control_thread_report(thread, thread->membership.rank, ERROR_INTERRUPTED, "");
    control_thread_decide(thread, ERROR_INTERRUPTED);
}

static void keep_time(ControlThread *thread, double *last_beat) {
    double now = clock_now();
    if (now - *last_beat >= HEARTBEAT_SECONDS) {
        *last_beat = now;
        for (int i = 0; i < thread->peer_count; i++)
            if (thread->peers[i].wire.out.used == 0)
                send_to(thread, &thread->peers[i], (Header){.kind = MESSAGE_HEARTBEAT}, NULL);
    }
    if (thread->suspicion.status != OK && now - thread->suspicion_time > SUSPICION_SECONDS)
        control_thread_decide(thread, failure_raise(&thread->suspicion));
    double patience =
        thread->verdict.status == ERROR_INTERRUPTED ? INTERRUPTED_EXIT_SECONDS : EXIT_SECONDS;
    if (thread->verdict.status != OK && now - thread->verdict_time > patience) {
        Status status = control_thread_announce(thread);
        log_failure(status);
        _exit(error_exit_status(status));
    }
}

static void *run(void *argument) {
    ControlThread *thread = argument;
    int count = thread->peer_count;
    struct pollfd *polled = NEW(struct pollfd, count + 1);
    double last_beat = 0;
    pthread_mutex_lock(&thread->mutex);
    while (!thread->closing) {
        for (int i = 0; i < count; i++) {
            const Peer *peer = &thread->peers[i];
            polled[i] = (struct pollfd){peer->gone ? -1 : peer->wire.socket,
                                        POLLIN | (peer->wire.out.used > 0 ? POLLOUT : 0), 0};
        }
        polled[count] = (struct pollfd){thread->wake, POLLIN, 0};
        pthread_mutex_unlock(&thread->mutex);
        double before = clock_now();
        poll(polled, (nfds_t)count + 1, 100);
        if (polled[count].revents)
            eventfd_read(thread->wake, &(eventfd_t){0});
        pthread_mutex_lock(&thread->mutex);
        /* If this process was itself suspended, the silence says nothing about the peers. */
        bool suspended = clock_now() - before > 1;
        heed_signal(thread);
        for (int i = 0; i < count && !thread->closing; i++) {
            if (suspended)
                thread->peers[i].heard = clock_now();
            if (!thread->peers[i].gone)
                serve_peer(thread, i, polled[i].revents & ~POLLOUT);
        }
        if (thread->closing)
            break;
        time_device_call(thread, suspended);
        keep_time(thread, &last_beat);
    }
    /* No other thread takes signals, and a run's last export comes after its last agreement. */
    while (!thread->stopping)
        pthread_cond_wait(&thread->changed, &thread->mutex);
    pthread_mutex_unlock(&thread->mutex);
    free(polled);
    return NULL;
}

Status control_thread_start(const Membership *membership, const Contact *contacts, double timeout,
                            ControlThread **started) {
    ControlThread *thread = NEW(ControlThread, 1);
    *thread = (ControlThread){.membership = *membership,
                              .timeout = timeout,
                              .peer_count = membership->rank == 0 ? membership->size : 1,
                              .letters = NEW(Letter *, membership->size),
                              .activity.operation = "start-up",
                              .wake = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
    pthread_mutex_init(&thread->mutex, NULL);
    clock_condition_init(&thread->changed);
    thread->peers = NEW(Peer, thread->peer_count);
    for (int i = 0; i < thread->peer_count; i++)
        thread->peers[i] = (Peer){.wire.socket = contacts[i].socket,
                                  .host = contacts[i].host,
                                  .activity = thread->activity,
                                  .heard = clock_now(),
                                  .gone = contacts[i].socket < 0};
    if (thread->wake < 0 || pthread_create(&thread->handle, NULL, run, thread) != 0) {
        control_thread_stop(thread);
        return fail(ERROR_SYSTEM, "cannot start the control thread");
    }
    thread->running = true;
    *started = thread;
    return OK;
}

void control_thread_stop(ControlThread *thread) {
    pthread_mutex_lock(&thread->mutex);
    thread->closing = thread->stopping = true;
    pthread_cond_broadcast(&thread->changed);
    pthread_mutex_unlock(&thread->mutex);
    wake(thread);
    if (thread->running)
        pthread_join(thread->handle, NULL);
    control_thread_discard(thread, "");
    free(thread->letters);
    double deadline = clock_now() + 0.5;
    for (int i = 0; i < thread->peer_count; i++)
        wire_close(&thread->peers[i].wire, deadline);
    failure_raise(&thread->verdict);
    close(thread->wake);
    free(thread->peers);
    free(thread);
}
