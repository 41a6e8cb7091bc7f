/* Causal language modelling: the mean cross-entropy of the targets that are not masked. It serves
 * pretraining and SFT alike. */
#include "data/sampling/loader.h"
#include "engine/train/objectives/objective.h"

_Static_assert((int)NO_TARGET == (int)TARGET_MASKED,
               "the loader's targets go to the loss as they are");

static void bind_inputs(const int32_t *fields, MicroBatch *batch) {
    int64_t tokens = batch->rows * batch->seq_len;
    batch->inputs = fields + LOADER_INPUTS * tokens;
    batch->order = fields + LOADER_ORDER * tokens;
    batch->documents = (Documents){fields + LOADER_STARTS * tokens, fields + LOADER_ENDS * tokens};
    batch->lengths = fields + LOADER_ARRAYS * tokens;
}

static double nominal_count(StepSize size) {
    return (double)size.samples * (double)size.seq_len;
}

/* The loader has shifted them already, so a run's last token has its target too. */
static const int32_t *target_ids(const ObjectiveInput *input) {
    const Pass *pass = input->pass;
    return input->fields + LOADER_TARGETS * pass_all_tokens(pass) + pass->first_token;
}

static void *train(const ObjectiveInput *input, const ObjectiveSettings *settings, float scale) {
    const Pass *pass = input->pass;
    Targets targets = {.ids = target_ids(input),
                       .scale = scale,
                       .z_loss = (float)settings->z_loss,
                       .pick = input->pick};
    TokenScores scores;
    void *d_hidden = head_forward_backward(&input->decoder->head, input->params, pass,
                                           input->hidden, &targets, &scores);
    /* Every tensor rank has every loss, and counts those of its own tokens. */
    pass->device->backend->loss_sum(pass->device,
                                    &(LossSum){.tokens = pass->own_count,
                                               .losses = scores.nll + pass->own_first,
                                               .targets = targets.ids + pass->own_first,
                                               .totals = input->totals});
    return d_hidden;
}

static void evaluate(const ObjectiveInput *input) {
    const Pass *pass = input->pass;
    Targets targets = {.ids = target_ids(input), .pick = input->pick};
    TokenScores scores =
        head_forward(&input->decoder->head, input->params, pass, input->hidden, &targets);
    /* Every tensor rank has every loss, but only the hits in its own part of the vocabulary. */
    bool counts_losses = pass_mesh(pass)->place[AXIS_TENSOR] == 0;
    pass->device->backend->loss_sum(pass->device,
                                    &(LossSum){.tokens = pass->tokens,
                                               .losses = counts_losses ? scores.nll : NULL,
                                               .targets = targets.ids,
                                               .totals = input->totals,
                                               .hits = scores.hits});
}

static LossTerms terms(const StepTotals *totals, const ObjectiveSettings *settings) {
    (void)settings;
    double loss = totals->loss / totals->targets;
    return (LossTerms){.items = {{"loss", loss}}, .count = 1, .cross_entropy = loss};
}

const Objective next_token_objective = {.fields = LOADER_ARRAYS,
                                        .target_field = LOADER_TARGETS,
                                        .bind = bind_inputs,
                                        .nominal_count = nominal_count,
                                        .train = train,
                                        .evaluate = evaluate,
                                        .terms = terms};
