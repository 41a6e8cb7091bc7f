#include "engine/train/update.h"

#include "kernels/span.h"

/* Large enough for a copy to reach the bus's speed. A small state is still cut in several. */
enum { MAX_CHUNK = 1 << 23, MIN_CHUNKS = 8 };

static bool is_offloaded(const Optimizer *optimizer, int kind) {
    return optimizer->state->arrays[kind].memory == MEMORY_HOST;
}

void optimizer_lay_out(Optimizer *optimizer, const State *state, Arena *arena) {
    *optimizer = (Optimizer){
        .state = state,
        .totals = arena_take(arena, MEMORY_DEVICE, PURPOSE_OPTIMIZER, sizeof(StepTotals)),
        .step_state = arena_take(arena, MEMORY_DEVICE, PURPOSE_OPTIMIZER, sizeof(StepState)),
        .chunk = state->layout->size};
    if (!state->settings.offload_optimizer)
        return;
    optimizer->chunk = min64(MAX_CHUNK, round_up(divide_up(state->layout->size, MIN_CHUNKS), 128));
    for (OptimizerSlot *slot = optimizer->slots; slot < optimizer->slots + 2; slot++) {
        for (int kind = 0; kind < STATE_KIND_COUNT; kind++)
            if (is_offloaded(optimizer, kind))
                slot->arrays[kind] =
                    arena_take(arena, MEMORY_DEVICE, PURPOSE_OPTIMIZER,
                               optimizer->chunk * dtype_size(state->arrays[kind].dtype));
        slot->arrived = arena_event(arena, false);
        slot->updated = arena_event(arena, false);
        slot->left = arena_event(arena, false);
    }
}

Status optimizer_start(Optimizer *optimizer, const StepState *carried) {
    Device *device = optimizer->state->device;
    StepState *staged = (StepState *)optimizer->state->staging;
    *staged = *carried;
    device->backend->copy(device, STREAM_COMPUTE,
                          &(Copy){COPY_TO_DEVICE, optimizer->step_state, staged, sizeof *staged});
    device->backend->zero(device, STREAM_COMPUTE, optimizer->totals, sizeof(StepTotals));
    return device_wait_stream(device, STREAM_COMPUTE);
}

static void *gradient_at(const State *state, int64_t offset) {
    return dtype_at(state->settings.gradient_dtype, state->gradients, offset);
}

/* Of the ranks that hold the same values, one counts them. */
static void decide(const Optimizer *optimizer, const Update *update) {
    const State *state = optimizer->state;
    const Layout *layout = state->layout;
    Device *device = state->device;
    for (const Piece *piece = layout->pieces; piece < layout->pieces + layout->piece_count; piece++)
        if (layout->mesh->place.replicate == 0 && layout->placements[piece->tensor].replica == 0)
            device->backend->square_sum(
                device, &(SquareSum){state->settings.gradient_dtype, piece->region.count,
                                     gradient_at(state, piece->offset), optimizer->totals});
    if (layout->mesh->groups[GROUP_WORLD])
        collective_all_reduce(layout->mesh->groups[GROUP_WORLD], DTYPE_F64,
                              sizeof(StepTotals) / sizeof(double), optimizer->totals);
    device->backend->step_decide(
        device, &(StepDecide){optimizer->totals, optimizer->step_state, update->nominal_targets,
                              update->clip, update->beta1, update->beta2, update->spike_factor});
}

/* Updates the state's elements from `first` to `end`; those that are offloaded are in `slot`. */
static void update_range(const Optimizer *optimizer, const Update *update,
                         const OptimizerSlot *slot, int64_t first, int64_t end) {
    const State *state = optimizer->state;
    const Layout *layout = state->layout;
    for (const Piece *whole = layout->pieces; whole < layout->pieces + layout->piece_count;
         whole++) {
        int64_t from = max64(first, whole->offset),
                to = min64(end, whole->offset + whole->region.count);
        if (from >= to)
            continue;
        Piece piece = piece_slice(whole, from - whole->offset, to - from);
        void *arrays[STATE_KIND_COUNT];
        for (int kind = 0; kind < STATE_KIND_COUNT; kind++)
            arrays[kind] =
                is_offloaded(optimizer, kind)
                    ? dtype_at(state->arrays[kind].dtype, slot->arrays[kind], from - first)
                    : dtype_at(state->arrays[kind].dtype, state->arrays[kind].data, from);
        state->device->backend->adamw(
            state->device,
            &(AdamW){.state_dtype = state->settings.state_dtype,
                     .gradient_dtype = state->settings.gradient_dtype,
                     .count = to - from,
                     .master = arrays[STATE_MASTER],
                     .first = arrays[STATE_FIRST],
                     .second = arrays[STATE_SECOND],
                     .weight = state->has_master ? (Bf16 *)state->weights + from : NULL,
                     .gradient = gradient_at(state, from),
                     .state = optimizer->step_state,
                     .lr = update->lr * update->rules[piece.tensor].lr_factor,
                     .beta1 = update->beta1,
                     .beta2 = update->beta2,
                     .epsilon = update->epsilon,
                     .weight_decay = update->rules[piece.tensor].weight_decay,
                     .rounding = piece_rounding(layout, &piece, update->key)});
        statistics_add(update->statistics, &piece, arrays);
    }
}

static OptimizerSlot *slot_of(Optimizer *optimizer, int64_t first) {
    return &optimizer->slots[first / optimizer->chunk % 2];
}

/* A chunk always uses the same slot, so waiting for the slot also orders its host memory. */
static void move_chunk(Optimizer *optimizer, int64_t first, CopyDirection direction) {
    const State *state = optimizer->state;
    Device *device = state->device;
    OptimizerSlot *slot = slot_of(optimizer, first);
    bool leaving = direction == COPY_TO_HOST;
    Stream stream = leaving ? STREAM_DOWNLOAD : STREAM_UPLOAD;
    device->backend->wait(device, stream, leaving ? slot->updated : slot->left);
    span_begin_at(device, stream, (WorkSpan){COST_UNSAID, "optimizer state", NO_INDEX});
    for (int kind = 0; kind < STATE_KIND_COUNT; kind++) {
        const StateArray *array = &state->arrays[kind];
        if (!is_offloaded(optimizer, kind))
            continue;
        void *host = dtype_at(array->dtype, array->data, first), *here = slot->arrays[kind];
        int64_t bytes =
            min64(optimizer->chunk, state->layout->size - first) * dtype_size(array->dtype);
        device->backend->copy(
            device, stream,
            &(Copy){direction, leaving ? host : here, leaving ? here : host, bytes});
    }
    span_end_at(device, stream);
    device->backend->record(device, stream, leaving ? slot->left : slot->arrived);
}

void optimizer_step(Optimizer *optimizer, const Update *update) {
    Device *device = optimizer->state->device;
    int64_t size = optimizer->state->layout->size, chunk = optimizer->chunk;
    decide(optimizer, update);
    if (!optimizer->state->settings.offload_optimizer) {
        update_range(optimizer, update, optimizer->slots, 0, size);
        return;
    }
    move_chunk(optimizer, 0, COPY_TO_DEVICE);
    for (int64_t first = 0; first < size; first += chunk) {
        OptimizerSlot *slot = slot_of(optimizer, first);
        if (first + chunk < size)
            move_chunk(optimizer, first + chunk, COPY_TO_DEVICE);
        device->backend->wait(device, STREAM_COMPUTE, slot->arrived);
        update_range(optimizer, update, slot, first, first + chunk);
        device->backend->record(device, STREAM_COMPUTE, slot->updated);
        move_chunk(optimizer, first, COPY_TO_HOST);
    }
    device->backend->wait(device, STREAM_COMPUTE, slot_of(optimizer, size - 1)->left);
}
