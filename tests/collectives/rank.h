/* One rank of a forked job, with a collective over all ranks and messages whose every byte is
 * known. Whatever does not hold ends the process with status 1. */
#pragma once

#include "shard/cluster/control.h"
#include "shard/collectives/collective.h"

typedef struct {
    int index, size;
    Control *control; /* not attached to the device, so a collective must notice failures itself */
    Device *device;
    Collective *collective;
    /* Messages lie end to end in `memory`. The other two are on the host, and laid out alike. */
    char *memory, *pinned, *expected;
    int64_t used;
} Rank;

/* Forks `size` ranks that meet on loopback and each run `body`. True if all of them succeeded. */
bool ranks_run(const char *backend, int size, void (*body)(Rank *rank));

/* Room for the next message, which `label` tells from others between the same two ranks. Filling an
 * outgoing one is queued on the collective's stream. */
void *rank_outgoing(Rank *rank, int to, int label, int64_t bytes);
void *rank_incoming(Rank *rank, int from, int label, int64_t bytes);
/* Room for an all-gather in place, [size, bytes], of which this rank's part is outgoing. */
void *rank_gathered(Rank *rank, int label, int64_t bytes);
/* Waits for the stream, checks that incoming messages have come and nothing else has changed, and
 * starts afresh. */
void rank_verify(Rank *rank);

/* Closes the control channel, after which a rank may die without the others being told. */
void rank_leave_job(Rank *rank);

#define CHECK(condition) ((condition) ? (void)0 : check_failed(#condition, __FILE__, __LINE__))
void check_failed(const char *condition, const char *file, int line) __attribute__((noreturn));
