#include "tests/operations/harness.h"

/* Large enough to show beside the mean square of a case's second row, which is made tiny. */
static const float EPSILON = 1e-5f;

typedef enum { NO_RESIDUAL, RESIDUAL_APART, RESIDUAL_IN_PLACE } Residual;

typedef struct {
    int64_t tokens, width;
    Residual residual;
    bool accumulate;
    bool f32_gradient;
} Case;

/* Whether the running cases are LayerNorm's. Their rows are then far off centre. */
static bool centred;
static bool plus_one;

#define CHECK_BOTH_NORMS(check, cases, placements)                                                 \
    for (int kind = 0; kind < 2; kind++)                                                           \
    centred = kind, CHECK_CASES(check, cases, placements)

static Buffer *make_rows(const char *name, const Case *size, DType dtype) {
    int64_t count = size->tokens * size->width;
    Buffer *rows = buffer_random(name, dtype, count, huge_repeats(count), 2);
    for (int64_t i = 0; centred && i < count; i++)
        buffer_set(rows, i, rows->values[i] + 3);
    for (int64_t i = size->width; i < min64(2 * size->width, count); i++)
        buffer_set(rows, i, rows->values[i] * 1e-3);
    return rows;
}

static double mean_of(const double *x, int64_t width) {
    double sum = 0;
    for (int64_t i = 0; centred && i < width; i++)
        sum += x[i];
    return sum / (double)width;
}

static double inverse_rms_of(const double *x, int64_t width) {
    double squares = 0, mean = mean_of(x, width);
    for (int64_t i = 0; i < width; i++)
        squares += (x[i] - mean) * (x[i] - mean);
    return 1 / sqrt(squares / (double)width + EPSILON);
}

static void check_forward(const void *parameters, DType dtype) {
    const Case *size = parameters;
    const int64_t width = size->width;
    harness_prepare_norm(width);
    Buffer *in = make_rows("in", size, dtype);
    Buffer *branch = size->residual ? make_rows("branch", size, dtype) : NULL;
    Buffer *sum =
        size->residual == RESIDUAL_APART ? buffer_new("sum", dtype, in->count, in->repeats) : in;
    Buffer *weight = buffer_random("weight", dtype, width, 1, 2);
    Buffer *out = buffer_new("out", dtype, in->count, in->repeats);
    Buffer *inverse_rms = buffer_new("inverse_rms", DTYPE_F32, size->tokens, in->repeats);
    Buffer *means = buffer_new("mean", DTYPE_F32, size->tokens, in->repeats);
    Buffer *bias = buffer_random("bias", dtype, width, 1, 1);

    double *x = case_doubles(width), error = sum_slack(width, 1) + 4 * F32_ROUNDOFF;
    for (int64_t t = 0; t < size->tokens; t++) {
        for (int64_t i = 0, at = t * width; i < width; i++, at++) {
            x[i] = round_to(dtype, in->values[at] + (branch ? branch->values[at] : 0));
            if (branch)
                expect(sum, at, x[i], 0);
        }
        double scale = inverse_rms_of(x, width);
        expect(inverse_rms, t, scale, error * scale);
        /* The terms of the mean are all positive. */
        double mean = mean_of(x, width), mean_slack = sum_slack(width, mean);
        if (centred)
            expect(means, t, mean, mean_slack);
        for (int64_t i = 0; i < width; i++) {
            double factor = scale * (weight->values[i] + plus_one), value = (x[i] - mean) * factor;
            double shift = centred ? bias->values[i] : 0;
            expect(out, t * width + i, value + shift,
                   error * fabs(value) + mean_slack * fabs(factor) + F32_ROUNDOFF * fabs(shift));
        }
    }
    NormForward op = {.dtype = dtype,
                      .tokens = size->tokens * in->repeats,
                      .width = width,
                      .epsilon = EPSILON,
                      .in = in->data,
                      .branch = branch ? branch->data : NULL,
                      .weight = weight->data,
                      .sum = branch ? sum->data : NULL,
                      .out = out->data,
                      .inverse_rms = inverse_rms->data,
                      .mean = centred ? means->data : NULL,
                      .bias = centred ? bias->data : NULL,
                      .plus_one = plus_one};
    run(queue_norm_forward, &op);

    /* With nothing expected, normalising the stored sum again must leave every bit as it is. */
    op.in = sum->data, op.branch = NULL, op.sum = NULL;
    run(queue_norm_forward, &op);
}

typedef struct {
    Buffer *x, *d_out, *weight, *inverse_rms, *mean, *d_residual, *d_in, *d_weight;
    NormBackward op;
} Backward;

static Backward make_backward(const Case *size, DType dtype) {
    DType gradient_dtype = size->f32_gradient ? DTYPE_F32 : dtype;
    harness_prepare_norm(size->width);
    Backward b = {.x = make_rows("x", size, dtype)};
    int64_t count = b.x->count, repeats = b.x->repeats;
    b.d_out = buffer_random("d_out", dtype, count, repeats, 1);
    b.weight = buffer_random("weight", dtype, size->width, 1, 2);
    b.inverse_rms = buffer_new("inverse_rms", DTYPE_F32, size->tokens, repeats);
    b.mean = buffer_new("mean", DTYPE_F32, size->tokens, repeats);
    for (int64_t t = 0; t < size->tokens; t++) {
        buffer_set(b.inverse_rms, t, inverse_rms_of(b.x->values + t * size->width, size->width));
        buffer_set(b.mean, t, mean_of(b.x->values + t * size->width, size->width));
    }
    if (size->residual != NO_RESIDUAL)
        b.d_residual = buffer_random("d_residual", dtype, count, repeats, 1);
    bool in_place = b.d_residual && size->residual == RESIDUAL_IN_PLACE;
    b.d_in = in_place ? b.d_residual : buffer_new("d_in", dtype, count, repeats);
    b.d_weight = size->accumulate ? buffer_random("d_weight", gradient_dtype, size->width, 1, 1)
                                  : buffer_new("d_weight", gradient_dtype, size->width, 1);
    b.op = (NormBackward){.dtype = dtype,
                          .gradient_dtype = gradient_dtype,
                          .tokens = size->tokens * repeats,
                          .width = size->width,
                          .x = b.x->data,
                          .d_out = b.d_out->data,
                          .weight = b.weight->data,
                          .inverse_rms = b.inverse_rms->data,
                          .mean = centred ? b.mean->data : NULL,
                          .d_residual = b.d_residual ? b.d_residual->data : NULL,
                          .d_in = b.d_in->data,
                          .d_weight = b.d_weight->data,
                          .accumulate = size->accumulate,
                          .plus_one = plus_one};
    return b;
}

/* With r = inverse_rms and g = d_out · weight, the gradient is r·g − x·r³·mean(g·x). LayerNorm has
 * x less its mean, and also takes away r·mean(g). */
static void expect_input_gradient(const Backward *b, int64_t t) {
    const int64_t width = b->op.width;
    const double *x = b->x->values + t * width, *d_out = b->d_out->values + t * width;
    double r = b->inverse_rms->values[t], mean = 0, mean_magnitude = 0;
    double centre = b->mean->values[t], shift = 0, shift_magnitude = 0;
    for (int64_t i = 0; i < width; i++) {
        double g = d_out[i] * (b->weight->values[i] + plus_one) / (double)width,
               term = g * (x[i] - centre);
        shift += centred ? r * g : 0;
        shift_magnitude += centred ? fabs(r * g) : 0;
        mean += term;
        mean_magnitude += fabs(term);
    }
    for (int64_t i = 0; i < width; i++) {
        double residual = b->d_residual ? b->d_residual->values[t * width + i] : 0;
        double direct = r * d_out[i] * (b->weight->values[i] + plus_one),
               factor = (x[i] - centre) * r * r * r;
        double slack = sum_slack(3, fabs(residual) + fabs(direct) + fabs(factor * mean)) +
                       fabs(factor) * sum_slack(width, mean_magnitude) +
                       sum_slack(width, shift_magnitude);
        expect(b->d_in, t * width + i, residual + direct - shift - factor * mean, slack);
    }
}

static void check_backward(const void *parameters, DType dtype) {
    const Case *size = parameters;
    Backward b = make_backward(size, dtype);
    for (int64_t t = 0; t < size->tokens; t++)
        expect_input_gradient(&b, t);
    for (int64_t i = 0; i < size->width; i++) {
        double old = size->accumulate ? b.d_weight->values[i] : 0, sum = 0, magnitude = fabs(old);
        for (int64_t t = 0, at = i; t < size->tokens; t++, at += size->width) {
            double term = b.d_out->values[at] * (b.x->values[at] - b.mean->values[t]) *
                          b.inverse_rms->values[t];
            sum += term;
            magnitude += fabs(term);
        }
        expect(b.d_weight, i, old + sum * (double)b.x->repeats,
               repeated_sum_slack(size->tokens, b.x->repeats, magnitude));
    }
    run(queue_norm_backward, &b.op);
}

static const Case small_cases[] = {
    {1, 1, NO_RESIDUAL, false, false},          {3, 7, RESIDUAL_APART, true, false},
    {5, 64, RESIDUAL_IN_PLACE, true, true},     {37, 131, RESIDUAL_IN_PLACE, false, true},
    {4, 1536, NO_RESIDUAL, true, false},        {3, 4099, RESIDUAL_APART, false, false},
    {2, 8192, RESIDUAL_IN_PLACE, true, true},   {3, 20011, RESIDUAL_IN_PLACE, true, true},
    {1103, 264, RESIDUAL_IN_PLACE, true, true},
};
static const Case whole_vectors[] = {{3, 64, RESIDUAL_APART, true, true}};

static void norm_forward_is_right_and_can_be_recomputed(void **state) {
    (void)state;
    CHECK_BOTH_NORMS(check_forward, small_cases, PLACE_BOTH);
    CHECK_BOTH_NORMS(check_forward, whole_vectors, PLACE_EACH);
}

static void norm_backward_is_right(void **state) {
    (void)state;
    CHECK_BOTH_NORMS(check_backward, small_cases, PLACE_BOTH);
    CHECK_BOTH_NORMS(check_backward, whole_vectors, PLACE_EACH);
}

static void check_differences(void) {
    /* One row: the second is too small for the step that finite differences take. */
    static const Case size = {1, 19, NO_RESIDUAL, false, false};
    Backward b = make_backward(&size, DTYPE_F32);
    expect_anything(b.d_in, 0, b.d_in->count);
    expect_anything(b.d_weight, 0, b.d_weight->count);
    run(queue_norm_backward, &b.op);

    Buffer *out = buffer_new("out", DTYPE_F32, b.x->count, 1);
    NormForward op = {.dtype = DTYPE_F32,
                      .tokens = size.tokens,
                      .width = size.width,
                      .epsilon = EPSILON,
                      .in = b.x->data,
                      .weight = b.weight->data,
                      .out = out->data,
                      .inverse_rms = b.inverse_rms->data,
                      .mean = centred ? b.mean->data : NULL,
                      .bias = buffer_random("bias", DTYPE_F32, size.width, 1, 1)->data};
    const double *d_out = b.d_out->values;
    check_derivative(&(Derivative){queue_norm_forward, &op, b.x, out, d_out, b.d_in->values});
    check_derivative(
        &(Derivative){queue_norm_forward, &op, b.weight, out, d_out, b.d_weight->values});
    buffers_free();
}

static void norm_backward_matches_finite_differences(void **state) {
    (void)state;
    for (int kind = 0; kind < 2; kind++) {
        centred = kind;
        check_differences();
    }
}

static void norm_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{4096, 1536, RESIDUAL_APART, true, true},
                                 {1100, 4096, RESIDUAL_IN_PLACE, false, true},
                                 {600, 8192, RESIDUAL_IN_PLACE, true, false},
                                 {300, 16384, NO_RESIDUAL, true, true}};
    CHECK_BOTH_NORMS(check_forward, cases, PLACE_ALIGNED);
    CHECK_BOTH_NORMS(check_backward, cases, PLACE_ALIGNED);
}

static void norm_is_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{13, 8184, RESIDUAL_IN_PLACE, true, true}};
    CHECK_BOTH_NORMS(check_forward, cases, PLACE_ALIGNED);
    CHECK_BOTH_NORMS(check_backward, cases, PLACE_ALIGNED);
}

static void norm_adds_one_to_its_weight_in_fp32(void **state) {
    (void)state;
    static const Case cases[] = {{3, 7, RESIDUAL_APART, true, false},
                                 {2, 8200, NO_RESIDUAL, false, true}};
    centred = false, plus_one = true;
    CHECK_CASES(check_forward, cases, PLACE_BOTH);
    CHECK_CASES(check_backward, cases, PLACE_BOTH);
    plus_one = false;
}

static const RowDropout DROPOUT = {0.3f, 4, 6, {99, 4, .sequence_step = 3}};

/* By the dropout operation, into a new buffer. */
static Buffer *dropped(const Case *size, const Buffer *in) {
    Buffer *out = buffer_new("dropped", in->dtype, in->count, 1);
    expect_anything(out, 0, out->count);
    run(queue_dropout, &(Dropout){in->dtype, size->tokens, size->width, size->width,
                                  DROPOUT.seq_len, DROPOUT.first, .rate = DROPOUT.rate, .gain = 1,
                                  .place = DROPOUT.place, .in = in->data, .out = out->data});
    return out;
}

/* With nothing expected, the second run must leave every bit of the first. */
static void check_dropout_forward(const void *parameters, DType dtype) {
    const Case *size = parameters;
    Buffer *in = make_rows("in", size, dtype), *branch = make_rows("branch", size, dtype);
    Buffer *weight = buffer_random("weight", dtype, size->width, 1, 2);
    Buffer *results = buffer_new("sum and out", dtype, 2 * in->count, 1);
    Buffer *scales = buffer_new("scales", DTYPE_F32, (1 + centred) * size->tokens, 1);
    NormForward op = {dtype,
                      size->tokens,
                      size->width,
                      EPSILON,
                      in->data,
                      dropped(size, branch)->data,
                      weight->data,
                      .sum = results->data,
                      .out = dtype_at(dtype, results->data, in->count),
                      .inverse_rms = scales->data,
                      .mean = centred ? (float *)scales->data + size->tokens : NULL,
                      .bias = centred ? weight->data : NULL};
    expect_anything(results, 0, results->count);
    expect_anything(scales, 0, scales->count);
    run(queue_norm_forward, &op);
    op.branch = branch->data, op.dropout = DROPOUT;
    run(queue_norm_forward, &op);
}

static void check_dropout_backward(const void *parameters, DType dtype) {
    const Case *size = parameters;
    Backward b = make_backward(size, dtype);
    Buffer *d_branch = buffer_new("d_branch", dtype, b.x->count, 1);
    b.op.dropout = DROPOUT, b.op.d_branch = d_branch->data;
    for (int64_t t = 0; t < size->tokens; t++)
        expect_input_gradient(&b, t);
    expect_anything(b.d_weight, 0, b.d_weight->count);
    expect_anything(d_branch, 0, d_branch->count);
    run(queue_norm_backward, &b.op);
    expect_copy(d_branch, dropped(size, b.d_in));
    run(queue_norm_backward, &b.op);
}

static void norm_drops_out_as_the_dropout_operation_does(void **state) {
    (void)state;
    static const Case cases[] = {{11, 131, RESIDUAL_APART, false, true},
                                 {2, 8200, RESIDUAL_APART, false, false}};
    CHECK_BOTH_NORMS(check_dropout_forward, cases, PLACE_BOTH);
    CHECK_BOTH_NORMS(check_dropout_backward, cases, PLACE_BOTH);
}

const Test norm_tests[] = {TEST(MODE_SMALL, norm_drops_out_as_the_dropout_operation_does),
                           TEST(MODE_SMALL, norm_adds_one_to_its_weight_in_fp32),
                           TEST(MODE_SMALL, norm_forward_is_right_and_can_be_recomputed),
                           TEST(MODE_SMALL, norm_backward_is_right),
                           TEST(MODE_SMALL, norm_backward_matches_finite_differences),
                           TEST(MODE_LARGE, norm_is_right_at_model_sizes),
                           TEST(MODE_HUGE, norm_is_right_on_huge_tensors),
                           {0}};
