#include "tests/operations/harness.h"

/* Large enough to show beside the mean square. */
static const float EPSILON = 0.01f;

typedef struct {
    int64_t tokens, heads, head_size, stride;
    bool accumulate, f32_gradient;
} Case;

typedef struct {
    Buffer *x, *d_x, *saved, *weight, *d_weight;
    HeadNorm forward, backward;
} Operands;

static Operands make_operands(const Case *size, DType dtype) {
    const DType gradient_dtype = size->f32_gradient ? DTYPE_F32 : dtype;
    const int64_t width = size->heads * size->head_size,
                  repeats = huge_repeats(size->tokens * width);
    Operands o = {.x = buffer_matrix("x", dtype, size->tokens, width, size->stride, repeats)};
    o.d_x = buffer_matrix("d_x", dtype, size->tokens, width, size->stride, repeats);
    o.saved = buffer_new("saved", dtype, size->tokens * width, repeats);
    o.weight = buffer_random("weight", dtype, size->head_size, 1, 2);
    o.d_weight = size->accumulate ? buffer_random("d_weight", gradient_dtype, size->head_size, 1, 1)
                                  : buffer_new("d_weight", gradient_dtype, size->head_size, 1);
    o.forward = o.backward = (HeadNorm){dtype,          gradient_dtype, size->tokens * repeats,
                                        size->heads,    size->stride,   size->head_size,
                                        EPSILON,        o.x->data,      o.saved->data,
                                        o.weight->data, NULL,           size->accumulate,
                                        false};
    o.backward.x = o.d_x->data;
    o.backward.d_weight = o.d_weight->data;
    return o;
}

static double inverse_rms_of(const double *x, int64_t size) {
    double squares = 0;
    for (int64_t i = 0; i < size; i++)
        squares += x[i] * x[i];
    return 1 / sqrt(squares / (double)size + EPSILON);
}

static void check_weighted(const Case *shape, DType dtype, bool plus_one, bool has_weight) {
    const int64_t size = shape->head_size, rows = shape->tokens * shape->heads;
    const double error = sum_slack(size, 1) + 4 * F32_ROUNDOFF;
    Operands o = make_operands(shape, dtype);
    double *weight = case_doubles(size);
    for (int64_t i = 0; i < size; i++)
        weight[i] = (has_weight ? o.weight->values[i] : 0) + plus_one;
    o.forward.plus_one = o.backward.plus_one = plus_one;
    if (!has_weight)
        o.forward.weight = o.backward.weight = o.backward.d_weight = NULL;
    for (int64_t row = 0; row < rows; row++) {
        int64_t at = row / shape->heads * shape->stride + row % shape->heads * size;
        const double *x = o.x->values + at, r = inverse_rms_of(x, size);
        for (int64_t i = 0; i < size; i++) {
            expect(o.saved, row * size + i, x[i], 0);
            expect(o.x, at + i, x[i] * r * weight[i], error * fabs(x[i] * r * weight[i]));
        }
    }
    run(queue_head_norm_forward, &o.forward);

    double *sums = case_doubles(size), *magnitudes = case_doubles(size);
    for (int64_t row = 0; row < rows; row++) {
        int64_t at = row / shape->heads * shape->stride + row % shape->heads * size;
        const double *x = o.saved->values + row * size, *d_out = o.d_x->values + at;
        double r = inverse_rms_of(x, size), mean = 0, magnitude = 0;
        for (int64_t i = 0; i < size; i++) {
            mean += d_out[i] * weight[i] * x[i] / (double)size;
            magnitude += fabs(d_out[i] * weight[i] * x[i]) / (double)size;
            sums[i] += d_out[i] * x[i] * r;
            magnitudes[i] += fabs(d_out[i] * x[i] * r);
        }
        for (int64_t i = 0; i < size; i++) {
            double direct = r * d_out[i] * weight[i], factor = x[i] * r * r * r;
            expect(o.d_x, at + i, direct - factor * mean,
                   error * (fabs(direct) + 4 * fabs(factor) * magnitude));
        }
    }
    for (int64_t i = 0; has_weight && i < size; i++) {
        double old = shape->accumulate ? o.d_weight->values[i] : 0, repeats = (double)o.x->repeats;
        expect(o.d_weight, i, old + sums[i] * repeats,
               repeated_sum_slack(rows, o.x->repeats, fabs(old) + magnitudes[i]) +
                   error * magnitudes[i] * repeats);
    }
    run(queue_head_norm_backward, &o.backward);
}

static void check_head_norm(const void *parameters, DType dtype) {
    check_weighted(parameters, dtype, false, true);
}

static void check_plus_one(const void *parameters, DType dtype) {
    check_weighted(parameters, dtype, true, true);
}

static void check_weightless(const void *parameters, DType dtype) {
    check_weighted(parameters, dtype, true, false);
}

static void head_norm_adds_one_to_its_weight_or_has_none(void **state) {
    (void)state;
    static const Case cases[] = {{7, 3, 5, 25, true, false}, {3, 2, 512, 1032, false, true}};
    CHECK_CASES(check_plus_one, cases, PLACE_BOTH);
    CHECK_CASES(check_weightless, cases, PLACE_BOTH);
}

static void head_norm_changes_only_the_named_heads(void **state) {
    (void)state;
    static const Case cases[] = {{1, 1, 2, 2, false, false},    {7, 3, 6, 25, true, false},
                                 {5, 3, 80, 480, false, true},  {45, 3, 128, 512, true, true},
                                 {3, 1, 256, 257, true, false}, {3, 2, 512, 1024, true, true}};
    CHECK_CASES(check_head_norm, cases, PLACE_BOTH);
    static const Case whole_vectors[] = {{3, 2, 64, 256, true, true}};
    CHECK_CASES(check_head_norm, whole_vectors, PLACE_EACH);
}

/* The norm is in place, so the forward pass works on a copy of its input. */
typedef struct {
    Copy copy;
    HeadNorm norm;
} CopyAndNorm;

static void queue_copy_and_norm(const void *op) {
    queue_copy(&((const CopyAndNorm *)op)->copy);
    queue_head_norm_forward(&((const CopyAndNorm *)op)->norm);
}

static void head_norm_backward_matches_finite_differences(void **state) {
    (void)state;
    Operands o = make_operands(&(Case){2, 2, 6, 12, false, false}, DTYPE_F32);
    const int64_t count = o.x->count;
    Buffer *in = buffer_random("in", DTYPE_F32, count, 1, 2);
    double *d_out = memcpy(case_doubles(count), o.d_x->values, sizeof(double) * (size_t)count);
    CopyAndNorm op = {{COPY_ON_DEVICE, o.x->data, in->data, 4 * count}, o.forward};
    expect_anything(o.x, 0, count);
    expect_anything(o.saved, 0, count);
    run(queue_copy_and_norm, &op);
    expect_anything(o.d_x, 0, count);
    expect_anything(o.d_weight, 0, o.d_weight->count);
    run(queue_head_norm_backward, &o.backward);
    check_derivative(&(Derivative){queue_copy_and_norm, &op, in, o.x, d_out, o.d_x->values});
    check_derivative(
        &(Derivative){queue_copy_and_norm, &op, o.weight, o.x, d_out, o.d_weight->values});
}

static void head_norm_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{1031, 16, 128, 4096, true, true}};
    CHECK_CASES(check_head_norm, cases, PLACE_ALIGNED);
}

static void head_norm_is_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{13, 8, 128, 1024, true, true}};
    CHECK_CASES(check_head_norm, cases, PLACE_ALIGNED);
}

const Test head_norm_tests[] = {TEST(MODE_SMALL, head_norm_adds_one_to_its_weight_or_has_none),
                                TEST(MODE_SMALL, head_norm_changes_only_the_named_heads),
                                TEST(MODE_SMALL, head_norm_backward_matches_finite_differences),
                                TEST(MODE_LARGE, head_norm_is_right_at_model_sizes),
                                TEST(MODE_HUGE, head_norm_is_right_on_huge_tensors),
                                {0}};
