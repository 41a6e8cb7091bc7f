/* The amax of a tensor, by itself and from the kernels that write the tensor. */
#include "tests/operations/harness.h"

typedef struct {
    int64_t rows, columns, gap;
    double before; /* the amax that is raised */
    double last;   /* of the input's elements, unless it is 0 */
} Case;

/* NaN is the largest. */
static double larger_magnitude(double amax, double value) {
    return isnan(amax) || fabs(value) <= amax ? amax : fabs(value);
}

static void check_amax(const void *parameters, DType dtype) {
    const Case *size = parameters;
    const int64_t stride = size->columns + size->gap, repeats = huge_repeats(size->rows * stride);
    Buffer *x = buffer_matrix("x", dtype, size->rows, size->columns, stride, repeats);
    Buffer *amax = buffer_scalar("amax", size->before);
    if (size->last != 0)
        buffer_set(x, x->count - size->gap - 1, size->last);
    double largest = size->before;
    for (int64_t i = 0; i < x->count; i++)
        if (i % stride < size->columns)
            largest = larger_magnitude(largest, x->values[i]);
    expect(amax, 0, largest, 0);
    run(queue_amax,
        &(Amax){dtype, size->rows * repeats, size->columns, stride, x->data, amax->data});
}

static void amax_rises_to_the_largest_magnitude(void **state) {
    (void)state;
    static const Case cases[] = {
        {7, 4099, 5, 0, -3},      {1, 1, 0, 0, 0},           {9, 13, 0, 0.25, 0}, {9, 13, 3, 2, 0},
        {3, 64, 0, 0, -INFINITY}, {3, 64, 0, INFINITY, NAN}, {3, 5, 0, NAN, 0}};
    CHECK_CASES_WITHOUT_F16(check_amax, cases, PLACE_BOTH);
}

/* The operations' own tests check their outputs. */
static void check_written(Queue queue, const void *op, Buffer *out, Buffer *amax,
                          const Case *size) {
    buffer_set(amax, 0, size->before);
    buffers_upload();
    queue(op);
    buffer_download(out);
    buffer_download(amax);
    double largest = size->before;
    for (int64_t i = 0; i < out->count; i++)
        largest = larger_magnitude(largest, out->values[i]);
    if (isnan(largest) ? !isnan(amax->values[0]) : amax->values[0] != largest)
        case_fail("the amax of %s is %.9g, not %.9g", out->name, amax->values[0], largest);
}

static Buffer *input_of(const Case *size, DType dtype, int64_t count) {
    Buffer *in = buffer_random("in", dtype, count, 1, 3);
    if (size->last != 0)
        buffer_set(in, count - 1, size->last);
    return in;
}

static void check_activations(const void *parameters, DType dtype) {
    const Case *size = parameters;
    const int64_t count = size->rows * size->columns;
    Buffer *in = input_of(size, dtype, 2 * count), *amax = buffer_scalar("amax", 0);
    Buffer *d_out = buffer_random("d_out", dtype, 2 * count, 1, 1);
    Buffer *narrow = buffer_new("out", dtype, count, 1),
           *wide = buffer_new("result", dtype, 2 * count, 1);
    for (GateKind gate = GATE_SILU; gate <= GATE_CLAMPED; gate++) {
        const Swiglu op = {.dtype = dtype,
                           .tokens = size->rows,
                           .width = size->columns,
                           .gate_up = in->data,
                           .out = narrow->data,
                           .d_out = d_out->data,
                           .d_gate_up = wide->data,
                           .gate = gate,
                           .amax = amax->data};
        check_written(queue_swiglu_forward, &op, narrow, amax, size);
        check_written(queue_swiglu_backward, &op, wide, amax, size);
    }
    const Gelu op = {.dtype = dtype,
                     .count = 2 * count,
                     .in = in->data,
                     .out = wide->data,
                     .d_out = d_out->data,
                     .d_in = wide->data,
                     .amax = amax->data};
    check_written(queue_gelu_forward, &op, wide, amax, size);
    check_written(queue_gelu_backward, &op, wide, amax, size);
}

/* The rows' mean is far from 0, so that LayerNorm gives most where a pack reaches past a row. */
static void check_norms(const void *parameters, DType dtype) {
    const Case *size = parameters;
    const int64_t tokens = size->rows, width = size->columns;
    harness_prepare_norm(width);
    Buffer *x = input_of(size, dtype, tokens * width), *amax = buffer_scalar("amax", 0);
    for (int64_t i = 0; i < x->count; i++)
        buffer_set(x, i, x->values[i] + 20);
    Buffer *d_out = buffer_random("d_out", dtype, x->count, 1, 1);
    Buffer *weight = buffer_random("weight", dtype, width, 1, 1);
    Buffer *out = buffer_new("out", dtype, x->count, 1),
           *d_weight = buffer_new("d_weight", dtype, width, 1);
    Buffer *d_branch = buffer_new("d_branch", dtype, x->count, 1);
    Buffer *inverse_rms = buffer_new("inverse_rms", DTYPE_F32, tokens, 1);
    Buffer *mean = buffer_new("mean", DTYPE_F32, tokens, 1);
    for (int centred = 0; centred < 2; centred++) {
        const NormForward forward = {.dtype = dtype,
                                     .tokens = tokens,
                                     .width = width,
                                     .epsilon = 1e-5f,
                                     .in = x->data,
                                     .weight = weight->data,
                                     .out = out->data,
                                     .inverse_rms = inverse_rms->data,
                                     .mean = centred ? mean->data : NULL,
                                     .bias = centred ? weight->data : NULL,
                                     .amax = amax->data};
        check_written(queue_norm_forward, &forward, out, amax, size);
        buffer_download(inverse_rms);
        buffer_download(mean);
        NormBackward backward = {.dtype = dtype,
                                 .gradient_dtype = dtype,
                                 .tokens = tokens,
                                 .width = width,
                                 .x = x->data,
                                 .d_out = d_out->data,
                                 .weight = weight->data,
                                 .inverse_rms = forward.inverse_rms,
                                 .mean = forward.mean,
                                 .d_in = out->data,
                                 .d_weight = d_weight->data,
                                 .amax = amax->data};
        check_written(queue_norm_backward, &backward, out, amax, size);
        backward.dropout = (RowDropout){.rate = 0.3f, .seq_len = tokens, .place = {.key = 1}};
        backward.d_branch = d_branch->data;
        check_written(queue_norm_backward, &backward, d_branch, amax, size);
    }
}

static void kernels_give_the_amax_of_what_they_store(void **state) {
    (void)state;
    static const Case cases[] = {{37, 83, 0, 0, 0},  {1, 3, 0, 0, 0},         {2, 8203, 0, 0, 90},
                                 {3, 16, 0, 1e6, 0}, {3, 16, 0, 0, INFINITY}, {3, 16, 0, 0, NAN}};
    CHECK_CASES_WITHOUT_F16(check_activations, cases, PLACE_ALIGNED);
    CHECK_CASES_WITHOUT_F16(check_norms, cases, PLACE_ALIGNED);
}

static void amax_is_right_at_model_sizes(void **state) {
    (void)state;
    static const Case cases[] = {{509, 1536, 512, 0, -7}};
    CHECK_CASES_WITHOUT_F16(check_amax, cases, PLACE_ALIGNED);
    CHECK_CASES_WITHOUT_F16(check_activations, cases, PLACE_ALIGNED);
    CHECK_CASES_WITHOUT_F16(check_norms, cases, PLACE_ALIGNED);
}

static void amax_is_right_on_huge_tensors(void **state) {
    (void)state;
    static const Case cases[] = {{13, 1536, 0, 0, 5}, {13, 1536, 8, 0, 5}};
    CHECK_CASES_WITHOUT_F16(check_amax, cases, PLACE_ALIGNED);
}

const Test amax_tests[] = {TEST(MODE_SMALL, amax_rises_to_the_largest_magnitude),
                           TEST(MODE_SMALL, kernels_give_the_amax_of_what_they_store),
                           TEST(MODE_LARGE, amax_is_right_at_model_sizes),
                           TEST(MODE_HUGE, amax_is_right_on_huge_tensors),
                           {0}};
