/* Causal language modelling: the mean cross-entropy of the targets that are not masked. It serves
 * pretraining and SFT alike. */
#include "engine/train/objectives/objective.h"

static double nominal_count(StepSize size) {
    return (double)size.samples * (double)size.seq_len;
}

static void *train(const ObjectiveInput *input, const ObjectiveSettings *settings, float scale) {
    const Pass *pass = input->pass;
    Targets targets = {.ids = pass_targets(pass),
                       .scale = scale,
                       .z_loss = (float)settings->z_loss,
                       .teacher = input->teacher,
                       .pick = input->pick};
    TokenScores scores;
    void *d_hidden = head_forward_backward(&input->decoder->head, input->params, pass,
                                           input->hidden, &targets, &scores);
    objective_add_losses(input, &scores);
    return d_hidden;
}

static void evaluate(const ObjectiveInput *input) {
    const Pass *pass = input->pass;
    Targets targets = {.ids = pass_targets(pass), .pick = input->pick};
    TokenScores scores =
        head_forward(&input->decoder->head, input->params, pass, input->hidden, &targets);
    objective_add_scores(input, &scores);
}

static LossTerms terms(const StepTotals *totals, const ObjectiveSettings *settings) {
    (void)settings;
    double loss = totals->loss / totals->targets;
    return (LossTerms){.items = {{"loss", loss}}, .count = 1, .cross_entropy = loss};
}

const Objective next_token_objective = {
    .nominal_count = nominal_count, .train = train, .evaluate = evaluate, .terms = terms};
