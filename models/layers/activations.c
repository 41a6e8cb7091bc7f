#include "models/layers/activations.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/span.h"

const char *recompute_name(Recompute recompute) {
    static const char *const names[] = {"none", "selective", "full"};
    return names[recompute];
}

static bool is_kept(const ActivationSettings *settings, int saved) {
    bool cheap = saved == SAVED_INPUT_SCALE || saved == SAVED_INPUT_NORMED ||
                 saved == SAVED_MIDDLE_SCALE || saved == SAVED_MIDDLE_NORMED ||
                 saved == SAVED_GATED || saved == SAVED_CONVOLVED || saved == SAVED_EXPERT_GATED;
    if (saved == SAVED_PROJECTED || saved == SAVED_EXPANDED)
        return false;
    if (settings->recompute == RECOMPUTE_FULL)
        return saved == SAVED_INPUT || saved == SAVED_ROUTE_CHOICES ||
               saved == SAVED_ROUTE_PLACES || saved == SAVED_ROUTE_COUNTS;
    return settings->recompute == RECOMPUTE_NONE || !cheap;
}

void activations_lay_out(Activations *activations, const ActivationSettings *settings,
                         const Activations *shared, Arena *arena) {
    int layers = settings->layers;
    bool keeps = settings->training && layers > 0;
    int slots = !keeps ? 1 : settings->horizon ? (int)min64(settings->horizon + 1, layers) : layers;
    *activations = (Activations){.device = arena->device,
                                 .settings = *settings,
                                 .slot_count = slots,
                                 .offloaded = keeps ? layers - slots : 0,
                                 .slots = NEW(ActivationSlot, slots),
                                 .on_host = NEW(BlockBuffers, layers)};
    for (int saved = 0; saved < SAVED_COUNT; saved++) {
        int64_t bytes = settings->bytes[saved];
        const ActivationSlot *first = shared ? shared->slots : activations->slots;
        for (int slot = 0; slot < slots; slot++)
            activations->slots[slot].block.buffers[saved] =
                &activations->slots[slot] == first || is_kept(settings, saved)
                    ? activations_take(arena, bytes)
                    : first->block.buffers[saved];
        for (int layer = 0; layer < activations->offloaded && is_kept(settings, saved); layer++)
            activations->on_host[layer].buffers[saved] =
                arena_take(arena, MEMORY_HOST, PURPOSE_ACTIVATIONS, bytes);
    }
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

void activations_assign(Activations *activations, LayerRange layers) {
    activations->first = layers.first;
    activations->offloaded =
        activations->settings.training ? (int)max64(layers.count - activations->slot_count, 0) : 0;
}

/* In these two, layers count from the first that keeps anything. */
static ActivationSlot *slot_of(const Activations *activations, int layer) {
    return &activations->slots[layer % activations->slot_count];
}

/* Moves a layer's kept buffers once the compute queued so far is done with its slot. */
static void move(const Activations *activations, int layer, CopyDirection direction) {
    Device *device = activations->device;
    ActivationSlot *slot = slot_of(activations, layer);
    bool leaving = direction == COPY_TO_HOST;
    Stream stream = leaving ? STREAM_DOWNLOAD : STREAM_UPLOAD;
    device->backend->record(device, STREAM_COMPUTE, activations->computed);
    device->backend->wait(device, stream, activations->computed);
    span_begin_at(device, stream,
                  (WorkSpan){COST_UNSAID, "activations of block", activations->first + layer});
    for (int saved = 0; saved < SAVED_COUNT; saved++) {
        void *host = activations->on_host[layer].buffers[saved], *here = slot->block.buffers[saved];
        if (host)
            device->backend->copy(device, stream,
                                  &(Copy){direction, leaving ? host : here, leaving ? here : host,
                                          activations->settings.bytes[saved]});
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
    if (activations->offloaded && layer >= activations->slot_count)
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
    if (layer < activations->offloaded)
        activations->device->backend->wait(activations->device, STREAM_COMPUTE, slot->returned);
    return &slot->block;
}

void activations_end_backward(const Activations *activations, int layer) {
    layer -= activations->first;
    if (activations->offloaded && layer >= activations->slot_count)
        move(activations, layer - activations->slot_count, COPY_TO_DEVICE);
}
