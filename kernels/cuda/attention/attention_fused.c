#include "kernels/cuda/attention/attention_fused.h"

#include <stdio.h>

#include "base/log.h"
#include "kernels/cuda/attention/ragged_kernels.h"

enum { FIRST_RAGGED_VERSION = 91002, FIRST_AMPERE_RAGGED_VERSION = 91801 };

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
        *needed += ragged_scratch_lay_out(split, pass, NULL).bytes;
        if (*needed <= workspace_bytes - fused_seed_bytes(&split->whole))
            return OK;
        cudnn_plan_destroy(fused->plans[pass]);
        fused->plans[pass] = NULL;
        bool follows_backward = pass == PASS_FORWARD && split->whole.dropout > 0;
        bool has_dense_route = split->slots > 0 && !split->whole.most_documents;
        if (follows_backward || has_dense_route || !split_shrink(split))
            return fail(ERROR_DEVICE,
                        "cuDNN's %sattention needs a workspace of %s at this length, and %s is "
                        "reserved",
                        split->slots > 0 ? "ragged "
                        : deterministic  ? "deterministic "
                                         : "",
                        figure_bytes(*needed).text, figure_bytes(workspace_bytes).text);
    }
}

/* From the splits that `fused` holds. The backward pass has the narrower limits, so it goes first,
 * and a refusal costs no compilation. */
static Status plan_passes(Cudnn *cudnn, FusedAttention *fused, bool backward, bool deterministic,
                          int64_t workspace_bytes) {
    Status status = OK;
    fused->stream = cudnn_target(cudnn)->stream;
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

static void start_dense(FusedAttention *fused, const AttentionShape *shape, bool deterministic,
                        int64_t workspace_bytes) {
    for (AttentionPass pass = 0; pass < PASS_COUNT; pass++)
        split_start(shape, 0, &fused->splits[pass]);
    fused_fit_backward(&fused->splits[PASS_BACKWARD], deterministic,
                       workspace_bytes - fused_seed_bytes(shape));
}

/* On sm_8x and sm_120 the frontend drops the bound on the tokens, and so keeps its sums for every
 * position of every slot. Before 9.10 the backward pass needs a second padding mask, after the
 * nodes that a modifier can add, and 9.10.0 and 9.10.1 are faulty. */
static Status check_ragged_target(const CudnnTarget *target) {
    if (target->dense)
        return fail(ERROR_INPUT, "--attention cudnn-dense asks for it");
    if (target->sm_version / 10 != 9 && target->sm_version / 10 != 10)
        return fail(ERROR_DEVICE, "cuDNN bounds ragged attention's workspace only on sm_90 and "
                                  "sm_100");
    if (cudnn_version() < FIRST_RAGGED_VERSION)
        return fail(ERROR_DEVICE, "ragged attention needs cuDNN 9.10.2");
    return OK;
}

/* The deterministic backward pass keeps the gradient of each score of each slot, so it stays dense.
 */
static Status plan_ragged(Cudnn *cudnn, FusedAttention *fused, const AttentionShape *shape,
                          bool backward, bool deterministic, int64_t workspace_bytes) {
    const int64_t room = workspace_bytes - fused_seed_bytes(shape);
    TRY(check_ragged_target(cudnn_target(cudnn)));
    start_dense(fused, shape, deterministic, workspace_bytes);
    TRY(fused_fit_ragged(shape, PASS_FORWARD, room, &fused->splits[PASS_FORWARD]));
    if (!deterministic)
        TRY(fused_fit_ragged(shape, PASS_BACKWARD, room, &fused->splits[PASS_BACKWARD]));
    else if (backward)
        snprintf(fused->why_dense, sizeof fused->why_dense,
                 "--deterministic has no ragged backward pass");
    return plan_passes(cudnn, fused, backward, deterministic, workspace_bytes);
}

/* Frontend 1.19 builds a backward plan for sm_8x with a ragged log-sum-exp, which later versions
 * refuse as unsupported. Transformer Engine keeps packed rows of q, k and v from sm_120. */
static Status plan_documents(Cudnn *cudnn, FusedAttention *fused, const AttentionShape *shape,
                             bool backward, bool deterministic, int64_t workspace_bytes) {
    const int sm_version = cudnn_target(cudnn)->sm_version;
    if (sm_version >= 120 ||
        cudnn_version() < (sm_version < 90 ? FIRST_AMPERE_RAGGED_VERSION : FIRST_RAGGED_VERSION))
        return fail(ERROR_DEVICE,
                    "ragged examples need cuDNN 9.10.2 on sm_90 or sm_100, or 9.18.1 on sm_8x");
    for (AttentionPass pass = 0; pass < PASS_COUNT; pass++) {
        fused_fit_documents(shape, pass, deterministic, workspace_bytes - fused_seed_bytes(shape),
                            &fused->splits[pass]);
        fused->splits[pass].pads_log_sum_exp = sm_version < 90;
    }
    return plan_passes(cudnn, fused, backward, deterministic, workspace_bytes);
}

static Status plan_best(Cudnn *cudnn, const AttentionShape *shape, bool backward,
                        bool deterministic, int64_t workspace_bytes, FusedAttention *fused) {
    if (shape->most_documents)
        return plan_documents(cudnn, fused, shape, backward, deterministic, workspace_bytes);
    if (shape->has_documents) {
        if (plan_ragged(cudnn, fused, shape, backward, deterministic, workspace_bytes) == OK)
            return OK;
        snprintf(fused->why_dense, sizeof fused->why_dense, "%.127s", error_message());
    }
    start_dense(fused, shape, deterministic, workspace_bytes);
    return plan_passes(cudnn, fused, backward, deterministic, workspace_bytes);
}

Status fused_attention_create(Cudnn *cudnn, const AttentionShape *shape, bool deterministic,
                              int64_t workspace_bytes, FusedAttention *fused) {
    int64_t wanted;
    *fused = (FusedAttention){0};
    TRY(fused_attention_workspace(shape, deterministic, &wanted));
    return plan_best(cudnn, shape, true, deterministic, workspace_bytes, fused);
}

Status fused_attention_create_forward(Cudnn *cudnn, const AttentionShape *shape, bool deterministic,
                                      int64_t workspace_bytes, FusedAttention *fused) {
    *fused = (FusedAttention){0};
    TRY(fused_attention_check(shape));
    return plan_best(cudnn, shape, false, deterministic, workspace_bytes, fused);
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

bool fused_attention_has_plan(const FusedAttention *fused, AttentionPass pass,
                              const AttentionShape *shape) {
    AttentionShape planned = fused->splits[pass].whole;
    if (planned.most_documents)
        planned.seq_len = min64(planned.seq_len, shape->seq_len);
    return fused->plans[pass] && shapes_equal(&planned, shape);
}

bool fused_attention_takes(const FusedAttention *fused, AttentionPass pass, const Attention *op) {
    const AttentionSplit *split = &fused->splits[pass];
    if (!fused_attention_has_plan(fused, pass, &op->shape))
        return false;
    void *addresses[TENSOR_COUNT];
    split_bind(split, pass, op, 0, addresses);
    for (AttentionTensor tensor = 0; tensor < TENSOR_COUNT; tensor++)
        if (pass_takes(&op->shape, pass, tensor) &&
            (uintptr_t)addresses[tensor] % CUDNN_ALIGNMENT != 0)
            return false;
    return true;
}

/* Pieces of the same rows follow one another, and share their segments. */
static Status run_ragged(const FusedAttention *fused, AttentionPass pass, const Attention *op,
                         int64_t index, CudnnRandom random, char *scratch) {
    AttentionSplit rows = fused->splits[pass];
    rows.whole.seq_len = rows.piece.seq_len = op->shape.seq_len;
    const AttentionSplit *split = &rows;
    const int64_t token = split_first_token(split, index);
    RaggedPiece piece = {.shape = split->piece,
                         .documents = {op->documents.starts + token, op->documents.ends + token},
                         .scratch = ragged_scratch_lay_out(split, pass, scratch)};
    split_bind(split, pass, op, index, piece.tensors);
    void *addresses[TENSOR_COUNT];
    for (int tensor = 0; tensor < TENSOR_COUNT; tensor++)
        addresses[tensor] =
            split_stages(split, tensor) ? piece.scratch.staged[tensor] : piece.tensors[tensor];

    if (index == 0 || token != split_first_token(split, index - 1))
        launch_find_segments(fused->stream, &piece);
    if (pass == PASS_BACKWARD)
        launch_copy_log_sum_exp(fused->stream, &piece, true);
    TRY(cudnn_plan_run(fused->plans[pass], addresses, random, &piece.scratch,
                       scratch + piece.scratch.bytes));
    if (pass == PASS_BACKWARD)
        launch_unstage_gradients(fused->stream, &piece);
    else
        launch_copy_log_sum_exp(fused->stream, &piece, false);
    return OK;
}

static Status run_dense(const FusedAttention *fused, AttentionPass pass, const Attention *op,
                        int64_t index, CudnnRandom random, char *scratch) {
    void *addresses[TENSOR_COUNT];
    split_bind(&fused->splits[pass], pass, op, index, addresses);
    return cudnn_plan_run(fused->plans[pass], addresses, random, &(RaggedScratch){0}, scratch);
}

Status fused_attention_run(const FusedAttention *fused, AttentionPass pass, const Attention *op,
                           void *workspace) {
    const AttentionSplit *split = &fused->splits[pass];
    for (int64_t piece = 0; piece < split_count(split); piece++) {
        CudnnRandom random = {(int64_t *)workspace + (piece + 1) * SEED_STRIDE, workspace};
        TRY((split->slots > 0 ? run_ragged : run_dense)(
            fused, pass, op, piece, random, (char *)workspace + fused_seed_bytes(&op->shape)));
    }
    return OK;
}
