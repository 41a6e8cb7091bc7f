#include "tests/operations/harness.h"

typedef struct {
    int64_t tokens, width, in_stride, out_stride; /* an out_stride of 0 is in place */
    float factor, soft_cap;
    bool weighted, accumulate;
} Case;

static void check_scale(const void *parameters, DType dtype) {
    const Case *size = parameters;
    const int64_t repeats = huge_repeats(size->tokens * size->width);
    const int64_t out_stride = size->out_stride ? size->out_stride : size->in_stride;
    Buffer *in = buffer_matrix("in", dtype, size->tokens, size->width, size->in_stride, repeats);
    Buffer *out = size->out_stride
                      ? buffer_matrix("out", dtype, size->tokens, size->width, out_stride, repeats)
                      : in;
    Buffer *weight = buffer_random("weight", dtype, 1, 1, 2);
    Buffer *rows = size->weighted && size->accumulate
                       ? buffer_random("row_factors", DTYPE_F32, size->tokens, repeats, 2)
                       : NULL;
    const double factor = size->factor * (size->weighted ? weight->values[0] : 1),
                 cap = size->soft_cap;
    for (int64_t t = 0; t < size->tokens; t++)
        for (int64_t i = 0; i < size->width; i++) {
            double y = in->values[t * size->in_stride + i] * factor * (rows ? rows->values[t] : 1);
            double old = size->accumulate ? out->values[t * out_stride + i] : 0;
            y = cap > 0 ? cap * tanh(y / cap) : y;
            expect(out, t * out_stride + i, old + y,
                   sum_slack(2, fabs(old) + fabs(y)) + (cap > 0 ? exp_error(0) * fabs(y) : 0));
        }
    run(queue_scale,
        &(Scale){dtype, size->tokens * repeats, size->width, size->in_stride, out_stride,
                 size->factor, size->soft_cap, size->weighted ? weight->data : NULL, in->data,
                 out->data, size->accumulate, rows ? rows->data : NULL});
}

static void scale_multiplies_caps_and_adds_only_its_columns(void **state) {
    (void)state;
    static const Case cases[] = {{7, 13, 20, 17, 0.3f, 0, true, true},
                                 {1, 1, 1, 1, 1, 0, false, false},
                                 {5, 4104, 4104, 0, 40, 30, false, false},
                                 {3, 64, 72, 0, 1e4f, 2, false, false},
                                 {3, 100, 128, 104, 1e-3f, 30, true, false}};
    CHECK_CASES(check_scale, cases, PLACE_BOTH);
}

static void scale_is_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{13, 1024, 1024, 0, 9, 5, false, false}};
    CHECK_CASES(check_scale, cases, PLACE_ALIGNED);
}

/* The first element is at the limit, where the gradient passes, and the last is NaN, which stays.
 */
static void check_clip(const void *parameters, DType dtype) {
    const int64_t count = *(const int64_t *)parameters;
    const float limit = 1.25f;
    Buffer *x = buffer_random("x", dtype, count, 1, 2),
           *d_x = buffer_random("d_x", dtype, count, 1, 1);
    Buffer *saved = buffer_new("saved", dtype, count, 1);
    buffer_set(x, count - 1, NAN);
    buffer_set(x, 0, -limit);
    for (int64_t i = 0; i < count; i++) {
        expect(saved, i, x->values[i], 0);
        expect(x, i, fabs(x->values[i]) > limit ? copysign(limit, x->values[i]) : x->values[i], 0);
    }
    run(queue_clip_forward, &(Clip){dtype, count, limit, x->data, saved->data});
    for (int64_t i = 0; i < count; i++)
        expect(d_x, i, fabs(saved->values[i]) > limit ? 0 : d_x->values[i], 0);
    run(queue_clip_backward, &(Clip){dtype, count, limit, d_x->data, saved->data});
}

static void clip_bounds_values_and_stops_their_gradients(void **state) {
    (void)state;
    static const int64_t counts[] = {37, 1, 20011};
    CHECK_CASES(check_clip, counts, PLACE_BOTH);
}

static void check_tanh_backward(const void *parameters, DType dtype) {
    const int64_t count = *(const int64_t *)parameters;
    Buffer *out = buffer_random("out", dtype, count, 1, 0.5),
           *gradient = buffer_random("gradient", dtype, count, 1, 1);
    for (int64_t i = 0; i < count; i++) {
        const double given = gradient->values[i], square = out->values[i] * out->values[i];
        expect(gradient, i, given * (1 - square), 3 * FLT_EPSILON * fabs(given) * (1 + square));
    }
    run(queue_tanh_backward, &(TanhBackward){dtype, count, out->data, gradient->data});
}

static void tanh_passes_its_gradient_by_its_slope(void **state) {
    (void)state;
    static const int64_t counts[] = {37, 1, 20011};
    CHECK_CASES(check_tanh_backward, counts, PLACE_BOTH);
}

const Test scaling_tests[] = {TEST(MODE_SMALL, scale_multiplies_caps_and_adds_only_its_columns),
                              TEST(MODE_SMALL, clip_bounds_values_and_stops_their_gradients),
                              TEST(MODE_SMALL, tanh_passes_its_gradient_by_its_slope),
                              TEST(MODE_HUGE, scale_is_right_on_huge_tensors),
                              {0}};
