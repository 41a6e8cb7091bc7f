#include "shard/parallel/gatherer.h"

#include <assert.h>
#include <stdlib.h>

#include "base/memory.h"
#include "kernels/span.h"

/* Blocks gathered ahead of the one in use. */
enum { PREFETCH = 2 };
enum { EMBEDDING_SLOT, HEAD_SLOT, OUTER_SLOTS };

static bool is_sharded(const Gatherer *gatherer) {
    return gatherer->state->layout->shards > 1;
}

void gatherer_lay_out(Gatherer *gatherer, const State *state, GatherSettings settings,
                      Arena *arena) {
    const Layout *layout = state->layout;
    int blocks = layout->table->units - 2;
    *gatherer = (Gatherer){.state = state,
                           .backward_ends = settings.backward_ends,
                           .ring = settings.reshard ? (int)min64(PREFETCH + 1, blocks) : blocks};
    if (!is_sharded(gatherer))
        return;
    gatherer->computed = arena_event(arena, false);
    gatherer->slots = NEW(GatherSlot, OUTER_SLOTS + gatherer->ring);
    for (int i = 0; i < OUTER_SLOTS + gatherer->ring; i++) {
        int64_t size = i == EMBEDDING_SLOT ? layout->units[EMBEDDING_UNIT].size
                       : i == HEAD_SLOT    ? layout->units[head_unit(layout->table)].size
                                           : layout_largest_block(layout);
        gatherer->slots[i] = (GatherSlot){
            arena_take(arena, MEMORY_DEVICE, PURPOSE_GATHERED, state_weight_bytes(state, size)),
            NO_UNIT, arena_event(arena, false)};
    }
}

void gatherer_free(Gatherer *gatherer) {
    free(gatherer->slots);
    gatherer->slots = NULL;
}

static void *shard_of(const State *state, int unit) {
    return (char *)state->weights + state_weight_bytes(state, state->layout->units[unit].offset);
}

static int slot_index(const Gatherer *gatherer, int unit) {
    assert(gatherer->ring > 0);
    return unit == EMBEDDING_UNIT ? EMBEDDING_SLOT
           : unit == head_unit(gatherer->state->layout->table)
               ? HEAD_SLOT
               : OUTER_SLOTS + (unit - block_unit(0)) % gatherer->ring;
}

static GatherSlot *start_gather(Gatherer *gatherer, int unit) {
    const State *state = gatherer->state;
    const Layout *layout = state->layout;
    GatherSlot *slot = &gatherer->slots[slot_index(gatherer, unit)];
    if (slot->unit == unit || layout->units[unit].size == 0)
        return slot;
    /* The compute queued so far includes the last use of this buffer, and the optimizer. */
    Device *device = state->device;
    device->backend->record(device, STREAM_COMPUTE, gatherer->computed);
    device->backend->wait(device, STREAM_GATHER, gatherer->computed);
    DType dtype = state_is_nf4(state) ? DTYPE_F32 : state->settings.dtype; /* blocks go as words */
    collective_all_gather(layout->mesh->groups[layout->sharding.gather], dtype,
                          state_weight_bytes(state, layout->units[unit].shard_size) /
                              dtype_size(dtype),
                          shard_of(state, unit), slot->data);
    device->backend->record(device, STREAM_GATHER, slot->arrived);
    slot->unit = unit;
    return slot;
}

const void *gatherer_get(Gatherer *gatherer, int unit, Prefetch prefetch) {
    const State *state = gatherer->state;
    if (!is_sharded(gatherer))
        return shard_of(state, unit);
    GatherSlot *slot = start_gather(gatherer, unit);
    for (int ahead = 1; ahead <= PREFETCH; ahead++) {
        int next = unit + ahead * prefetch;
        int lowest = prefetch == TOWARD_EMBEDDING ? gatherer->backward_ends : EMBEDDING_UNIT;
        if (next >= lowest && next < state->layout->table->units)
            start_gather(gatherer, next);
    }
    span_begin(state->device, COST_COMMUNICATION, "wait for weights");
    state->device->backend->wait(state->device, STREAM_COMPUTE, slot->arrived);
    span_end(state->device);
    return slot->data;
}

void gatherer_invalidate(Gatherer *gatherer) {
    for (int i = 0; gatherer->slots && i < OUTER_SLOTS + gatherer->ring; i++)
        gatherer->slots[i].unit = NO_UNIT;
}

/* The elements of the shards that a micro-batch gathers. `there` has each slot's unit. */
static int64_t rehearse(const Gatherer *gatherer, int *there) {
    const Layout *layout = gatherer->state->layout;
    int head = head_unit(layout->table);
    int64_t elements = 0;
    for (int turn = 0; turn <= 2 * head - gatherer->backward_ends; turn++) {
        int unit = turn <= head ? turn : 2 * head - turn,
            *slot = &there[slot_index(gatherer, unit)];
        if (*slot == unit || layout->units[unit].size == 0)
            continue;
        *slot = unit;
        elements += layout->units[unit].shard_size;
    }
    return elements;
}

/* Each micro-batch but the step's first finds what the one before has left. */
int64_t gatherer_planned_bytes(const Gatherer *gatherer, int64_t micro_batches) {
    int *there = NEW(int, OUTER_SLOTS + gatherer->ring);
    for (int i = 0; i < OUTER_SLOTS + gatherer->ring; i++)
        there[i] = NO_UNIT;
    int64_t elements = rehearse(gatherer, there);
    elements += (micro_batches - 1) * rehearse(gatherer, there);
    free(there);
    return (gatherer->state->layout->shards - 1) * state_weight_bytes(gatherer->state, elements);
}
