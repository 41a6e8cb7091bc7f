#include "tests/operations/harness.h"

typedef struct {
    int64_t m, n, k;
    float scale; /* of b; 0 for none */
} Case;

static void queue_biased_matmul(const void *op) {
    harness.backend->biased_matmul(harness.device, op);
}

static void check_typed(const Case *size, DType operands, DType dtype) {
    const int64_t m = size->m, n = size->n, k = size->k;
    Buffer *a = buffer_random("a", operands, m * k, 1, 1),
           *b = buffer_random("b", operands, n * k, 1, 1);
    Buffer *bias = buffer_random("bias", dtype, n, 1, 4), *c = buffer_new("c", dtype, m * n, 1);
    Buffer *scale = buffer_new("scale", DTYPE_F32, 1, 1);
    buffer_set(scale, 0, size->scale != 0 ? size->scale : 1);
    for (int64_t i = 0; i < m * n; i++) {
        double sum = 0, magnitude = fabs(bias->values[i % n]);
        for (int64_t j = 0; j < k; j++) {
            double term = a->values[i / n * k + j] * b->values[i % n * k + j] * scale->values[0];
            sum += term, magnitude += fabs(term);
        }
        expect(c, i, sum + bias->values[i % n],
               sum_slack(k + 1, magnitude) + early_rounding(dtype, sum) +
                   (dtype_is_fp8(operands) ? fp8_sum_slack(magnitude) : 0));
    }
    const Matmul op = {m,
                       n,
                       k,
                       {a->data, operands, k, false, NULL},
                       {b->data, operands, k, true, NULL},
                       c->data,
                       dtype,
                       n,
                       .accumulate = false};
    BiasedMatmul biased = {op, bias->data};
    if (size->scale != 0)
        biased.matmul.b.scale = scale->data;
    run(queue_biased_matmul, &biased);
}

static void check(const void *size, DType dtype) {
    check_typed(size, dtype, dtype);
}

static void check_fp8(const void *size, DType dtype) {
    check_typed(size, DTYPE_E4M3, dtype);
}

static void biased_matmul_adds_the_bias_to_every_row(void **state) {
    (void)state;
    static const Case cases[] = {
        {1, 1, 1, 0}, {7, 13, 5, 0}, {32, 32, 16, 0}, {24, 72, 264, 0}, {7, 13, 5, 0.3f}};
    CHECK_CASES(check, cases, PLACE_EACH);
    static const Case fp8_cases[] = {{7, 32, 16, 0.3f}, {7, 13, 16, 0.3f}};
    if (harness.has_fp8) {
        harness_prepare_fp8();
        CHECK_CASES_WITHOUT_F16(check_fp8, fp8_cases, PLACE_EACH);
    }
}

static void biased_matmul_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{256, 2304, 768, 0}};
    CHECK_CASES(check, cases, PLACE_ALIGNED);
}

const Test biased_matmul_tests[] = {TEST(MODE_SMALL, biased_matmul_adds_the_bias_to_every_row),
                                    TEST(MODE_LARGE, biased_matmul_is_right_at_model_sizes),
                                    {0}};
