#include "shard/parallel/gatherer.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/span.h"

/* Blocks gathered ahead of the one in use. */
enum { PREFETCH = 2, OUTER_SLOTS = 2 };

static bool is_sharded(const Gatherer *gatherer) {
    return gatherer->state->layout->mesh->size.shard > 1;
}

void gatherer_lay_out(Gatherer *gatherer, const State *state, bool reshard, Arena *arena) {
    const Layout *layout = state->layout;
    int blocks = layout->table->units - 2;
    *gatherer =
        (Gatherer){.state = state, .ring = reshard ? (int)min64(PREFETCH + 1, blocks) : blocks};
    if (!is_sharded(gatherer))
        return;
    gatherer->computed = arena_event(arena, false);
    gatherer->slots = NEW(GatherSlot, OUTER_SLOTS + gatherer->ring);
    for (int i = 0; i < OUTER_SLOTS + gatherer->ring; i++) {
        int64_t size = layout->units[i == 0 ? 0 : i == 1 ? blocks + 1 : 1].size;
        gatherer->slots[i] = (GatherSlot){arena_take(arena, MEMORY_DEVICE, PURPOSE_GATHERED,
                                                     size * dtype_size(state->settings.dtype)),
                                          -1, arena_event(arena, false)};
    }
}

void gatherer_free(Gatherer *gatherer) {
    free(gatherer->slots);
    gatherer->slots = NULL;
}

static void *shard_of(const State *state, int unit) {
    return dtype_at(state->settings.dtype, state->weights, state->layout->units[unit].offset);
}

static GatherSlot *start_gather(Gatherer *gatherer, int unit) {
    const State *state = gatherer->state;
    int head = state->layout->table->units - 1;
    GatherSlot *slot = &gatherer->slots[unit == 0      ? 0
                                        : unit == head ? 1
                                                       : OUTER_SLOTS + (unit - 1) % gatherer->ring];
    if (slot->unit == unit)
        return slot;
    /* The compute queued so far includes the last use of this buffer, and the optimizer. */
    Device *device = state->device;
    device->backend->record(device, STREAM_COMPUTE, gatherer->computed);
    device->backend->wait(device, STREAM_GATHER, gatherer->computed);
    collective_all_gather(state->layout->mesh->groups[GROUP_GATHER], state->settings.dtype,
                          state->layout->units[unit].shard_size, shard_of(state, unit), slot->data);
    device->backend->record(device, STREAM_GATHER, slot->arrived);
    slot->unit = unit;
    return slot;
}

const void *gatherer_get(Gatherer *gatherer, int unit, int direction) {
    const State *state = gatherer->state;
    if (!is_sharded(gatherer))
        return shard_of(state, unit);
    GatherSlot *slot = start_gather(gatherer, unit);
    for (int ahead = 1; ahead <= PREFETCH; ahead++) {
        int next = unit + ahead * direction;
        if (next >= 0 && next < state->layout->table->units)
            start_gather(gatherer, next);
    }
    span_begin(state->device, COST_COMMUNICATION, "wait for weights");
    state->device->backend->wait(state->device, STREAM_COMPUTE, slot->arrived);
    span_end(state->device);
    return slot->data;
}

void gatherer_invalidate(Gatherer *gatherer) {
    for (int i = 0; gatherer->slots && i < OUTER_SLOTS + gatherer->ring; i++)
        gatherer->slots[i].unit = -1;
}

/* Each pass finds a ring's worth of blocks left by the pass before, except the step's first. */
int64_t gatherer_planned_bytes(const Gatherer *gatherer, int64_t micro_batches) {
    const Layout *layout = gatherer->state->layout;
    int blocks = layout->table->units - 2;
    int64_t gathers = gatherer->ring + 2 * micro_batches * (blocks - gatherer->ring);
    int64_t elements = layout->units[0].shard_size + layout->units[blocks + 1].shard_size +
                       gathers * layout->units[1].shard_size;
    return (layout->mesh->size.shard - 1) * elements * dtype_size(gatherer->state->settings.dtype);
}
