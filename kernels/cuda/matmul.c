#include "kernels/cuda/matmul.h"

#include <inttypes.h>

#include "base/log.h"
#include "kernels/cuda/common/kernels.h"

/* cuBLASLt calls a misaligned FP8 matrix an invalid value, and reads the bias of an FP8 matmul into
 * fp32 as 16-bit. So it is asked for neither. */
static bool library_takes(const GemmRequest *request) {
    const Matmul *op = request->op;
    if (!matmul_is_fp8(op))
        return matmul_is_tuned(op);
    const uintptr_t addresses =
        (uintptr_t)op->a.data | (uintptr_t)op->b.data | (uintptr_t)op->c | (uintptr_t)request->bias;
    return addresses % FP8_ALIGNMENT == 0 && op->n % FP8_ALIGNMENT == 0 &&
           op->c_stride * dtype_size(op->c_dtype) % FP8_ALIGNMENT == 0 &&
           !(request->bias && op->c_dtype == DTYPE_F32);
}

static void warn_of_plain_kernel(GemmCache *cache, const Matmul *op) {
    if (cache->warned || !(matmul_is_tuned(op) || matmul_is_fp8(op)))
        return;
    log_warning(
        "cuBLASLt has no algorithm for a matmul of %s with m = %" PRId64 ", n = %" PRId64
        ", k = %" PRId64
        "; such matmuls take a far slower kernel. Sizes that are multiples of %d avoid this",
        dtype_name(op->a.dtype), op->m, op->n, op->k, matmul_is_fp8(op) ? FP8_ALIGNMENT : PACK);
    cache->warned = true;
}

static Status multiply(GemmRequest *request, bool autotune) {
    const Matmul *op = request->op;
    const void *bias = request->bias;
    const bool tuned = library_takes(request);
    if (tuned)
        TRY(gemm_plan_find(request, autotune));
    const bool supported = tuned && request->plan->supported;
    if (!supported && bias) {
        request->bias = NULL;
        TRY(multiply(request, autotune));
        launch_add_rows(request->lane.stream,
                        &(AddRows){op->c_dtype, op->m, op->n, 1, 0, op->c, bias, op->c, {0}});
        return OK;
    }
    if (!supported) {
        warn_of_plain_kernel(request->cache, op);
        launch_plain_matmul(request->lane.stream, op);
        return OK;
    }
    return gemm_plan_queue(request);
}

static Status name_matmul(Status status, const Matmul *op) {
    return error_context(status, "%s matmul with m = %" PRId64 ", n = %" PRId64 ", k = %" PRId64,
                         dtype_name(op->a.dtype), op->m, op->n, op->k);
}

Status gemm_cache_run(GemmCache *cache, const Matmul *op, const void *bias, void *workspace,
                      bool autotune) {
    GemmRequest request = {.cache = cache,
                           .op = op,
                           .bias = bias,
                           .lane = {cache->stream, workspace, MATMUL_WORKSPACE_BYTES}};
    return name_matmul(multiply(&request, autotune), op);
}

static Status multiply_batch(GemmRequest *request, bool autotune) {
    const BatchedMatmul *batch = request->batch;
    TRY(gemm_plan_find(request, autotune));
    if (request->plan->supported)
        return gemm_plan_queue(request);
    for (int64_t i = 0; i < batch->count; i++) {
        const Matmul part = batched_matmul_part(batch, i);
        TRY(multiply(&(GemmRequest){request->cache, &part, .lane = request->lane}, autotune));
        if (batch->factor != 1)
            launch_scale(request->lane.stream,
                         &(Scale){part.c_dtype, part.m, part.n, part.c_stride, part.c_stride,
                                  batch->factor, .in = part.c, .out = part.c, NULL});
    }
    return OK;
}

Status gemm_cache_run_batch(GemmCache *cache, const BatchedMatmul *op, void *workspace,
                            bool autotune) {
    GemmRequest request = {.cache = cache,
                           .op = &op->matmul,
                           .batch = op,
                           .lane = {cache->stream, workspace, MATMUL_WORKSPACE_BYTES}};
    return name_matmul(multiply_batch(&request, autotune), &op->matmul);
}

static Status queue_two_kernels(const GemmRequest *request, bool autotune) {
    const GeluMatmul *op = request->gelu;
    Matmul matmul = op->matmul;
    const Gelu gelu = {matmul.c_dtype,    matmul.m * matmul.n, true, op->in, matmul.c,
                       .d_out = matmul.c, .d_in = matmul.c};
    matmul.c = op->backward ? matmul.c : op->in;
    TRY(multiply(&(GemmRequest){request->cache, &matmul, op->bias, .lane = request->lane},
                 autotune));
    (op->backward ? launch_gelu_backward : launch_gelu_forward)(request->lane.stream, &gelu);
    return OK;
}

enum { BY_EPILOGUE, BY_TWO_KERNELS, GELU_WAYS };

static Status attempt_gelu(void *context, int way, bool *able) {
    *able = true;
    return way == BY_EPILOGUE ? gemm_plan_queue(context) : queue_two_kernels(context, false);
}

static Status compare_with_two_kernels(GemmRequest *request) {
    int winner;
    TRY(queue_two_kernels(request, true)); /* so that its own plan is timed first */
    TRY(autotune_choose(&request->cache->tuner, GELU_WAYS, attempt_gelu, request, &winner));
    request->plan->compared = true;
    request->plan->beats_two_kernels = winner == BY_EPILOGUE;
    return OK;
}

/* cuBLASLt wants the rows of GELU's input in multiples of 8 elements. Its tanh may be the
 * hardware's approximate one, which is exact enough only for bf16. */
static bool suits_epilogue(const GeluMatmul *op) {
    return op->matmul.c_dtype == DTYPE_BF16 && op->matmul.n % PACK == 0 &&
           (uintptr_t)op->in % VECTOR_ALIGNMENT == 0;
}

static Status multiply_with_gelu(GemmRequest *request, GeluRoute route) {
    const bool autotune = route == GELU_FASTER;
    if (!suits_epilogue(request->gelu))
        return queue_two_kernels(request, autotune);
    TRY(gemm_plan_find(request, autotune));
    const GemmPlan *plan = request->plan;
    if (autotune && plan->supported && !plan->compared)
        TRY(compare_with_two_kernels(request));
    if (route == GELU_EPILOGUE ? plan->supported : plan->beats_two_kernels)
        return gemm_plan_queue(request);
    return queue_two_kernels(request, autotune);
}

Status gemm_cache_run_gelu(GemmCache *cache, const GeluMatmul *op, void *workspace,
                           GeluRoute route) {
    GemmRequest request = {.cache = cache,
                           .op = &op->matmul,
                           .bias = op->bias,
                           .gelu = op,
                           .lane = {cache->stream, workspace, MATMUL_WORKSPACE_BYTES}};
    return name_matmul(multiply_with_gelu(&request, route), &op->matmul);
}

/* The largest number with the same two leading bits. As it is odd, an algorithm for it does not
 * count on rows in multiples of anything. */
static int64_t planned_rows(int64_t rows) {
    return rows < 4 ? rows : rows | ((INT64_C(1) << (62 - __builtin_clzll((uint64_t)rows))) - 1);
}

/* A number of rows that the shared algorithm turns down gets a plan of its own. */
static Status multiply_group(GemmRequest *request) {
    const Matmul *op = request->op;
    Matmul planned = *op;
    int64_t *rows = op->a.transposed ? &planned.k : &planned.m;
    *rows = planned_rows(*rows);
    request->op = &planned;
    Status found = gemm_plan_find(request, false);
    request->op = op;
    TRY(found);
    bool ran = false;
    if (request->plan->supported)
        TRY(gemm_plan_try_rows(request, &ran));
    if (ran)
        return OK;
    request->shared = false;
    return multiply(request, false);
}

Status gemm_cache_run_group(GemmCache *cache, const Matmul *op, const void *bias,
                            const GemmLane *lane) {
    GemmRequest request = {.cache = cache, .op = op, .bias = bias, .lane = *lane, .shared = true};
    return name_matmul(multiply_group(&request), op);
}
