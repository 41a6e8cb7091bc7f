/* The functions behind the CpuKernels table, under names that carry the instruction set. */
#pragma once

#include "kernels/cpu/vector/vector.h"
#include "kernels/operations/compress.h"
#include "kernels/operations/delta.h"
#include "kernels/operations/distillation.h"
#include "kernels/operations/fp8.h"
#include "kernels/operations/grouped_matmul.h"
#include "kernels/operations/head_packing.h"
#include "kernels/operations/latent.h"
#include "kernels/operations/one_hot.h"
#include "kernels/operations/optimizers.h"
#include "kernels/operations/preference.h"
#include "kernels/operations/routing.h"
#include "kernels/operations/scaling.h"
#include "kernels/operations/sum_parts.h"
#include "kernels/operations/wide_norm.h"

int64_t VARIANT(convolution_scratch_bytes)(const DeltaShape *shape, int threads);
int64_t VARIANT(norm_scratch_bytes)(int64_t width, int threads);

void VARIANT(cached_attention)(const CachedAttention *op);
void VARIANT(sinks_forward)(const AttentionSinks *op);
void VARIANT(sinks_backward)(const AttentionSinks *op);
void VARIANT(latent_heads_forward)(const LatentHeads *op);
void VARIANT(latent_heads_backward)(const LatentHeads *op);
void VARIANT(pack_heads)(const HeadPacking *op);
void VARIANT(unpack_heads)(const HeadPacking *op);
void VARIANT(norm_forward)(const NormForward *op);
void VARIANT(norm_backward)(const NormBackward *op, void *scratch);
void VARIANT(head_norm_forward)(const HeadNorm *op);
void VARIANT(head_norm_backward)(const HeadNorm *op, void *scratch);
void VARIANT(scale)(const Scale *op);
void VARIANT(clip_forward)(const Clip *op);
void VARIANT(clip_backward)(const Clip *op);
void VARIANT(tanh_backward)(const TanhBackward *op);
void VARIANT(wide_norm_sums)(const WideNorm *op);
void VARIANT(wide_norm_forward)(const WideNorm *op);
void VARIANT(wide_norm_backward)(const WideNorm *op, void *scratch);
void VARIANT(add_rows)(const AddRows *op);
void VARIANT(sum_rows)(const SumRows *op);
void VARIANT(grouped_sum_rows)(const GroupedSumRows *op);
void VARIANT(dropout)(const Dropout *op);
void VARIANT(dequantize)(const Dequantize *op);
void VARIANT(amax)(const Amax *op);
void VARIANT(fp8_cast)(const Fp8Cast *op);
void VARIANT(pieces_amax)(const Fp8Pieces *op);
void VARIANT(pieces_cast)(const Fp8Pieces *op);
void VARIANT(group_amax)(const Compress *op);
void VARIANT(compress)(const Compress *op);
void VARIANT(widen_codes)(const MatmulOperand *codes, int64_t rows, int64_t columns, Bf16 *out);
void VARIANT(finish_sums)(const Matmul *op, const float *sums);
void VARIANT(embedding_forward)(const EmbeddingForward *op);
void VARIANT(embedding_backward)(const EmbeddingBackward *op);
void VARIANT(one_hot)(const OneHot *op);
void VARIANT(rope)(const Rope *op);
void VARIANT(swiglu_forward)(const Swiglu *op);
void VARIANT(swiglu_backward)(const Swiglu *op);
void VARIANT(convolution_forward)(const Convolution *op, void *scratch);
void VARIANT(convolution_backward)(const Convolution *op, void *scratch);
void VARIANT(output_gate_forward)(const OutputGate *op);
void VARIANT(output_gate_backward)(const OutputGate *op);
void VARIANT(gelu_forward)(const Gelu *op);
void VARIANT(gelu_backward)(const Gelu *op);
void VARIANT(route_forward)(const Route *op);
void VARIANT(route_backward)(const Route *op);
void VARIANT(route_scales_forward)(const RouteScales *op);
void VARIANT(route_scales_backward)(const RouteScales *op);
void VARIANT(balance_tally)(const BalanceTerms *op);
void VARIANT(balance_add)(const BalanceTerms *op);
void VARIANT(sort_choices)(const SortChoices *op);
void VARIANT(dispatch)(const Dispatch *op);
void VARIANT(combine_forward)(const Combine *op);
void VARIANT(combine_backward)(const Combine *op);
void VARIANT(logit_statistics)(const CrossEntropy *op);
void VARIANT(cross_entropy)(const CrossEntropy *op);
void VARIANT(score_targets)(const CrossEntropy *op);
void VARIANT(distill_statistics)(const Distill *op);
void VARIANT(distill)(const Distill *op);
void VARIANT(loss_sum)(const LossSum *op);
void VARIANT(document_scores)(const DocumentScores *op);
void VARIANT(preference_loss)(const PreferenceLoss *op);
void VARIANT(square_sum)(const SquareSum *op);
void VARIANT(measure)(const Measure *op);
void VARIANT(adamw)(const AdamW *shared);
void VARIANT(lamb_squares)(const AdamW *shared);
void VARIANT(muon_momentum)(const MuonMomentum *shared);
void VARIANT(muon_mix)(const MuonMix *shared);
void VARIANT(muon_update)(const MuonUpdate *shared);
void VARIANT(accumulate)(const Accumulate *shared);
void VARIANT(sum_parts)(const SumParts *shared);

/* For a kernel's optional `amax`. FP8 saves no time on a CPU, so this is a pass of its own, which
 * leaves the kernels' loops as they are. */
static inline void VARIANT(raise_amax)(float *amax, DType dtype, const void *x, int64_t count) {
    if (amax)
        VARIANT(amax)(&(Amax){dtype, 1, count, count, x, amax});
}
