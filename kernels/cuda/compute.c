#include "kernels/cuda/compute.h"

#include <assert.h>

#include "kernels/cuda/common/kernels.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/grouped_gemm.h"
#include "kernels/cuda/matmul.h"

static void submit(Device *device, const Operation *operation) {
    Graphs *graphs = cuda_device(device)->graphs;
    if (graphs)
        graphs_add(graphs, operation);
    else if (device_begin_call(device))
        device_end_call(device, operation->queue(device, operation->op, NULL));
}

/* Defines an entry. `queueing` is an expression of cuda, stream, op and variables that queues the
 * operation and gives a Status. `taking` moves the variables of `own` into `taken`. */
#define ENTRY(name, Type, taking, queueing)                                                        \
    static Status queue_##name(Device *device, const void *given, const Variables *variables) {    \
        CudaDevice *cuda = cuda_device(device);                                                    \
        cudaStream_t stream = cuda->streams[STREAM_COMPUTE];                                       \
        const Type *op = given;                                                                    \
        (void)stream, (void)variables;                                                             \
        TRY(queueing);                                                                             \
        return cuda_status(cudaGetLastError(), "launching " #name);                                \
    }                                                                                              \
    void cuda_##name(Device *device, const Type *op) {                                             \
        Type own = *op;                                                                            \
        Variables taken;                                                                           \
        bool varies = cuda_device(device)->graphs && (taking);                                     \
        CLEAR_PADDING(&own);                                                                       \
        submit(device, &(Operation){queue_##name, &own, sizeof own, varies ? &taken : NULL});      \
    }

#define KERNEL(name, Type) ENTRY(name, Type, false, (launch_##name(stream, op), OK))

KERNEL(dequantize, Dequantize)
KERNEL(amax, Amax)
KERNEL(fp8_cast, Fp8Cast)
KERNEL(pieces_amax, Fp8Pieces)
KERNEL(pieces_cast, Fp8Pieces)
KERNEL(group_amax, Compress)
KERNEL(compress, Compress)
KERNEL(embedding_forward, EmbeddingForward)
KERNEL(embedding_backward, EmbeddingBackward)
KERNEL(one_hot, OneHot)
KERNEL(head_norm_forward, HeadNorm)
KERNEL(scale, Scale)
KERNEL(clip_forward, Clip)
KERNEL(clip_backward, Clip)
KERNEL(tanh_backward, TanhBackward)
KERNEL(wide_norm_sums, WideNorm)
KERNEL(wide_norm_forward, WideNorm)
KERNEL(add_rows, AddRows)
KERNEL(rope, Rope)
KERNEL(sinks_forward, AttentionSinks)
KERNEL(latent_heads_forward, LatentHeads)
KERNEL(latent_heads_backward, LatentHeads)
KERNEL(pack_heads, HeadPacking)
KERNEL(unpack_heads, HeadPacking)
KERNEL(swiglu_forward, Swiglu)
KERNEL(swiglu_backward, Swiglu)
KERNEL(convolution_forward, Convolution)
KERNEL(output_gate_forward, OutputGate)
KERNEL(output_gate_backward, OutputGate)
KERNEL(gelu_forward, Gelu)
KERNEL(gelu_backward, Gelu)
KERNEL(route_forward, Route)
KERNEL(route_backward, Route)
KERNEL(route_scales_forward, RouteScales)
KERNEL(route_scales_backward, RouteScales)
KERNEL(balance_tally, BalanceTerms)
KERNEL(balance_add, BalanceTerms)
KERNEL(dispatch, Dispatch)
KERNEL(combine_forward, Combine)
KERNEL(combine_backward, Combine)
KERNEL(logit_statistics, CrossEntropy)
KERNEL(score_targets, CrossEntropy)
KERNEL(distill_statistics, Distill)
KERNEL(loss_sum, LossSum)
KERNEL(muon_mix, MuonMix)
KERNEL(document_scores, DocumentScores)
KERNEL(preference_loss, PreferenceLoss)

#define VARYING_KERNEL(name, Type)                                                                 \
    ENTRY(name, Type, take_from_##name(&own, &taken), (launch_##name(stream, op, variables), OK))

VARYING_KERNEL(norm_forward, NormForward)
VARYING_KERNEL(dropout, Dropout)
VARYING_KERNEL(cross_entropy, CrossEntropy)
VARYING_KERNEL(distill, Distill)
VARYING_KERNEL(step_decide, StepDecide)
VARYING_KERNEL(adamw, AdamW)
VARYING_KERNEL(muon_momentum, MuonMomentum)
VARYING_KERNEL(muon_update, MuonUpdate)

static void *scratch(const CudaDevice *cuda, int64_t bytes) {
    assert(bytes <= cuda->workspace_bytes);
    return cuda->workspace;
}

#define SCRATCH_KERNEL(name, Type, bytes)                                                          \
    ENTRY(name, Type, false, (launch_##name(stream, op, scratch(cuda, bytes)), OK))

SCRATCH_KERNEL(head_norm_backward, HeadNorm, shares_scratch_bytes(op->head_size))
SCRATCH_KERNEL(wide_norm_backward, WideNorm, shares_scratch_bytes(op->width))
SCRATCH_KERNEL(sinks_backward, AttentionSinks, shares_scratch_bytes(1))
SCRATCH_KERNEL(sum_rows, SumRows, shares_scratch_bytes(1))
SCRATCH_KERNEL(sort_choices, SortChoices, sort_choices_scratch_bytes())
SCRATCH_KERNEL(convolution_backward, Convolution, convolution_scratch_bytes(&op->shape))
SCRATCH_KERNEL(delta_rule_forward, DeltaRule, delta_scratch_bytes(&op->shape, false))
SCRATCH_KERNEL(delta_rule_backward, DeltaRule, delta_scratch_bytes(&op->shape, true))
SCRATCH_KERNEL(square_sum, SquareSum, square_sum_scratch_bytes())
SCRATCH_KERNEL(measure, Measure, measure_scratch_bytes())

_Static_assert(sizeof(LambSquares) <= sizeof(Measures), "it takes the scratch of measure");
ENTRY(lamb_squares, AdamW, take_from_lamb_squares(&own, &taken),
      (launch_lamb_squares(stream, op, scratch(cuda, measure_scratch_bytes())), OK))

ENTRY(norm_backward, NormBackward, take_from_norm_backward(&own, &taken),
      (launch_norm_backward(stream, op, variables, scratch(cuda, shares_scratch_bytes(op->width))),
       OK))

static bool autotunes(const CudaDevice *cuda) {
    return cuda->autotunes && !graphs_capturing(cuda->graphs);
}

static Status multiply(CudaDevice *cuda, const Matmul *op, const void *bias) {
    return gemm_cache_run(cuda->gemm_cache, op, bias, scratch(cuda, MATMUL_WORKSPACE_BYTES),
                          autotunes(cuda));
}

static Status multiply_batch(CudaDevice *cuda, const BatchedMatmul *op) {
    return gemm_cache_run_batch(cuda->gemm_cache, op, scratch(cuda, MATMUL_WORKSPACE_BYTES),
                                autotunes(cuda));
}

static Status multiply_with_gelu(CudaDevice *cuda, const GeluMatmul *op) {
    return gemm_cache_run_gelu(cuda->gemm_cache, op, scratch(cuda, MATMUL_WORKSPACE_BYTES),
                               autotunes(cuda) ? GELU_FASTER : GELU_UNTIMED);
}

ENTRY(matmul, Matmul, false, multiply(cuda, op, NULL))
ENTRY(biased_matmul, BiasedMatmul, false, multiply(cuda, &op->matmul, op->bias))
ENTRY(batched_matmul, BatchedMatmul, false, multiply_batch(cuda, op))
ENTRY(gelu_matmul, GeluMatmul, false, multiply_with_gelu(cuda, op))

/* The groups' sizes change with every call, so these are never held back for a graph. */
#define GROUPED(name, Type, queueing)                                                              \
    static Status queue_##name(CudaDevice *cuda, const Type *op) {                                 \
        TRY(queueing);                                                                             \
        return cuda_status(cudaGetLastError(), "launching " #name);                                \
    }                                                                                              \
    void cuda_##name(Device *device, const Type *op) {                                             \
        graphs_interrupt(cuda_device(device)->graphs);                                             \
        if (device_begin_call(device))                                                             \
            device_end_call(device, queue_##name(cuda_device(device), op));                        \
    }

static Status multiply_groups(CudaDevice *cuda, const GroupedMatmul *op) {
    if (!cuda->grouped)
        TRY(grouped_gemm_create(&cuda->base, cuda->streams[STREAM_COMPUTE], &cuda->grouped));
    return grouped_gemm_run(cuda->grouped, op, scratch(cuda, MATMUL_WORKSPACE_BYTES));
}

GROUPED(grouped_matmul, GroupedMatmul, multiply_groups(cuda, op))
GROUPED(grouped_sum_rows, GroupedSumRows,
        (launch_grouped_sum_rows(cuda->streams[STREAM_COMPUTE], op), OK))

#define ATTENTION(name, pass)                                                                      \
    ENTRY(name, Attention, take_from_attention(&own, &taken),                                      \
          attention_run(&cuda->attention, pass, op, variables, cuda->workspace))

ATTENTION(attention_forward, PASS_FORWARD)
ATTENTION(attention_backward, PASS_BACKWARD)

static Status attend_to_cache(cudaStream_t stream, const CachedAttention *op) {
    assert(attention_shape_is_valid(&op->shape));
    launch_cached_attention(stream, op);
    return OK;
}

ENTRY(cached_attention, CachedAttention, false, attend_to_cache(stream, op))
