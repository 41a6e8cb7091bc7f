#include "shard/parallel/state.h"

#include <stdlib.h>

#include "base/memory.h"

enum { STAGING_BYTES = STATE_CHUNK * 6 };

/* The slots from here on have buffers of their own. */
static StateSlot *first_own_slot(State *state) {
    return &state->slots[state->has_master ? STATE_MASTER : STATE_MASTER + 1];
}

char *state_take_staging(int threads, Arena *arena) {
    return arena_take(arena, MEMORY_HOST, PURPOSE_CHECKPOINT, threads * (int64_t)STAGING_BYTES);
}

static void lay_out_training(State *state, Arena *arena) {
    const Layout *layout = state->layout;
    const StateSettings *settings = &state->settings;
    int64_t size = layout->size;
    state->gradients =
        arena_take_shared(arena,
                          mesh_group_sharers(layout->mesh, layout->sharding.reduce) |
                              mesh_group_sharers(layout->mesh, layout->sharding.replicate),
                          PURPOSE_GRADIENTS, size * dtype_size(settings->gradient_dtype));
    for (int i = 0; i < MAX_OPTIMIZER_SLOTS && settings->optimizer_slots[i]; i++)
        state->slots[state->slot_count++].name = settings->optimizer_slots[i];
    for (StateSlot *slot = first_own_slot(state); slot < state->slots + state->slot_count; slot++) {
        slot->dtype = settings->state_dtype;
        slot->memory = settings->offload_optimizer ? MEMORY_HOST : MEMORY_DEVICE;
        slot->data =
            arena_take(arena, slot->memory, PURPOSE_OPTIMIZER, size * dtype_size(slot->dtype));
    }
}

void state_lay_out(State *state, const Layout *layout, const StateSettings *settings,
                   Arena *arena) {
    *state = (State){.layout = layout,
                     .device = arena->device,
                     .settings = *settings,
                     .slot_count = 1,
                     .has_master = settings->trainable && settings->state_dtype != settings->dtype};
    int64_t size = layout->size;
    state->weights = arena_take_shared(arena, layout_gatherers(layout), PURPOSE_WEIGHTS,
                                       state_weight_bytes(state, size));
    if (settings->compressed)
        state->compressed = arena_take_shared(arena, layout_gatherers(layout), PURPOSE_WEIGHTS,
                                              state_weight_bytes(state, size));
    state->codes = arena_take_shared(arena, layout_gatherers(layout), PURPOSE_WEIGHTS,
                                     settings->fp8 ? size : 0);
    state->slots[STATE_MASTER] =
        (StateSlot){MASTER_SLOT, state->weights, settings->dtype, MEMORY_DEVICE};
    if (settings->trainable)
        lay_out_training(state, arena);
    if (settings->masked)
        state->slots[state->slot_count] = (StateSlot){
            MASK_SLOT,
            arena_take(arena, MEMORY_DEVICE, PURPOSE_WEIGHTS, size * (int64_t)sizeof(Bf16)),
            DTYPE_BF16, MEMORY_DEVICE};
}

static Status clear(State *state) {
    Device *device = state->device;
    int64_t size = state->layout->size;
    device->backend->zero(device, STREAM_COMPUTE, state->weights, state_weight_bytes(state, size));
    if (state->codes)
        device->backend->zero(device, STREAM_COMPUTE, state->codes, size);
    if (state->compressed)
        device->backend->zero(device, STREAM_COMPUTE, state->compressed,
                              state_weight_bytes(state, size));
    for (StateSlot *slot = first_own_slot(state); slot < state->slots + state_saved_slots(state);
         slot++)
        if (slot->memory == MEMORY_HOST)
            memset(slot->data, 0, (size_t)(size * dtype_size(slot->dtype)));
        else
            device->backend->zero(device, STREAM_COMPUTE, slot->data,
                                  size * dtype_size(slot->dtype));
    return device_check(device);
}

typedef struct {
    Piece piece;
    int slot;
    Failure failure;
} Chunk;

static void *staging_of(const State *state, int thread, DType dtype) {
    return state->settings.staging + thread * (int64_t)STAGING_BYTES +
           (dtype == DTYPE_F32 ? 0 : 4 * STATE_CHUNK);
}

/* From a thread's chunk in fp32 to the narrow half of its staging. A tensor's last block is filled
 * up with zeros. */
static void quantize_chunk(const State *state, int thread, int64_t count) {
    float *values = staging_of(state, thread, DTYPE_F32);
    int64_t whole = round_up(count, NF4_BLOCK);
    memset(values + count, 0, (size_t)(whole - count) * sizeof *values);
    nf4_quantize(values, whole, staging_of(state, thread, DTYPE_BF16));
}

static void write_blocks(const State *state, const Piece *piece, int thread) {
    state->device->backend->copy(state->device, STREAM_COMPUTE,
                                 &(Copy){COPY_TO_DEVICE,
                                         (char *)state->weights + nf4_bytes(piece->offset),
                                         staging_of(state, thread, DTYPE_BF16),
                                         nf4_bytes(round_up(piece->region.count, NF4_BLOCK))});
}

static void write_slot(const State *state, StateSlot slot, const Piece *piece, int thread) {
    Copy copy = {COPY_TO_DEVICE, dtype_at(slot.dtype, slot.data, piece->offset),
                 staging_of(state, thread, slot.dtype),
                 piece->region.count * dtype_size(slot.dtype)};
    if (slot.memory == MEMORY_HOST)
        memcpy(copy.to, copy.from, (size_t)copy.bytes);
    else
        state->device->backend->copy(state->device, STREAM_COMPUTE, &copy);
}

static Status check_fp16_range(const State *state, const Piece *piece, const float *values) {
    for (int64_t i = 0; i < piece->region.count; i++)
        if (f16_overflows(values[i]))
            return fail(ERROR_INPUT,
                        "%s has a value of %g, which fp16 cannot hold; use --precision bf16",
                        state->layout->table->tensors[piece->tensor].name, values[i]);
    return OK;
}

static Status fill_chunks(State *state, Chunk *chunks, int count, StateSource source,
                          void *context) {
#pragma omp parallel for num_threads(state->settings.threads)
    for (int thread = 0; thread < count; thread++) {
        Chunk *chunk = &chunks[thread];
        const StateSlot *slot = &state->slots[chunk->slot];
        float *values = staging_of(state, thread, DTYPE_F32);
        failure_keep(&chunk->failure, source(context, thread, chunk->piece.tensor, slot->name,
                                             &chunk->piece.region, values));
        DType narrowest = chunk->slot == STATE_MASTER ? state->settings.dtype : slot->dtype;
        if (chunk->failure.status == OK && narrowest == DTYPE_F16)
            failure_keep(&chunk->failure, check_fp16_range(state, &chunk->piece, values));
        if (chunk->failure.status != OK)
            continue;
        if (state_is_nf4(state))
            quantize_chunk(state, thread, chunk->piece.region.count);
        else if (narrowest != DTYPE_F32)
            dtype_from_floats(narrowest, staging_of(state, thread, narrowest), values,
                              chunk->piece.region.count);
    }
    for (int thread = 0; thread < count; thread++)
        TRY(failure_raise(&chunks[thread].failure));
    StateSlot weights = {
        .data = state->weights, .dtype = state->settings.dtype, .memory = MEMORY_DEVICE};
    for (int thread = 0; thread < count; thread++) {
        if (state_is_nf4(state))
            write_blocks(state, &chunks[thread].piece, thread);
        else
            write_slot(state, state->slots[chunks[thread].slot], &chunks[thread].piece, thread);
        if (chunks[thread].slot == STATE_MASTER && state->has_master)
            write_slot(state, weights, &chunks[thread].piece, thread);
    }
    return device_wait_stream(state->device, STREAM_COMPUTE);
}

static bool is_filled(const State *state, StateFill fill, int slot) {
    return slot == STATE_MASTER || fill & (slot < state->slot_count ? FILL_OPTIMIZER : FILL_MASK);
}

/* The slots of one chunk follow each other, which keeps the threads' shares equal. */
Status state_fill(State *state, StateFill fill, StateSource source, void *context) {
    if (state->layout->size == 0)
        return OK;
    TRY(clear(state));
    const Layout *layout = state->layout;
    Chunk *chunks = NEW(Chunk, state->settings.threads);
    int count = 0;
    Status status = OK;
    for (const Piece *piece = layout->pieces; piece < layout->pieces + layout->piece_count; piece++)
        for (int64_t skip = 0; skip < piece->region.count; skip += STATE_CHUNK)
            for (int slot = 0; slot < state_saved_slots(state); slot++) {
                if (!is_filled(state, fill, slot))
                    continue;
                chunks[count].piece =
                    piece_slice(piece, skip, min64(STATE_CHUNK, piece->region.count - skip));
                chunks[count++].slot = slot;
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

void state_read(const State *state, int slot, int64_t offset, int64_t count, void *to) {
    const StateSlot *from = &state->slots[slot];
    Copy copy = {COPY_TO_HOST, to, dtype_at(from->dtype, from->data, offset),
                 count * dtype_size(from->dtype)};
    if (from->memory == MEMORY_HOST)
        memcpy(copy.to, copy.from, (size_t)copy.bytes);
    else
        state->device->backend->copy(state->device, STREAM_COMPUTE, &copy);
}

Status state_fetch_masters(const State *state, const Piece *piece, float **values) {
    DType dtype = state->slots[STATE_MASTER].dtype;
    *values = staging_of(state, 0, DTYPE_F32);
    state_read(state, STATE_MASTER, piece->offset, piece->region.count,
               staging_of(state, 0, dtype));
    TRY(device_wait_stream(state->device, STREAM_COMPUTE));
    if (dtype != DTYPE_F32)
        dtype_to_floats(*values, dtype, staging_of(state, 0, dtype), piece->region.count);
    return OK;
}

Status state_store_mask(const State *state, const Piece *piece) {
    StateSlot mask = state->slots[state->slot_count];
    dtype_from_floats(mask.dtype, staging_of(state, 0, mask.dtype), staging_of(state, 0, DTYPE_F32),
                      piece->region.count);
    write_slot(state, mask, piece, 0);
    return device_wait_stream(state->device, STREAM_COMPUTE);
}
