/* The run's attention against the plain kernel in fp32. */
#include <math.h>

#include "kernels/cuda/common/kernels.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/self_check/checks.h"

/* Attention's tensors. q, k and v share one pair, and their gradients another. */
typedef struct {
    AttentionShape shape;
    int64_t tokens, queries, keys, values, outs; /* the last four are the elements in a row */
    int64_t k, v;                                /* where they start */
    Pair *qkv, *d_qkv, *out, *log_sum_exp;
} Operands;

/* With the run's strides: in packed rows where those have room, and otherwise one tensor after
 * another. The values give the same spread of scores at any scale. */
static Operands random_operands(Trial *trial, const AttentionShape *shape) {
    Operands o = {.shape = *shape,
                  .tokens = shape->batch * shape->seq_len,
                  .queries = shape->heads * shape->head_size,
                  .keys = shape->kv_heads * shape->head_size,
                  .values = shape->kv_heads * shape->value_size,
                  .outs = shape->heads * shape->value_size};
    const bool packed =
        shape->q_stride == shape->kv_stride && shape->q_stride >= attention_qkv_width(shape);
    o.k = packed ? o.queries : o.tokens * shape->q_stride;
    o.v = o.k + (packed ? o.keys : o.tokens * shape->kv_stride);
    const int64_t count = (packed ? 0 : o.v) + o.tokens * shape->kv_stride;
    const double largest = 2 * sqrt(attention_scale(shape->head_size) / shape->scale);
    o.qkv = trial_random_pair(trial, shape->dtype, count, (float)largest);
    o.d_qkv = trial_random_pair(trial, shape->dtype, count, 1);
    o.out = trial_random_pair(trial, shape->dtype, o.tokens * o.outs, 1);
    o.log_sum_exp = trial_random_pair(trial, DTYPE_F32, o.tokens * shape->heads, 1);
    return o;
}

typedef enum { SIDE_CHECKED, SIDE_REFERENCE } Side;

static void *side_at(const Pair *pair, Side side, int64_t i) {
    return side == SIDE_CHECKED ? dtype_at(pair->dtype, pair->checked, i) : pair->reference + i;
}

static Attention attention_on(const Trial *trial, const Operands *o, const Pair *d_out, Side side) {
    Attention op = {.shape = o->shape,
                    .q = side_at(o->qkv, side, 0),
                    .k = side_at(o->qkv, side, o->k),
                    .v = side_at(o->qkv, side, o->v),
                    .out = side_at(o->out, side, 0),
                    .log_sum_exp = side_at(o->log_sum_exp, side, 0),
                    .d_out = side_at(d_out, side, 0),
                    .d_q = side_at(o->d_qkv, side, 0),
                    .d_k = side_at(o->d_qkv, side, o->k),
                    .d_v = side_at(o->d_qkv, side, o->v),
                    .documents = o->shape.has_documents ? trial->documents : (Documents){0}};
    if (side == SIDE_REFERENCE)
        op.shape.dtype = DTYPE_F32;
    return op;
}

static Result output_of(const Operands *o) {
    return (Result){"attention's output", o->out, 0, o->tokens, o->outs, o->outs};
}

static Result value_gradient_of(const Operands *o) {
    return (Result){"attention's gradient of the values",
                    o->d_qkv,
                    o->v,
                    o->tokens,
                    o->values,
                    o->shape.kv_stride};
}

/* Runs `kernel`, which has been prepared for `shape`. */
static Status check_attention(Trial *trial, AttentionKernel *kernel, const AttentionShape *shape,
                              bool backward) {
    const Operands o = random_operands(trial, shape);
    const Pair *d_out = trial_random_pair(trial, shape->dtype, o.out->count, 1);
    TRY(device_check(trial->device));

    Attention op = attention_on(trial, &o, d_out, SIDE_CHECKED);
    for (AttentionPass pass = 0; pass < (backward ? PASS_COUNT : PASS_BACKWARD); pass++)
        TRY(attention_run(kernel, pass, &op, NULL, cuda_device(trial->device)->workspace));
    op = attention_on(trial, &o, d_out, SIDE_REFERENCE);
    launch_plain_attention_forward(kernel->stream, &op, NULL);
    if (backward)
        launch_plain_attention_backward(kernel->stream, &op, NULL);

    const Result results[] = {
        output_of(&o),
        {"attention's log-sum-exp", o.log_sum_exp, 0, o.log_sum_exp->count, 1, 1},
        value_gradient_of(&o),
        {"attention's gradient of the keys", o.d_qkv, o.k, o.tokens, o.keys, shape->kv_stride},
        {"attention's gradient of the queries", o.d_qkv, 0, o.tokens, o.queries, shape->q_stride}};
    /* The output, the probabilities, the scores' gradient and the result are each rounded. */
    for (int i = 0; i < (backward ? COUNT_OF(results) : 2); i++)
        TRY(trial_compare(trial, &results[i], 4 * BF16_ROUNDOFF));
    return OK;
}

/* Σ a · b over the elements of `a`, on the checked side. */
static double dot(Trial *trial, const Result *a, const Pair *b) {
    const int64_t bytes = b->count * dtype_size(b->dtype);
    char *host = trial_reserve(trial, MEMORY_HOST, 2 * bytes);
    if (!host)
        return NAN;
    cuda_copy(trial->device, STREAM_COMPUTE, &(Copy){COPY_TO_HOST, host, a->pair->checked, bytes});
    cuda_copy(trial->device, STREAM_COMPUTE,
              &(Copy){COPY_TO_HOST, host + bytes, b->checked, bytes});
    bool arrived = device_wait_stream(trial->device, STREAM_COMPUTE) == OK;
    double sum = 0;
    for (int64_t row = 0; arrived && row < a->rows; row++)
        for (int64_t column = 0; column < a->columns; column++) {
            const int64_t i = a->first + row * a->stride + column;
            sum += (double)dtype_get(b->dtype, host, i) * dtype_get(b->dtype, host + bytes, i);
        }
    cuda_release(trial->device, MEMORY_HOST, host);
    return sum;
}

/* cuDNN's masks are its own, so there is nothing to compare with. But the output is linear in the
 * values: with d_out = out, Σ d_value · value is Σ out² if both passes have the same masks, and
 * otherwise smaller by about the rate. */
static Status check_dropout(Trial *trial, AttentionKernel *kernel, const AttentionShape *shape) {
    const Operands o = random_operands(trial, shape);
    TRY(device_check(trial->device));
    Attention op = attention_on(trial, &o, o.out, SIDE_CHECKED);
    op.place = (MaskPlace){.key = 1, .sequence_step = 1};
    for (AttentionPass pass = 0; pass < PASS_COUNT; pass++)
        TRY(attention_run(kernel, pass, &op, NULL, cuda_device(trial->device)->workspace));
    const Result out = output_of(&o), d_values = value_gradient_of(&o);
    double forward = dot(trial, &out, o.out), backward = dot(trial, &d_values, o.qkv);
    TRY(device_check(trial->device));
    if (!(fabs(backward - forward) <= 4 * BF16_ROUNDOFF * forward))
        return fail(ERROR_DEVICE,
                    "attention's two passes do not drop the same probabilities: one gives %.4g and "
                    "the other %.4g",
                    forward, backward);
    return OK;
}

enum { CHECKED_DOCUMENTS = 6 }; /* in a sequence, and one more for a slot to stay empty */

/* The first sequence has documents of one token, and one that starts inside its second half, which
 * hides a whole tile. The second changes at its middle, a tile's edge, and before its last token.
 */
static bool starts_document(int64_t sequence, int64_t position, int64_t length) {
    if (sequence == 0)
        return position < 3 || position == length / 7 || position == length * 3 / 5;
    return position == 0 || position == length / 2 || position == length - 1;
}

/* Returns the device memory that the trial's documents lie in. */
static int32_t *make_documents(Trial *trial, const AttentionShape *shape) {
    const int64_t length = shape->seq_len, tokens = shape->batch * length, bytes = 2 * tokens * 4;
    int32_t *bounds = trial_reserve(trial, MEMORY_DEVICE, bytes);
    int32_t *starts = bounds ? trial_reserve(trial, MEMORY_HOST, bytes) : NULL;
    if (!starts)
        return bounds;
    int32_t *ends = starts + tokens;
    for (int64_t t = 0, start = 0; t < tokens; t++) {
        start = starts_document(t / length, t % length, length) ? t % length : start;
        starts[t] = (int32_t)start;
    }
    for (int64_t t = tokens - 1; t >= 0; t--) {
        bool goes_on = t % length + 1 < length && starts[t + 1] == starts[t];
        ends[t] = goes_on ? ends[t + 1] : (int32_t)(t % length + 1);
    }
    cuda_copy(trial->device, STREAM_COMPUTE, &(Copy){COPY_TO_DEVICE, bounds, starts, bytes});
    (void)device_wait_stream(trial->device, STREAM_COMPUTE);
    cuda_release(trial->device, MEMORY_HOST, starts);
    trial->documents = (Documents){bounds, bounds + tokens};
    return bounds;
}

static bool is_fused(const AttentionKernel *kernel, int index) {
    return kernel->fused[index][AS_TRAINED].plans[PASS_FORWARD] != NULL;
}

/* Whether it is ragged and could be dense. */
static bool is_ragged(const AttentionKernel *kernel, int index) {
    for (AttentionVariant variant = 0; variant < ATTENTION_VARIANTS; variant++) {
        const AttentionSplit *split = &kernel->fused[index][variant].splits[PASS_FORWARD];
        if (split->slots > 0 && !split->whole.most_documents)
            return true;
    }
    return false;
}

static const char DENSE_BLAME[] = "cuDNN, which --attention plain avoids";
static const char RAGGED_BLAME[] =
    "cuDNN, which --attention cudnn-dense may get right and --attention plain avoids";

/* The run's heads on two short sequences: enough for two of cuDNN's tiles, or of the plain
 * kernel's. A window is narrowed until it hides some of their keys, and a cap lowered until it
 * bends their scores. */
static AttentionShape shortened(AttentionShape shape, bool fused) {
    shape.batch = min64(shape.batch, fused ? 2 : 1);
    shape.seq_len = fused ? min64(round_up(shape.seq_len, 4), 256) : 40;
    shape.window = min64(shape.window, shape.seq_len / 3);
    shape.soft_cap = fminf(shape.soft_cap, 2);
    if (shape.most_documents) {
        shape.longest_document = min64(round_up(shape.longest_document, 128), shape.seq_len);
        shape.most_documents = CHECKED_DOCUMENTS;
    }
    return shape;
}

static Status check_variants(Trial *trial, AttentionKernel *kernel, const Workload *workload,
                             int index) {
    AttentionShape shape = workload->attention[index];
    int32_t *bounds =
        shape.has_documents || workload->also_documents ? make_documents(trial, &shape) : NULL;
    Status status = OK;
    for (AttentionVariant variant = 0; status == OK && variant < ATTENTION_VARIANTS; variant++) {
        if (!attention_variant(workload, index, variant, &shape))
            continue;
        status = shape.dropout > 0
                     ? check_dropout(trial, kernel, &shape)
                     : check_attention(trial, kernel, &shape,
                                       attention_variant_has_backward(workload, index, variant));
        trial_end(trial);
    }
    cuda_release(trial->device, MEMORY_DEVICE, bounds);
    return status;
}

Status check_chosen_attention(Trial *trial) {
    CudaDevice *cuda = cuda_device(trial->device);
    Workload workload = cuda->workload;
    for (int i = 0; i < workload.attention_count; i++)
        workload.attention[i] = shortened(workload.attention[i], is_fused(&cuda->attention, i));
    AttentionKernel kernel;
    Status status = error_context(attention_prepare_like(&kernel, &cuda->attention, &workload,
                                                         trial->device->settings.deterministic),
                                  "%s", DENSE_BLAME);
    for (int i = 0; status == OK && i < workload.attention_count; i++) {
        status = check_variants(trial, &kernel, &workload, i);
        if (is_fused(&kernel, i))
            status =
                error_context(status, "%s", is_ragged(&kernel, i) ? RAGGED_BLAME : DENSE_BLAME);
    }
    attention_drop_plans(&kernel);
    return status;
}
