#include "tests/operations/harness.h"

DEFINE_QUEUE(gelu_matmul)
DEFINE_QUEUE(batched_matmul)

typedef struct {
    double value, magnitude; /* the second is of the terms' absolute values */
} Dot;

/* Element (row, column) of a·b, for matrices that begin at `a` and `b`. */
static Dot dot_of(const Matmul *op, const double *a, const double *b, int64_t row, int64_t column) {
    Dot dot = {0};
    for (int64_t i = 0; i < op->k; i++) {
        double term = a[op->a.transposed ? i * op->a.stride + row : row * op->a.stride + i] *
                      b[op->b.transposed ? column * op->b.stride + i : i * op->b.stride + column];
        dot.value += term, dot.magnitude += fabs(term);
    }
    return dot;
}

typedef struct {
    int64_t m, n, k;
    bool biased;
} GeluCase;

/* GELU's slope is at most this. */
static const double STEEPEST = 1.13;
/* Of the hardware's tanh, which an epilogue in bf16 may use. */
static const double TANH_ERROR = 0x1p-11;

static void check_gelu(const GeluCase *size, DType dtype, bool backward) {
    const int64_t m = size->m, n = size->n, k = size->k;
    const double root = sqrt(2 / M_PI), error = dtype == DTYPE_BF16 ? TANH_ERROR : 8 * F32_ROUNDOFF;
    Buffer *a = buffer_random("a", dtype, m * k, 1, 1),
           *b = buffer_random("b", dtype, n * k, 1, 4 / sqrt((double)k));
    Buffer *c = buffer_new("c", dtype, m * n, 1), *bias = buffer_random("bias", dtype, n, 1, 1);
    Buffer *in =
        backward ? buffer_random("in", dtype, m * n, 1, 4) : buffer_new("in", dtype, m * n, 1);
    const GeluMatmul op = {{m,
                            n,
                            k,
                            {a->data, dtype, k, false, NULL},
                            {b->data, dtype, backward ? n : k, !backward, NULL},
                            c->data,
                            dtype,
                            n,
                            .accumulate = false},
                           size->biased && !backward ? bias->data : NULL,
                           in->data,
                           backward};
    for (int64_t i = 0; i < m * n; i++) {
        Dot dot = dot_of(&op.matmul, a->values, b->values, i / n, i % n);
        double added = op.bias ? bias->values[i % n] : 0,
               x = backward ? in->values[i] : dot.value + added;
        double slack =
            sum_slack(k + 1, dot.magnitude + fabs(added)) + early_rounding(dtype, dot.value);
        double t = tanh(root * (x + 0.044715 * x * x * x)),
               inner = root * (1 + 3 * 0.044715 * x * x);
        double phi = (1 + t) / 2, slope = phi + x * (1 - t * t) / 2 * inner;
        if (backward) {
            expect(c, i, dot.value * slope,
                   STEEPEST * slack + error * fabs(dot.value) * (1 + fabs(x) * inner));
            continue;
        }
        expect(in, i, x, slack);
        expect(c, i, x * phi, STEEPEST * (slack + early_rounding(dtype, x)) + error * fabs(x));
    }
    run(queue_gelu_matmul, &op);
}

static void check_gelu_forward(const void *parameters, DType dtype) {
    check_gelu(parameters, dtype, false);
}

static void check_gelu_backward(const void *parameters, DType dtype) {
    check_gelu(parameters, dtype, true);
}

static void gelu_matmul_is_right_both_ways(void **state) {
    (void)state;
    static const GeluCase cases[] = {{24, 72, 40, true}, {7, 13, 5, true}, {9, 32, 264, false}};
    CHECK_CASES(check_gelu_forward, cases, PLACE_EACH);
    CHECK_CASES(check_gelu_backward, cases, PLACE_EACH);
}

static void gelu_matmul_is_right_at_model_sizes(void **state) {
    (void)state;
    static const GeluCase cases[] = {{256, 3072, 768, true}};
    CHECK_CASES(check_gelu_forward, cases, PLACE_ALIGNED);
    CHECK_CASES(check_gelu_backward, cases, PLACE_ALIGNED);
}

typedef struct {
    int64_t count, m, n, k;
    bool transpose_a, transpose_b, accumulate;
    float factor;
} BatchCase;

/* The matrices of a and of c lie side by side, as LoRA's do, and those of b one after another. */
static void check_batch(const void *parameters, DType dtype) {
    const BatchCase *size = parameters;
    const int64_t count = size->count, m = size->m, n = size->n, k = size->k;
    const int64_t a_width = size->transpose_a ? m : k;
    Buffer *a = buffer_random("a", dtype, count * m * k, 1, 1),
           *b = buffer_random("b", dtype, count * n * k, 1, 1);
    Buffer *c = size->accumulate ? buffer_random("c", dtype, count * m * n, 1, 1)
                                 : buffer_new("c", dtype, count * m * n, 1);
    const BatchedMatmul op = {{m,
                               n,
                               k,
                               {a->data, dtype, count * a_width, size->transpose_a, NULL},
                               {b->data, dtype, size->transpose_b ? k : n, size->transpose_b, NULL},
                               c->data,
                               dtype,
                               count * n,
                               .accumulate = size->accumulate},
                              count,
                              a_width,
                              n * k,
                              n,
                              size->factor};
    for (int64_t i = 0; i < c->count; i++) {
        int64_t part = i / n % count;
        Dot dot = dot_of(&op.matmul, a->values + part * op.a_step, b->values + part * op.b_step,
                         i / n / count, i % n);
        double old = size->accumulate ? c->values[i] : 0, value = op.factor * dot.value;
        expect(c, i, old + value,
               sum_slack(k + 1, op.factor * dot.magnitude + fabs(old)) +
                   (op.factor != 1 ? early_rounding(dtype, value) : 0));
    }
    run(queue_batched_matmul, &op);
}

static void batched_matmul_multiplies_each_pair_and_scales(void **state) {
    (void)state;
    static const BatchCase cases[] = {{2, 24, 8, 40, false, false, false, 0.3f},
                                      {3, 9, 13, 5, false, true, true, 1},
                                      {2, 40, 8, 24, true, false, true, 1},
                                      {1, 7, 16, 264, false, true, false, 2.5f}};
    CHECK_CASES(check_batch, cases, PLACE_EACH);
}

static void batched_matmul_is_right_at_model_sizes(void **state) {
    (void)state;
    static const BatchCase cases[] = {{2, 512, 14336, 16, false, true, true, 1},
                                      {2, 512, 16, 14336, false, false, false, 2},
                                      {2, 14336, 16, 512, true, false, true, 1}};
    CHECK_CASES(check_batch, cases, PLACE_ALIGNED);
}

const Test gelu_matmul_tests[] = {TEST(MODE_SMALL, gelu_matmul_is_right_both_ways),
                                  TEST(MODE_LARGE, gelu_matmul_is_right_at_model_sizes),
                                  {0}};
const Test batched_matmul_tests[] = {
    TEST(MODE_SMALL, batched_matmul_multiplies_each_pair_and_scales),
    TEST(MODE_LARGE, batched_matmul_is_right_at_model_sizes),
    {0}};
