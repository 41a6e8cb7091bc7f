/* A step as data: what one rank computes, sends and receives, in order. The executor runs it.
 *
 * All ranks' lists follow one total order, compute_order_of_all(), in which a message is sent and
 * received just after it is made. So they cannot deadlock even if every send and receive blocks
 * until its peer arrives, and a receive is mostly posted a whole pass before it is needed.
 *
 * A list is made once, for the largest step. A smaller step, or one that is stopped, skips the
 * micro-batches from some count on. If all ranks skip the same ones, every promise here still
 * holds.
 */
#pragma once

#include "engine/train/pipeline/compute_order.h"

typedef enum { ACTION_FORWARD, ACTION_BACKWARD, ACTION_SEND, ACTION_RECEIVE } ActionKind;

enum { NO_SLOT = -1 };

/* A message that goes forward is sent to the next rank and received from the one before, around the
 * ring. Its chunk is that of the FORWARD or BACKWARD on this rank that makes it or takes it. */
typedef struct {
    ActionKind kind;
    Direction direction;
    int32_t micro_batch, chunk;
    /* Of FORWARD and BACKWARD. It is held from the one to the other, and chunks share the slots. */
    int32_t pass;
    /* Message buffers, or NO_SLOT. A RECEIVE writes one, which a later FORWARD or BACKWARD reads.
     * Those write one, which the SEND that follows them reads. */
    int32_t reads, writes;
    /* It is this rank's first action of its micro-batch. Micro-batches begin in their order, and
     * each chunk takes them forward, and backward, in their order too. */
    bool begins;
    /* In the total order, where a SEND and its RECEIVE have the same. A rank waits only for what is
     * earlier, so when all stand still, the one at the lowest place is the cause. */
    int64_t place;
} Action;

/* What one rank holds at most. */
typedef struct {
    int passes;
    /* Micro-batches from the oldest that is unfinished to the newest that has gone forward. So the
     * number of a micro-batch modulo this is a slot for its fields. */
    int window;
    /* Buffers are numbered through these four sets, each of which is used in rotation. */
    int inputs[DIRECTIONS], outputs[DIRECTIONS];
} ActionNeeds;

/* It takes one rank's order and no list, so it is cheap. A forward-only order needs no more for any
 * count of micro-batches than for as many as there are ranks. */
ActionNeeds actions_needs(const Pipeline *pipeline, int rank);
int actions_buffers(const ActionNeeds *needs);

typedef struct {
    Pipeline pipeline;
    Action *items;
    int64_t count;
    /* Actions of micro-batches from this one on are skipped. The executor may lower it. */
    int64_t micro_batches;
} Actions;

/* The caller frees the items. */
Actions actions_list(const Pipeline *pipeline, int rank);

/* The most places that so many micro-batches take, for a list that follows another. */
int64_t actions_places(const Pipeline *pipeline, int64_t micro_batches);

static inline bool actions_skip(const Actions *actions, int64_t index) {
    return actions->items[index].micro_batch >= actions->micro_batches;
}

/* The FORWARD or BACKWARD that is run next after `index`, or last before it. NULL if none is. */
const Action *actions_next_compute(const Actions *actions, int64_t index);
const Action *actions_last_compute(const Actions *actions, int64_t index);
/* Whether both are of one micro-batch and chunk, so that what the first left in the buffers that
 * passes share is still there for the second. Either may be NULL. */
bool actions_continue(const Action *first, const Action *second);
