#include "models/layers/activations.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/span.h"

const char *recompute_name(Recompute recompute) {
    static const char *const names[] = {"none", "selective", "full"};
    return names[recompute];
}

static bool is_replaced_in_fp8(const ActivationSettings *settings, int saved) {
    return settings->bytes[SAVED_FP8_SCALES] > 0 && !settings->read_in_bf16[saved] &&
           (saved == SAVED_INPUT_NORMED || saved == SAVED_MIDDLE_NORMED || saved == SAVED_GATED);
}

static bool is_kept(const ActivationSettings *settings, int saved) {
    bool cheap = saved == SAVED_INPUT_SCALE || saved == SAVED_INPUT_NORMED ||
                 saved == SAVED_MIDDLE_SCALE || saved == SAVED_MIDDLE_NORMED ||
                 saved == SAVED_GATED || saved == SAVED_CONVOLVED || saved == SAVED_EXPERT_GATED ||
                 saved == SAVED_FP8_INPUTS;
    if (!settings->training || settings->layers == 0 || saved == SAVED_PROJECTED ||
        saved == SAVED_EXPANDED || saved == SAVED_TOKEN_QKV || saved == SAVED_PACKED ||
        is_replaced_in_fp8(settings, saved))
        return false;
    if (settings->recompute == RECOMPUTE_FULL)
        return saved == SAVED_INPUT || saved == SAVED_ROUTE_CHOICES ||
               saved == SAVED_ROUTE_PLACES || saved == SAVED_ROUTE_COUNTS ||
               saved == SAVED_FP8_SCALES || saved == SAVED_BELOW || saved == SAVED_BELOW_SCALE;
    return settings->recompute == RECOMPUTE_NONE || !cheap;
}

int64_t activations_kept_bytes(const ActivationSettings *settings) {
    int64_t bytes = 0;
    for (int saved = 0; saved < SAVED_COUNT; saved++)
        bytes += is_kept(settings, saved) ? settings->bytes[saved] : 0;
    return bytes;
}

static bool shares_ring(const ActivationSettings *settings) {
    return settings->training && settings->horizon && settings->passes > 1 && settings->layers > 1;
}

static int ring_size(const ActivationSettings *settings) {
    if (!settings->training || settings->layers == 0)
        return 1;
    return settings->horizon
               ? (int)min64(settings->horizon + 1, settings->layers - shares_ring(settings))
               : settings->layers;
}

int activations_offloaded(const ActivationSettings *settings, int layers) {
    int stay = shares_ring(settings) ? 1 : ring_size(settings);
    return settings->training ? (int)max64(layers - stay, 0) : 0;
}

void activations_assign(Activations *activations, LayerRange layers) {
    activations->first = layers.first;
    activations->offloaded = activations_offloaded(&activations->settings, layers.count);
}

static void take_buffers(Activations *activations, int slots, const ActivationSlot *first,
                         Arena *arena) {
    const ActivationSettings *settings = &activations->settings;
    for (int saved = 0; saved < SAVED_COUNT; saved++) {
        int64_t bytes = settings->bytes[saved];
        bool kept = is_kept(settings, saved);
        Sharers sharers =
            saved == SAVED_INPUT_NORMED || saved == SAVED_MIDDLE_NORMED ? settings->sharers : 0;
        for (ActivationSlot *slot = activations->slots; slot < activations->slots + slots; slot++)
            slot->block.buffers[saved] =
                slot == first || kept
                    ? arena_take_shared(arena, sharers, PURPOSE_ACTIVATIONS, bytes)
                    : first->block.buffers[saved];
        for (int layer = 0; layer < activations->offloaded && kept; layer++)
            activations->on_host[layer].buffers[saved] =
                arena_take(arena, MEMORY_HOST, PURPOSE_ACTIVATIONS, bytes);
    }
}

void activations_lay_out(Activations *activations, const ActivationSettings *settings,
                         const Activations *shared, Arena *arena) {
    int ring = ring_size(settings), slots = !shares_ring(settings) ? ring : shared ? 1 : 1 + ring;
    *activations = (Activations){.device = arena->device,
                                 .settings = *settings,
                                 .ring_size = ring,
                                 .slots = NEW(ActivationSlot, slots),
                                 .on_host = NEW(BlockBuffers, settings->layers)};
    memcpy(activations->moved, settings->bytes, sizeof activations->moved);
    ActivationSlot *first = shared ? shared->slots : activations->slots;
    activations->ring = shares_ring(settings) ? first + 1 : activations->slots;
    activations_assign(activations, (LayerRange){.count = settings->layers});
    take_buffers(activations, slots, first, arena);
    if (!activations->offloaded)
        return;
    activations->computed = arena_event(arena, false);
    for (int slot = 0; slot < slots; slot++) {
        activations->slots[slot].left = arena_event(arena, false);
        activations->slots[slot].returned = arena_event(arena, false);
    }
}

void activations_free(Activations *activations) {
    free(activations->slots);
    free(activations->on_host);
    *activations = (Activations){0};
}

/* In these three, layers count from the first that keeps anything. */
static bool is_beside_ring(const Activations *activations, int layer) {
    return shares_ring(&activations->settings) && layer == activations->offloaded;
}

static ActivationSlot *slot_of(const Activations *activations, int layer) {
    return is_beside_ring(activations, layer) ? activations->slots
                                              : &activations->ring[layer % activations->ring_size];
}

/* Moves a layer's kept buffers once the compute queued so far is done with its slot. */
static void move(const Activations *activations, int layer, CopyDirection direction) {
    Device *device = activations->device;
    ActivationSlot *slot = slot_of(activations, layer);
    bool leaving = direction == COPY_TO_HOST;
    Stream stream = leaving ? STREAM_DOWNLOAD : STREAM_UPLOAD;
    device->backend->record(device, STREAM_COMPUTE, activations->computed);
    device->backend->wait(device, stream, activations->computed);
    if (!leaving && shares_ring(&activations->settings)) /* another pass may still be leaving it */
        device->backend->wait(device, stream, slot->left);
    span_begin_at(device, stream,
                  (WorkSpan){COST_UNSAID, "activations of block", activations->first + layer});
    for (int saved = 0; saved < SAVED_COUNT; saved++) {
        void *host = activations->on_host[layer].buffers[saved], *here = slot->block.buffers[saved];
        if (host && activations->moved[saved] > 0)
            device->backend->copy(device, stream,
                                  &(Copy){direction, leaving ? host : here, leaving ? here : host,
                                          activations->moved[saved]});
    }
    span_end_at(device, stream);
    device->backend->record(device, stream, leaving ? slot->left : slot->returned);
}

const BlockBuffers *activations_begin_forward(const Activations *activations, int layer,
                                              bool keeps) {
    layer -= activations->first;
    if (!keeps || layer < 0)
        return &activations->slots[0].block;
    ActivationSlot *slot = slot_of(activations, layer);
    if (shares_ring(&activations->settings)
            ? layer < activations->offloaded
            : activations->offloaded && layer >= activations->ring_size)
        activations->device->backend->wait(activations->device, STREAM_COMPUTE, slot->left);
    return &slot->block;
}

void activations_end_forward(const Activations *activations, int layer, bool keeps) {
    layer -= activations->first;
    if (layer >= 0 && layer < activations->offloaded && keeps)
        move(activations, layer, COPY_TO_HOST);
}

const BlockBuffers *activations_begin_backward(const Activations *activations, int layer) {
    layer -= activations->first;
    ActivationSlot *slot = slot_of(activations, layer);
    if (is_beside_ring(activations, layer))
        for (int below = layer - 1; below >= max64(layer - activations->ring_size, 0); below--)
            move(activations, below, COPY_TO_DEVICE);
    if (layer < activations->offloaded)
        activations->device->backend->wait(activations->device, STREAM_COMPUTE, slot->returned);
    return &slot->block;
}

void activations_end_backward(const Activations *activations, int layer) {
    layer -= activations->first;
    if (activations->offloaded && layer >= activations->ring_size &&
        !is_beside_ring(activations, layer))
        move(activations, layer - activations->ring_size, COPY_TO_DEVICE);
}
