#include "shard/parallel/gatherer.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/span.h"

enum { NO_SLOT = -1 };

int unit_walk_take(UnitWalk *walk) {
    if (walk->count == 0)
        return NO_UNIT;
    walk->count--;
    walk->unit += walk->step;
    return walk->unit - walk->step;
}

GatherWindow unit_walk_window(UnitWalk walk, UnitWalk next) {
    GatherWindow window;
    for (int i = 0; i < GATHER_WINDOW; i++)
        window.units[i] = unit_walk_take(walk.count > 0 ? &walk : &next);
    return window;
}

static bool is_sharded(const Gatherer *gatherer) {
    return gatherer->state->layout->shards > 1;
}

static int slot_count(const Gatherer *gatherer) {
    return OUTER_BUFFERS + gatherer->ring;
}

static void empty_slots(const Gatherer *gatherer, int *there) {
    for (int slot = 0; slot < slot_count(gatherer); slot++)
        there[slot] = NO_UNIT;
}

void gatherer_lay_out(Gatherer *gatherer, const State *state, GatherSettings settings,
                      Arena *arena) {
    const Layout *layout = state->layout;
    *gatherer = (Gatherer){.state = state,
                           .ring = settings.reshard ? (int)min64(GATHER_WINDOW, layout->blocks)
                                                    : layout->blocks};
    if (!is_sharded(gatherer))
        return;
    gatherer->computed = arena_event(arena, false);
    gatherer->slots = NEW(GatherSlot, slot_count(gatherer));
    gatherer->there = NEW(int, slot_count(gatherer));
    empty_slots(gatherer, gatherer->there);
    for (int slot = 0; slot < slot_count(gatherer); slot++) {
        int64_t bytes =
            state_gathered_bytes(state, layout_buffer_size(layout, gatherer->ring, slot));
        gatherer->slots[slot] = (GatherSlot){
            arena_take_shared(arena, layout_gatherers(layout), PURPOSE_GATHERED, bytes),
            arena_event(arena, false)};
    }
}

void gatherer_free(Gatherer *gatherer) {
    free(gatherer->slots);
    free(gatherer->there);
    *gatherer = (Gatherer){0};
}

static void *shard_of(const State *state, int unit) {
    void *all = state->settings.fp8 ? state->codes : state_used_weights(state);
    return (char *)all + state_gathered_bytes(state, state->layout->units[unit].offset);
}

static bool is_wanted(const GatherWindow *window, int unit) {
    for (int i = 0; i < GATHER_WINDOW; i++)
        if (window->units[i] == unit)
            return unit != NO_UNIT;
    return false;
}

/* A block goes to its home unless a wanted one is there, as may happen where the window runs from
 * one stage into another. The ring is as long as the window, so some slot of it is free. */
static int slot_for(const Gatherer *gatherer, const int *there, const GatherWindow *window,
                    int unit) {
    int slot = layout_home(gatherer->state->layout, gatherer->ring, unit);
    if (there[slot] == unit)
        return slot;
    for (int other = OUTER_BUFFERS; other < slot_count(gatherer); other++)
        if (there[other] == unit)
            return other;
    for (int other = OUTER_BUFFERS; is_wanted(window, there[slot]); other++)
        slot = other;
    return slot;
}

/* Gives the slot that the unit must now be gathered into, or NO_SLOT if it need not be. */
static int claim_slot(const Gatherer *gatherer, int *there, const GatherWindow *window, int unit) {
    if (unit == NO_UNIT || gatherer->state->layout->units[unit].size == 0)
        return NO_SLOT;
    int slot = slot_for(gatherer, there, window, unit);
    if (there[slot] == unit)
        return NO_SLOT;
    there[slot] = unit;
    return slot;
}

static void start_gather(const Gatherer *gatherer, int unit, const GatherSlot *slot) {
    const State *state = gatherer->state;
    const Layout *layout = state->layout;
    /* The compute queued so far includes the last use of this buffer, and the optimizer. */
    Device *device = state->device;
    device->backend->record(device, STREAM_COMPUTE, gatherer->computed);
    device->backend->wait(device, STREAM_GATHER, gatherer->computed);
    bool as_words = state_is_nf4(state) || state->settings.fp8;
    DType dtype = as_words ? DTYPE_F32 : state->settings.dtype;
    collective_all_gather(layout->mesh->groups[layout->sharding.gather], dtype,
                          state_gathered_bytes(state, layout->units[unit].shard_size) /
                              dtype_size(dtype),
                          shard_of(state, unit), slot->data);
    device->backend->record(device, STREAM_GATHER, slot->arrived);
}

const void *gatherer_get(Gatherer *gatherer, const GatherWindow *window) {
    const State *state = gatherer->state;
    int unit = window->units[0];
    if (!is_sharded(gatherer))
        return shard_of(state, unit);
    for (int i = 0; i < GATHER_WINDOW; i++) {
        int slot = claim_slot(gatherer, gatherer->there, window, window->units[i]);
        if (slot != NO_SLOT)
            start_gather(gatherer, window->units[i], &gatherer->slots[slot]);
    }
    if (state->layout->units[unit].size == 0)
        return NULL;
    const GatherSlot *slot = &gatherer->slots[slot_for(gatherer, gatherer->there, window, unit)];
    span_begin(state->device, COST_COMMUNICATION, "wait for weights");
    state->device->backend->wait(state->device, STREAM_COMPUTE, slot->arrived);
    span_end(state->device);
    return slot->data;
}

void gatherer_invalidate(Gatherer *gatherer) {
    if (is_sharded(gatherer))
        empty_slots(gatherer, gatherer->there);
}

/* The elements of the shards that are gathered. */
static int64_t rehearse(const Gatherer *gatherer, const GatherWindow *windows, int64_t count) {
    int *there = NEW(int, slot_count(gatherer));
    int64_t elements = 0;
    empty_slots(gatherer, there);
    for (const GatherWindow *window = windows; window < windows + count; window++)
        for (int i = 0; i < GATHER_WINDOW; i++)
            if (claim_slot(gatherer, there, window, window->units[i]) != NO_SLOT)
                elements += gatherer->state->layout->units[window->units[i]].shard_size;
    free(there);
    return elements;
}

int64_t gatherer_planned_bytes(const Gatherer *gatherer, const GatherWindow *windows,
                               int64_t count) {
    const Layout *layout = gatherer->state->layout;
    bool evicts = is_sharded(gatherer) && gatherer->ring < layout->blocks;
    int64_t elements = evicts ? rehearse(gatherer, windows, count) : layout->size;
    return (layout->shards - 1) * state_gathered_bytes(gatherer->state, elements);
}
