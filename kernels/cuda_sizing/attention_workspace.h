/* Which shapes cuDNN's attention takes, and the workspace to reserve for them. */
#pragma once

#include "base/error.h"
#include "kernels/cuda_sizing/attention_ragged.h"

/* In bytes, of every tensor and the workspace. */
enum { CUDNN_ALIGNMENT = 16 };

/* The workspace that is asked for. Work is split to stay under the first figure. One key head of
 * one sequence cannot be split and may take up to the second. */
#define FUSED_WORKSPACE_TARGET (512 * MIB)
#define FUSED_WORKSPACE_LIMIT (4 * GIB)

/* Fails, saying why, for a shape of which no GPU's cuDNN takes either pass. */
Status fused_attention_check(const AttentionShape *shape);

/* The workspace to reserve on any GPU, or why the shape is not one for cuDNN.
 * Where only some architectures would pass the limit it is the others' figure, and
 * fused_attention_create() refuses the shape on those. */
Status fused_attention_workspace(const AttentionShape *shape, bool deterministic, int64_t *bytes);

/* What a forward pass alone needs of it to be ragged; 0 for a shape that cannot be. */
int64_t fused_forward_workspace(const AttentionShape *shape);

/* The part of it that the seeds take. */
int64_t fused_seed_bytes(const AttentionShape *whole);

/* A bound on a piece's backward workspace on every architecture. Planning starts from the largest
 * piece for which it fits, and from there a plan's own figure decides. */
int64_t fused_backward_estimate(const AttentionShape *piece, bool deterministic);

/* Shrinks to the largest piece whose estimate fits in `bytes`, or else to the smallest. */
void fused_fit_backward(AttentionSplit *split, bool deterministic, int64_t bytes);
/* The largest ragged piece of a shape with documents that fits in `bytes` with its scratch, or else
 * the smallest. Fails, saying why, where no GPU's cuDNN has a bounded workspace for the shape. */
Status fused_fit_ragged(const AttentionShape *shape, AttentionPass pass, int64_t bytes,
                        AttentionSplit *split);
/* A bound on such a piece's workspace, with its scratch. */
int64_t fused_ragged_estimate(const AttentionSplit *split, AttentionPass pass);

/* The largest piece with a slot for each document that fits in `bytes` on every GPU, or else the
 * smallest. Returns the bound on its workspace, with its scratch. The log-sum-exp is padded,
 * which takes the most. */
int64_t fused_fit_documents(const AttentionShape *shape, AttentionPass pass, bool deterministic,
                            int64_t bytes, AttentionSplit *split);

/* Refuses a piece that would leave cuDNN's buffers unaligned. */
Status fused_check_alignment(const AttentionShape *piece);
