#include "tests/operations/harness.h"

enum { MOST_DOCUMENTS = 6 };

typedef struct {
    int64_t tokens, first_token;
    int32_t bounds[MOST_DOCUMENTS + 1];
    double spread; /* of the documents' sums */
} Case;

/* A whole micro-batch with a missing pair and padding, runs that cut documents at either end, and
 * margins at which the exponential overflows. */
static const Case cases[] = {{40, 0, {0, 7, 8, 20, 33, 33, 33}, 9},
                             {700, 5, {0, 3, 600, 650, 690, 800, 801}, 30},
                             {1, 1, {0, 1, 2, 3, 4, 5, 6}, 1e5}};

static DocumentRuns make_runs(const Case *size) {
    Buffer *bounds = buffer_integers("bounds", MOST_DOCUMENTS + 1, 1);
    memcpy(bounds->host, size->bounds, sizeof size->bounds);
    return (DocumentRuns){size->tokens, size->first_token, MOST_DOCUMENTS, bounds->data};
}

/* MOST_DOCUMENTS for padding. */
static int document_of(const Case *size, int64_t token) {
    int document = 0;
    while (document < MOST_DOCUMENTS && size->bounds[document + 1] <= size->first_token + token)
        document++;
    return document;
}

static void check_document_scores(const void *parameters, DType dtype) {
    (void)dtype;
    const Case *size = parameters;
    Buffer *nll = buffer_random("nll", DTYPE_F32, size->tokens, 1, 10);
    Buffer *targets = buffer_integers("targets", size->tokens, 1);
    Buffer *scores = buffer_new("scores", DTYPE_F64, 2 * (int64_t)MOST_DOCUMENTS, 1);
    double sums[MOST_DOCUMENTS + 1][2] = {0};
    for (int64_t t = 0; t < size->tokens; t++) {
        ((int32_t *)targets->host)[t] = t % 3 == 1 ? TARGET_MASKED : 0;
        sums[document_of(size, t)][0] += nll->values[t];
        sums[document_of(size, t)][1] += t % 3 != 1;
    }
    for (int64_t i = 0; i < scores->count; i++)
        expect(scores, i, sums[i / 2][i % 2], 1e-10);
    run(queue_document_scores,
        &(DocumentScores){make_runs(size), nll->data, targets->data, scores->data});
}

static void document_scores_add_up_the_part_of_each_document_that_is_there(void **state) {
    (void)state;
    CHECK_CASES(check_document_scores, cases, PLACE_BOTH);
}

static const double BETA = 0.3;

/* Each side's score is its nll, and then its targets. */
static double loss_of(PreferenceKind kind, const double policy[4], const double reference[4]) {
    double chosen = reference[0] - policy[0], rejected = reference[2] - policy[2];
    double margin = BETA * (chosen - rejected);
    if (kind == PREFERENCE_IPO)
        return pow(chosen / fmax(policy[1], 1) - rejected / fmax(policy[3], 1) - 1 / (2 * BETA), 2);
    if (kind == PREFERENCE_HINGE)
        return fmax(0, 1 - margin);
    return margin < -40 ? -margin : log1p(exp(-margin));
}

static double slope_of(PreferenceKind kind, const double policy[4], const double reference[4],
                       int64_t side) {
    const double step = 1e-4;
    double moved[4];
    memcpy(moved, policy, sizeof moved);
    moved[2 * side] += step;
    double above = loss_of(kind, moved, reference);
    moved[2 * side] -= 2 * step;
    return (above - loss_of(kind, moved, reference)) / (2 * step);
}

static void check_kind(const Case *size, PreferenceKind kind) {
    Buffer *policy =
        buffer_random("policy", DTYPE_F64, 2 * (int64_t)MOST_DOCUMENTS, 1, size->spread);
    Buffer *reference = buffer_random("reference", DTYPE_F64, policy->count, 1, size->spread);
    Buffer *weights = buffer_new("weights", DTYPE_F32, size->tokens, 1);
    Buffer *totals = buffer_random("totals", DTYPE_F64, step_totals_values(MAX_NAMED_SUMS), 1, 1);
    StepTotals sums;
    memcpy(&sums, totals->values, sizeof sums);
    double slopes[MOST_DOCUMENTS + 1] = {0};
    for (int64_t document = 0; document < MOST_DOCUMENTS; document++)
        buffer_set(policy, 2 * document + 1, (double)(document * 3));
    for (int64_t chosen = 0;
         chosen < MOST_DOCUMENTS && size->bounds[chosen] < size->bounds[chosen + 2]; chosen += 2) {
        const double *own = policy->values + 2 * chosen, *other = reference->values + 2 * chosen;
        sums.loss += loss_of(kind, own, other);
        sums.targets++;
        sums.hits += other[0] - own[0] > other[2] - own[2];
        for (int64_t side = 0; side < 2; side++) {
            sums.named[side].sum += BETA * (other[2 * side] - own[2 * side]);
            slopes[chosen + side] = slope_of(kind, own, other, side);
        }
    }
    PreferenceLoss op = {make_runs(size), kind,          BETA, policy->data,
                         reference->data, weights->data, NULL};
    for (int64_t t = 0; t < size->tokens; t++) {
        double slope = slopes[document_of(size, t)];
        expect(weights, t, slope, 1e-6 * fabs(slope) + 1e-9);
    }
    run(queue_preference_loss, &op);
    for (int64_t i = 0; i < totals->count; i++)
        expect(totals, i, ((double *)&sums)[i], 1e-12 * (1 + fabs(((double *)&sums)[i])));
    op.weights = NULL;
    op.totals = totals->data;
    run(queue_preference_loss, &op);
}

static void check_preference_loss(const void *parameters, DType dtype) {
    (void)dtype;
    for (PreferenceKind kind = 0; kind <= PREFERENCE_HINGE; kind++) {
        check_kind(parameters, kind);
        buffers_free();
    }
}

static void preference_loss_gives_each_loss_its_slopes_and_rewards(void **state) {
    (void)state;
    CHECK_CASES(check_preference_loss, cases, PLACE_BOTH);
}

const Test preference_tests[] = {
    TEST(MODE_SMALL, document_scores_add_up_the_part_of_each_document_that_is_there),
    TEST(MODE_SMALL, preference_loss_gives_each_loss_its_slopes_and_rewards),
    {0}};
