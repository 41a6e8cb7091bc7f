#include "tests/operations/harness.h"

enum { MAX_PARTS = 4, STATISTICS_FLOATS = sizeof(LogitStatistics) / sizeof(float) };

static const float SCALE = 0.37f;

typedef struct {
    int64_t tokens;
    int64_t parts;              /* 0 for a whole vocabulary */
    int64_t classes[MAX_PARTS]; /* of each part */
    int64_t padding;
    double spread, centre; /* logits are uniform in centre ± spread */
    bool nan;              /* in the first row */
} Case;

typedef struct {
    const Case *size;
    int64_t vocabulary, repeats;
    Buffer *targets, *losses, *hits, *statistics, *logits[MAX_PARTS];
    Buffer *weights;    /* or NULL */
    Buffer *ratio;      /* likewise */
    Buffer *loss_scale; /* in fp16, or else NULL */
    float soft_cap;
    double *whole; /* [tokens, vocabulary]: the logits before the operation */
} Operands;

static int64_t part_count(const Case *size) {
    return max64(size->parts, 1);
}

static Operands make_operands(const Case *size, DType dtype) {
    Operands o = {.size = size};
    for (int64_t part = 0; part < part_count(size); part++)
        o.vocabulary += size->classes[part];
    o.repeats = huge_repeats(size->tokens * o.vocabulary);
    o.whole = case_doubles(size->tokens * o.vocabulary);
    for (int64_t i = 0; i < size->tokens * o.vocabulary; i++)
        o.whole[i] = round_to(dtype, size->centre + (2 * case_random() - 1) * size->spread);
    if (size->nan)
        o.whole[o.vocabulary / 2] = NAN;

    for (int64_t part = 0, first = 0; part < part_count(size); first += size->classes[part++]) {
        int64_t stride = size->classes[part] + size->padding;
        o.logits[part] = buffer_new("logits", dtype, size->tokens * stride, o.repeats);
        for (int64_t t = 0; t < size->tokens; t++)
            for (int64_t i = 0; i < size->classes[part]; i++)
                buffer_set(o.logits[part], t * stride + i, o.whole[t * o.vocabulary + first + i]);
    }
    o.targets = buffer_integers("targets", size->tokens, o.repeats);
    for (int64_t t = 0; t < size->tokens; t++) {
        int32_t any = (int32_t)(case_random() * (double)o.vocabulary);
        const int32_t choices[] = {0, (int32_t)o.vocabulary - 1, TARGET_MASKED, any, any};
        ((int32_t *)o.targets->host)[t] = choices[t % COUNT_OF(choices)];
    }
    o.loss_scale = dtype == DTYPE_F16 ? buffer_scalar("loss_scale", 512) : NULL;
    o.losses = buffer_new("losses", DTYPE_F32, size->tokens, o.repeats);
    o.hits = buffer_new("hits", DTYPE_F32, size->tokens, o.repeats);
    o.statistics = buffer_new("statistics", DTYPE_F32,
                              size->parts * size->tokens * STATISTICS_FLOATS, o.repeats);
    return o;
}

/* Every other size has one, except where the logits are too large for it to be meant. */
static float z_loss_of(const Operands *o) {
    return o->vocabulary % 2 && fabs(o->size->centre) + o->size->spread < 100 ? 0.002f : 0;
}

static CrossEntropy make_op(const Operands *o, int64_t part) {
    CrossEntropy op = {.dtype = o->logits[part]->dtype,
                       .tokens = o->size->tokens * o->repeats,
                       .classes = o->size->classes[part],
                       .stride = o->size->classes[part] + o->size->padding,
                       .parts = o->size->parts,
                       .scale = SCALE,
                       .logits = o->logits[part]->data,
                       .targets = o->targets->data,
                       .statistics = o->size->parts ? o->statistics->data : NULL,
                       .losses = o->losses->data,
                       .hits = o->hits->data,
                       .part = part,
                       .z_loss = z_loss_of(o),
                       .weights = o->weights ? o->weights->data : NULL,
                       .soft_cap = o->soft_cap,
                       .ratio = o->ratio ? o->ratio->data : NULL,
                       .loss_scale = o->loss_scale ? o->loss_scale->data : NULL};
    for (int64_t earlier = 0; earlier < part; earlier++)
        op.first_id += o->size->classes[earlier];
    return op;
}

typedef struct {
    double max, sum;
    double error; /* relative, of the sum */
} Softmax;

static Softmax softmax_of(const double *logits, int64_t count) {
    Softmax softmax = {-INFINITY, 0, 0};
    for (int64_t i = 0; i < count; i++)
        softmax.max = fmax(softmax.max, logits[i]);
    for (int64_t i = 0; i < count; i++)
        softmax.sum += exp(logits[i] - softmax.max);
    if (count > 0)
        softmax.error = sum_slack(count, 1) + 2 * exp_error(fabs(softmax.max) + log(softmax.sum));
    return softmax;
}

static void check_statistics(const Operands *o, int64_t part) {
    CrossEntropy op = make_op(o, part);
    for (int64_t t = 0; t < o->size->tokens; t++) {
        const double *logits = o->whole + t * o->vocabulary + op.first_id;
        int64_t at = (part * o->size->tokens + t) * STATISTICS_FLOATS;
        int64_t target = ((int32_t *)o->targets->host)[t] - op.first_id;
        Softmax softmax = softmax_of(logits, op.classes);
        expect(o->statistics, at, softmax.max, 0);
        expect(o->statistics, at + 1, softmax.sum, softmax.sum * softmax.error);
        expect(o->statistics, at + 2, 0 <= target && target < op.classes ? logits[target] : 0, 0);
        if (isnan(softmax.sum))
            expect_anything(o->statistics, at, STATISTICS_FLOATS);
    }
    op.statistics += part * op.tokens;
    op.losses = NULL;
    run(queue_logit_statistics, &op);
}

static void expect_row(const Operands *o, const CrossEntropy *op, Buffer *gradient, int64_t t) {
    const double *logits = o->whole + t * o->vocabulary;
    int64_t target = ((int32_t *)o->targets->host)[t];
    buffer_set(o->losses, t, -1);
    expect(o->losses, t, 0, 0);
    for (int64_t i = 0; i < op->stride; i++)
        expect(gradient, t * op->stride + i, 0, 0);
    if (target == TARGET_MASKED)
        return;

    Softmax softmax = softmax_of(logits, o->vocabulary);
    double loss = softmax.max + log(softmax.sum) - logits[target];
    expect(o->losses, t, loss, softmax.error + sum_slack(3, loss));
    const double scale = SCALE * (o->weights ? o->weights->values[t] : 1) *
                         (o->ratio ? o->ratio->values[0] / o->ratio->values[1] : 1) *
                         (o->loss_scale ? o->loss_scale->values[0] : 1);
    for (int64_t i = 0; i < op->classes; i++) {
        double shifted = logits[op->first_id + i] - softmax.max, p = exp(shifted) / softmax.sum;
        p *= 1 + 2 * op->z_loss * (softmax.max + log(softmax.sum));
        double one_hot = op->first_id + i == target;
        double ratio = op->soft_cap > 0 ? logits[op->first_id + i] / op->soft_cap : 0;
        expect(gradient, t * op->stride + i, (p - one_hot) * scale * fmax(1 - ratio * ratio, 0),
               (p * (softmax.error + exp_error(shifted)) + sum_slack(2, one_hot) +
                sum_slack(2, fabs(p - one_hot) * ratio * ratio)) *
                   fabs(scale));
    }
    if (isnan(loss))
        expect_anything(gradient, t * op->stride, op->stride);
}

static int32_t first_choice(const Operands *o, int64_t t) {
    const double *logits = o->whole + t * o->vocabulary;
    int32_t best = 0;
    for (int32_t id = 1; id < o->vocabulary; id++)
        best = logits[id] > logits[best] ? id : best;
    return best;
}

static void check_scores(const Operands *o, int64_t part) {
    CrossEntropy op = make_op(o, part);
    for (int64_t t = 0; t < o->size->tokens; t++) {
        const double *logits = o->whole + t * o->vocabulary;
        int64_t target = ((int32_t *)o->targets->host)[t];
        bool here = op.first_id <= target && target < op.first_id + op.classes;
        Softmax softmax = softmax_of(logits, o->vocabulary);
        buffer_set(o->losses, t, -1);
        buffer_set(o->hits, t, -1);
        expect(o->hits, t, here && target == first_choice(o, t), 0);
        expect(o->losses, t, 0, 0);
        if (target == TARGET_MASKED)
            continue;
        double loss = softmax.max + log(softmax.sum) - logits[target];
        expect(o->losses, t, loss, softmax.error + sum_slack(3, loss));
        if (isnan(loss))
            expect_anything(o->hits, t, 1);
    }
    run(queue_score_targets, &op);
}

/* Rows take turns to ask for the first and the last of the ids with the largest logit. */
static void check_hits(const void *parameters, DType dtype) {
    const Case *size = parameters;
    Operands o = make_operands(size, dtype);
    int32_t *targets = o.targets->host;
    for (int64_t t = 0; t < size->tokens; t++) {
        const double *logits = o.whole + t * o.vocabulary;
        targets[t] = first_choice(&o, t);
        for (int32_t id = targets[t]; t % 2 && id < o.vocabulary; id++)
            targets[t] = logits[id] == logits[targets[t]] ? id : targets[t];
    }
    for (int64_t part = 0; part < size->parts; part++)
        check_statistics(&o, part);
    for (int64_t part = 0; part < part_count(size); part++)
        check_scores(&o, part);
}

static void a_hit_is_the_lowest_id_with_the_largest_logit(void **state) {
    (void)state;
    /* Near 64, bf16 has steps of a quarter or a half, so that many logits tie. */
    static const Case cases[] = {{8, 0, {1003}, 5, 8, 0, false},
                                 {8, 0, {2100}, 4, 20, 64, false},
                                 {4, 0, {9}, 0, 0, -3, false},
                                 {16, 3, {5, 1, 4}, 3, 1, 64, false},
                                 {4, 3, {0, 1, 1}, 1, 0, 2, false}};
    CHECK_CASES(check_hits, cases, PLACE_BOTH);
}

static void check_gradients(const Operands *o) {
    const Case *size = o->size;
    for (int64_t part = 0; part < size->parts; part++)
        check_statistics(o, part);
    for (int64_t part = 0; part < part_count(size); part++) {
        check_scores(o, part);
        CrossEntropy op = make_op(o, part);
        for (int64_t t = 0; t < size->tokens; t++)
            expect_row(o, &op, o->logits[part], t);
        run(queue_cross_entropy, &op);
    }
}

static void check_cross_entropy(const void *parameters, DType dtype) {
    Operands o = make_operands(parameters, dtype);
    check_gradients(&o);
}

/* Weights have either sign. One is zero, and a masked row's is NaN. */
static void check_weighted(const void *parameters, DType dtype) {
    Operands o = make_operands(parameters, dtype);
    o.weights = buffer_random("weights", DTYPE_F32, o.size->tokens, o.repeats, 3);
    buffer_set(o.weights, 3, 0);
    for (int64_t t = 0; t < o.size->tokens; t++)
        if (((int32_t *)o.targets->host)[t] == TARGET_MASKED)
            buffer_set(o.weights, t, NAN);
    check_gradients(&o);
}

static void a_weight_multiplies_its_rows_gradient_and_not_its_loss(void **state) {
    (void)state;
    static const Case cases[] = {{11, 0, {257}, 7, 8, 0, false}, {11, 2, {64, 62}, 3, 8, 0, false}};
    CHECK_CASES(check_weighted, cases, PLACE_BOTH);
}

static void check_ratio(const void *parameters, DType dtype) {
    Operands o = make_operands(parameters, dtype);
    o.ratio = buffer_new("ratio", DTYPE_F64, 2, 1);
    buffer_set(o.ratio, 0, 24);
    buffer_set(o.ratio, 1, 3);
    check_gradients(&o);
}

static void a_ratio_on_the_device_multiplies_the_gradient_and_not_the_loss(void **state) {
    (void)state;
    static const Case cases[] = {{5, 0, {2}, 0, 4, 0, false}};
    CHECK_CASES(check_ratio, cases, PLACE_BOTH);
}

static void cross_entropy_is_right_on_a_whole_vocabulary(void **state) {
    (void)state;
    static const Case cases[] = {
        {1, 0, {1}, 0, 4, 0, false},      {11, 0, {7}, 0, 4, 0, false},
        {9, 0, {257}, 7, 8, 0, false},    {6, 0, {64}, 40, 4, 0, false},
        {5, 0, {1003}, 2, 100, 0, false}, {5, 0, {100}, 4, 4, -300, false},
        {4, 0, {20011}, 5, 8, 0, false},
    };
    CHECK_CASES(check_cross_entropy, cases, PLACE_BOTH);
}

static void cross_entropy_is_right_on_a_split_vocabulary(void **state) {
    (void)state;
    static const Case cases[] = {
        {5, 1, {33}, 0, 4, 0, false},
        {11, 2, {64, 61}, 3, 8, 0, false},
        {7, 4, {0, 5, 1, 0}, 8, 4, -300, false},
        {5, 3, {2600, 2600, 17}, 0, 100, 0, false},
    };
    CHECK_CASES(check_cross_entropy, cases, PLACE_BOTH);
}

static void cross_entropy_of_a_nan_logit_is_nan(void **state) {
    (void)state;
    static const Case cases[] = {{4, 0, {1}, 0, 4, 0, true},
                                 {4, 0, {300}, 4, 4, 0, true},
                                 {4, 2, {16, 40}, 0, 4, 0, true},
                                 {4, 3, {3, 1, 3}, 1, 4, 0, true}};
    CHECK_CASES(check_cross_entropy, cases, PLACE_ALIGNED);
}

/* The logits are overwritten, so the forward pass works on a copy. */
typedef struct {
    Copy copy;
    CrossEntropy loss;
} CopyAndLoss;

static void queue_copy_and_loss(const void *op) {
    queue_copy(&((const CopyAndLoss *)op)->copy);
    queue_cross_entropy(&((const CopyAndLoss *)op)->loss);
}

static void cross_entropy_gradient_matches_finite_differences(void **state) {
    (void)state;
    static const Case size = {4, 0, {7}, 0, 2, 0, false};
    Operands o = make_operands(&size, DTYPE_F32);
    Buffer *gradient = o.logits[0], *x = buffer_random("x", DTYPE_F32, gradient->count, 1, 2);
    CopyAndLoss op = {{COPY_ON_DEVICE, gradient->data, x->data, 4 * x->count}, make_op(&o, 0)};
    op.loss.z_loss = 0; /* the losses leave its term out */
    expect_anything(gradient, 0, gradient->count);
    expect_anything(o.losses, 0, size.tokens);
    run(queue_copy_and_loss, &op);
    const double d_losses[] = {SCALE, SCALE, SCALE, SCALE};
    check_derivative(
        &(Derivative){queue_copy_and_loss, &op, x, o.losses, d_losses, gradient->values});
}

static void check_loss_sum(const void *parameters, DType dtype) {
    (void)dtype;
    const int64_t tokens = *(const int64_t *)parameters;
    Buffer *losses = buffer_new("losses", DTYPE_F32, tokens, 1);
    Buffer *targets = buffer_integers("targets", tokens, 1);
    Buffer *totals = buffer_random("totals", DTYPE_F64, 4, 1, 1);
    buffer_set(totals, 1, 0x1p40); /* too large for fp32 to count on from */
    double sum = 0, counted = 0;
    for (int64_t t = 0; t < tokens; t++) {
        bool masked = t % 3 == 1;
        ((int32_t *)targets->host)[t] = masked ? TARGET_MASKED : (int32_t)(t % 5);
        buffer_set(losses, t, masked ? 0 : 10 * case_random());
        sum += losses->values[t];
        counted += !masked;
    }
    expect(totals, 0, totals->values[0] + sum, sum_slack(tokens, sum));
    expect(totals, 1, totals->values[1] + counted, 0);
    run(queue_loss_sum, &(LossSum){tokens, losses->data, targets->data, totals->data, NULL, NULL});
    expect(totals, 3, totals->values[3] + sum, sum_slack(tokens, sum));
    run(queue_loss_sum, &(LossSum){tokens, NULL, targets->data, totals->data, losses->data, NULL});
    Buffer *named = buffer_random("named", DTYPE_F64, 3, 1, 1);
    for (int i = 0; i < 3; i++)
        expect(named, i, named->values[i] + (i == 1 ? counted : sum), sum_slack(tokens, sum + 1));
    run(queue_loss_sum,
        &(LossSum){tokens, losses->data, targets->data, totals->data, losses->data, named->data});
}

static void loss_sum_adds_losses_and_counts_unmasked_targets(void **state) {
    (void)state;
    static const int64_t cases[] = {1, 2, 77, 9001};
    CHECK_CASES(check_loss_sum, cases, PLACE_BOTH);
}

static void cross_entropy_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{64, 0, {151936}, 0, 12, 0, false},
                                 {150, 0, {50257}, 47, 12, 0, false},
                                 {32, 2, {64128, 64128}, 0, 12, 0, false}};
    CHECK_CASES(check_cross_entropy, cases, PLACE_ALIGNED);
}

static void cross_entropy_is_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{7, 0, {50257}, 47, 12, 0, false},
                                 {7, 1, {50257}, 47, 12, 0, false}};
    CHECK_CASES(check_cross_entropy, cases, PLACE_ALIGNED);
}

static void check_capped(const void *parameters, DType dtype) {
    Operands o = make_operands(parameters, dtype);
    o.soft_cap = 2.9f;
    check_gradients(&o);
}

static void the_gradient_goes_back_through_a_soft_cap(void **state) {
    (void)state;
    static const Case cases[] = {{7, 0, {1003}, 5, 3, 0, false},
                                 {6, 3, {5, 0, 20}, 3, 3, 0, false}};
    CHECK_CASES(check_capped, cases, PLACE_BOTH);
}

const Test loss_tests[] = {
    TEST(MODE_SMALL, the_gradient_goes_back_through_a_soft_cap),
    TEST(MODE_SMALL, cross_entropy_is_right_on_a_whole_vocabulary),
    TEST(MODE_SMALL, cross_entropy_is_right_on_a_split_vocabulary),
    TEST(MODE_SMALL, a_weight_multiplies_its_rows_gradient_and_not_its_loss),
    TEST(MODE_SMALL, a_ratio_on_the_device_multiplies_the_gradient_and_not_the_loss),
    TEST(MODE_SMALL, cross_entropy_of_a_nan_logit_is_nan),
    TEST(MODE_SMALL, cross_entropy_gradient_matches_finite_differences),
    TEST(MODE_SMALL, a_hit_is_the_lowest_id_with_the_largest_logit),
    TEST(MODE_SMALL, loss_sum_adds_losses_and_counts_unmasked_targets),
    TEST(MODE_LARGE, cross_entropy_is_right_at_model_sizes),
    TEST(MODE_HUGE, cross_entropy_is_right_on_huge_tensors),
    {0}};
