#include "kernels/cuda_sizing/sizing.h"

#include "base/path.h"
#include "kernels/cuda_sizing/attention_workspace.h"
#include "kernels/cuda_sizing/kernel_scratch.h"

/* The driver maps both kinds of memory in pages of 2 MiB, and ncclMemAlloc() rounds up to the
 * same. */
int64_t cuda_allocation_bytes(MemoryKind kind, int64_t bytes) {
    (void)kind;
    return round_up(bytes, 2 * MIB);
}

static int64_t attention_workspace_bytes(const DeviceSettings *settings, const Workload *workload) {
    if (settings->attention == ATTENTION_PLAIN)
        return 0;
    int64_t most = 0, bytes;
    for (int i = 0; i < workload->attention_count; i++) {
        AttentionShape shape = workload->attention[i];
        if (workload_trains_attention(workload, i) &&
            fused_attention_workspace(&shape, settings->deterministic, &bytes) == OK)
            most = max64(most, bytes);
        shape.has_documents |= workload->also_documents;
        most = max64(most, fused_forward_workspace(&shape));
    }
    return most;
}

Status cuda_refuse_cudnn(const char *what) {
    Path reason = path_format("%s", error_message());
    return fail(ERROR_INPUT,
                "--attention cudnn: %s (with --attention auto, %s takes the plain kernel)",
                reason.text, what);
}

Status cuda_check(const DeviceSettings *settings, const Workload *workload) {
    if (settings->attention == ATTENTION_CUDNN_DENSE && workload &&
        workload->attention[0].most_documents)
        return fail(ERROR_INPUT, "--attention cudnn-dense does not go with masked LM or "
                                 "preferences, whose examples are always ragged");
    if (!attention_insists_on_cudnn(settings->attention) || !workload)
        return OK;
    for (int i = 0; i < workload->attention_count; i++)
        if (workload_trains_attention(workload, i) &&
            fused_attention_workspace(&workload->attention[i], settings->deterministic,
                                      &(int64_t){0}) != OK)
            return cuda_refuse_cudnn("attention");
    return OK;
}

static int64_t delta_bytes(const DeltaShape *shape, bool backward) {
    return shape->key_heads > 0
               ? max64(convolution_scratch_bytes(shape), delta_scratch_bytes(shape, backward))
               : 0;
}

int64_t cuda_workspace_bytes(const DeviceSettings *settings, const Workload *workload) {
    int64_t own = max64(shares_scratch_bytes(workload->norm_width), square_sum_scratch_bytes());
    own = max64(own, max64(measure_scratch_bytes(), sort_choices_scratch_bytes()));
    own = max64(own, max64(delta_bytes(&workload->delta, !workload->forward_only),
                           delta_bytes(&workload->frozen_delta, false)));
    int64_t attention = attention_workspace_bytes(settings, workload);
    return round_up(max64(MATMUL_WORKSPACE_BYTES, max64(own, attention)), 256);
}

const Backend cuda_sizing_backend = {CUDA_SIZING};
