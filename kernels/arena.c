#include "kernels/arena.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"

struct ArenaBuffer {
    MemoryKind kind;
    void *pointer;
};

void *arena_take(Arena *arena, MemoryKind kind, Purpose purpose, int64_t bytes) {
    if (bytes == 0)
        return NULL;
    arena_allow(arena, kind, purpose, arena->backend->allocation_bytes(kind, bytes));
    arena->alignment_bytes += bytes >= HUGE_PAGE ? HUGE_PAGE : 0;
    if (!arena->device || device_failed(arena->device))
        return NULL;
    void *pointer = NULL;
    Status status = arena->backend->allocate(arena->device, kind, bytes, &pointer);
    if (status != OK) {
        device_fail(arena->device, error_context(status, "reserving %s for %s",
                                                 figure_bytes(bytes).text, purpose_name(purpose)));
        return NULL;
    }
    APPEND(arena->buffers, arena->buffer_count) = (struct ArenaBuffer){kind, pointer};
    return pointer;
}

void arena_allow(Arena *arena, MemoryKind kind, Purpose purpose, int64_t bytes) {
    arena->use.bytes[kind][purpose] += bytes;
}

Event *arena_event(Arena *arena, bool timed) {
    Event *event = NULL;
    if (arena->device)
        device_fail(arena->device, arena->backend->event_create(arena->device, timed, &event));
    if (event)
        APPEND(arena->events, arena->event_count) = event;
    return event;
}

void arena_free(Arena *arena) {
    for (int i = 0; i < arena->buffer_count; i++)
        arena->backend->release(arena->device, arena->buffers[i].kind, arena->buffers[i].pointer);
    for (int i = 0; i < arena->event_count; i++)
        arena->backend->event_destroy(arena->device, arena->events[i]);
    free(arena->buffers);
    free(arena->events);
    *arena = (Arena){0};
}

int64_t memory_use_total(const MemoryUse *use, MemoryKind kind) {
    int64_t total = 0;
    for (int purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        total += use->bytes[kind][purpose];
    return total;
}

const char *purpose_name(Purpose purpose) {
    static const char *const names[PURPOSE_COUNT] = {
        "weights", "gradients", "optimizer", "gathered",   "activations",
        "loss",    "workspace", "data",      "checkpoint", "libraries"};
    return names[purpose];
}
