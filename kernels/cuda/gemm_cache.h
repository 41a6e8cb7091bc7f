/* cuBLASLt's plans for matmuls, which matmul.h runs.
 *
 * A plan is made for each combination of shape, types and alignment when it first occurs, and takes
 * one of the algorithms that cuBLASLt suggests. Sums are fp32 throughout: no TF32, and no partial
 * sums in 16 bits. Only an FP8 matmul with `fast_accumulation` may keep fewer bits.
 */
#pragma once

#include <cublasLt.h>

#include "kernels/cuda/autotune.h"
#include "kernels/cuda_sizing/sizing.h"

/* Training needs a few dozen plans for each length of a micro-batch, of which examples have up to a
 * few dozen, and some hundreds for its groups. Past this many, the oldest go. */
enum { MAX_PLANS = 2048 };

/* What the heuristics assume, and what the widest access of any kernel needs. */
enum { FULL_ALIGNMENT = 256, VECTOR_ALIGNMENT = 16 };

typedef struct GemmCache GemmCache;

/* Where a matmul runs. The workspace is 256-byte aligned. */
typedef struct {
    cudaStream_t stream;
    void *workspace;
    int64_t workspace_bytes;
} GemmLane;

/* Everything that a plan depends on, with no padding between the fields. */
typedef struct {
    int64_t m, n, k, a_stride, b_stride, c_stride, shared;
    int64_t count, a_step, b_step, c_step; /* of a batch */
    uint32_t epilogue, gelu_alignment;
    uint32_t a_dtype, b_dtype, c_dtype, transpose_a, transpose_b;
    uint32_t a_alignment, b_alignment, c_alignment;
    uint32_t bias_alignment;    /* 0 without a bias */
    uint32_t fast_accumulation; /* of FP8 */
    uint32_t a_is_scaled, b_is_scaled;
} GemmKey;

typedef struct {
    GemmKey key;
    cublasLtMatmulDesc_t descriptor;
    cublasLtMatrixLayout_t a, b, c;
    cublasLtMatmulAlgo_t algorithm;
    bool supported, timed;
    bool compared, beats_two_kernels; /* of one with GELU */
} GemmPlan;

/* What cuBLASLt suggests for a plan, best first by its own estimate. */
typedef struct {
    cublasLtMatmulAlgo_t algorithms[MAX_CANDIDATES];
    int count;
} GemmCandidates;

/* A matmul on its way to the stream. */
typedef struct {
    GemmCache *cache;
    const Matmul *op;
    const void *bias;
    const BatchedMatmul *batch; /* whose first `op` is, or NULL */
    const GeluMatmul *gelu;     /* likewise */
    GemmLane lane;
    bool shared; /* the plan is for a range of rows, at any addresses that suit vectors */
    GemmPlan *plan;
    GemmCandidates candidates; /* of a new plan */
} GemmRequest;

struct GemmCache {
    cublasLtHandle_t handle;
    cudaStream_t stream;
    Autotuner tuner;
    GemmPlan plans[MAX_PLANS];
    int64_t plans_made;
    bool warned;
};

Status gemm_cache_create(Device *device, cudaStream_t stream, GemmCache **cache);
/* Waits for the device. Accepts NULL. */
void gemm_cache_destroy(GemmCache *cache);
/* cuBLASLt's, as major · 10000 + minor · 100 + patch. Call it after gemm_cache_create(). */
int gemm_cache_version(void);

/* Gives the request its plan, which it makes, and with `autotune` times, if there is none yet. */
Status gemm_plan_find(GemmRequest *request, bool autotune);
/* These take a plan that is supported. The second takes a shared one, which may turn down the
 * request's number of rows. */
Status gemm_plan_queue(const GemmRequest *request);
Status gemm_plan_try_rows(const GemmRequest *request, bool *ran);
