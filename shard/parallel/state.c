#include "shard/parallel/state.h"

#include <stdlib.h>

#include "base/memory.h"

enum { SLOT_BYTES = STATE_CHUNK * 6 };

void state_lay_out(State *state, const Layout *layout, const StateSettings *settings,
                   Arena *arena) {
    *state = (State){.layout = layout,
                     .device = arena->device,
                     .settings = *settings,
                     .has_master = settings->training && settings->state_dtype != settings->dtype};
    int64_t size = layout->size;
    state->weights =
        arena_take(arena, MEMORY_DEVICE, PURPOSE_WEIGHTS, size * dtype_size(settings->dtype));
    state->arrays[STATE_MASTER] = (StateArray){state->weights, settings->dtype, MEMORY_DEVICE};
    state->staging =
        arena_take(arena, MEMORY_HOST, PURPOSE_CHECKPOINT, settings->threads * (int64_t)SLOT_BYTES);
    if (!settings->training)
        return;
    state->gradients = arena_take(arena, MEMORY_DEVICE, PURPOSE_GRADIENTS,
                                  size * dtype_size(settings->gradient_dtype));
    MemoryKind memory = settings->offload_optimizer ? MEMORY_HOST : MEMORY_DEVICE;
    DType dtype = settings->state_dtype;
    for (int kind = state->has_master ? STATE_MASTER : STATE_FIRST; kind < STATE_KIND_COUNT; kind++)
        state->arrays[kind] = (StateArray){
            arena_take(arena, memory, PURPOSE_OPTIMIZER, size * dtype_size(dtype)), dtype, memory};
}

Status state_clear(State *state) {
    Device *device = state->device;
    int64_t size = state->layout->size;
    device->backend->zero(device, STREAM_COMPUTE, state->weights,
                          size * dtype_size(state->settings.dtype));
    for (int kind = state->has_master ? STATE_MASTER : STATE_FIRST; kind < STATE_KIND_COUNT;
         kind++) {
        const StateArray *array = &state->arrays[kind];
        if (array->data && array->memory == MEMORY_HOST)
            memset(array->data, 0, (size_t)(size * dtype_size(array->dtype)));
        else if (array->data)
            device->backend->zero(device, STREAM_COMPUTE, array->data,
                                  size * dtype_size(array->dtype));
    }
    return device_check(device);
}

typedef struct {
    Piece piece;
    StateKind kind;
    Failure failure;
} Chunk;

static void *slot_of(const State *state, int slot, DType dtype) {
    return state->staging + slot * (int64_t)SLOT_BYTES + (dtype == DTYPE_F32 ? 0 : 4 * STATE_CHUNK);
}

static void write_array(const State *state, StateArray array, const Piece *piece, int slot) {
    Copy copy = {COPY_TO_DEVICE, dtype_at(array.dtype, array.data, piece->offset),
                 slot_of(state, slot, array.dtype), piece->region.count * dtype_size(array.dtype)};
    if (array.memory == MEMORY_HOST)
        memcpy(copy.to, copy.from, (size_t)copy.bytes);
    else
        state->device->backend->copy(state->device, STREAM_COMPUTE, &copy);
}

static Status fill_chunks(State *state, Chunk *chunks, int count, StateSource source,
                          void *context) {
#pragma omp parallel for num_threads(state->settings.threads)
    for (int slot = 0; slot < count; slot++) {
        Chunk *chunk = &chunks[slot];
        float *values = slot_of(state, slot, DTYPE_F32);
        failure_keep(&chunk->failure, source(context, slot, chunk->piece.tensor, chunk->kind,
                                             &chunk->piece.region, values));
        DType narrowest =
            chunk->kind == STATE_MASTER ? state->settings.dtype : state->arrays[chunk->kind].dtype;
        if (chunk->failure.status == OK && narrowest == DTYPE_BF16)
            dtype_from_floats(DTYPE_BF16, slot_of(state, slot, DTYPE_BF16), values,
                              chunk->piece.region.count);
    }
    for (int slot = 0; slot < count; slot++)
        TRY(failure_raise(&chunks[slot].failure));
    for (int slot = 0; slot < count; slot++) {
        write_array(state, state->arrays[chunks[slot].kind], &chunks[slot].piece, slot);
        if (chunks[slot].kind == STATE_MASTER && state->has_master)
            write_array(state, (StateArray){state->weights, state->settings.dtype, MEMORY_DEVICE},
                        &chunks[slot].piece, slot);
    }
    return device_wait_stream(state->device, STREAM_COMPUTE);
}

/* The kinds of one chunk follow each other, which keeps the threads' shares equal. */
Status state_fill(State *state, int kinds, StateSource source, void *context) {
    const Layout *layout = state->layout;
    Chunk *chunks = NEW(Chunk, state->settings.threads);
    int count = 0;
    Status status = OK;
    for (const Piece *piece = layout->pieces; piece < layout->pieces + layout->piece_count; piece++)
        for (int64_t skip = 0; skip < piece->region.count; skip += STATE_CHUNK)
            for (int kind = 0; kind < kinds; kind++) {
                chunks[count].piece =
                    piece_slice(piece, skip, min64(STATE_CHUNK, piece->region.count - skip));
                chunks[count++].kind = (StateKind)kind;
                if (count < state->settings.threads)
                    continue;
                TRY_OR_DONE(fill_chunks(state, chunks, count, source, context));
                count = 0;
            }
    status = fill_chunks(state, chunks, count, source, context);
done:
    free(chunks);
    return status;
}

void state_read(const State *state, StateKind kind, int64_t offset, int64_t count, void *to) {
    const StateArray *array = &state->arrays[kind];
    Copy copy = {COPY_TO_HOST, to, dtype_at(array->dtype, array->data, offset),
                 count * dtype_size(array->dtype)};
    if (array->memory == MEMORY_HOST)
        memcpy(copy.to, copy.from, (size_t)copy.bytes);
    else
        state->device->backend->copy(state->device, STREAM_COMPUTE, &copy);
}
