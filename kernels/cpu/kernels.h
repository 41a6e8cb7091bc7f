/* The CPU's own kernels. gemm/ and vector/ build these tables once for each instruction set.
 * They run on the caller's OpenMP threads; `scratch` is 64-byte aligned and at least as large as
 * they ask for. */
#pragma once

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

typedef struct {
    int64_t (*scratch_bytes)(const AttentionShape *shape, int threads);
    void (*forward)(const Attention *op, void *scratch);
    void (*backward)(const Attention *op, void *scratch);
} CpuAttention;

typedef struct {
    CpuAttention attention;

    int64_t (*matmul_scratch_bytes)(int threads);
    int64_t (*delta_scratch_bytes)(const DeltaShape *shape, bool backward, int threads);

    void (*matmul)(const Matmul *op, void *scratch);
    void (*grouped_matmul)(const GroupedMatmul *op, void *scratch);
    void (*delta_rule_forward)(const DeltaRule *op, void *scratch);
    void (*delta_rule_backward)(const DeltaRule *op, void *scratch);
} CpuGemms;

typedef struct {
    int64_t (*convolution_scratch_bytes)(const DeltaShape *shape, int threads);
    int64_t (*norm_scratch_bytes)(int64_t width, int threads);

    void (*cached_attention)(const CachedAttention *op);
    void (*sinks_forward)(const AttentionSinks *op);
    void (*sinks_backward)(const AttentionSinks *op);
    void (*latent_heads_forward)(const LatentHeads *op);
    void (*latent_heads_backward)(const LatentHeads *op);
    void (*pack_heads)(const HeadPacking *op);
    void (*unpack_heads)(const HeadPacking *op);
    void (*norm_forward)(const NormForward *op);
    void (*norm_backward)(const NormBackward *op, void *scratch);
    void (*head_norm_forward)(const HeadNorm *op);
    void (*head_norm_backward)(const HeadNorm *op, void *scratch);
    void (*scale)(const Scale *op);
    void (*clip_forward)(const Clip *op);
    void (*clip_backward)(const Clip *op);
    void (*tanh_backward)(const TanhBackward *op);
    void (*wide_norm_sums)(const WideNorm *op);
    void (*wide_norm_forward)(const WideNorm *op);
    void (*wide_norm_backward)(const WideNorm *op, void *scratch);
    void (*add_rows)(const AddRows *op);
    void (*sum_rows)(const SumRows *op);
    void (*grouped_sum_rows)(const GroupedSumRows *op);
    void (*dropout)(const Dropout *op);
    void (*dequantize)(const Dequantize *op);
    void (*amax)(const Amax *op);
    void (*fp8_cast)(const Fp8Cast *op);
    void (*pieces_amax)(const Fp8Pieces *op);
    void (*pieces_cast)(const Fp8Pieces *op);
    void (*group_amax)(const Compress *op);
    void (*compress)(const Compress *op);
    /* For fp8_matmul.c. `out` and `sums` are dense, and `columns` is a multiple of FP8_ALIGNMENT.
     * The second gives c = or += the sums times the scales. */
    void (*widen_codes)(const MatmulOperand *codes, int64_t rows, int64_t columns, Bf16 *out);
    void (*finish_sums)(const Matmul *op, const float *sums);
    void (*embedding_forward)(const EmbeddingForward *op);
    void (*embedding_backward)(const EmbeddingBackward *op);
    void (*one_hot)(const OneHot *op);
    void (*rope)(const Rope *op);
    void (*swiglu_forward)(const Swiglu *op);
    void (*swiglu_backward)(const Swiglu *op);
    void (*convolution_forward)(const Convolution *op, void *scratch);
    void (*convolution_backward)(const Convolution *op, void *scratch);
    void (*output_gate_forward)(const OutputGate *op);
    void (*output_gate_backward)(const OutputGate *op);
    void (*gelu_forward)(const Gelu *op);
    void (*gelu_backward)(const Gelu *op);
    void (*route_forward)(const Route *op);
    void (*route_backward)(const Route *op);
    void (*route_scales_forward)(const RouteScales *op);
    void (*route_scales_backward)(const RouteScales *op);
    void (*balance_tally)(const BalanceTerms *op);
    void (*balance_add)(const BalanceTerms *op);
    void (*sort_choices)(const SortChoices *op);
    void (*dispatch)(const Dispatch *op);
    void (*combine_forward)(const Combine *op);
    void (*combine_backward)(const Combine *op);
    void (*logit_statistics)(const CrossEntropy *op);
    void (*cross_entropy)(const CrossEntropy *op);
    void (*score_targets)(const CrossEntropy *op);
    void (*distill_statistics)(const Distill *op);
    void (*distill)(const Distill *op);
    void (*loss_sum)(const LossSum *op);
    void (*document_scores)(const DocumentScores *op);
    void (*preference_loss)(const PreferenceLoss *op);
    void (*square_sum)(const SquareSum *op);
    void (*measure)(const Measure *op);
    void (*adamw)(const AdamW *op);
    void (*lamb_squares)(const AdamW *op);
    void (*muon_momentum)(const MuonMomentum *op);
    void (*muon_mix)(const MuonMix *op);
    void (*muon_update)(const MuonUpdate *op);
    void (*accumulate)(const Accumulate *op);
    void (*sum_parts)(const SumParts *op);
} CpuKernels;

extern const CpuKernels cpu_kernels_baseline, cpu_kernels_avx2, cpu_kernels_avx512;
extern const CpuGemms cpu_gemms_baseline, cpu_gemms_avx2, cpu_gemms_avx512;

/* These alone take fp16. */
extern const CpuKernels cpu_kernels_baseline_f16, cpu_kernels_avx2_f16;
extern const CpuGemms cpu_gemms_baseline_f16, cpu_gemms_avx2_f16;

/* These take bf16 operands only, and multiply them with AVX-512's bf16 instructions. */
extern const CpuGemms cpu_gemms_paired;
bool cpu_gemms_paired_suit(void);

/* For bf16 only, and only after amx_acquire(). */
extern const CpuAttention cpu_attention_amx;
