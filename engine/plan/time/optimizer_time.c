#include "engine/plan/time/optimizer_time.h"

#include "engine/train/optimizers/newton_schulz.h"

typedef struct {
    double elements;
    int pieces;
} Share;

/* What this rank has of the stage. */
static Share share_of(const Layout *layout, Stage stage) {
    Share share = {0};
    for (const Unit *unit = &layout->units[stage.first]; unit < &layout->units[stage.end]; unit++) {
        share.elements += (double)unit->shard_size;
        share.pieces += unit->end_piece - unit->first_piece;
    }
    return share;
}

static double sweep_seconds(const Prices *prices, int operations, double bytes) {
    return operations * prices->hardware->operation_seconds +
           bytes / prices->hardware->memory.state;
}

/* The norms take a sweep of their own, for which an offloaded state comes up once more. */
static Seconds lamb_seconds(const Prices *prices, const State *state, Stage stage) {
    const StateSettings *settings = &state->settings;
    Share share = share_of(state->layout, stage);
    double slots = share.elements * (double)(state->slot_count * dtype_size(settings->state_dtype));
    double compute =
        sweep_seconds(prices, share.pieces,
                      slots + share.elements * (double)dtype_size(settings->gradient_dtype));
    double upload = settings->offload_optimizer ? price_offload(prices, slots) : 0;
    return (Seconds){compute, price_exposed(prices, upload, compute)};
}

/* After a matmul into fp32, a sweep reads that, and reads and writes as many in bf16. */
static double orthogonalizing_seconds(const Prices *prices, MatrixShape shape) {
    Prices in_bf16 = *prices;
    in_bf16.dtype = DTYPE_BF16;
    double side = (double)min64(shape.rows, shape.columns),
           length = (double)max64(shape.rows, shape.columns);
    double narrow = sizeof(Bf16), wide = sizeof(float);
    double iteration = price_matmul(&in_bf16, matmul_load(DTYPE_BF16, side, side, length, narrow)) +
                       price_matmul(&in_bf16, matmul_load(DTYPE_BF16, side, side, side, wide)) +
                       price_matmul(&in_bf16, matmul_load(DTYPE_BF16, side, length, side, wide)) +
                       sweep_seconds(prices, 2, side * (side + length) * (wide + 2 * narrow));
    return sweep_seconds(prices, 3, 3 * side * length * narrow) +
           NEWTON_SCHULZ_ITERATIONS * iteration;
}

/* The ranks share the matrices evenly, though none takes less than one for all its chunks. A rank
 * sends its replica's part of its shard to the owners, and gets back all that it does not own. An
 * expert's matrices move only between replicas. */
static Seconds muon_seconds(const Prices *prices, const State *state, Stage stage, int chunks) {
    const Layout *layout = state->layout;
    int ranks = mesh_group_size(layout->mesh, GROUP_WORLD);
    double all = 0, longest = 0;
    bool stacks = false;
    for (int i = 0; i < layout->table->count; i++) {
        const Tensor *tensor = &layout->table->tensors[i];
        if (layout->placements[i].share == 0 || tensor->unit < stage.first ||
            tensor->unit >= stage.end)
            continue;
        double each = orthogonalizing_seconds(prices, tensor_matrix_shape(tensor));
        all += (double)tensor_matrices(tensor) * each;
        longest = fmax(longest, each);
        stacks |= tensor->stack > 0;
    }
    Share share = share_of(layout, stage);
    double directions = share.elements * (double)sizeof(Bf16);
    double leaving = stacks ? 0 : 1 - (double)layout->copies / ranks;
    double moved = directions * (1 + (2 * leaving - 1) / layout->copies);
    return (Seconds){fmax(all / ranks, longest / chunks) +
                         sweep_seconds(prices, share.pieces, 2 * directions),
                     moved > 0 ? price_all_to_all(prices, layout->mesh, GROUP_WORLD, moved) : 0};
}

Seconds optimizer_time(const Prices *prices, const Updater *updater, const Stages *stages,
                       int stage) {
    Stage units = stages_at(stages, stage);
    Seconds time = {0};
    for (const UpdatedGroup *group = updater->groups;
         group < updater->groups + updater->group_count; group++)
        if (group->optimizer == &lamb_optimizer)
            seconds_add(&time, lamb_seconds(prices, group->state, units));
        else if (group->optimizer == &muon_optimizer)
            seconds_add(&time, muon_seconds(prices, group->state, units, stages->chunks));
    return time;
}

double optimizer_shared_seconds(const Prices *prices, const Optimizer *optimizer,
                                const Tensor *tensor) {
    if (optimizer != &muon_optimizer)
        return 0;
    return (double)tensor_matrices(tensor) *
           orthogonalizing_seconds(prices, tensor_matrix_shape(tensor));
}

bool optimizer_all_reduces(const ParamGrouping *groups) {
    return param_groups_optimizer(groups) == &lamb_optimizer;
}
