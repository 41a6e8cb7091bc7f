/* The entries of Backend that are operations on STREAM_COMPUTE. Each is queued at once or, with
 * graphs, held back. */
#pragma once

#include "kernels/device.h"

// clang-format off
#define CUDA_OPERATIONS(X) \
    X(matmul, Matmul) X(biased_matmul, BiasedMatmul) X(dequantize, Dequantize) \
    X(gelu_matmul, GeluMatmul) X(batched_matmul, BatchedMatmul) \
    X(grouped_matmul, GroupedMatmul) X(grouped_sum_rows, GroupedSumRows) \
    X(amax, Amax) X(fp8_cast, Fp8Cast) X(pieces_amax, Fp8Pieces) X(pieces_cast, Fp8Pieces) \
    X(group_amax, Compress) X(compress, Compress) \
    X(embedding_forward, EmbeddingForward) X(embedding_backward, EmbeddingBackward) \
    X(one_hot, OneHot) \
    X(norm_forward, NormForward) X(norm_backward, NormBackward) \
    X(head_norm_forward, HeadNorm) X(head_norm_backward, HeadNorm) \
    X(scale, Scale) X(clip_forward, Clip) X(clip_backward, Clip) \
    X(tanh_backward, TanhBackward) \
    X(wide_norm_sums, WideNorm) X(wide_norm_forward, WideNorm) X(wide_norm_backward, WideNorm) \
    X(route_scales_forward, RouteScales) X(route_scales_backward, RouteScales) \
    X(add_rows, AddRows) X(sum_rows, SumRows) X(dropout, Dropout) X(rope, Rope) \
    X(attention_forward, Attention) X(attention_backward, Attention) \
    X(cached_attention, CachedAttention) \
    X(sinks_forward, AttentionSinks) X(sinks_backward, AttentionSinks) \
    X(latent_heads_forward, LatentHeads) X(latent_heads_backward, LatentHeads) \
    X(pack_heads, HeadPacking) X(unpack_heads, HeadPacking) \
    X(swiglu_forward, Swiglu) X(swiglu_backward, Swiglu) \
    X(convolution_forward, Convolution) X(convolution_backward, Convolution) \
    X(delta_rule_forward, DeltaRule) X(delta_rule_backward, DeltaRule) \
    X(output_gate_forward, OutputGate) X(output_gate_backward, OutputGate) \
    X(gelu_forward, Gelu) X(gelu_backward, Gelu) \
    X(route_forward, Route) X(route_backward, Route) \
    X(balance_tally, BalanceTerms) X(balance_add, BalanceTerms) X(sort_choices, SortChoices) \
    X(dispatch, Dispatch) X(combine_forward, Combine) X(combine_backward, Combine) \
    X(distill_statistics, Distill) X(distill, Distill) \
    X(logit_statistics, CrossEntropy) X(cross_entropy, CrossEntropy) \
    X(score_targets, CrossEntropy) X(loss_sum, LossSum) \
    X(document_scores, DocumentScores) X(preference_loss, PreferenceLoss) \
    X(square_sum, SquareSum) X(measure, Measure) X(step_decide, StepDecide) X(adamw, AdamW) \
    X(lamb_squares, AdamW) X(muon_momentum, MuonMomentum) X(muon_mix, MuonMix) \
    X(muon_update, MuonUpdate)
// clang-format on

#define DECLARE(name, Type) void cuda_##name(Device *device, const Type *op);
CUDA_OPERATIONS(DECLARE)
#undef DECLARE
