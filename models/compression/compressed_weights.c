#include "models/compression/compressed_weights.h"

#include <stdlib.h>

#include "base/memory.h"

enum { NOT_SHARED = -1 };

void compressed_weights_part(TensorTable *table, const Compression *compression,
                             ParamGroupSpec specs[MAX_PARAM_GROUPS], int *count) {
    int moved_to[MAX_PARAM_GROUPS] = {0};
    for (Tensor *tensor = table->tensors; tensor < table->tensors + table->count; tensor++) {
        int from = tensor->group;
        if (!is_compressible(table, tensor))
            continue;
        if (!moved_to[from]) {
            ParamGroupSpec *spec = &specs[moved_to[from] = (*count)++];
            *spec = specs[from];
            spec->state.compressed = true;
            spec->state.masked = compression_prunes(compression);
            spec->sharding.unbroken = compression->group;
        }
        tensor->group = moved_to[from];
    }
}

/* Every rank comes to the same answer, whether or not it holds the tensor. */
static bool shares_groups(const CompressedWeights *weights, const Tensor *tensor) {
    const ParamGroup *group = &weights->groups[tensor->group];
    int64_t size = compression_group(&weights->compression, tensor->columns);
    if (!group->state.settings.compressed || !weights->compression.weight_bits)
        return false;
    return (group->layout.shards > 1 && !weights->compression.group) ||
           (tensor->split == SPLIT_COLUMNS &&
            tensor_place(tensor, group->layout.mesh).share % size != 0);
}

void compressed_weights_lay_out(CompressedWeights *weights, const Compression *compression,
                                const ParamGroup *groups, int count, Arena *arena) {
    const TensorTable *table = groups->layout.table;
    *weights = (CompressedWeights){.groups = groups,
                                   .group_count = count,
                                   .compression = *compression,
                                   .first_amax = NEW(int64_t, table->count)};
    for (int i = 0; i < table->count; i++) {
        const Tensor *tensor = &table->tensors[i];
        bool shares = shares_groups(weights, tensor);
        weights->first_amax[i] = shares ? weights->amax_count : NOT_SHARED;
        if (shares)
            weights->amax_count +=
                tensor_elements(tensor) / compression_group(compression, tensor->columns);
    }
    weights->amaxes = arena_take(arena, MEMORY_DEVICE, PURPOSE_GATHERED,
                                 weights->amax_count * (int64_t)sizeof(float));
}

void compressed_weights_free(CompressedWeights *weights) {
    free(weights->first_amax);
    *weights = (CompressedWeights){0};
}

/* It takes a piece of one of a state's arrays to the same place in another, through the mask. */
static Compress masking_of(const State *state, const Piece *piece, DType dtype, const void *in,
                           void *out) {
    const Region *region = &piece->region;
    return (Compress){.dtype = dtype,
                      .first = region->first,
                      .count = region->count,
                      .columns = region->box.columns,
                      .group = region->box.columns,
                      .in = dtype_at(dtype, in, piece->offset),
                      .mask = state_mask(state) ? state_mask(state) + piece->offset : NULL,
                      .out = dtype_at(dtype, out, piece->offset)};
}

static Compress operation_of(const CompressedWeights *weights, const State *state,
                             const Piece *piece) {
    const Box *box = &piece->region.box;
    int64_t columns = state->layout->table->tensors[piece->tensor].columns;
    int64_t first_amax = weights->first_amax[piece->tensor];
    Compress op =
        masking_of(state, piece, state->settings.dtype, state->weights, state->compressed);
    op.bits = weights->compression.weight_bits;
    op.first_column = box->column;
    op.group = compression_group(&weights->compression, columns);
    op.row_groups = columns / op.group;
    if (first_amax != NOT_SHARED)
        op.amaxes = weights->amaxes + first_amax + box->row * op.row_groups;
    return op;
}

static bool is_chosen(const State *state, WeightsToCast which) {
    return state->settings.compressed && (which == CAST_ALL || state->settings.trainable);
}

typedef enum { SWEEP_SHARED_AMAXES, SWEEP_VALUES } Sweep;

static void sweep_state(const CompressedWeights *weights, const State *state, Sweep sweep) {
    Device *device = state->device;
    const Layout *layout = state->layout;
    for (const Piece *piece = layout->pieces; piece < layout->pieces + layout->piece_count;
         piece++) {
        Compress op = operation_of(weights, state, piece);
        if (sweep == SWEEP_VALUES)
            device->backend->compress(device, &op);
        else if (op.amaxes)
            device->backend->group_amax(device, &op);
    }
}

static void share_amaxes(const CompressedWeights *weights, WeightsToCast which) {
    Device *device = weights->groups->state.device;
    device->backend->zero(device, STREAM_COMPUTE, weights->amaxes,
                          weights->amax_count * (int64_t)sizeof(float));
    for (int i = 0; i < weights->group_count; i++)
        if (is_chosen(&weights->groups[i].state, which))
            sweep_state(weights, &weights->groups[i].state, SWEEP_SHARED_AMAXES);
    collective_all_max(weights->groups->layout.mesh->groups[GROUP_WORLD], weights->amax_count,
                       weights->amaxes);
}

void compressed_weights_make(const CompressedWeights *weights, WeightsToCast which) {
    if (weights->has_begun && weights->amax_count > 0)
        share_amaxes(weights, which);
    for (int i = 0; i < weights->group_count; i++) {
        const State *state = &weights->groups[i].state;
        if (!is_chosen(state, which) || state->layout->size == 0)
            continue;
        if (weights->has_begun)
            sweep_state(weights, state, SWEEP_VALUES);
        else
            state->device->backend->copy(state->device, STREAM_COMPUTE,
                                         &(Copy){COPY_ON_DEVICE, state->compressed, state->weights,
                                                 state_weight_bytes(state, state->layout->size)});
    }
}

void compressed_weights_mask_gradients(const CompressedWeights *weights) {
    for (int i = 0; i < weights->group_count && weights->has_begun; i++) {
        const State *state = &weights->groups[i].state;
        if (!state->settings.masked || !state->settings.trainable)
            continue;
        for (int piece = 0; piece < state->layout->piece_count; piece++) {
            Compress op =
                masking_of(state, &state->layout->pieces[piece], state->settings.gradient_dtype,
                           state->gradients, state->gradients);
            state->device->backend->compress(state->device, &op);
        }
    }
}
