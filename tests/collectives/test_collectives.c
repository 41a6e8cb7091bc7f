/* Sends, receives and all-to-all keep the promises of collective.h, on two and three ranks.
 *
 * usage: test_collectives cpu|cuda
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels/span.h"
#include "shard/cluster/agreement.h"
#include "tests/collectives/rank.h"

/* LARGE is more than a socket holds. Odd sizes leave the messages behind them unaligned. */
enum { SMALL = 5, LARGE = 300001, MOST_RANKS = 3 };

static int next_of(const Rank *rank) {
    return (rank->index + 1) % rank->size;
}

static int previous_of(const Rank *rank) {
    return (rank->index + rank->size - 1) % rank->size;
}

static Transfer send_to(Rank *rank, int peer, int label, int64_t bytes) {
    return transfer_send(peer, rank_outgoing(rank, peer, label, bytes), bytes);
}

static Transfer receive_from(Rank *rank, int peer, int label, int64_t bytes) {
    return transfer_receive(peer, rank_incoming(rank, peer, label, bytes), bytes);
}

static void alone(Rank *rank, Transfer transfer) {
    collective_transfer(rank->collective, &transfer, 1);
}

static void together(Rank *rank, Transfer first, Transfer second) {
    collective_transfer(rank->collective, (Transfer[]){first, second}, 2);
}

static void single_transfers_arrive_in_order(Rank *rank) {
    static const int64_t SIZES[] = {SMALL, LARGE, 0, SMALL, SMALL};
    for (int i = 0; i < (int)COUNT_OF(SIZES); i++) {
        if (rank->index > 0)
            alone(rank, receive_from(rank, previous_of(rank), i, SIZES[i]));
        if (next_of(rank) > 0)
            alone(rank, send_to(rank, next_of(rank), i, SIZES[i]));
    }
}

static void a_ring_turns_both_ways_at_once(Rank *rank) {
    Transfer transfers[4];
    transfers[0] = send_to(rank, next_of(rank), 0, LARGE);
    transfers[1] = send_to(rank, previous_of(rank), 1, LARGE + 1);
    transfers[2] = receive_from(rank, previous_of(rank), 0, LARGE);
    transfers[3] = receive_from(rank, next_of(rank), 1, LARGE + 1);
    collective_transfer(rank->collective, transfers, COUNT_OF(transfers));
}

static void a_long_list_keeps_its_order(Rank *rank) {
    enum { MESSAGES = 9 };
    Transfer transfers[2 * MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        transfers[i] = send_to(rank, next_of(rank), i, i % 4 * 1000);
        transfers[MESSAGES + i] = receive_from(rank, previous_of(rank), i, i % 4 * 1000);
    }
    collective_transfer(rank->collective, transfers, COUNT_OF(transfers));
}

/* Any third rank takes no part. */
static void only_one_side_needs_to_group(Rank *rank) {
    if (rank->index == 0)
        together(rank, send_to(rank, 1, 0, LARGE), receive_from(rank, 1, 0, LARGE));
    if (rank->index == 1) {
        alone(rank, send_to(rank, 0, 0, LARGE));
        alone(rank, receive_from(rank, 0, 0, LARGE));
    }
}

/* 1F1B, with each rank a stage. Its messages are labelled by their micro-batch. */
static void a_pipeline_does_not_deadlock(Rank *rank) {
    enum { BATCHES = 4, BYTES = 70001 };
    int before = previous_of(rank), after = next_of(rank), warm_up = rank->size - 1 - rank->index;
    int64_t in = rank->index > 0 ? BYTES : 0, out = warm_up > 0 ? BYTES : 0;
    for (int i = 0; i < warm_up; i++) {
        alone(rank, receive_from(rank, before, i, in));
        alone(rank, send_to(rank, after, i, out));
    }
    alone(rank, receive_from(rank, before, warm_up, in));
    for (int backward = 0, forward = warm_up; backward < BATCHES; backward++, forward++) {
        together(rank, send_to(rank, after, forward, forward < BATCHES ? out : 0),
                 receive_from(rank, after, backward, out));
        together(rank, send_to(rank, before, backward, in),
                 receive_from(rank, before, forward + 1, forward + 1 < BATCHES ? in : 0));
    }
}

typedef int64_t RowCounts[MOST_RANKS][MOST_RANKS]; /* rows, [from, to] */

/* With no routing, every run is one row. */
static void all_to_all(Rank *rank, int label, int64_t row_bytes, const RowCounts *routing) {
    int64_t sent_rows[MOST_RANKS], received_rows[MOST_RANKS], leaving = 0;
    const char *sent = rank->memory + rank->used;
    for (int peer = 0; peer < rank->size; peer++) {
        sent_rows[peer] = routing ? (*routing)[rank->index][peer] : 1;
        leaving += peer == rank->index ? 0 : sent_rows[peer] * row_bytes;
        rank_outgoing(rank, peer, label, sent_rows[peer] * row_bytes);
    }
    char *received = rank->memory + rank->used;
    for (int peer = 0; peer < rank->size; peer++) {
        received_rows[peer] = routing ? (*routing)[peer][rank->index] : 1;
        rank_incoming(rank, peer, label, received_rows[peer] * row_bytes);
    }
    int64_t before = rank->collective->bytes_sent;
    collective_all_to_all(rank->collective, row_bytes, sent, routing ? sent_rows : NULL, received,
                          routing ? received_rows : NULL);
    CHECK(rank->collective->bytes_sent - before == leaving);
}

static void all_to_all_takes_equal_parts(Rank *rank) {
    all_to_all(rank, 0, LARGE, NULL);
}

static void all_to_all_takes_uneven_and_empty_parts(Rank *rank) {
    static const RowCounts ROUTINGS[] = {
        {{3, 300, 7}, {1, 0, 0}, {20, 2, 5}}, /* uneven */
        {{0, 9, 0}, {0, 8, 0}, {0, 7, 0}},    /* one rank gets all */
        {{0, 0, 0}, {0, 1, 2}, {0, 3, 4}},    /* one rank has no part */
        {{0}},                                /* nothing moves */
        {{1, 2, 3}, {4, 5, 6}, {7, 8, 9}},
    };
    for (int i = 0; i < (int)COUNT_OF(ROUTINGS); i++)
        all_to_all(rank, i, 1001, &ROUTINGS[i]);
}

static void transfers_mix_with_collectives(Rank *rank) {
    enum { COUNT = 1000, BYTES = COUNT * sizeof(float) };
    for (int round = 0; round < 3; round++) {
        char *whole = rank_gathered(rank, round, BYTES);
        collective_all_gather(rank->collective, DTYPE_F32, COUNT, whole + rank->index * BYTES,
                              whole);
        if (rank->index < 2)
            together(rank, send_to(rank, 1 - rank->index, round, BYTES),
                     receive_from(rank, 1 - rank->index, round, BYTES));
    }
}

typedef struct {
    SpanListener listener;
    char text[128];
} SpanLog;

static void log_text(SpanListener *listener, const char *first, const char *second) {
    char *text = ((SpanLog *)listener)->text;
    size_t used = strlen(text);
    snprintf(text + used, sizeof((SpanLog *)listener)->text - used, "%s%s", first, second);
}

static void log_begin(SpanListener *listener, Stream stream, const WorkSpan *span) {
    (void)stream;
    CHECK(span->cost == COST_COMMUNICATION);
    log_text(listener, "(", span->name);
}

static void log_end(SpanListener *listener, Stream stream) {
    (void)stream;
    log_text(listener, ")", "");
}

static void every_call_is_counted_and_has_a_span(Rank *rank) {
    SpanLog log = {.listener = {log_begin, log_end}};
    int64_t before = rank->collective->bytes_sent;
    rank->device->spans = &log.listener;
    alone(rank, send_to(rank, next_of(rank), 0, 0));
    alone(rank, receive_from(rank, previous_of(rank), 0, 0));
    together(rank, send_to(rank, next_of(rank), 1, SMALL + rank->index),
             receive_from(rank, previous_of(rank), 1, SMALL + previous_of(rank)));
    CHECK(rank->collective->bytes_sent - before == SMALL + rank->index);
    all_to_all(rank, 2, SMALL, NULL);
    rank->device->spans = NULL;
    CHECK(strcmp(log.text, "(send)(receive)(send-receive)(all-to-all)") == 0);
}

typedef struct {
    const char *name;
    void (*body)(Rank *rank);
} Case;

#define CASE(body)                                                                                 \
    { #body, body }

/* As a pipeline's do, they wait on rank 0 among letters of other tags. */
static void ballots_cast_ahead_are_counted_in_order(Rank *rank) {
    enum { VOTES = 5 };
    for (int64_t vote = 0; vote < VOTES; vote++) {
        agree_cast(rank->control, "dropped", &(int64_t){INT64_MAX}, 1);
        agree_cast(rank->control, "kept", &(int64_t){vote * rank->index}, 1);
    }
    CHECK(control_barrier(rank->control, "cast") == OK);
    for (int64_t vote = 0; vote < VOTES && rank->index == 0; vote++) {
        int64_t most = 0;
        if (vote == VOTES / 2)
            control_discard(rank->control, "drop");
        CHECK(agree_count(rank->control, "kept", &most, 1) == OK);
        CHECK(most == vote * (rank->size - 1));
    }
}

/* These share a job, since real NCCL takes seconds to start. On the CPU the compute stream is the
 * calling thread and the others are queues, so each runs on both kinds. */
static void every_byte_arrives(Rank *rank) {
    static const Case CASES[] = {
        CASE(single_transfers_arrive_in_order),     CASE(only_one_side_needs_to_group),
        CASE(a_pipeline_does_not_deadlock),         CASE(a_ring_turns_both_ways_at_once),
        CASE(a_long_list_keeps_its_order),          CASE(all_to_all_takes_uneven_and_empty_parts),
        CASE(all_to_all_takes_equal_parts),         CASE(transfers_mix_with_collectives),
        CASE(every_call_is_counted_and_has_a_span),
    };
    static const Stream STREAMS[] = {STREAM_EXCHANGE, STREAM_COMPUTE};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        if (rank->index == 0)
            printf("             %s\n", CASES[i].name);
        for (size_t j = 0; j < COUNT_OF(STREAMS); j++) {
            rank->collective->stream = STREAMS[j];
            CASES[i].body(rank);
            rank_verify(rank);
        }
    }
}

/* Work that is queued after the failure does nothing, and the failure stays. */
static Status wait_for_all_to_all(Rank *rank) {
    all_to_all(rank, 0, LARGE, NULL);
    Status status = device_wait_stream(rank->device, rank->collective->stream);
    all_to_all(rank, 1, SMALL, NULL);
    CHECK(device_wait_stream(rank->device, rank->collective->stream) == status);
    return status;
}

/* Real NCCL sees no death through shared memory or NVLink; there the deadline ends the wait. */
static bool notices_death(const Rank *rank) {
#ifdef SIMULATED
    (void)rank;
    return true;
#else
    return strcmp(rank->device->backend->name, "cpu") == 0;
#endif
}

static void a_peer_that_dies_before_any_transfer_is_an_error(Rank *rank) {
    rank_leave_job(rank);
    if (rank->index == 1)
        _exit(0);
    if (!notices_death(rank))
        rank->device->settings.timeout = 2;
    Status status = wait_for_all_to_all(rank);
    CHECK(notices_death(rank) ? status == ERROR_PEER : status != OK);
}

static void a_peer_that_dies_between_transfers_is_an_error(Rank *rank) {
    all_to_all(rank, 0, SMALL, NULL);
    rank_verify(rank);
    a_peer_that_dies_before_any_transfer_is_an_error(rank);
}

/* The peer lives on until rank 0 has given up and closed its collective. With NCCL it is the host
 * that waits here, and the stream in the next case. */
static void a_peer_that_stalls_before_any_transfer_is_a_timeout(Rank *rank) {
    if (rank->index == 0) {
        rank->device->settings.timeout = 0.1;
        alone(rank, receive_from(rank, 1, 0, SMALL));
        CHECK(device_wait_stream(rank->device, rank->collective->stream) == ERROR_TIMEOUT);
        collective_destroy(rank->collective);
        rank->collective = NULL;
    } else {
        device_fail(rank->device, fail(ERROR_PEER, "rank 0 is going to abort"));
    }
}

static void a_peer_that_stalls_between_transfers_is_a_timeout(Rank *rank) {
    all_to_all(rank, 0, SMALL, NULL);
    rank_verify(rank);
    CHECK(control_barrier(rank->control, "verified") == OK);
    a_peer_that_stalls_before_any_transfer_is_a_timeout(rank);
}

int main(int argc, char **argv) {
    static const Case JOBS[] = {
        CASE(every_byte_arrives),
        CASE(ballots_cast_ahead_are_counted_in_order),
        CASE(a_peer_that_dies_before_any_transfer_is_an_error),
        CASE(a_peer_that_dies_between_transfers_is_an_error),
        CASE(a_peer_that_stalls_before_any_transfer_is_a_timeout),
        CASE(a_peer_that_stalls_between_transfers_is_a_timeout),
    };
    if (argc != 2) {
        fprintf(stderr, "usage: %s cpu|cuda\n", argv[0]);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    int failures = 0;
    for (int size = 2; size <= MOST_RANKS; size++)
        for (size_t i = 0; i < COUNT_OF(JOBS); i++) {
            bool passed = ranks_run(argv[1], size, JOBS[i].body);
            printf("[ %8s ] %s on %d ranks\n", passed ? "OK" : "FAILED", JOBS[i].name, size);
            failures += !passed;
        }
    return failures > 0;
}
