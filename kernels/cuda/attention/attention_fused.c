#include "kernels/cuda/attention/attention_fused.h"

#include <stdio.h>

#include "base/log.h"

int64_t fused_seed_bytes(const AttentionShape *whole) {
    int64_t most_pieces = whole->batch * whole->kv_heads;
    return whole->dropout > 0 ? round_up((most_pieces + 1) * CUDNN_ALIGNMENT, 256) : 0;
}

/* What cuDNN 9's engines keep for each position of each query head, with d the head size and s the
 * length. GQA adds that head's dK and dV.
 *
 *                    ordinary          deterministic   GQA adds
 *   sm_8x, sm_120    8d + 4            2s + 4          4d
 *   sm_90            4d + 4            2s + 4          4d
 *   sm_100           4d + 4            4               4d, or 8d if deterministic
 *
 * With dropout sm_100 also keeps s / 8, in both passes. It takes the first row's engine for short
 * sequences without dropout, and for deterministic attention with documents. */
static int64_t estimate(const AttentionShape *piece, bool deterministic, bool keeps_scores) {
    int64_t length = round_up(piece->seq_len, 128);
    int64_t size = round_up(max64(piece->head_size, piece->value_size), 64);
    int64_t row_bytes = (piece->heads > piece->kv_heads && !deterministic ? 12 : 8) * size;
    if (keeps_scores && deterministic)
        row_bytes += 2 * length;
    else if (keeps_scores && piece->dropout > 0)
        row_bytes = max64(row_bytes, 8 * size + length / 8);
    return piece->batch * piece->heads * length * (row_bytes + 16) + MIB;
}

int64_t fused_backward_estimate(const AttentionShape *piece, bool deterministic) {
    return estimate(piece, deterministic, true);
}

/* The largest piece whose estimate fits in `bytes`, or else the smallest. */
static void fit_backward(AttentionSplit *split, bool deterministic, int64_t bytes) {
    while (fused_backward_estimate(&split->piece, deterministic) > bytes && split_shrink(split))
        continue;
}

/* One fp32 value for each query lies between a piece's log-sum-exp and the next piece's, and, in
 * the frontend's division of the workspace, before the part that cuDNN itself uses. */
static Status check_alignment(const AttentionShape *piece) {
    if (piece->batch * piece->heads * piece->seq_len * 4 % CUDNN_ALIGNMENT == 0)
        return OK;
    return fail(ERROR_INPUT, "with these heads cuDNN's attention needs a sequence length that is a "
                             "multiple of 4");
}

Status fused_attention_check(const AttentionShape *shape) {
    AttentionSplit split;
    if (shape->dtype != DTYPE_BF16)
        return fail(ERROR_INPUT, "cuDNN's attention needs bf16");
    if (shape->head_size % 8 != 0 || shape->value_size % 8 != 0)
        return fail(ERROR_INPUT, "cuDNN's attention needs a head size that is a multiple of 8");
    if (shape->q_stride % 8 != 0 || shape->kv_stride % 8 != 0)
        return fail(ERROR_INPUT, "cuDNN's attention needs row strides that are multiples of 8");
    if (shape->has_documents && shape->seq_len * 4 % CUDNN_ALIGNMENT != 0)
        return fail(ERROR_INPUT, "with --document-mask cuDNN's attention needs a sequence length "
                                 "that is a multiple of 4");
    if (!split_start(shape, &split))
        return fail(ERROR_INPUT, "one sequence's queries, keys and values pass 2^31 elements");
    return OK;
}

Status fused_attention_workspace(const AttentionShape *shape, bool deterministic, int64_t *bytes) {
    AttentionSplit split;
    TRY(fused_attention_check(shape));
    split_start(shape, &split);
    fit_backward(&split, deterministic, FUSED_WORKSPACE_TARGET);
    TRY(check_alignment(&split.piece));
    int64_t needed = fused_backward_estimate(&split.piece, deterministic);
    if (needed > FUSED_WORKSPACE_LIMIT) /* which rules out only the engines that keep scores */
        needed = estimate(&split.piece, deterministic, false);
    if (needed > FUSED_WORKSPACE_LIMIT)
        return fail(ERROR_INPUT, "cuDNN's attention needs a workspace of %s at this length",
                    figure_bytes(needed).text);
    *bytes = fused_seed_bytes(shape) + needed;
    return OK;
}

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
        TRY(check_alignment(&split->piece));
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
    fit_backward(&fused->splits[PASS_BACKWARD], deterministic,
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
