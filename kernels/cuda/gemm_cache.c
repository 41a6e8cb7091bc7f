/* cuBLASLt is column-major, and a row-major matrix read that way is its transpose. So c = a·b is
 * computed as cᵀ = bᵀ·aᵀ: cuBLASLt's A is our b and its B is our a, each with its own flag. */
#include "kernels/cuda/gemm_cache.h"

#include <stdlib.h>

#include "base/memory.h"
#include "kernels/cuda/cublaslt.h"

static Status blas_status(cublasStatus_t status, const char *call) {
    if (status == CUBLAS_STATUS_SUCCESS)
        return OK;
    return fail(ERROR_DEVICE, "%s: %s", call, blas.cublasLtGetStatusString(status));
}

#define TRY_BLAS(function, ...) TRY(blas_status(blas.function(__VA_ARGS__), #function))

/* The largest power of two, up to the request's limit, that divides the address. */
static uint32_t alignment_of(const GemmRequest *request, const void *pointer) {
    uintptr_t address = (uintptr_t)pointer | (request->shared ? VECTOR_ALIGNMENT : FULL_ALIGNMENT);
    return (uint32_t)(address & -address);
}

/* That of all of a batch's matrices. */
static uint32_t batch_alignment(const GemmRequest *request, const void *first, DType dtype,
                                int64_t step) {
    return (uint32_t)min64(alignment_of(request, first),
                           alignment_of(request, dtype_at(dtype, first, step)));
}

static cublasLtEpilogue_t epilogue_of(const GemmRequest *request) {
    if (!request->gelu)
        return request->bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
    if (request->gelu->backward)
        return CUBLASLT_EPILOGUE_DGELU;
    return request->bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
}

static GemmKey key_of(const GemmRequest *request) {
    const Matmul *op = request->op;
    const BatchedMatmul batch =
        request->batch && request->batch->count > 1 ? *request->batch : (BatchedMatmul){.count = 1};
    return (GemmKey){.m = op->m,
                     .n = op->n,
                     .k = op->k,
                     .a_stride = op->a.stride,
                     .b_stride = op->b.stride,
                     .c_stride = op->c_stride,
                     .shared = request->shared,
                     .count = batch.count,
                     .a_step = batch.a_step,
                     .b_step = batch.b_step,
                     .c_step = batch.c_step,
                     .epilogue = epilogue_of(request),
                     .gelu_alignment = request->gelu ? alignment_of(request, request->gelu->in) : 0,
                     .a_dtype = op->a.dtype,
                     .b_dtype = op->b.dtype,
                     .c_dtype = op->c_dtype,
                     .transpose_a = op->a.transposed,
                     .transpose_b = op->b.transposed,
                     .a_alignment = batch_alignment(request, op->a.data, op->a.dtype, batch.a_step),
                     .b_alignment = batch_alignment(request, op->b.data, op->b.dtype, batch.b_step),
                     .c_alignment = batch_alignment(request, op->c, op->c_dtype, batch.c_step),
                     .bias_alignment = request->bias ? alignment_of(request, request->bias) : 0,
                     .fast_accumulation = op->fast_accumulation && matmul_is_fp8(op),
                     .a_is_scaled = op->a.scale != NULL,
                     .b_is_scaled = op->b.scale != NULL};
}

/* Of a row-major matrix that is [rows, columns], or the other way round if `transposed`. */
static Status make_layout(cublasLtMatrixLayout_t *layout, DType dtype, int64_t rows,
                          int64_t columns, bool transposed, int64_t stride) {
    static const cudaDataType types[] = {[DTYPE_F32] = CUDA_R_32F,
                                         [DTYPE_BF16] = CUDA_R_16BF,
                                         [DTYPE_F16] = CUDA_R_16F,
                                         [DTYPE_E4M3] = CUDA_R_8F_E4M3,
                                         [DTYPE_E5M2] = CUDA_R_8F_E5M2};
    TRY_BLAS(cublasLtMatrixLayoutCreate, layout, types[dtype],
             (uint64_t)(transposed ? rows : columns), (uint64_t)(transposed ? columns : rows),
             stride);
    return OK;
}

/* A bias runs along cuBLASLt's columns, which are our rows. The heuristics see these addresses
 * too. */
static Status set_pointers(const GemmRequest *request) {
    const struct {
        cublasLtMatmulDescAttributes_t attribute;
        const void *address;
    } pointers[] = {
        {CUBLASLT_MATMUL_DESC_BIAS_POINTER, request->bias},
        {CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, request->gelu ? request->gelu->in : NULL},
        {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, request->op->b.scale},
        {CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, request->op->a.scale},
    };
    for (int i = 0; i < COUNT_OF(pointers); i++)
        if (pointers[i].address)
            TRY_BLAS(cublasLtMatmulDescSetAttribute, request->plan->descriptor,
                     pointers[i].attribute, &pointers[i].address, sizeof pointers[i].address);
    return OK;
}

static Status describe_batch(const GemmPlan *plan) {
    const int32_t count = (int32_t)plan->key.count;
    const cublasLtMatrixLayout_t layouts[] = {plan->a, plan->b, plan->c};
    const int64_t steps[] = {plan->key.a_step, plan->key.b_step, plan->key.c_step};
    for (int i = 0; count > 1 && i < COUNT_OF(layouts); i++) {
        TRY_BLAS(cublasLtMatrixLayoutSetAttribute, layouts[i], CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                 &count, sizeof count);
        TRY_BLAS(cublasLtMatrixLayoutSetAttribute, layouts[i],
                 CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &steps[i], sizeof steps[i]);
    }
    return OK;
}

static Status describe_matmul(const GemmRequest *request) {
    GemmPlan *plan = request->plan;
    const Matmul *op = request->op;
    const int32_t first = op->b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    const int32_t second = op->a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    TRY_BLAS(cublasLtMatmulDescCreate, &plan->descriptor, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    TRY_BLAS(cublasLtMatmulDescSetAttribute, plan->descriptor, CUBLASLT_MATMUL_DESC_TRANSA, &first,
             sizeof first);
    TRY_BLAS(cublasLtMatmulDescSetAttribute, plan->descriptor, CUBLASLT_MATMUL_DESC_TRANSB, &second,
             sizeof second);
    TRY_BLAS(cublasLtMatmulDescSetAttribute, plan->descriptor, CUBLASLT_MATMUL_DESC_EPILOGUE,
             &plan->key.epilogue, sizeof plan->key.epilogue);
    if (request->gelu)
        TRY_BLAS(cublasLtMatmulDescSetAttribute, plan->descriptor,
                 CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, &op->n, sizeof op->n);
    const int8_t fast = (int8_t)plan->key.fast_accumulation;
    if (fast)
        TRY_BLAS(cublasLtMatmulDescSetAttribute, plan->descriptor, CUBLASLT_MATMUL_DESC_FAST_ACCUM,
                 &fast, sizeof fast);
    TRY(set_pointers(request));
    TRY(make_layout(&plan->a, op->a.dtype, op->m, op->k, op->a.transposed, op->a.stride));
    TRY(make_layout(&plan->b, op->b.dtype, op->k, op->n, op->b.transposed, op->b.stride));
    TRY(make_layout(&plan->c, op->c_dtype, op->m, op->n, false, op->c_stride));
    return describe_batch(plan);
}

static Status find_candidates(GemmRequest *request, cublasLtMatmulPreference_t preference) {
    const GemmPlan *plan = request->plan;
    const GemmKey *key = &plan->key;
    const struct {
        cublasLtMatmulPreferenceAttributes_t attribute;
        uint32_t value;
    } limits[] = {
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, key->b_alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, key->a_alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, key->c_alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, key->c_alignment},
        /* The other ways to add up a split k keep partial sums in the output's type. */
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, key->c_dtype == DTYPE_F32
                                                         ? CUBLASLT_REDUCTION_SCHEME_MASK
                                                         : CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
    };
    for (int i = 0; i < COUNT_OF(limits); i++)
        TRY_BLAS(cublasLtMatmulPreferenceSetAttribute, preference, limits[i].attribute,
                 &limits[i].value, sizeof limits[i].value);
    const uint64_t workspace_bytes = (uint64_t)request->lane.workspace_bytes;
    TRY_BLAS(cublasLtMatmulPreferenceSetAttribute, preference,
             CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes, sizeof workspace_bytes);

    cublasLtMatmulHeuristicResult_t results[MAX_CANDIDATES] = {0};
    int found = 0;
    cublasStatus_t status = blas.cublasLtMatmulAlgoGetHeuristic(
        request->cache->handle, plan->descriptor, plan->b, plan->a, plan->c, plan->c, preference,
        MAX_CANDIDATES, results, &found);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED)
        return OK;
    TRY(blas_status(status, "cublasLtMatmulAlgoGetHeuristic"));
    for (int i = 0; i < found; i++)
        if (results[i].state == CUBLAS_STATUS_SUCCESS)
            request->candidates.algorithms[request->candidates.count++] = results[i].algo;
    return OK;
}

static cublasStatus_t queue_matmul(const GemmRequest *request,
                                   const cublasLtMatmulAlgo_t *algorithm) {
    const Matmul *op = request->op;
    const GemmPlan *plan = request->plan;
    const float alpha = request->batch ? request->batch->factor : 1, beta = op->accumulate ? 1 : 0;
    return blas.cublasLtMatmul(request->cache->handle, plan->descriptor, &alpha, op->b.data,
                               plan->b, op->a.data, plan->a, &beta, op->c, plan->c, op->c, plan->c,
                               algorithm, request->lane.workspace,
                               (size_t)request->lane.workspace_bytes, request->lane.stream);
}

static Status attempt_candidate(void *context, int candidate, bool *able) {
    const GemmRequest *request = context;
    cublasStatus_t status = queue_matmul(request, &request->candidates.algorithms[candidate]);
    *able = status != CUBLAS_STATUS_NOT_SUPPORTED;
    return *able ? blas_status(status, "cublasLtMatmul") : OK;
}

/* The head's last chunk of tokens can be shorter than the others, and only ever adds. */
static void borrow_winner(const GemmCache *cache, GemmPlan *plan) {
    for (int64_t i = 0; i < min64(cache->plans_made, MAX_PLANS); i++) {
        const GemmPlan *other = &cache->plans[i];
        GemmKey key = other->key;
        key.m = plan->key.m, key.k = plan->key.k;
        cublasLtMatmulHeuristicResult_t checked;
        if (other->timed && memcmp(&key, &plan->key, sizeof key) == 0 &&
            blas.cublasLtMatmulAlgoCheck(cache->handle, plan->descriptor, plan->b, plan->a, plan->c,
                                         plan->c, &other->algorithm,
                                         &checked) == CUBLAS_STATUS_SUCCESS &&
            checked.workspaceSize <= (size_t)MATMUL_WORKSPACE_BYTES)
            plan->algorithm = other->algorithm;
    }
}

static Status choose_algorithm(GemmRequest *request, bool autotune) {
    GemmPlan *plan = request->plan;
    const GemmCandidates *candidates = &request->candidates;
    plan->supported = candidates->count > 0;
    plan->algorithm = candidates->algorithms[0];
    if (!autotune || candidates->count < 2)
        return OK;
    if (request->op->accumulate) {
        borrow_winner(request->cache, plan);
        return OK;
    }
    int winner;
    TRY(autotune_choose(&request->cache->tuner, candidates->count, attempt_candidate, request,
                        &winner));
    plan->algorithm = candidates->algorithms[winner];
    plan->timed = true;
    return OK;
}

static void plan_clear(GemmPlan *plan) {
    if (plan->descriptor)
        (void)blas.cublasLtMatmulDescDestroy(plan->descriptor);
    const cublasLtMatrixLayout_t layouts[] = {plan->a, plan->b, plan->c};
    for (int i = 0; i < 3; i++)
        if (layouts[i])
            (void)blas.cublasLtMatrixLayoutDestroy(layouts[i]);
    *plan = (GemmPlan){0};
}

static Status plan_make(GemmRequest *request, bool autotune) {
    cublasLtMatmulPreference_t preference;
    TRY_BLAS(cublasLtMatmulPreferenceCreate, &preference);
    request->plan->key = key_of(request);
    request->candidates.count = 0;
    Status status = describe_matmul(request);
    if (status == OK)
        status = find_candidates(request, preference);
    (void)blas.cublasLtMatmulPreferenceDestroy(preference);
    if (status == OK)
        status = choose_algorithm(request, autotune);
    if (status != OK)
        plan_clear(request->plan);
    return status;
}

Status gemm_plan_find(GemmRequest *request, bool autotune) {
    GemmCache *cache = request->cache;
    const GemmKey key = key_of(request);
    for (int64_t i = 0; i < min64(cache->plans_made, MAX_PLANS); i++) {
        request->plan = &cache->plans[i];
        if (memcmp(&request->plan->key, &key, sizeof key) == 0)
            return OK;
    }
    request->plan = &cache->plans[cache->plans_made++ % MAX_PLANS];
    plan_clear(request->plan);
    return plan_make(request, autotune);
}

Status gemm_plan_queue(const GemmRequest *request) {
    TRY(set_pointers(request));
    return blas_status(queue_matmul(request, &request->plan->algorithm), "cublasLtMatmul");
}

/* A group's rows are cuBLASLt's columns, in a and in one of b and c. */
static Status set_rows(const GemmPlan *plan, const Matmul *op) {
    const uint64_t rows = (uint64_t)(op->a.transposed ? op->k : op->m);
    const cublasLtMatrixLayout_t layouts[] = {plan->a, op->a.transposed ? plan->b : plan->c};
    for (int i = 0; i < COUNT_OF(layouts); i++)
        TRY_BLAS(cublasLtMatrixLayoutSetAttribute, layouts[i], CUBLASLT_MATRIX_LAYOUT_COLS, &rows,
                 sizeof rows);
    return OK;
}

/* Nothing promises that fewer rows need less workspace, and cuBLASLt calls too little of that an
 * invalid value. */
Status gemm_plan_try_rows(const GemmRequest *request, bool *ran) {
    TRY(set_rows(request->plan, request->op));
    TRY(set_pointers(request));
    cublasStatus_t status = queue_matmul(request, &request->plan->algorithm);
    *ran = status != CUBLAS_STATUS_NOT_SUPPORTED && status != CUBLAS_STATUS_INVALID_VALUE;
    return *ran ? blas_status(status, "cublasLtMatmul") : OK;
}

Status gemm_cache_create(Device *device, cudaStream_t stream, GemmCache **cache) {
    cublasLtHandle_t handle;
    TRY(cublaslt_load());
    TRY_BLAS(cublasLtCreate, &handle);
    *cache = NEW(GemmCache, 1);
    (*cache)->handle = handle;
    (*cache)->stream = stream;
    return autotune_open(&(*cache)->tuner, device, stream);
}

void gemm_cache_destroy(GemmCache *cache) {
    if (!cache)
        return;
    for (int i = 0; i < MAX_PLANS; i++)
        plan_clear(&cache->plans[i]);
    autotune_close(&cache->tuner);
    (void)blas.cublasLtDestroy(cache->handle);
    free(cache);
}

int gemm_cache_version(void) {
    return (int)blas.cublasLtGetVersion();
}
