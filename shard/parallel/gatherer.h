/* FSDP's all-gather: a parameter group's whole weights, for one unit at a time.
 *
 * Gathers run on STREAM_GATHER, ahead of compute, into a small ring of block-sized buffers; the
 * embedding and the head have their own. Weights that are still in their buffer are not gathered
 * again. Without sharding there are no buffers and no copies: the state is used where it lies.
 */
#pragma once

#include "shard/parallel/state.h"

/* Which units are gathered ahead of the one in use. */
typedef enum { TOWARD_EMBEDDING = -1, NO_PREFETCH = 0, TOWARD_HEAD = 1 } Prefetch;

enum { NO_UNIT = -1 };

typedef struct {
    void *data;
    int unit; /* whose weights are there or on their way; NO_UNIT for none */
    Event *arrived;
} GatherSlot;

typedef struct {
    bool reshard;      /* without it every block has a buffer, and is gathered once a step */
    int backward_ends; /* the lowest unit that a backward pass reaches */
} GatherSettings;

typedef struct {
    const State *state;
    int backward_ends;
    GatherSlot *slots; /* the embedding, the head, then the ring */
    int ring;
    Event *computed;
} Gatherer;

void gatherer_lay_out(Gatherer *gatherer, const State *state, GatherSettings settings,
                      Arena *arena);
void gatherer_free(Gatherer *gatherer);

/* The unit's weights, for work queued on STREAM_COMPUTE from now until the next call for a block.
 */
const void *gatherer_get(Gatherer *gatherer, int unit, Prefetch prefetch);

/* Forgets all gathered weights, once the optimizer has been queued. */
void gatherer_invalidate(Gatherer *gatherer);

/* What this rank sends in a step. */
int64_t gatherer_planned_bytes(const Gatherer *gatherer, int64_t micro_batches);
