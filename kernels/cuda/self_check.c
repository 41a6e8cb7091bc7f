/* Compares the libraries with the plain kernels. Descriptors that a library accepts can still mean
 * something else than was intended, and only numbers from the GPU show that.
 *
 * The reference always works in fp32, on the same values. Results are compared by the norm of their
 * difference: rounding keeps that within a few roundoffs of the result's norm, whereas a wrong
 * stride, mask or scale makes it comparable to the norm itself. */
#include "kernels/cuda/self_check.h"

#include <assert.h>
#include <math.h>
#include <stdio.h>

#include "kernels/cuda/common/kernels.h"
#include "kernels/cuda/runtime.h"

/* In rounding to nearest. */
static const double F32_ROUNDOFF = 0x1p-24, BF16_ROUNDOFF = 0x1p-8;

/* The same values twice on the device: as the checked operation takes them, and in fp32. */
typedef struct {
    DType dtype;
    int64_t count;
    void *checked;
    float *reference;
} Pair;

/* Holds the memory of one comparison. Failures stick to the device until compare() returns them. */
typedef struct {
    Device *device;
    Pair pairs[5];
    int pair_count;
    Documents documents; /* for all comparisons of attention */
} Trial;

static void *reserve(Trial *trial, MemoryKind kind, int64_t bytes) {
    void *pointer = NULL;
    device_fail(trial->device, cuda_allocate(trial->device, kind, bytes, &pointer));
    return pointer;
}

/* Values are uniform in ± scale. */
static Pair *random_pair(Trial *trial, DType dtype, int64_t count, float scale) {
    assert(trial->pair_count < COUNT_OF(trial->pairs));
    Device *device = trial->device;
    Pair *pair = &trial->pairs[trial->pair_count++];
    int64_t bytes = count * dtype_size(dtype);
    *pair = (Pair){dtype, count, reserve(trial, MEMORY_DEVICE, bytes),
                   reserve(trial, MEMORY_DEVICE, 4 * count)};
    float *values = reserve(trial, MEMORY_HOST, 4 * count + bytes);
    if (!values)
        return pair;
    uint64_t key = random_key(0, (uint64_t)trial->pair_count);
    for (int64_t i = 0; i < count; i++)
        values[i] = scale * (float)(2 * random_uniform(key, (uint64_t)i) - 1);
    dtype_from_floats(dtype, values + count, values, count);
    dtype_to_floats(values, dtype, values + count, count);
    cuda_copy(device, STREAM_COMPUTE, &(Copy){COPY_TO_DEVICE, pair->reference, values, 4 * count});
    cuda_copy(device, STREAM_COMPUTE,
              &(Copy){COPY_TO_DEVICE, pair->checked, values + count, bytes});
    (void)device_wait_stream(device, STREAM_COMPUTE);
    cuda_release(device, MEMORY_HOST, values);
    return pair;
}

static void trial_end(Trial *trial) {
    while (trial->pair_count > 0) {
        Pair *pair = &trial->pairs[--trial->pair_count];
        cuda_release(trial->device, MEMORY_DEVICE, pair->checked);
        cuda_release(trial->device, MEMORY_DEVICE, pair->reference);
    }
}

/* A matrix within a pair, from element `first` on. */
typedef struct {
    const char *name;
    const Pair *pair;
    int64_t first, rows, columns, stride;
} Result;

static double element_of(DType dtype, const void *array, int64_t i) {
    return dtype == DTYPE_F32 ? ((const float *)array)[i] : bf16_to_float(((const Bf16 *)array)[i]);
}

static double relative_error(const Result *result, const float *reference, const void *checked) {
    double difference = 0, norm = 0;
    for (int64_t row = 0; row < result->rows; row++)
        for (int64_t column = 0; column < result->columns; column++) {
            const int64_t i = result->first + row * result->stride + column;
            double value = element_of(result->pair->dtype, checked, i);
            difference += (value - reference[i]) * (value - reference[i]);
            norm += (double)reference[i] * reference[i];
        }
    return difference == 0 ? 0 : sqrt(difference / norm);
}

static Status compare(Trial *trial, const Result *result, double tolerance) {
    Device *device = trial->device;
    const Pair *pair = result->pair;
    int64_t count = pair->count, bytes = count * dtype_size(pair->dtype);
    device_fail(device, cuda_status(cudaGetLastError(), "launching a plain kernel"));
    float *host = reserve(trial, MEMORY_HOST, 4 * count + bytes);
    if (!host)
        return device_check(device);
    cuda_copy(device, STREAM_COMPUTE, &(Copy){COPY_TO_HOST, host, pair->reference, 4 * count});
    cuda_copy(device, STREAM_COMPUTE, &(Copy){COPY_TO_HOST, host + count, pair->checked, bytes});
    Status status = device_wait_stream(device, STREAM_COMPUTE);
    double error = status == OK ? relative_error(result, host, host + count) : 0;
    if (!(error <= tolerance))
        status = fail(ERROR_DEVICE,
                      "differs from the plain kernel's by %.2g of its norm, where rounding "
                      "explains %.2g",
                      error, tolerance);
    cuda_release(device, MEMORY_HOST, host);
    return error_context(status, "%s", result->name);
}

typedef struct {
    const char *name;
    bool transpose_a, transpose_b;
} MatmulKind;

static const MatmulKind matmul_kinds[] = {
    {"forward", false, true}, {"input-gradient", false, false}, {"weight-gradient", true, false}};

enum { M = 48, N = 80, K = 64 };

static Matmul checked_matmul(const Pair *a, bool transpose_a, const Pair *b, bool transpose_b,
                             const Pair *c) {
    return (Matmul){.m = M,
                    .n = N,
                    .k = K,
                    .a = {a->checked, a->dtype, transpose_a ? M : K, transpose_a, NULL},
                    .b = {b->checked, b->dtype, transpose_b ? K : N, transpose_b, NULL},
                    .c = c->checked,
                    .c_dtype = c->dtype,
                    .c_stride = N};
}

static Matmul reference_matmul(Matmul op, const Pair *a, const Pair *b, const Pair *c) {
    op.a.dtype = op.b.dtype = op.c_dtype = DTYPE_F32;
    op.a.data = a->reference, op.b.data = b->reference, op.c = c->reference;
    return op;
}

static void launch_reference(Trial *trial, Matmul op, const Pair *a, const Pair *b, const Pair *c) {
    op = reference_matmul(op, a, b, c);
    launch_plain_matmul(cuda_stream(trial->device, STREAM_COMPUTE), &op);
}

static Status check_matmul(Trial *trial, const MatmulKind *kind, DType dtype, DType c_dtype,
                           bool accumulate) {
    Pair *a = random_pair(trial, dtype, M * K, 1), *b = random_pair(trial, dtype, K * N, 1);
    Pair *c = random_pair(trial, c_dtype, M * N, 1);
    TRY(device_check(trial->device));
    Matmul op = checked_matmul(a, kind->transpose_a, b, kind->transpose_b, c);
    op.accumulate = accumulate;
    trial->device->backend->matmul(trial->device, &op);
    launch_reference(trial, op, a, b, c);

    char name[96];
    snprintf(name, sizeof name, "cuBLASLt's %s matmul (%s %s %s)", kind->name, dtype_name(dtype),
             accumulate ? "added to" : "into", dtype_name(c_dtype));
    /* One roundoff for each term is the worst that a sum can do, and far less than TF32's error. */
    return compare(trial, &(Result){name, c, 0, M, N, N},
                   c_dtype == DTYPE_F32 ? K * F32_ROUNDOFF : BF16_ROUNDOFF);
}

static Status check_biased_matmul(Trial *trial, DType dtype) {
    Pair *a = random_pair(trial, dtype, M * K, 1), *b = random_pair(trial, dtype, N * K, 1);
    Pair *c = random_pair(trial, dtype, M * N, 1), *bias = random_pair(trial, dtype, N, 4);
    TRY(device_check(trial->device));
    const Matmul op = checked_matmul(a, false, b, true, c);
    trial->device->backend->biased_matmul(trial->device, &(BiasedMatmul){op, bias->checked});
    launch_reference(trial, op, a, b, c);
    launch_add_rows(
        cuda_stream(trial->device, STREAM_COMPUTE),
        &(AddRows){DTYPE_F32, M, N, 1, 0, c->reference, bias->reference, c->reference, {0}});
    return compare(trial, &(Result){"cuBLASLt's matmul with a bias", c, 0, M, N, N},
                   dtype == DTYPE_F32 ? (K + 1) * F32_ROUNDOFF : 2 * BF16_ROUNDOFF);
}

static Status check_matmuls(Trial *trial, DType dtype) {
    for (int kind = 0; kind < COUNT_OF(matmul_kinds); kind++)
        for (DType c_dtype = DTYPE_F32; c_dtype <= dtype; c_dtype++)
            for (int accumulate = 0; accumulate < 2; accumulate++) {
                TRY(check_matmul(trial, &matmul_kinds[kind], dtype, c_dtype, accumulate));
                trial_end(trial);
            }
    TRY(check_biased_matmul(trial, dtype));
    trial_end(trial);
    return OK;
}

/* More groups than streams, one of them empty. The first two share a plan that was made for
 * neither. The forward pass has a bias, and the weights' gradient is in fp32. */
static Status check_grouped_matmul(Trial *trial, const MatmulKind *kind, DType dtype) {
    static const int32_t sizes[] = {37, 42, 0, 1, K, 8};
    const RowGroups groups = {COUNT_OF(sizes), sizes};
    const int64_t rows = row_groups_total(groups), each = kind->transpose_a ? M * N : K * N;
    const int64_t results = kind->transpose_a ? groups.count * M : rows;
    Pair *a = random_pair(trial, dtype, rows * K, 1);
    Pair *b = random_pair(trial, dtype, groups.count * K * N, 1);
    Pair *c = random_pair(trial, kind->transpose_a ? DTYPE_F32 : dtype, results * N, 1);
    Pair *bias = random_pair(trial, dtype, groups.count * N, 4);
    TRY(device_check(trial->device));
    GroupedMatmul op = {checked_matmul(a, kind->transpose_a, b, kind->transpose_b, c), groups, each,
                        kind->transpose_b ? bias->checked : NULL};
    trial->device->backend->grouped_matmul(trial->device, &op);

    cudaStream_t stream = cuda_stream(trial->device, STREAM_COMPUTE);
    op.matmul = reference_matmul(op.matmul, a, b, c);
    for (int64_t group = 0, first = 0; group < groups.count; first += sizes[group++]) {
        const Matmul part = grouped_matmul_part(&op, group, first);
        launch_plain_matmul(stream, &part);
        if (op.bias)
            launch_add_rows(
                stream,
                &(AddRows){
                    DTYPE_F32, part.m, N, 1, 0, part.c, bias->reference + group * N, part.c, {0}});
    }
    char name[96];
    snprintf(name, sizeof name, "cuBLASLt's grouped %s matmul (%s)", kind->name, dtype_name(dtype));
    return compare(trial, &(Result){name, c, 0, results, N, N},
                   c->dtype == DTYPE_F32 ? (K + 1) * F32_ROUNDOFF : 2 * BF16_ROUNDOFF);
}

static Status check_grouped_matmuls(Trial *trial, DType dtype) {
    for (int kind = 0; kind < COUNT_OF(matmul_kinds); kind++) {
        TRY(check_grouped_matmul(trial, &matmul_kinds[kind], dtype));
        trial_end(trial);
    }
    return OK;
}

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
    o.qkv = random_pair(trial, shape->dtype, count, (float)largest);
    o.d_qkv = random_pair(trial, shape->dtype, count, 1);
    o.out = random_pair(trial, shape->dtype, o.tokens * o.outs, 1);
    o.log_sum_exp = random_pair(trial, DTYPE_F32, o.tokens * shape->heads, 1);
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
    const Pair *d_out = random_pair(trial, shape->dtype, o.out->count, 1);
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
        TRY(compare(trial, &results[i], 4 * BF16_ROUNDOFF));
    return OK;
}

/* Σ a · b over the elements of `a`, on the checked side. */
static double dot(Trial *trial, const Result *a, const Pair *b) {
    const int64_t bytes = b->count * dtype_size(b->dtype);
    char *host = reserve(trial, MEMORY_HOST, 2 * bytes);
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
            sum += element_of(b->dtype, host, i) * element_of(b->dtype, host + bytes, i);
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
    int32_t *bounds = reserve(trial, MEMORY_DEVICE, bytes);
    int32_t *starts = bounds ? reserve(trial, MEMORY_HOST, bytes) : NULL;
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

/* The run's heads on two short sequences: enough for two of cuDNN's tiles, or of the plain
 * kernel's. A window is narrowed until it hides some of their keys, and a cap lowered until it
 * bends their scores. */
static AttentionShape shortened(AttentionShape shape, bool fused) {
    shape.batch = min64(shape.batch, fused ? 2 : 1);
    shape.seq_len = fused ? min64(round_up(shape.seq_len, 4), 256) : 40;
    shape.window = min64(shape.window, shape.seq_len / 3);
    shape.soft_cap = fminf(shape.soft_cap, 2);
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
                                       attention_variant_has_backward(workload, variant));
        trial_end(trial);
    }
    cuda_release(trial->device, MEMORY_DEVICE, bounds);
    return status;
}

/* Each of the run's shapes, with its kernel and pieces. */
static Status check_chosen_attention(Trial *trial) {
    static const char BLAME[] = "cuDNN, which --attention plain avoids";
    CudaDevice *cuda = cuda_device(trial->device);
    Workload workload = cuda->workload;
    for (int i = 0; i < workload.attention_count; i++)
        workload.attention[i] = shortened(workload.attention[i], is_fused(&cuda->attention, i));
    AttentionKernel kernel;
    Status status = error_context(attention_prepare_like(&kernel, &cuda->attention, &workload,
                                                         trial->device->settings.deterministic),
                                  BLAME);
    for (int i = 0; status == OK && i < workload.attention_count; i++) {
        status = check_variants(trial, &kernel, &workload, i);
        if (is_fused(&kernel, i))
            status = error_context(status, BLAME);
    }
    attention_drop_plans(&kernel);
    return status;
}

Status cuda_self_check(Device *device) {
    Trial trial = {.device = device};
    CudaDevice *cuda = cuda_device(device);
    const bool autotunes = cuda->autotunes;
    cuda->autotunes = false; /* these shapes never come again */
    Status status = check_matmuls(&trial, cuda->workload.dtype);
    cuda->autotunes = autotunes;
    if (status == OK && cuda->workload.has_groups)
        status = check_grouped_matmuls(&trial, cuda->workload.dtype);
    if (status == OK)
        status = check_chosen_attention(&trial);
    trial_end(&trial);
    return error_context(status, "the GPU's self-check failed");
}
