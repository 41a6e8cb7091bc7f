/* Checks any back end against references written from the comments in kernels/operations/.
 *
 * A case makes buffers, says what it expects of each element that the operation should write, and
 * calls run(). Every other byte, inputs, gaps between rows and guards included, must stay as it
 * was. An expectation is an exact value and a slack for fp32 arithmetic; the stored result must be
 * the rounding of some value within that slack, so 16 bits get no tolerance of their own.
 */
#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#undef fail /* base/error.h has its own */

#include "kernels/device.h"

typedef enum { MODE_SMALL, MODE_LARGE, MODE_HUGE, MODE_TIME } Mode;

typedef struct {
    const Backend *backend;
    Device *device;
    DeviceSettings settings;
    bool has_fp8;
    Mode mode;
    int64_t huge_elements; /* which a huge tensor exceeds */
    int one_in; /* of the cases outside the core, a seeded sample of one in this many runs */
    /* Of the running test: */
    const char *test;
    int64_t sampled_cases;           /* met so far, whether they ran or not */
    int cases_taken, cases_left_out; /* of attention: that ran, and that cuDNN cannot take */
    /* Of the running case: */
    char label[128];
    uint32_t misaligned; /* bit i: the i-th buffer starts one element past a boundary */
    bool bits_may_vary;  /* between two runs */
} Harness;

extern Harness harness;

/* Fails the running test, naming the case. */
void case_fail(const char *format, ...) PRINTF_LIKE(1) __attribute__((noreturn));
/* Fails the running test with the status's message unless it is OK. */
void require(Status status);

/* Prepares the device, with a guarded workspace. */
Status harness_prepare(const Workload *workload);
/* The same, for a case that runs no attention. */
void harness_prepare_norm(int64_t width);
void harness_prepare_fp8(void);
void harness_release_workspace(void);

/* Cases ---------------------------------------------------------------------------------------- */

typedef enum {
    PLACE_ALIGNED,
    PLACE_BOTH, /* also with every buffer misaligned */
    PLACE_EACH, /* also with each buffer misaligned alone */
} Placements;

typedef void (*Check)(const void *parameters, DType dtype);

/* Calls `check` for each entry of the array `cases`, in each placement, in fp32 and bf16. fp16
 * shares its kernels' source with bf16, so it takes every third entry. Huge cases run in bf16 only.
 * The buffers that it made are freed after each call.
 *
 * Where the harness takes a sample, the first entry is the core, which runs in every variant. */
#define CHECK_CASES(check, cases, placements)                                                      \
    check_cases((check), (cases), sizeof((cases)[0]), COUNT_OF(cases), (placements), DTYPE_F16)
/* For an operation that has no fp16. */
#define CHECK_CASES_WITHOUT_F16(check, cases, placements)                                          \
    check_cases((check), (cases), sizeof((cases)[0]), COUNT_OF(cases), (placements), DTYPE_BF16)
void check_cases(Check check, const void *cases, size_t size, int count, Placements placements,
                 DType last);

/* How often `elements` must be repeated to make a huge tensor; 1 in the other modes. */
int64_t huge_repeats(int64_t elements);

/* Each family's file has a table of tests, which ends with a zeroed entry. */
typedef struct {
    Mode mode;
    const char *name;
    CMUnitTestFunction function;
} Test;

#define TEST(mode, function)                                                                       \
    { (mode), #function, (function) }

extern const Test stream_tests[], matmul_tests[], embedding_tests[], norm_tests[], rope_tests[],
    attention_tests[], swiglu_tests[], gelu_tests[], head_norm_tests[], rows_tests[],
    dropout_tests[], loss_tests[], optimizer_tests[], dequantize_tests[], grouped_matmul_tests[],
    scaling_tests[], wide_norm_tests[], route_scales_tests[], sinks_tests[], latent_tests[],
    delta_tests[], route_tests[], dispatch_tests[], head_packing_tests[], amax_tests[];
extern const Test distillation_tests[], compress_tests[];
/* For a back end that has these optional entries. */
extern const Test self_check_tests[], biased_matmul_tests[], gelu_matmul_tests[],
    batched_matmul_tests[];
/* For a device that has FP8. */
extern const Test preference_tests[];
extern const Test fp8_cast_tests[], fp8_matmul_tests[];

/* Prints each operation's time beside its floor. */
void print_timings(bool tiny);

/* Buffers -------------------------------------------------------------------------------------- */

/* `count` elements on the host, and `repeats` copies of them, end to end, on the device. A huge
 * tensor is thus a repeated small one, and samples of its copies meet the same expectations. */
typedef struct {
    const char *name;
    DType dtype;
    int64_t count, repeats;
    void *data;     /* on the device */
    void *host;     /* what run() uploads, and afterwards the result */
    double *values; /* `host` as numbers */
    /* The rest belongs to buffer.c. */
    char *allocation, *staging;
    double *low, *high;
    uint8_t *expectations;
} Buffer;

/* Full of signalling NaNs, which spoil any result that reads them. */
Buffer *buffer_new(const char *name, DType dtype, int64_t count, int64_t repeats);
/* Uniform in (−scale, scale). */
Buffer *buffer_random(const char *name, DType dtype, int64_t count, int64_t repeats, double scale);
/* One fp32. */
Buffer *buffer_scalar(const char *name, double value);
/* Random rows with NaNs between them. */
Buffer *buffer_matrix(const char *name, DType dtype, int64_t rows, int64_t columns, int64_t stride,
                      int64_t repeats);
/* Of int32_t, which the caller writes through `host`. */
Buffer *buffer_integers(const char *name, int64_t count, int64_t repeats);
void buffer_set(Buffer *buffer, int64_t i, double value);

/* These act on all buffers of the running case. */
void buffers_upload(void);
void buffers_free(void);
int buffers_count(void);
/* Copies a result to the host, unchecked. */
void buffer_download(Buffer *buffer);

/* Zeroed host memory that lasts until buffers_free(). */
double *case_doubles(int64_t count);
/* The next number, uniform in [0, 1), of a sequence that starts afresh with each case. */
double case_random(void);

/* Expectations --------------------------------------------------------------------------------- */

/* The largest relative error of one rounding to nearest. */
#define F32_ROUNDOFF 0x1p-24
#define BF16_ROUNDOFF 0x1p-8
#define F16_ROUNDOFF 0x1p-11

/* The largest error of storing a value on the way to a result, which in fp32 counts as none. fp16's
 * subnormal numbers are as far apart as its least normal ones. */
static inline double early_rounding(DType dtype, double value) {
    return dtype == DTYPE_BF16  ? BF16_ROUNDOFF * fabs(value)
           : dtype == DTYPE_F16 ? F16_ROUNDOFF * fmax(fabs(value), 0x1p-14)
                                : 0;
}

/* Of an fp32 sum, in any order, of `terms` products whose absolute values add up to `magnitude`.
 * Independent rounding errors grow with the square root of their number. */
static inline double sum_slack(int64_t terms, double magnitude) {
    return (4 + 2 * sqrt((double)terms)) * F32_ROUNDOFF * magnitude;
}

/* The same for that sum repeated: its errors repeat too, and so grow in proportion. */
static inline double repeated_sum_slack(int64_t terms, int64_t repeats, double magnitude) {
    double drift = (double)(terms * (repeats - 1)) * F32_ROUNDOFF * magnitude;
    return (double)repeats * (sum_slack(terms, magnitude) + drift);
}

/* What a sum of FP8 products may lose beyond that. A GPU's tensor cores are reported to keep 14
 * bits of it between one promotion to fp32 and the next, which are up to 128 terms apart. */
static inline double fp8_sum_slack(double magnitude) {
    return strcmp(harness.backend->name, "cuda") == 0 ? 0x1p-10 * magnitude : 0;
}

/* The relative error of an fp32 exp(x), and a few operations on it. Each rounding of the argument
 * adds |x| roundoffs. */
static inline double exp_error(double x) {
    return (16 + 4 * fabs(x)) * F32_ROUNDOFF;
}

/* `value` as fp32 arithmetic would store it in `dtype`. */
double round_to(DType dtype, double value);

/* These may be called from several threads, for different elements. A NaN expects a NaN. */
void expect(Buffer *buffer, int64_t i, double value, double slack);
void expect_between(Buffer *buffer, int64_t i, double low, double high);
void expect_anything(Buffer *buffer, int64_t first, int64_t count);

/* Exactly what an earlier run left in another buffer. */
static inline void expect_copy(Buffer *buffer, const Buffer *of) {
    for (int64_t i = 0; i < buffer->count; i++)
        expect(buffer, i, of->values[i], 0);
}

/* Running -------------------------------------------------------------------------------------- */

typedef void (*Queue)(const void *op);

/* Uploads every buffer, queues the operation and checks every buffer; then does it all again and
 * requires the same bits. The results become the buffers' contents and expectations are cleared. */
void run(Queue queue, const void *op);

/* Requires that `gradient` is the derivative of Σ d_out · out with respect to `x`, by central
 * differences of the back end's own forward pass, in fp32. */
typedef struct {
    Queue forward;
    const void *op;
    Buffer *x, *out;
    const double *d_out, *gradient;
} Derivative;

void check_derivative(const Derivative *derivative);

#define DEFINE_QUEUE(operation)                                                                    \
    static inline void queue_##operation(const void *op) {                                         \
        harness.backend->operation(harness.device, op);                                            \
    }
DEFINE_QUEUE(matmul)
DEFINE_QUEUE(grouped_matmul)
DEFINE_QUEUE(grouped_sum_rows)
DEFINE_QUEUE(dequantize)
DEFINE_QUEUE(amax)
DEFINE_QUEUE(fp8_cast)
DEFINE_QUEUE(pieces_amax)
DEFINE_QUEUE(pieces_cast)
DEFINE_QUEUE(group_amax)
DEFINE_QUEUE(compress)
DEFINE_QUEUE(embedding_forward)
DEFINE_QUEUE(embedding_backward)
DEFINE_QUEUE(one_hot)
DEFINE_QUEUE(norm_forward)
DEFINE_QUEUE(norm_backward)
DEFINE_QUEUE(head_norm_forward)
DEFINE_QUEUE(head_norm_backward)
DEFINE_QUEUE(route_scales_forward)
DEFINE_QUEUE(route_scales_backward)
DEFINE_QUEUE(scale)
DEFINE_QUEUE(clip_forward)
DEFINE_QUEUE(clip_backward)
DEFINE_QUEUE(tanh_backward)
DEFINE_QUEUE(wide_norm_sums)
DEFINE_QUEUE(wide_norm_forward)
DEFINE_QUEUE(wide_norm_backward)
DEFINE_QUEUE(add_rows)
DEFINE_QUEUE(sum_rows)
DEFINE_QUEUE(dropout)
DEFINE_QUEUE(rope)
DEFINE_QUEUE(attention_forward)
DEFINE_QUEUE(attention_backward)
DEFINE_QUEUE(cached_attention)
DEFINE_QUEUE(sinks_forward)
DEFINE_QUEUE(sinks_backward)
DEFINE_QUEUE(latent_heads_forward)
DEFINE_QUEUE(latent_heads_backward)
DEFINE_QUEUE(pack_heads)
DEFINE_QUEUE(unpack_heads)
DEFINE_QUEUE(swiglu_forward)
DEFINE_QUEUE(swiglu_backward)
DEFINE_QUEUE(convolution_forward)
DEFINE_QUEUE(convolution_backward)
DEFINE_QUEUE(delta_rule_forward)
DEFINE_QUEUE(delta_rule_backward)
DEFINE_QUEUE(output_gate_forward)
DEFINE_QUEUE(output_gate_backward)
DEFINE_QUEUE(gelu_forward)
DEFINE_QUEUE(gelu_backward)
DEFINE_QUEUE(logit_statistics)
DEFINE_QUEUE(cross_entropy)
DEFINE_QUEUE(score_targets)
DEFINE_QUEUE(distill_statistics)
DEFINE_QUEUE(distill)
DEFINE_QUEUE(loss_sum)
DEFINE_QUEUE(document_scores)
DEFINE_QUEUE(preference_loss)
DEFINE_QUEUE(square_sum)
DEFINE_QUEUE(measure)
DEFINE_QUEUE(step_decide)
DEFINE_QUEUE(adamw)
DEFINE_QUEUE(lamb_squares)
DEFINE_QUEUE(muon_momentum)
DEFINE_QUEUE(muon_mix)
DEFINE_QUEUE(muon_update)

static inline void queue_accumulate(const void *op) {
    harness.backend->accumulate(harness.device, STREAM_COMPUTE, op);
}

static inline void queue_copy(const void *op) {
    harness.backend->copy(harness.device, STREAM_COMPUTE, op);
}
