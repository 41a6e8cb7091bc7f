/* torch.optim.AdamW. */
#include "engine/train/optimizers/optimizer.h"

enum { EXP_AVG = STATE_MASTER + 1, EXP_AVG_SQ };

static void update(const OptimizerInput *input) {
    const State *state = input->state;
    state->device->backend->adamw(state->device,
                                  &(AdamW){.state_dtype = state->settings.state_dtype,
                                           .weight_dtype = state->settings.dtype,
                                           .gradient_dtype = state->settings.gradient_dtype,
                                           .count = input->piece.region.count,
                                           .master = input->slots[STATE_MASTER],
                                           .first = input->slots[EXP_AVG],
                                           .second = input->slots[EXP_AVG_SQ],
                                           .weight = input->weights,
                                           .gradient = input->gradient,
                                           .state = input->step,
                                           .lr = input->lr,
                                           .beta1 = input->settings.beta1,
                                           .beta2 = input->settings.beta2,
                                           .epsilon = input->settings.epsilon,
                                           .weight_decay = input->weight_decay,
                                           .rounding = input->rounding});
}

const Optimizer adamw_optimizer = {
    .name = "adamw", .slots = {"exp_avg", "exp_avg_sq"}, .update = update};
