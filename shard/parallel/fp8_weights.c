#include "shard/parallel/fp8_weights.h"

/* Where the tensors end that one matmul covers. */
static int layer_end(const TensorTable *table, int first) {
    int end = first + 1;
    while (end < table->count && table->tensors[end].fp8 == FP8_LATER_PART)
        end++;
    return end;
}

static bool can_be_held(const TensorTable *table, const ParamGroupSpec *specs, int first) {
    int group = table->tensors[first].group;
    for (int i = first + 1; i < layer_end(table, first); i++)
        if (table->tensors[i].group != group)
            return false;
    return specs[group].state.storage != STORAGE_NF4;
}

void fp8_weights_part(TensorTable *table, ParamGroupSpec specs[MAX_PARAM_GROUPS], int *count) {
    int moved_to[MAX_PARAM_GROUPS] = {0};
    for (int first = 0; first < table->count; first++) {
        int from = table->tensors[first].group;
        if (table->tensors[first].fp8 != FP8_FIRST_PART || !can_be_held(table, specs, first))
            continue;
        if (!moved_to[from]) {
            moved_to[from] = (*count)++;
            specs[moved_to[from]] = specs[from];
            specs[moved_to[from]].state.fp8 = true;
        }
        for (int i = first; i < layer_end(table, first); i++)
            table->tensors[i].group = moved_to[from];
    }
}

/* They hold one copy of a stage between them, and are neighbours. */
static int sharing_ranks(const Mesh *mesh) {
    return mesh->size[AXIS_TENSOR] * mesh_group_size(mesh, GROUP_GATHER);
}

int fp8_weights_gathering_ranks(const Mesh *mesh) {
    return sharing_ranks(mesh) > 1 ? mesh_group_size(mesh, GROUP_WORLD) : 1;
}

void fp8_weights_lay_out(Fp8Weights *weights, const ParamGroup *groups, int count, Arena *arena) {
    const Layout *layout = &groups->layout;
    int64_t row = layout->table->count * (int64_t)sizeof(float);
    *weights =
        (Fp8Weights){.groups = groups,
                     .group_count = count,
                     .amaxes = arena_take(arena, MEMORY_DEVICE, PURPOSE_WORKSPACE,
                                          fp8_weights_gathering_ranks(layout->mesh) * row),
                     .inverse_scales = arena_take(arena, MEMORY_DEVICE, PURPOSE_WORKSPACE, row)};
}

typedef void (*PiecesOperation)(Device *device, const Fp8Pieces *op);

/* Runs the operation on all of a group's tensors in this rank's stages, a batch at a time. One that
 * lies in other ranks' shards still has a scale here. */
static void sweep_group(const Fp8Weights *weights, int group, PiecesOperation run,
                        Fp8Pieces empty) {
    const State *state = &weights->groups[group].state;
    const Layout *layout = state->layout;
    const Piece *piece = layout->pieces, *end = piece + layout->piece_count;
    Fp8Pieces op = empty;
    for (int i = 0, slot = 0; i < layout->table->count; i++) {
        const Tensor *tensor = &layout->table->tensors[i];
        if (tensor->group != group || layout->units[tensor->unit].size == 0)
            continue;
        slot = tensor->fp8 == FP8_FIRST_PART ? i : slot;
        Piece own = piece < end && piece->tensor == i ? *piece++ : (Piece){0};
        op.slots[op.piece_count] = slot;
        op.counts[op.piece_count] = own.region.count;
        op.in[op.piece_count] = dtype_at(op.dtype, state_used_weights(state), own.offset);
        op.out[op.piece_count++] = state->codes + own.offset;
        if (op.piece_count == FP8_MAX_PIECES) {
            run(state->device, &op);
            op = empty;
        }
    }
    if (op.piece_count > 0)
        run(state->device, &op);
}

static bool is_chosen(const ParamGroup *group, WeightsToCast which) {
    return group->state.settings.fp8 && (which == CAST_ALL || group->state.settings.trainable);
}

static void sweep(const Fp8Weights *weights, WeightsToCast which, PiecesOperation run,
                  Fp8Pieces empty) {
    for (int i = 0; i < weights->group_count; i++)
        if (is_chosen(&weights->groups[i], which))
            sweep_group(weights, i, run, empty);
}

static bool has_any(const Fp8Weights *weights, WeightsToCast which) {
    for (int i = 0; i < weights->group_count; i++)
        if (is_chosen(&weights->groups[i], which))
            return true;
    return false;
}

void fp8_weights_cast(const Fp8Weights *weights, WeightsToCast which) {
    if (!has_any(weights, which))
        return;
    Device *device = weights->groups->state.device;
    const Layout *layout = &weights->groups->layout;
    int64_t width = layout->table->count, parts = sharing_ranks(layout->mesh);
    int64_t row = parts > 1 ? layout->mesh->rank : 0;
    Fp8Pieces op = {.dtype = DTYPE_BF16,
                    .fp8_dtype = DTYPE_E4M3,
                    .amaxes = weights->amaxes + row * width,
                    .parts = parts,
                    .part_stride = width,
                    .inverse_scales = weights->inverse_scales};
    device->backend->zero(device, STREAM_COMPUTE, op.amaxes, width * (int64_t)sizeof(float));
    sweep(weights, which, device->backend->pieces_amax, op);
    if (parts > 1)
        collective_all_gather(layout->mesh->groups[GROUP_WORLD], DTYPE_F32, width, op.amaxes,
                              weights->amaxes);
    op.amaxes = weights->amaxes + row / parts * parts * width;
    sweep(weights, which, device->backend->pieces_cast, op);
}
