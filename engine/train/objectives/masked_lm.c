/* Masked language modelling: the mean cross-entropy over the global batch's masked positions, plus
 * the next-sentence head's mean over the examples that have a label.
 *
 * The first is the next-token loss on other targets. The update divides every gradient by the count
 * of those, so the second's is multiplied by that count over the labels'. */
#include <stddef.h>

#include "engine/train/objectives/objective.h"

enum { SUM_NEXT_SENTENCE, SUM_COUNT };

_Static_assert(offsetof(BatchCounts, labels) == offsetof(BatchCounts, targets) + sizeof(double),
               "the two are a ratio for the loss");

/* About what the step will have, which keeps the gradients where fp16 and its scale expect them. */
static double nominal_count(StepSize size) {
    return (double)size.samples * (double)size.seq_len * ENCODER_TARGET_SHARE;
}

static Targets targets_of(const ObjectiveInput *input) {
    const Pass *pass = input->pass;
    const EncoderInputs *inputs = &pass->batch.encoder;
    return (Targets){.ids = pass_targets(pass),
                     .pick = input->pick,
                     .sentences = {.labels = inputs->labels,
                                   .pick = token_pick_of(0, pass->own_count, inputs->label_pick)}};
}

static void add_sentences(const ObjectiveInput *input, const SentenceScores *scores) {
    Device *device = input->pass->device;
    if (scores->rows > 0)
        device->backend->loss_sum(device,
                                  &(LossSum){.tokens = scores->rows,
                                             .losses = scores->nll,
                                             .targets = scores->labels,
                                             .named = &input->totals->named[SUM_NEXT_SENTENCE]});
}

static void *train(const ObjectiveInput *input, const ObjectiveSettings *settings, float scale) {
    Targets targets = targets_of(input);
    targets.scale = targets.sentences.scale = scale;
    targets.z_loss = (float)settings->z_loss;
    targets.teacher = input->teacher;
    targets.sentences.ratio = &input->counts->targets;
    TokenScores scores;
    void *d_hidden = head_forward_backward(&input->decoder->head, input->params, input->pass,
                                           input->hidden, &targets, &scores);
    objective_add_losses(input, &scores);
    add_sentences(input, &scores.sentences);
    return d_hidden;
}

static void evaluate(const ObjectiveInput *input) {
    Targets targets = targets_of(input);
    TokenScores scores =
        head_forward(&input->decoder->head, input->params, input->pass, input->hidden, &targets);
    objective_add_scores(input, &scores);
    add_sentences(input, &scores.sentences);
}

static LossTerms terms(const StepTotals *totals, const ObjectiveSettings *settings) {
    (void)settings;
    const NamedSum *sentences = &totals->named[SUM_NEXT_SENTENCE];
    double masked = totals->loss / totals->targets;
    if (sentences->count == 0)
        return (LossTerms){.items = {{"loss", masked}}, .count = 1, .cross_entropy = masked};
    double next = sentences->sum / sentences->count;
    return (LossTerms){.items = {{"loss", masked + next},
                                 {"masked_lm_loss", masked},
                                 {"next_sentence_loss", next}},
                       .count = 3,
                       .cross_entropy = masked};
}

const Objective masked_lm_objective = {.nominal_count = nominal_count,
                                       .train = train,
                                       .evaluate = evaluate,
                                       .named_sums = SUM_COUNT,
                                       .terms = terms};
