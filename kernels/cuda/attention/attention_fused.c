#include "kernels/cuda/attention/attention_fused.h"

#include <stdio.h>

#include "base/log.h"

/* Cuts a refusal down to one line. cuDNN's log has a "Reason:" for each call that the refusal
 * passed through, innermost first, followed by the condition in its source. */
static Status explain_refusal(Status status) {
    if (status == OK)
        return OK;
    const char *reason = strstr(error_message(), "Reason:");
    char line[256];
    snprintf(line, sizeof line, "%s", reason ? reason : error_message());
    line[strcspn(line, "\n")] = '\0';
    char *condition = strstr(line, " at: ");
    if (condition)
        *condition = '\0';
    return fail(status, "%s%s", reason ? "cuDNN refuses the shape. " : "", line);
}

static Status plan_pass(Cudnn *cudnn, FusedAttention *fused, AttentionPass pass, bool deterministic,
                        int64_t workspace_bytes) {
    AttentionSplit *split = &fused->splits[pass];
    int64_t *needed = &fused->workspace_bytes[pass];
    for (;;) {
        TRY(fused_check_alignment(&split->piece));
        TRY(explain_refusal(
            cudnn_plan_create(cudnn, split, pass, deterministic, &fused->plans[pass], needed)));
        if (*needed <= workspace_bytes - fused_seed_bytes(&split->whole))
            return OK;
        cudnn_plan_destroy(fused->plans[pass]);
        fused->plans[pass] = NULL;
        bool follows_backward = pass == PASS_FORWARD && split->whole.dropout > 0;
        if (follows_backward || !split_shrink(split))
            return fail(ERROR_DEVICE,
                        "cuDNN's %sattention needs a workspace of %s at this length, and %s is "
                        "reserved",
                        deterministic ? "deterministic " : "", figure_bytes(*needed).text,
                        figure_bytes(workspace_bytes).text);
    }
}

/* From the splits that `fused` holds. The backward pass has the narrower limits, so it goes first,
 * and a refusal costs no compilation. */
static Status plan_passes(Cudnn *cudnn, FusedAttention *fused, bool backward, bool deterministic,
                          int64_t workspace_bytes) {
    Status status = OK;
    if (backward)
        status = plan_pass(cudnn, fused, PASS_BACKWARD, deterministic, workspace_bytes);
    if (backward && fused->splits[PASS_BACKWARD].whole.dropout > 0)
        fused->splits[PASS_FORWARD] = fused->splits[PASS_BACKWARD];
    if (status == OK)
        status = plan_pass(cudnn, fused, PASS_FORWARD, deterministic, workspace_bytes);
    if (status != OK)
        fused_attention_destroy(fused);
    return status;
}

Status fused_attention_create(Cudnn *cudnn, const AttentionShape *shape, bool deterministic,
                              int64_t workspace_bytes, FusedAttention *fused) {
    int64_t wanted;
    *fused = (FusedAttention){0};
    TRY(fused_attention_workspace(shape, deterministic, &wanted));
    for (AttentionPass pass = 0; pass < PASS_COUNT; pass++)
        split_start(shape, &fused->splits[pass]);
    fused_fit_backward(&fused->splits[PASS_BACKWARD], deterministic,
                       workspace_bytes - fused_seed_bytes(shape));
    return plan_passes(cudnn, fused, true, deterministic, workspace_bytes);
}

Status fused_attention_create_forward(Cudnn *cudnn, const AttentionShape *shape, bool deterministic,
                                      int64_t workspace_bytes, FusedAttention *fused) {
    *fused = (FusedAttention){0};
    TRY(fused_attention_check(shape));
    split_start(shape, &fused->splits[PASS_FORWARD]);
    return plan_passes(cudnn, fused, false, deterministic, workspace_bytes);
}

Status fused_attention_create_like(Cudnn *cudnn, const FusedAttention *model,
                                   const AttentionShape *shape, bool deterministic,
                                   int64_t workspace_bytes, FusedAttention *fused) {
    *fused = (FusedAttention){0};
    for (AttentionPass pass = 0; pass < PASS_COUNT; pass++)
        if (model->plans[pass])
            fused->splits[pass] = split_like(&model->splits[pass], shape);
    return plan_passes(cudnn, fused, model->plans[PASS_BACKWARD] != NULL, deterministic,
                       workspace_bytes);
}

void fused_attention_destroy(FusedAttention *fused) {
    for (AttentionPass pass = 0; pass < PASS_COUNT; pass++)
        cudnn_plan_destroy(fused->plans[pass]);
    *fused = (FusedAttention){0};
}

bool fused_attention_takes(const FusedAttention *fused, AttentionPass pass, const Attention *op) {
    const AttentionSplit *split = &fused->splits[pass];
    if (!fused->plans[pass] || !shapes_equal(&split->whole, &op->shape))
        return false;
    void *addresses[TENSOR_COUNT];
    split_bind(split, pass, op, 0, addresses);
    for (AttentionTensor tensor = 0; tensor < TENSOR_COUNT; tensor++)
        if (pass_takes(&op->shape, pass, tensor) &&
            (uintptr_t)addresses[tensor] % CUDNN_ALIGNMENT != 0)
            return false;
    return true;
}

Status fused_attention_run(const FusedAttention *fused, AttentionPass pass, const Attention *op,
                           void *workspace) {
    for (int64_t piece = 0; piece < split_count(&fused->splits[pass]); piece++) {
        void *addresses[TENSOR_COUNT];
        split_bind(&fused->splits[pass], pass, op, piece, addresses);
        CudnnRandom random = {(int64_t *)workspace + (piece + 1) * SEED_STRIDE, workspace};
        TRY(cudnn_plan_run(fused->plans[pass], addresses, random,
                           (char *)workspace + fused_seed_bytes(&op->shape)));
    }
    return OK;
}
