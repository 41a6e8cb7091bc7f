/* cuDNN's fused attention in 16 bits, one plan for one pass over one piece.
 *
 * cudnn_attention.cpp implements this on NVIDIA's frontend. cudnn_absent.c stands in for it in a
 * build without cuDNN, where opening fails and says so.
 */
#pragma once

#include <cuda_runtime_api.h>
#include <math.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "base/error.h"
#include "kernels/cuda_sizing/attention_workspace.h"

typedef struct Cudnn Cudnn;
typedef struct CudnnPlan CudnnPlan;

typedef struct {
    cudaStream_t stream;
    int sm_version; /* 90 for an H100 */
    /* NULL for the current device. Otherwise cuDNN's JSON description of a GPU, for which plans
     * can be built with none present. */
    const char *description;
    bool dense; /* no plan is to be ragged */
} CudnnTarget;

/* The dropout rate that plans are made for. The engines of sm_100's family draw four bits for each
 * probability, so they can only drop sixteenths, yet scale by the rate that they are given. */
static inline float cudnn_dropout_rate(int sm_version, float rate) {
    if (rate == 0 || sm_version < 100 || sm_version >= 120)
        return rate;
    return fminf(fmaxf(roundf(16 * rate), 1), 15) / 16;
}

/* As major · 10000 + minor · 100 + patch; 0 without cuDNN. */
int cudnn_version(void);

Status cudnn_open(const CudnnTarget *target, Cudnn **cudnn);
/* What it was opened with, but for the description. */
const CudnnTarget *cudnn_target(const Cudnn *cudnn);
/* After its plans have been destroyed. Waits for the device. Accepts NULL. */
void cudnn_close(Cudnn *cudnn);

/* Compiles kernels, which takes about a second. A refusal's message may hold many lines of
 * cuDNN's log. */
Status cudnn_plan_create(Cudnn *cudnn, const AttentionSplit *split, AttentionPass pass,
                         bool deterministic, CudnnPlan **plan, int64_t *workspace_bytes);
/* Accepts NULL. */
void cudnn_plan_destroy(CudnnPlan *plan);
/* Two integers on the device, from which cuDNN draws a piece's dropout masks. */
typedef struct {
    int64_t *seed, *offset;
} CudnnRandom;

/* Queues one piece, with the addresses that split_bind() gave or the staged ones in their place.
 * Only dropout reads `random`, and only a ragged plan the lengths and offsets of `ragged`. */
Status cudnn_plan_run(CudnnPlan *plan, void *const addresses[TENSOR_COUNT], CudnnRandom random,
                      const RaggedScratch *ragged, void *workspace);

#ifdef __cplusplus
}
#endif
