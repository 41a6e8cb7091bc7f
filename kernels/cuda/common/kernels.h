/* The launchers of the project's own kernels. Each queues one operation of
 * kernels/operations/operations.h on `stream` and returns at once; the caller learns of a failed
 * launch from cudaGetLastError(). `scratch` is 256-byte aligned device memory whose contents need
 * not outlast the operation. `variables` is device memory or NULL, as variables.h says. */
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/common/variables.h"
#include "kernels/cuda_sizing/kernel_scratch.h"
#include "kernels/operations/compress.h"
#include "kernels/operations/delta.h"
#include "kernels/operations/distillation.h"
#include "kernels/operations/fp8.h"
#include "kernels/operations/grouped_matmul.h"
#include "kernels/operations/head_packing.h"
#include "kernels/operations/latent.h"
#include "kernels/operations/loss.h"
#include "kernels/operations/one_hot.h"
#include "kernels/operations/operations.h"
#include "kernels/operations/optimizers.h"
#include "kernels/operations/preference.h"
#include "kernels/operations/routing.h"
#include "kernels/operations/scaling.h"
#include "kernels/operations/sum_parts.h"
#include "kernels/operations/update.h"
#include "kernels/operations/wide_norm.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Copies the table's first `count` entries to the device. */
void launch_set_variables(cudaStream_t stream, const VariableTable *table, int count,
                          Variables *to);

/* Slow and simple: for any types and scales, and what cuBLASLt is checked against. */
void launch_plain_matmul(cudaStream_t stream, const Matmul *op);

void launch_dequantize(cudaStream_t stream, const Dequantize *op);

void launch_amax(cudaStream_t stream, const Amax *op);
void launch_fp8_cast(cudaStream_t stream, const Fp8Cast *op);
void launch_pieces_amax(cudaStream_t stream, const Fp8Pieces *op);
void launch_pieces_cast(cudaStream_t stream, const Fp8Pieces *op);
void launch_group_amax(cudaStream_t stream, const Compress *op);
void launch_compress(cudaStream_t stream, const Compress *op);

void launch_embedding_forward(cudaStream_t stream, const EmbeddingForward *op);
void launch_embedding_backward(cudaStream_t stream, const EmbeddingBackward *op);
void launch_one_hot(cudaStream_t stream, const OneHot *op);

void launch_norm_forward(cudaStream_t stream, const NormForward *op, const Variables *variables);
void launch_norm_backward(cudaStream_t stream, const NormBackward *op, const Variables *variables,
                          void *scratch);
void launch_head_norm_forward(cudaStream_t stream, const HeadNorm *op);
void launch_head_norm_backward(cudaStream_t stream, const HeadNorm *op, void *scratch);
void launch_scale(cudaStream_t stream, const Scale *op);
void launch_clip_forward(cudaStream_t stream, const Clip *op);
void launch_clip_backward(cudaStream_t stream, const Clip *op);
void launch_tanh_backward(cudaStream_t stream, const TanhBackward *op);
void launch_wide_norm_sums(cudaStream_t stream, const WideNorm *op);
void launch_wide_norm_forward(cudaStream_t stream, const WideNorm *op);
void launch_wide_norm_backward(cudaStream_t stream, const WideNorm *op, void *scratch);

void launch_add_rows(cudaStream_t stream, const AddRows *op);
void launch_sum_rows(cudaStream_t stream, const SumRows *op, void *scratch);
void launch_grouped_sum_rows(cudaStream_t stream, const GroupedSumRows *op);

void launch_dropout(cudaStream_t stream, const Dropout *op, const Variables *variables);
/* words[0] = 0, and words[i · stride] = random_bits(key, i) / 2 for i from 1 to `count`, where the
 * key is that of the place's first head. */
void launch_seeds(cudaStream_t stream, const MaskPlace *place, const Variables *variables,
                  int64_t count, int64_t stride, int64_t *words);

void launch_rope(cudaStream_t stream, const Rope *op);

void launch_plain_attention_forward(cudaStream_t stream, const Attention *op,
                                    const Variables *variables);
void launch_plain_attention_backward(cudaStream_t stream, const Attention *op,
                                     const Variables *variables);
void launch_cached_attention(cudaStream_t stream, const CachedAttention *op);
void launch_sinks_forward(cudaStream_t stream, const AttentionSinks *op);
void launch_sinks_backward(cudaStream_t stream, const AttentionSinks *op, void *scratch);
void launch_latent_heads_forward(cudaStream_t stream, const LatentHeads *op);
void launch_latent_heads_backward(cudaStream_t stream, const LatentHeads *op);
void launch_pack_heads(cudaStream_t stream, const HeadPacking *op);
void launch_unpack_heads(cudaStream_t stream, const HeadPacking *op);

void launch_swiglu_forward(cudaStream_t stream, const Swiglu *op);
void launch_swiglu_backward(cudaStream_t stream, const Swiglu *op);
void launch_gelu_forward(cudaStream_t stream, const Gelu *op);
void launch_gelu_backward(cudaStream_t stream, const Gelu *op);

void launch_route_forward(cudaStream_t stream, const Route *op);
void launch_route_backward(cudaStream_t stream, const Route *op);
void launch_route_scales_forward(cudaStream_t stream, const RouteScales *op);
void launch_route_scales_backward(cudaStream_t stream, const RouteScales *op);
void launch_balance_tally(cudaStream_t stream, const BalanceTerms *op);
void launch_balance_add(cudaStream_t stream, const BalanceTerms *op);
void launch_sort_choices(cudaStream_t stream, const SortChoices *op, void *scratch);
void launch_dispatch(cudaStream_t stream, const Dispatch *op);
void launch_combine_forward(cudaStream_t stream, const Combine *op);
void launch_combine_backward(cudaStream_t stream, const Combine *op);

void launch_convolution_forward(cudaStream_t stream, const Convolution *op);
void launch_convolution_backward(cudaStream_t stream, const Convolution *op, void *scratch);
void launch_delta_rule_forward(cudaStream_t stream, const DeltaRule *op, void *scratch);
void launch_delta_rule_backward(cudaStream_t stream, const DeltaRule *op, void *scratch);
void launch_output_gate_forward(cudaStream_t stream, const OutputGate *op);
void launch_output_gate_backward(cudaStream_t stream, const OutputGate *op);

void launch_logit_statistics(cudaStream_t stream, const CrossEntropy *op);
void launch_cross_entropy(cudaStream_t stream, const CrossEntropy *op, const Variables *variables);
void launch_score_targets(cudaStream_t stream, const CrossEntropy *op);
void launch_distill_statistics(cudaStream_t stream, const Distill *op);
void launch_distill(cudaStream_t stream, const Distill *op, const Variables *variables);
void launch_loss_sum(cudaStream_t stream, const LossSum *op);
void launch_document_scores(cudaStream_t stream, const DocumentScores *op);
void launch_preference_loss(cudaStream_t stream, const PreferenceLoss *op);

void launch_square_sum(cudaStream_t stream, const SquareSum *op, void *scratch);
void launch_measure(cudaStream_t stream, const Measure *op, void *scratch);
void launch_step_decide(cudaStream_t stream, const StepDecide *op, const Variables *variables);
void launch_adamw(cudaStream_t stream, const AdamW *op, const Variables *variables);
void launch_lamb_squares(cudaStream_t stream, const AdamW *op, void *scratch);
void launch_muon_momentum(cudaStream_t stream, const MuonMomentum *op, const Variables *variables);
void launch_muon_mix(cudaStream_t stream, const MuonMix *op);
void launch_muon_update(cudaStream_t stream, const MuonUpdate *op, const Variables *variables);
void launch_accumulate(cudaStream_t stream, const Accumulate *op);
void launch_sum_parts(cudaStream_t stream, const SumParts *op);

#ifdef __cplusplus
}
#endif
