/* cuBLASLt's matmuls against the plain kernel. */
#include <stdio.h>

#include "kernels/cuda/common/kernels.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/self_check/checks.h"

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
    Pair *a = trial_random_pair(trial, dtype, M * K, 1),
         *b = trial_random_pair(trial, dtype, K * N, 1);
    Pair *c = trial_random_pair(trial, c_dtype, M * N, 1);
    TRY(device_check(trial->device));
    Matmul op = checked_matmul(a, kind->transpose_a, b, kind->transpose_b, c);
    op.accumulate = accumulate;
    trial->device->backend->matmul(trial->device, &op);
    launch_reference(trial, op, a, b, c);

    char name[96];
    snprintf(name, sizeof name, "cuBLASLt's %s matmul (%s %s %s)", kind->name, dtype_name(dtype),
             accumulate ? "added to" : "into", dtype_name(c_dtype));
    /* One roundoff for each term is the worst that a sum can do, and far less than TF32's error. */
    return trial_compare(trial, &(Result){name, c, 0, M, N, N},
                         c_dtype == DTYPE_F32 ? K * F32_ROUNDOFF : BF16_ROUNDOFF);
}

static void add_reference_bias(Trial *trial, const Matmul *op, const Pair *bias, const Pair *c) {
    launch_add_rows(
        cuda_stream(trial->device, STREAM_COMPUTE),
        &(AddRows){DTYPE_F32, op->m, N, 1, 0, c->reference, bias->reference, c->reference, {0}});
}

static Status check_biased_matmul(Trial *trial, DType dtype) {
    Pair *a = trial_random_pair(trial, dtype, M * K, 1),
         *b = trial_random_pair(trial, dtype, N * K, 1);
    Pair *c = trial_random_pair(trial, dtype, M * N, 1),
         *bias = trial_random_pair(trial, dtype, N, 4);
    TRY(device_check(trial->device));
    const Matmul op = checked_matmul(a, false, b, true, c);
    trial->device->backend->biased_matmul(trial->device, &(BiasedMatmul){op, bias->checked});
    launch_reference(trial, op, a, b, c);
    add_reference_bias(trial, &op, bias, c);
    return trial_compare(trial, &(Result){"cuBLASLt's matmul with a bias", c, 0, M, N, N},
                         dtype == DTYPE_F32 ? (K + 1) * F32_ROUNDOFF : 2 * BF16_ROUNDOFF);
}

Status check_matmuls(Trial *trial, DType dtype) {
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
    Pair *a = trial_random_pair(trial, dtype, rows * K, 1);
    Pair *b = trial_random_pair(trial, dtype, groups.count * K * N, 1);
    Pair *c = trial_random_pair(trial, kind->transpose_a ? DTYPE_F32 : dtype, results * N, 1);
    Pair *bias = trial_random_pair(trial, dtype, groups.count * N, 4);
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
    return trial_compare(trial, &(Result){name, c, 0, results, N, N},
                         c->dtype == DTYPE_F32 ? (K + 1) * F32_ROUNDOFF : 2 * BF16_ROUNDOFF);
}

Status check_grouped_matmuls(Trial *trial, DType dtype) {
    for (int kind = 0; kind < COUNT_OF(matmul_kinds); kind++) {
        TRY(check_grouped_matmul(trial, &matmul_kinds[kind], dtype));
        trial_end(trial);
    }
    return OK;
}

/* As LoRA's: a's two matrices lie side by side, and so do c's. The input's gradient has a factor,
 * the other two add, and the weight's gradient is in fp32. */
static Status check_batched_matmul(Trial *trial, const MatmulKind *kind, DType dtype) {
    enum { COUNT = 2 };
    Pair *a = trial_random_pair(trial, dtype, COUNT * M * K, 1);
    Pair *b = trial_random_pair(trial, dtype, COUNT * K * N, 1);
    Pair *c = trial_random_pair(trial, kind->transpose_a ? DTYPE_F32 : dtype, COUNT * M * N, 1);
    TRY(device_check(trial->device));
    const Matmul one = checked_matmul(a, kind->transpose_a, b, kind->transpose_b, c);
    const bool adds = kind->transpose_a || kind->transpose_b;
    BatchedMatmul op = {one, COUNT, one.a.stride, K * N, N, .factor = adds ? 1 : 0.3f};
    op.matmul.a.stride *= COUNT, op.matmul.c_stride *= COUNT, op.matmul.accumulate = adds;
    trial->device->backend->batched_matmul(trial->device, &op);

    cudaStream_t stream = cuda_stream(trial->device, STREAM_COMPUTE);
    op.matmul = reference_matmul(op.matmul, a, b, c);
    for (int64_t i = 0; i < COUNT; i++) {
        const Matmul part = batched_matmul_part(&op, i);
        launch_plain_matmul(stream, &part);
    }
    launch_scale(stream, &(Scale){DTYPE_F32, 1, c->count, c->count, c->count, op.factor,
                                  .in = c->reference, .out = c->reference, NULL});
    char name[96];
    snprintf(name, sizeof name, "cuBLASLt's batched %s matmul (%s)", kind->name, dtype_name(dtype));
    return trial_compare(trial, &(Result){name, c, 0, M, COUNT * N, COUNT * N},
                         c->dtype == DTYPE_F32 ? (K + 1) * F32_ROUNDOFF : 2 * BF16_ROUNDOFF);
}

Status check_batched_matmuls(Trial *trial, DType dtype) {
    for (int kind = 0; kind < COUNT_OF(matmul_kinds); kind++) {
        TRY(check_batched_matmul(trial, &matmul_kinds[kind], dtype));
        trial_end(trial);
    }
    return OK;
}

/* The sums are about as large as the range in which GELU bends. */
static Status check_gelu_matmul(Trial *trial, bool backward) {
    Device *device = trial->device;
    const Pair *a = trial_random_pair(trial, DTYPE_BF16, M * K, 1);
    const Pair *b = trial_random_pair(trial, DTYPE_BF16, K * N, 0.5f);
    const Pair *c = trial_random_pair(trial, DTYPE_BF16, M * N, 1);
    const Pair *in = trial_random_pair(trial, DTYPE_BF16, M * N, 3);
    const Pair *bias = trial_random_pair(trial, DTYPE_BF16, N, 1);
    TRY(device_check(device));
    const GeluMatmul op = {checked_matmul(a, false, b, !backward, c),
                           backward ? NULL : bias->checked, in->checked, backward};
    if (device_begin_call(device))
        device_end_call(device, gemm_cache_run_gelu(cuda_device(device)->gemm_cache, &op,
                                                    cuda_device(device)->workspace, GELU_EPILOGUE));

    cudaStream_t stream = cuda_stream(device, STREAM_COMPUTE);
    const Gelu gelu = {DTYPE_F32,           M * N,        true,
                       in->reference,       c->reference, .d_out = c->reference,
                       .d_in = c->reference};
    launch_reference(trial, op.matmul, a, b, backward ? c : in);
    if (backward) {
        launch_gelu_backward(stream, &gelu);
        return trial_compare(trial, &(Result){"cuBLASLt's matmul with GELU's slope", c, 0, M, N, N},
                             2 * BF16_ROUNDOFF);
    }
    add_reference_bias(trial, &op.matmul, bias, in);
    launch_gelu_forward(stream, &gelu);
    TRY(trial_compare(trial, &(Result){"the input that cuBLASLt keeps of GELU", in, 0, M, N, N},
                      2 * BF16_ROUNDOFF));
    return trial_compare(trial, &(Result){"cuBLASLt's matmul with GELU", c, 0, M, N, N},
                         2 * BF16_ROUNDOFF);
}

Status check_gelu_matmuls(Trial *trial) {
    for (int backward = 0; backward < 2; backward++) {
        TRY(check_gelu_matmul(trial, backward));
        trial_end(trial);
    }
    return OK;
}

typedef struct {
    const char *name;
    DType a_dtype, c_dtype; /* b is E4M3 */
    bool accumulate, fast_accumulation, has_bias;
} Fp8Kind;

static const Fp8Kind fp8_kinds[] = {
    {"into bf16", DTYPE_E4M3, DTYPE_BF16, .fast_accumulation = true},
    {"with a bias", DTYPE_E4M3, DTYPE_BF16, .fast_accumulation = true, .has_bias = true},
    {"into bf16", DTYPE_E5M2, DTYPE_BF16, .accumulate = false},
    {"added to bf16", DTYPE_E5M2, DTYPE_BF16, .accumulate = true},
    {"into fp32", DTYPE_E5M2, DTYPE_F32, .accumulate = false},
    {"added to fp32", DTYPE_E5M2, DTYPE_F32, .accumulate = true},
};

/* As in a run, nothing divides the rows, and the scales are aligned to a float and no more. */
static Status check_fp8_matmul(Trial *trial, const Fp8Kind *kind) {
    enum { ROWS = M - 5 };
    Pair *a = trial_random_pair(trial, kind->a_dtype, ROWS * K, 4);
    Pair *b = trial_random_pair(trial, DTYPE_E4M3, N * K, 4);
    Pair *c = trial_random_pair(trial, kind->c_dtype, ROWS * N, 4);
    Pair *bias = trial_random_pair(trial, kind->c_dtype, N, 4);
    const Pair *scales = trial_random_pair(trial, DTYPE_F32, 3, 1);
    TRY(device_check(trial->device));
    Matmul op = checked_matmul(a, false, b, true, c);
    op.m = ROWS;
    op.a.scale = scales->reference + 1;
    op.b.scale = scales->reference + 2;
    op.accumulate = kind->accumulate;
    op.fast_accumulation = kind->fast_accumulation;
    const Backend *backend = trial->device->backend;
    if (kind->has_bias)
        backend->biased_matmul(trial->device, &(BiasedMatmul){op, bias->checked});
    else
        backend->matmul(trial->device, &op);
    launch_reference(trial, op, a, b, c);
    if (kind->has_bias)
        add_reference_bias(trial, &op, bias, c);

    char name[96];
    snprintf(name, sizeof name, "cuBLASLt's FP8 matmul (%s by e4m3, %s)", dtype_name(a->dtype),
             kind->name);
    /* Hopper's tensor cores are reported to keep 14 bits of their sums of FP8, for fp32 too. */
    return trial_compare(trial, &(Result){name, c, 0, ROWS, N, N}, 2 * BF16_ROUNDOFF);
}

Status check_fp8_matmuls(Trial *trial) {
    for (int kind = 0; kind < COUNT_OF(fp8_kinds); kind++) {
        TRY(check_fp8_matmul(trial, &fp8_kinds[kind]));
        trial_end(trial);
    }
    return OK;
}
