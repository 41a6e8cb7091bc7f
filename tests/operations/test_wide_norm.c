#include "tests/operations/harness.h"

/* Large enough to show beside the mean square. */
static const float EPSILON = 0.01f;

typedef struct {
    int64_t tokens, width, stride;
    bool accumulate, f32_gradient;
} Case;

typedef struct {
    const Case *size;
    Buffer *x, *d_x, *saved, *weight, *d_weight, *squares, *dots;
    WideNorm op;
} Operands;

/* Checks this rank's sums, and then adds those of another. */
static void check_sums(const Operands *o, bool dots) {
    const Case *size = o->size;
    Buffer *sums = dots ? o->dots : o->squares;
    for (int64_t t = 0; t < size->tokens; t++) {
        double sum = 0, magnitude = 0;
        for (int64_t i = 0; i < size->width; i++) {
            double x = (dots ? o->d_x : o->x)->values[t * size->stride + i];
            double term =
                x * (dots ? o->weight->values[i] * o->saved->values[t * size->width + i] : x);
            sum += term, magnitude += fabs(term);
        }
        expect(sums, t, sum, sum_slack(size->width, magnitude));
    }
    run(queue_wide_norm_sums, &o->op);
    for (int64_t t = 0; t < size->tokens; t++)
        buffer_set(sums, t, sums->values[t] + case_random());
}

static double inverse_rms_of(const Operands *o, int64_t t) {
    return 1 / sqrt(o->squares->values[t] / (double)o->op.whole_width + EPSILON);
}

static void check_forward(const Operands *o) {
    const Case *size = o->size;
    for (int64_t t = 0; t < size->tokens; t++)
        for (int64_t i = 0; i < size->width; i++) {
            double x = o->x->values[t * size->stride + i],
                   out = x * inverse_rms_of(o, t) * o->weight->values[i];
            expect(o->saved, t * size->width + i, x, 0);
            expect(o->x, t * size->stride + i, out, 8 * F32_ROUNDOFF * fabs(out));
        }
    run(queue_wide_norm_forward, &o->op);
}

static void check_backward(const Operands *o) {
    const Case *size = o->size;
    for (int64_t i = 0; i < size->width; i++) {
        double sum = size->accumulate ? o->d_weight->values[i] : 0, magnitude = fabs(sum);
        for (int64_t t = 0; t < size->tokens; t++) {
            double r = inverse_rms_of(o, t), x = o->saved->values[t * size->width + i];
            double d_out = o->d_x->values[t * size->stride + i],
                   direct = r * d_out * o->weight->values[i];
            double through = x * r * r * r * o->dots->values[t] / (double)o->op.whole_width;
            expect(o->d_x, t * size->stride + i, direct - through,
                   16 * F32_ROUNDOFF * (fabs(direct) + fabs(through)));
            sum += d_out * x * r, magnitude += fabs(d_out * x * r);
        }
        expect(o->d_weight, i, sum,
               sum_slack(size->tokens, magnitude) + 4 * F32_ROUNDOFF * magnitude);
    }
    run(queue_wide_norm_backward, &o->op);
}

static void check_wide_norm(const void *parameters, DType dtype) {
    const Case *size = parameters;
    const DType gradient_dtype = size->f32_gradient ? DTYPE_F32 : dtype;
    harness_prepare_norm(size->width);
    Operands o = {.size = size,
                  .x = buffer_matrix("x", dtype, size->tokens, size->width, size->stride, 1)};
    o.d_x = buffer_matrix("d_x", dtype, size->tokens, size->width, size->stride, 1);
    o.saved = buffer_new("saved", dtype, size->tokens * size->width, 1);
    o.weight = buffer_random("weight", dtype, size->width, 1, 2);
    o.d_weight = size->accumulate ? buffer_random("d_weight", gradient_dtype, size->width, 1, 1)
                                  : buffer_new("d_weight", gradient_dtype, size->width, 1);
    o.squares = buffer_new("squares", DTYPE_F32, size->tokens, 1);
    o.dots = buffer_new("dots", DTYPE_F32, size->tokens, 1);
    o.op = (WideNorm){.dtype = dtype,
                      .gradient_dtype = gradient_dtype,
                      .tokens = size->tokens,
                      .width = size->width,
                      .stride = size->stride,
                      .whole_width = 2 * size->width,
                      .epsilon = EPSILON,
                      .x = o.x->data,
                      .saved = o.saved->data,
                      .weight = o.weight->data,
                      .squares = o.squares->data,
                      .accumulate = size->accumulate};
    check_sums(&o, false);
    check_forward(&o);
    o.op.x = o.d_x->data, o.op.dots = o.dots->data, o.op.d_weight = o.d_weight->data;
    check_sums(&o, true);
    check_backward(&o);
}

static void wide_norm_takes_its_sums_from_all_ranks(void **state) {
    (void)state;
    static const Case cases[] = {{7, 18, 25, true, false},
                                 {1, 1, 1, false, false},
                                 {5, 4104, 6144, false, true},
                                 {1100, 24, 32, true, true}};
    CHECK_CASES(check_wide_norm, cases, PLACE_BOTH);
}

const Test wide_norm_tests[] = {TEST(MODE_SMALL, wide_norm_takes_its_sums_from_all_ranks), {0}};
