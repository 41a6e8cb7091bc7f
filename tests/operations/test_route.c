/* The router: scores, choices, weights and the balance term. */
#include "tests/operations/harness.h"

DEFINE_QUEUE(route_forward)
DEFINE_QUEUE(route_backward)
DEFINE_QUEUE(balance_tally)
DEFINE_QUEUE(balance_add)

typedef struct {
    int64_t tokens, experts, chosen, first, seq_len;
    RouteRule rule;
    bool bias, padded;
    double spread; /* of the logits */
} Case;

typedef struct {
    Buffer *scores, *choices, *weights, *selection_bias, *lengths, *bounds;
    double *logits; /* with the bias */
    Route op;
} Operands;

static Operands make_operands(const Case *size, DType dtype) {
    const int64_t experts = size->experts, count = size->tokens * experts;
    const int64_t sequences = divide_up(size->first + size->tokens, size->seq_len) + 1;
    Operands o = {.scores = buffer_random("scores", DTYPE_F32, count, 1, size->spread),
                  .choices = buffer_integers("choices", size->tokens * size->chosen, 1),
                  .weights = buffer_new("weights", DTYPE_F32, size->tokens * size->chosen, 1),
                  .selection_bias = buffer_random("selection_bias", DTYPE_F32, experts, 1, 0.5),
                  .lengths = buffer_integers("lengths", sequences, 1),
                  .logits = case_doubles(count)};
    Buffer *bias = buffer_random("bias", dtype, experts, 1, 1);
    for (int64_t i = 0; i < count; i++)
        o.logits[i] = (float)(o.scores->values[i] + (size->bias ? bias->values[i % experts] : 0));
    for (int64_t sequence = 0; sequence < sequences; sequence++) /* whole, a part, and empty */
        ((int32_t *)o.lengths->host)[sequence] =
            (int32_t)(size->padded ? size->seq_len * (2 - sequence % 3) / 2 : size->seq_len);
    o.op = (Route){.dtype = dtype,
                   .routing = {size->tokens, experts, size->chosen, size->first, sequences,
                               size->seq_len, size->padded ? o.lengths->data : NULL, o.scores->data,
                               o.choices->data, NULL, NULL},
                   .rule = size->rule,
                   .bias = size->bias ? bias->data : NULL,
                   .selection_bias = size->rule.sigmoid ? o.selection_bias->data : NULL,
                   .weights = o.weights->data};
    return o;
}

/* The sequences keep their lengths, so all the padding comes last. */
static void lay_end_to_end(Operands *o) {
    Routing *routing = &o->op.routing;
    o->bounds = buffer_integers("bounds", routing->sequences + 1, 1);
    int32_t *bounds = o->bounds->host;
    bounds[0] = 0;
    for (int64_t i = 0; i < routing->sequences; i++)
        bounds[i + 1] = bounds[i] + ((const int32_t *)o->lengths->host)[i];
    routing->bounds = o->bounds->data;
    routing->lengths = NULL;
}

static int64_t bound_of(const Operands *o, int64_t sequence) {
    return ((const int32_t *)o->bounds->host)[sequence];
}

static int64_t sequence_of(const Operands *o, int64_t t) {
    const Routing *routing = &o->op.routing;
    if (!o->bounds)
        return (routing->first + t) / routing->seq_len;
    int64_t sequence = routing->sequences - 1;
    while (bound_of(o, sequence) > routing->first + t)
        sequence--;
    return sequence;
}

static double length_of(const Operands *o, int64_t sequence) {
    return ((const int32_t *)o->lengths->host)[sequence];
}

static bool is_padding(const Operands *o, int64_t t) {
    if (o->bounds)
        return o->op.routing.first + t >= bound_of(o, o->op.routing.sequences);
    return (double)((o->op.routing.first + t) % o->op.routing.seq_len) >=
           length_of(o, sequence_of(o, t));
}

static int32_t *choices_of(const Operands *o, int64_t t) {
    return (int32_t *)o->choices->host + t * o->op.routing.chosen;
}

static void find_scores(const Route *op, const double *logits, double *scores) {
    double sum = 0;
    for (int64_t e = 0; e < op->routing.experts; e++)
        sum += scores[e] = exp(logits[e]);
    for (int64_t e = 0; e < op->routing.experts; e++)
        scores[e] /= op->rule.sigmoid ? 1 + scores[e] : sum;
}

static double weight_of(const Route *op, const double *scores, const int32_t *choices, int64_t j) {
    double sum = 1e-20;
    for (int64_t i = 0; i < op->routing.chosen; i++)
        sum += scores[choices[i]];
    return op->rule.scale * scores[choices[j]] / (op->rule.rescale ? sum : 1);
}

/* Gives the first of the largest values, and takes it out. */
static int32_t take_best(double *values, int64_t count) {
    int32_t best = 0;
    for (int32_t i = 1; i < count; i++)
        best = values[i] > values[best] ? i : best;
    values[best] = -INFINITY;
    return best;
}

static void keep_best_groups(const RouteRule *rule, double *merits, int64_t experts) {
    const int64_t members = experts / rule->groups;
    double copy[ROUTE_MAX_EXPERTS], sums[ROUTE_MAX_GROUPS] = {0};
    memcpy(copy, merits, (size_t)experts * sizeof *merits);
    for (int64_t i = 0; i < 2 * rule->groups; i++)
        sums[i / 2] += merits[i / 2 * members + take_best(copy + i / 2 * members, members)];
    for (int64_t kept = 0; kept < rule->kept_groups; kept++)
        take_best(sums, rule->groups);
    for (int64_t e = 0; e < experts; e++)
        merits[e] = sums[e / members] == -INFINITY ? merits[e] : -INFINITY;
}

static void find_choices(const Operands *o, int64_t t, const double *scores, int32_t *choices) {
    const int64_t experts = o->op.routing.experts;
    double merits[ROUTE_MAX_EXPERTS] = {0};
    for (int64_t e = 0; e < experts; e++)
        merits[e] = o->op.rule.sigmoid ? scores[e] + o->selection_bias->values[e]
                                       : o->logits[t * experts + e];
    if (o->op.rule.groups)
        keep_best_groups(&o->op.rule, merits, experts);
    for (int64_t j = 0; j < o->op.routing.chosen; j++)
        choices[j] = take_best(merits, experts);
}

/* Of a score or a weight, relative to it. */
static double score_error(const Case *size) {
    return 2 * exp_error(2 * size->spread + 2) + sum_slack(size->experts, 1);
}

static void run_forward(const Case *size, Operands *o) {
    const int64_t experts = size->experts, chosen = size->chosen;
    double *wanted = case_doubles(size->tokens * chosen);
    for (int64_t t = 0; t < size->tokens; t++) {
        double scores[ROUTE_MAX_EXPERTS] = {0};
        int32_t found[ROUTE_MAX_EXPERTS];
        find_scores(&o->op, o->logits + t * experts, scores);
        find_choices(o, t, scores, found);
        const int32_t *choices = o->op.has_chosen ? choices_of(o, t) : found;
        for (int64_t j = 0; j < chosen; j++)
            wanted[t * chosen + j] = is_padding(o, t) ? NOT_ROUTED : choices[j];
        if (is_padding(o, t))
            continue;
        for (int64_t e = 0; e < experts; e++)
            expect(o->scores, t * experts + e, scores[e], score_error(size) * scores[e]);
        for (int64_t j = 0; j < chosen; j++) {
            double weight = weight_of(&o->op, scores, choices, j);
            expect(o->weights, t * chosen + j, weight, score_error(size) * weight);
        }
    }
    expect_anything(o->choices, 0, o->choices->count);
    run(queue_route_forward, &o->op);
    for (int64_t i = 0; i < size->tokens * chosen; i++)
        if (choices_of(o, 0)[i] != wanted[i])
            case_fail("choices[%lld] is %d, not %g", (long long)i, choices_of(o, 0)[i], wanted[i]);
}

/* Leaves the counts in the operation, and gives them. */
static Buffer *run_balance(Operands *o) {
    Routing *routing = &o->op.routing;
    const int64_t experts = routing->experts, cells = routing->sequences * experts;
    Buffer *counts = buffer_new("counts", DTYPE_F32, cells, 1);
    Buffer *sums = buffer_new("score_sums", DTYPE_F32, cells, 1);
    Buffer *sizes = buffer_integers("sizes", experts, 1);
    Buffer *totals = buffer_random("totals", DTYPE_F64, 1 + experts, 1, 1);
    routing->counts = counts->data;
    BalanceTerms op = {*routing, sums->data, sizes->data, totals->data};

    double *count = case_doubles(cells), *sum = case_doubles(cells), terms = 0;
    for (int64_t t = 0; t < routing->tokens; t++)
        for (int64_t e = 0; e < experts && !is_padding(o, t); e++) {
            sum[sequence_of(o, t) * experts + e] += o->scores->values[t * experts + e];
            if (e < routing->chosen)
                count[sequence_of(o, t) * experts + choices_of(o, t)[e]]++;
        }
    for (int64_t i = 0; i < cells; i++) {
        expect(counts, i, count[i], 0);
        expect(sums, i, sum[i], sum_slack(routing->seq_len, sum[i]));
    }
    run(queue_balance_tally, &op);

    for (int64_t i = 0; i < cells; i++) {
        double length = length_of(o, i / experts);
        terms += length > 0 ? (double)experts * count[i] / length * sums->values[i] / length : 0;
    }
    expect(totals, 0, totals->values[0] + terms, 1e-12 * (1 + terms));
    for (int32_t e = 0; e < experts; e++) {
        ((int32_t *)sizes->host)[e] = 3 * e;
        expect(totals, 1 + e, totals->values[1 + e] + 3 * e, 0);
    }
    run(queue_balance_add, &op);
    return counts;
}

/* What the backward pass differentiates for one token. `d_scores` are the balance term's. */
static double objective(const Operands *o, int64_t t, const double *logits, const double *d_weights,
                        const double *d_scores) {
    double scores[ROUTE_MAX_EXPERTS], value = 0;
    find_scores(&o->op, logits, scores);
    for (int64_t j = 0; j < o->op.routing.chosen; j++)
        value += d_weights[j] * weight_of(&o->op, scores, choices_of(o, t), j);
    for (int64_t e = 0; e < o->op.routing.experts; e++)
        value += d_scores[e] * scores[e];
    return value;
}

/* Against central differences in double precision. */
static void run_backward(const Case *size, Operands *o, const Buffer *counts) {
    const int64_t experts = size->experts, chosen = size->chosen;
    const double step = 1e-5;
    Buffer *d_weights = buffer_random("d_weights", DTYPE_F32, size->tokens * chosen, 1, 1);
    Buffer *d_balance = buffer_new("d_balance", DTYPE_F64, 1, 1);
    Buffer *d_logits = buffer_new("d_logits", o->op.dtype, size->tokens * experts, 1);
    const double loss_scale = o->op.dtype == DTYPE_F16 ? 8 : 1;
    buffer_set(d_balance, 0, 0.7 / loss_scale);
    o->op.loss_scale = loss_scale > 1 ? buffer_scalar("loss_scale", loss_scale)->data : NULL;
    o->op.d_weights = d_weights->data, o->op.d_balance = d_balance->data;
    o->op.d_logits = d_logits->data;
    for (int64_t t = 0; t < size->tokens; t++) {
        double *logits = o->logits + t * experts, d_scores[ROUTE_MAX_EXPERTS] = {0};
        double length = length_of(o, sequence_of(o, t)), magnitude = 2 * size->rule.scale;
        for (int64_t e = 0; e < experts && counts && length > 0; e++) {
            double count = counts->values[sequence_of(o, t) * experts + e];
            d_scores[e] = 0.7 * (double)experts * count / length / length;
            magnitude = fmax(magnitude, 2 * d_scores[e]);
        }
        for (int64_t e = 0; e < experts; e++) {
            double logit = logits[e], ends[2] = {0}, share = o->scores->values[t * experts + e];
            for (int side = 0; side < 2 && !is_padding(o, t); side++) {
                logits[e] = logit + (side ? step : -step);
                ends[side] = objective(o, t, logits, d_weights->values + t * chosen, d_scores);
            }
            logits[e] = logit;
            for (int64_t j = 0; j < chosen; j++)
                share += choices_of(o, t)[j] == e ? o->weights->values[t * chosen + j] : 0;
            expect(d_logits, t * experts + e, (ends[1] - ends[0]) / (2 * step),
                   is_padding(o, t) ? 0 : magnitude * (score_error(size) * share + 1e-9));
        }
    }
    run(queue_route_backward, &o->op);
}

static void check_route(const void *parameters, DType dtype) {
    const Case *size = parameters;
    Operands o = make_operands(size, dtype);
    run_forward(size, &o);
    run_backward(size, &o, NULL);
    if (!size->rule.sigmoid)
        run_backward(size, &o, run_balance(&o));
}

static void route_is_right_under_each_rule(void **state) {
    (void)state;
    static const Case cases[] = {
        {23, 11, 3, 3, 7, {.scale = 1}, false, true, 4},
        {1, 1, 1, 0, 1, {.rescale = true, .scale = 1}, false, false, 4},
        {70, 8, 2, 0, 70, {.rescale = true, .scale = 1}, true, false, 4},
        {9, 40, 40, 5, 3, {.rescale = true, .scale = 1}, true, true, 100},
        {6, 5, 2, 0, 3, {.scale = 1}, false, false, 0}, /* all are equal */
        {2, ROUTE_MAX_EXPERTS, 10, 1, 2, {.scale = 1}, false, false, 4},
        {13, 72, 6, 2, 5, {true, true, 2.5, 8, 3}, false, true, 4},
        {7, 64, 4, 0, 7, {true, false, 1.5, ROUTE_MAX_GROUPS, 2}, false, false, 4},
        {7, 9, 4, 0, 7, {true, true, 1, 1, 1}, false, false, 4},
    };
    CHECK_CASES(check_route, cases, PLACE_BOTH);
}

static void check_end_to_end(const void *parameters, DType dtype) {
    Operands o = make_operands(parameters, dtype);
    lay_end_to_end(&o);
    run_forward(parameters, &o);
    run_backward(parameters, &o, run_balance(&o));
}

static void route_balances_each_of_the_sequences_that_lie_end_to_end(void **state) {
    (void)state;
    static const Case cases[] = {{43, 11, 3, 3, 7, {.scale = 1}, false, true, 4},
                                 {9, 8, 2, 0, 9, {.rescale = true, .scale = 1}, true, false, 4}};
    CHECK_CASES(check_end_to_end, cases, PLACE_ALIGNED);
}

static void route_weighs_earlier_choices_and_leaves_them(void **state) {
    (void)state;
    const Case size = {12, 9, 2, 0, 4, {.rescale = true, .scale = 1}, true, true, 4};
    Operands o = make_operands(&size, DTYPE_F32);
    for (int32_t i = 0; i < o.choices->count; i++)
        choices_of(&o, 0)[i] = is_padding(&o, i / 2) ? NOT_ROUTED : i % 9;
    o.op.has_chosen = true;
    run_forward(&size, &o);
}

static void check_nonsense(const void *parameters, DType dtype) {
    static const double odd[] = {NAN, -NAN, INFINITY, -INFINITY};
    const Case *size = parameters;
    Operands o = make_operands(size, dtype);
    for (int64_t i = 0; i < o.scores->count; i++)
        if (i < 4 * size->experts || i % 5 == 0) /* whole rows, and then some of each */
            buffer_set(o.scores, i, odd[i / size->experts % 4]);
    expect_anything(o.scores, 0, o.scores->count);
    expect_anything(o.choices, 0, o.choices->count);
    expect_anything(o.weights, 0, o.weights->count);
    run(queue_route_forward, &o.op);
    for (int64_t t = 0; t < size->tokens; t++) {
        bool taken[ROUTE_MAX_EXPERTS] = {0};
        for (const int32_t *choice = choices_of(&o, t); choice < choices_of(&o, t + 1); choice++) {
            assert_in_range(*choice, 0, size->experts - 1);
            assert_false(taken[*choice]);
            taken[*choice] = true;
        }
    }
    assert_true(isnan(o.weights->values[0]));
}

static void route_chooses_distinct_experts_whatever_the_logits(void **state) {
    (void)state;
    static const Case cases[] = {{8, 37, 5, 0, 8, {.scale = 1}, false, false, 4},
                                 {8, 12, 6, 0, 8, {true, true, 1, 4, 2}, false, false, 4}};
    CHECK_CASES(check_nonsense, cases, PLACE_ALIGNED);
}

static void route_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{4096, 128, 8, 0, 1024, {.scale = 1}, false, true, 6}};
    CHECK_CASES(check_route, cases, PLACE_ALIGNED);
}

const Test route_tests[] = {
    TEST(MODE_SMALL, route_is_right_under_each_rule),
    TEST(MODE_SMALL, route_balances_each_of_the_sequences_that_lie_end_to_end),
    TEST(MODE_SMALL, route_weighs_earlier_choices_and_leaves_them),
    TEST(MODE_SMALL, route_chooses_distinct_experts_whatever_the_logits),
    TEST(MODE_LARGE, route_is_right_at_model_sizes),
    {0}};
