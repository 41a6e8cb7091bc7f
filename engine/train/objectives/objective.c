#include "engine/train/objectives/objective.h"

const Objective *objective_of(ObjectiveKind kind) {
    static const Objective *const objectives[OBJECTIVE_PREFERENCE + 1] = {
        [OBJECTIVE_NEXT_TOKEN] = &next_token_objective,
        [OBJECTIVE_MASKED_LM] = &masked_lm_objective,
        [OBJECTIVE_PREFERENCE] = &preference_objective,
    };
    return objectives[kind];
}

void objective_add_losses(const ObjectiveInput *input, const TokenScores *scores) {
    const Pass *pass = input->pass;
    /* Every tensor rank has every loss, and counts those of its own tokens. */
    pass->device->backend->loss_sum(pass->device,
                                    &(LossSum){.tokens = pass->own_count,
                                               .losses = scores->nll + pass->own_first,
                                               .targets = pass_targets(pass) + pass->own_first,
                                               .totals = input->totals});
}

void objective_add_scores(const ObjectiveInput *input, const TokenScores *scores) {
    const Pass *pass = input->pass;
    /* Every tensor rank has every loss, but only the hits in its own part of the vocabulary. */
    bool counts_losses = pass_mesh(pass)->place[AXIS_TENSOR] == 0;
    pass->device->backend->loss_sum(pass->device,
                                    &(LossSum){.tokens = pass->tokens,
                                               .losses = counts_losses ? scores->nll : NULL,
                                               .targets = pass_targets(pass),
                                               .totals = input->totals,
                                               .hits = scores->hits});
}
