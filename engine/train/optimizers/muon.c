/* torch.optim.Muon with match_rms_adamw, for the blocks' matrices.
 *
 * Each rank advances its shard of the momentum, which gives its shard of the directions. Each
 * matrix of those goes to one rank, is orthogonalised there, and comes back to update the shards.
 */
#include <stdlib.h>

#include "base/memory.h"
#include "engine/train/optimizers/newton_schulz.h"

enum { MOMENTUM = STATE_MASTER + 1 };

static const double momentum = 0.95;
/* The root mean square of an update that is orthogonal, which is about that of AdamW's. */
static const double update_size = 0.2;

typedef struct {
    MatrixExchange directions;
    NewtonSchulz scratch;
} Muon;

static bool takes(const TensorTable *table, const Tensor *tensor) {
    return is_block_unit(table, tensor->unit) && tensor->is_matrix && !tensor->in_hf.depthwise;
}

static void *lay_out(const OptimizerStates *states, Arena *arena) {
    Muon *muon = NEW(Muon, 1);
    matrix_exchange_lay_out(&muon->directions, states, arena);
    muon->scratch = newton_schulz_lay_out(&muon->directions, arena);
    return muon;
}

static void free_workspace(void *workspace) {
    Muon *muon = workspace;
    matrix_exchange_free(&muon->directions);
    free(muon);
}

static Bf16 *direction_of(const OptimizerInput *input) {
    const Muon *muon = input->workspace;
    return matrix_exchange_at(&muon->directions, input->state, input->piece.offset);
}

static void prepare(const OptimizerInput *input) {
    const State *state = input->state;
    state->device->backend->muon_momentum(
        state->device, &(MuonMomentum){.state_dtype = state->settings.state_dtype,
                                       .gradient_dtype = state->settings.gradient_dtype,
                                       .count = input->piece.region.count,
                                       .momentum = input->slots[MOMENTUM],
                                       .gradient = input->gradient,
                                       .direction = direction_of(input),
                                       .state = input->step,
                                       .beta = momentum,
                                       .rounding = input->rounding});
}

static void combine(void *workspace) {
    const Muon *muon = workspace;
    matrix_exchange_gather(&muon->directions);
    for (int i = 0; i < muon->directions.owned_count; i++)
        newton_schulz_run(&muon->scratch, &muon->directions.owned[i]);
    matrix_exchange_scatter(&muon->directions);
}

static void update(const OptimizerInput *input) {
    const State *state = input->state;
    MatrixShape shape = tensor_matrix_shape(&state->layout->table->tensors[input->piece.tensor]);
    state->device->backend->muon_update(
        state->device,
        &(MuonUpdate){.state_dtype = state->settings.state_dtype,
                      .weight_dtype = state->settings.dtype,
                      .count = input->piece.region.count,
                      .master = input->slots[STATE_MASTER],
                      .weight = input->weights,
                      .direction = direction_of(input),
                      .state = input->step,
                      .lr = input->lr,
                      .factor = update_size * sqrt((double)max64(shape.rows, shape.columns)),
                      .weight_decay = input->weight_decay,
                      .rounding = input->rounding});
}

const Optimizer muon_optimizer = {.name = "muon",
                                  .slots = {"momentum_buffer"},
                                  .prepares = {1 << MOMENTUM, 1 << MOMENTUM},
                                  .updates = {1 << STATE_MASTER, 1 << STATE_MASTER},
                                  .takes = takes,
                                  .others = &adamw_optimizer,
                                  .trades = true,
                                  .lay_out = lay_out,
                                  .free = free_workspace,
                                  .prepare = prepare,
                                  .combine = combine,
                                  .update = update};
