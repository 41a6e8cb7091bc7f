/* Direct preference optimisation: a mean over pairs of a loss on how much likelier the model has
 * made the chosen answer than the rejected one, compared with the reference, which is the trainer's
 * companion. kernels/operations/preference.h has the formulas. */
#include "engine/train/objectives/objective.h"
#include "kernels/span.h"

enum { SIDES = 2 };

_Static_assert((int)PREFERENCE_SUMS <= (int)MAX_NAMED_SUMS, "the rewards are named sums");

static double nominal_count(StepSize size) {
    return (double)size.samples;
}

/* The documents' scores under the reference and then under the model, and the tokens' weights. */
static int64_t workspace_bytes(int64_t samples, int64_t tokens) {
    return 2 * samples * SIDES * (int64_t)sizeof(DocumentScore) + tokens * (int64_t)sizeof(float);
}

static DocumentRuns documents_of(const Pass *pass) {
    const BatchExamples *pairs = &pass->batch.examples;
    return (DocumentRuns){pass->tokens, pass->first_token, pairs->room * SIDES, pairs->bounds};
}

static void score_documents(const Pass *pass, const float *nll, DocumentScore *scores) {
    pass->device->backend->document_scores(
        pass->device, &(DocumentScores){documents_of(pass), nll, pass_targets(pass), scores});
}

static void score_reference(const ObjectiveInput *input, const Targets *targets) {
    const CompanionInput *reference = &input->companion;
    TokenScores scores = head_forward(&reference->decoder->head, reference->params, reference->pass,
                                      reference->hidden, targets);
    score_documents(input->pass, scores.nll, input->workspace);
}

/* Adds the pairs to the totals, and gives the tokens' weights. Every tensor rank has all of a run's
 * scores, and once the runs are summed every context rank has too, so the first of them counts. */
static const float *weigh(const void *context, const float *nll) {
    const ObjectiveInput *input = context;
    const PreferenceSettings *settings = &input->settings->preference;
    const Pass *pass = input->pass;
    const Mesh *mesh = pass_mesh(pass);
    DocumentRuns documents = documents_of(pass);
    DocumentScore *reference = input->workspace, *policy = reference + documents.count;
    float *weights = (float *)(policy + documents.count);
    score_documents(pass, nll, policy);
    if (mesh->groups[GROUP_CONTEXT])
        collective_all_reduce(mesh->groups[GROUP_CONTEXT], DTYPE_F64,
                              2 * documents.count * (int64_t)(sizeof *policy / sizeof(double)),
                              reference);
    bool counts = mesh->place[AXIS_TENSOR] == 0 && mesh->place[AXIS_CONTEXT] == 0;
    pass->device->backend->preference_loss(
        pass->device, &(PreferenceLoss){.documents = documents,
                                        .kind = settings->kind,
                                        .beta = settings->beta,
                                        .policy = policy,
                                        .reference = reference,
                                        .weights = pass->batch.forward_only ? NULL : weights,
                                        .totals = counts ? input->totals : NULL});
    return weights;
}

static void *train(const ObjectiveInput *input, const ObjectiveSettings *settings, float scale) {
    (void)settings;
    Targets targets = {.ids = pass_targets(input->pass), .pick = input->pick};
    span_begin(input->pass->device, COST_FORWARD, "the reference's scores");
    score_reference(input, &targets);
    span_end(input->pass->device);
    targets.scale = scale;
    targets.weigher = (Weigher){weigh, input};
    return head_forward_backward(&input->decoder->head, input->params, input->pass, input->hidden,
                                 &targets, &(TokenScores){0});
}

static void evaluate(const ObjectiveInput *input) {
    Targets targets = {.ids = pass_targets(input->pass), .pick = input->pick};
    score_reference(input, &targets);
    weigh(input,
          head_forward(&input->decoder->head, input->params, input->pass, input->hidden, &targets)
              .nll);
}

static LossTerms terms(const StepTotals *totals, const ObjectiveSettings *settings) {
    (void)settings;
    double pairs = totals->targets, chosen = totals->named[SUM_CHOSEN_REWARDS].sum / pairs,
           rejected = totals->named[SUM_REJECTED_REWARDS].sum / pairs;
    return (LossTerms){.items = {{"loss", totals->loss / pairs},
                                 {"reward_chosen", chosen},
                                 {"reward_rejected", rejected},
                                 {"reward_margin", chosen - rejected},
                                 {"reward_accuracy", totals->hits / pairs}},
                       .count = 5,
                       .unit = "pairs"};
}

const Objective preference_objective = {.nominal_count = nominal_count,
                                        .counts_samples = true,
                                        .workspace_bytes = workspace_bytes,
                                        .no_dropout = true,
                                        .weighs_scores = true,
                                        .train = train,
                                        .evaluate = evaluate,
                                        .named_sums = PREFERENCE_SUMS,
                                        .terms = terms};
