#include "shard/parallel/gatherer.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/span.h"

/* Blocks gathered ahead of the one in use. */
enum { PREFETCH = 2 };
enum { EMBEDDING_SLOT, HEAD_SLOT, OUTER_SLOTS };

static bool is_sharded(const Gatherer *gatherer) {
    return gatherer->state->layout->shards > 1;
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
        int64_t size = i == EMBEDDING_SLOT ? layout->units[EMBEDDING_UNIT].size
                       : i == HEAD_SLOT    ? layout->units[head_unit(layout->table)].size
                                           : layout_largest_block(layout);
        gatherer->slots[i] = (GatherSlot){arena_take(arena, MEMORY_DEVICE, PURPOSE_GATHERED,
                                                     size * dtype_size(state->settings.dtype)),
                                          NO_UNIT, arena_event(arena, false)};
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
    const Layout *layout = state->layout;
    GatherSlot *slot =
        &gatherer->slots[unit == EMBEDDING_UNIT ? EMBEDDING_SLOT
                         : unit == head_unit(layout->table)
                             ? HEAD_SLOT
                             : OUTER_SLOTS + (unit - block_unit(0)) % gatherer->ring];
    if (slot->unit == unit || layout->units[unit].size == 0)
        return slot;
    /* The compute queued so far includes the last use of this buffer, and the optimizer. */
    Device *device = state->device;
    device->backend->record(device, STREAM_COMPUTE, gatherer->computed);
    device->backend->wait(device, STREAM_GATHER, gatherer->computed);
    collective_all_gather(layout->mesh->groups[layout->sharding.gather], state->settings.dtype,
                          layout->units[unit].shard_size, shard_of(state, unit), slot->data);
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
        gatherer->slots[i].unit = NO_UNIT;
}

/* Each pass finds a ring's worth of blocks left by the pass before, except the step's first. */
int64_t gatherer_planned_bytes(const Gatherer *gatherer, int64_t micro_batches) {
    const Layout *layout = gatherer->state->layout;
    int blocks = layout->table->units - 2;
    int64_t elements = layout->units[EMBEDDING_UNIT].shard_size +
                       layout->units[head_unit(layout->table)].shard_size;
    for (int layer = 0; layer < blocks; layer++) {
        int64_t forward = layer < gatherer->ring ? 1 : micro_batches;
        int64_t backward = layer < blocks - gatherer->ring ? micro_batches : 0;
        elements += (forward + backward) * layout->units[block_unit(layer)].shard_size;
    }
    return (layout->shards - 1) * elements * dtype_size(gatherer->state->settings.dtype);
}
