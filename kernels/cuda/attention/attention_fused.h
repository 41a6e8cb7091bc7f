/* Both passes of attention in one shape through cuDNN, split to fit a given workspace.
 *
 * cuDNN's dropout masks depend on a seed and on the place within a piece. So with dropout both
 * passes are cut alike, and the workspace begins with a zero offset and then a seed for each piece,
 * SEED_STRIDE integers apart, which the caller writes before each pass.
 *
 * A pass over documents is ragged where it can be, and its scratch then lies between the seeds and
 * cuDNN's own workspace. Otherwise it is dense. Either way it reads and writes the same tensors. A
 * shape that bounds its documents is always ragged, and its plans also take shorter rows. */
#pragma once

#include "kernels/cuda/attention/cudnn_attention.h"

enum { SEED_STRIDE = CUDNN_ALIGNMENT / sizeof(int64_t) };

typedef struct {
    AttentionSplit splits[PASS_COUNT];
    CudnnPlan *plans[PASS_COUNT];
    int64_t workspace_bytes[PASS_COUNT]; /* that cuDNN and the scratch really use */
    cudaStream_t stream;
    char why_dense[128]; /* where a pass over documents is */
} FusedAttention;

/* On failure the message is one line, and `fused` is left zeroed, as destroy() leaves it. */
Status fused_attention_create(Cudnn *cudnn, const AttentionShape *shape, bool deterministic,
                              int64_t workspace_bytes, FusedAttention *fused);
/* The forward pass alone, without dropout. It takes more shapes, and next to no workspace. */
Status fused_attention_create_forward(Cudnn *cudnn, const AttentionShape *shape, bool deterministic,
                                      int64_t workspace_bytes, FusedAttention *fused);
/* The passes that `model` has, cut as they are, for a smaller shape with the same heads. */
Status fused_attention_create_like(Cudnn *cudnn, const FusedAttention *model,
                                   const AttentionShape *shape, bool deterministic,
                                   int64_t workspace_bytes, FusedAttention *fused);
void fused_attention_destroy(FusedAttention *fused);

bool fused_attention_has_plan(const FusedAttention *fused, AttentionPass pass,
                              const AttentionShape *shape);
/* Whether it has a plan for the operation and the addresses are aligned as that needs. */
bool fused_attention_takes(const FusedAttention *fused, AttentionPass pass, const Attention *op);
Status fused_attention_run(const FusedAttention *fused, AttentionPass pass, const Attention *op,
                           void *workspace);
