/* torch.optim.AdamW. */
#include "engine/train/optimizers/optimizer.h"

enum { EXP_AVG = STATE_MASTER + 1, EXP_AVG_SQ };

AdamW adamw_operation(const OptimizerInput *input) {
    const StateSettings *types = &input->state->settings;
    return (AdamW){.state_dtype = types->state_dtype,
                   .weight_dtype = types->dtype,
                   .gradient_dtype = types->gradient_dtype,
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
                   .rounding = input->rounding};
}

static void update(const OptimizerInput *input) {
    Device *device = input->state->device;
    AdamW op = adamw_operation(input);
    device->backend->adamw(device, &op);
}

const Optimizer adamw_optimizer = {.name = "adamw",
                                   .slots = {"exp_avg", "exp_avg_sq"},
                                   .updates = {EVERY_SLOT, EVERY_SLOT},
                                   .update = update};
