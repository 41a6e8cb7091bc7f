#include "kernels/cuda_sizing/attention_workspace.h"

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

void fused_fit_backward(AttentionSplit *split, bool deterministic, int64_t bytes) {
    while (fused_backward_estimate(&split->piece, deterministic) > bytes && split_shrink(split))
        continue;
}

/* For each token and query head the frontend keeps a sum and dQ in fp32, and dK and dV with GQA. */
int64_t fused_ragged_estimate(const AttentionSplit *split, AttentionPass pass) {
    const AttentionShape *piece = &split->piece;
    int64_t floats = 1 + piece->head_size;
    if (piece->heads > piece->kv_heads)
        floats += piece->head_size + piece->value_size;
    const int64_t rows = pass == PASS_BACKWARD ? ragged_token_bound(piece) * piece->heads : 0;
    const RaggedScratch scratch = ragged_scratch_lay_out(split, pass, NULL);
    return scratch.bytes + rows * floats * (int64_t)sizeof(float) + MIB;
}

Status fused_fit_ragged(const AttentionShape *shape, AttentionPass pass, int64_t bytes,
                        AttentionSplit *split) {
    if (shape->head_size % 16 != 0 || shape->value_size % 16 != 0)
        return fail(ERROR_INPUT, "ragged attention needs a head size that is a multiple of 16");
    split_start(shape, ragged_slots(shape->seq_len), split);
    while (fused_ragged_estimate(split, pass) > bytes && split_shrink(split))
        continue;
    return OK;
}

/* Some engines keep their sums for every position of every slot. */
static int64_t documents_estimate(const AttentionSplit *split, AttentionPass pass,
                                  bool deterministic) {
    AttentionShape slots = split->piece;
    slots.batch *= split->slots;
    slots.seq_len = split_sequence_length(&split->piece);
    return ragged_scratch_lay_out(split, pass, NULL).bytes +
           (pass == PASS_BACKWARD ? fused_backward_estimate(&slots, deterministic) : MIB);
}

int64_t fused_fit_documents(const AttentionShape *shape, AttentionPass pass, bool deterministic,
                            int64_t bytes, AttentionSplit *split) {
    split_start(shape, shape->most_documents, split);
    split->pads_log_sum_exp = true;
    while (documents_estimate(split, pass, deterministic) > bytes && split_shrink(split))
        continue;
    return documents_estimate(split, pass, deterministic);
}

/* 0 where the pass stays dense on every GPU. */
static int64_t ragged_workspace(const AttentionShape *shape, AttentionPass pass, int64_t target) {
    AttentionSplit split;
    if (!shape->has_documents || fused_fit_ragged(shape, pass, target, &split) != OK)
        return 0;
    const int64_t needed = fused_ragged_estimate(&split, pass);
    return needed <= FUSED_WORKSPACE_LIMIT ? needed : 0;
}

int64_t fused_forward_workspace(const AttentionShape *shape) {
    AttentionSplit split;
    if (fused_attention_check(shape) != OK)
        return 0;
    return shape->most_documents
               ? fused_fit_documents(shape, PASS_FORWARD, false, FUSED_WORKSPACE_TARGET, &split)
               : ragged_workspace(shape, PASS_FORWARD, 0);
}

/* One fp32 value for each query lies between a piece's log-sum-exp and the next piece's, and, in
 * the frontend's division of the workspace, before the part that cuDNN itself uses. */
Status fused_check_alignment(const AttentionShape *piece) {
    if (piece->batch * piece->heads * piece->seq_len * 4 % CUDNN_ALIGNMENT == 0)
        return OK;
    return fail(ERROR_INPUT, "with these heads cuDNN's attention needs a sequence length that is a "
                             "multiple of 4");
}

Status fused_attention_check(const AttentionShape *shape) {
    AttentionSplit split;
    if (!dtype_is_16_bit(shape->dtype))
        return fail(ERROR_INPUT, "cuDNN's attention needs bf16 or fp16");
    if (shape->mask != ATTENTION_CAUSAL && shape->has_documents && !shape->most_documents)
        return fail(ERROR_INPUT, "cuDNN's bidirectional attention needs a bound on the documents");
    if (shape->head_size % 8 != 0 || shape->value_size % 8 != 0)
        return fail(ERROR_INPUT, "cuDNN's attention needs a head size that is a multiple of 8");
    if (shape->q_stride % 8 != 0 || shape->kv_stride % 8 != 0)
        return fail(ERROR_INPUT, "cuDNN's attention needs row strides that are multiples of 8");
    if (shape->has_documents && shape->seq_len * 4 % CUDNN_ALIGNMENT != 0)
        return fail(ERROR_INPUT, "with --document-mask cuDNN's attention needs a sequence length "
                                 "that is a multiple of 4");
    if (!split_start(shape, shape->most_documents, &split))
        return fail(ERROR_INPUT, "one sequence's queries, keys and values pass 2^31 elements");
    return OK;
}

/* Of a shape whose sequences are rows or segments of them. */
static Status rows_workspace(const AttentionShape *shape, bool deterministic, int64_t *bytes) {
    AttentionSplit split;
    split_start(shape, 0, &split);
    fused_fit_backward(&split, deterministic, FUSED_WORKSPACE_TARGET);
    TRY(fused_check_alignment(&split.piece));
    int64_t needed = fused_backward_estimate(&split.piece, deterministic);
    if (needed > FUSED_WORKSPACE_LIMIT) /* which rules out only the engines that keep scores */
        needed = estimate(&split.piece, deterministic, false);
    if (!deterministic)
        needed = max64(needed, ragged_workspace(shape, PASS_BACKWARD, FUSED_WORKSPACE_TARGET));
    *bytes = needed;
    return OK;
}

Status fused_attention_workspace(const AttentionShape *shape, bool deterministic, int64_t *bytes) {
    AttentionSplit split;
    int64_t needed;
    TRY(fused_attention_check(shape));
    if (shape->most_documents)
        needed = fused_fit_documents(shape, PASS_BACKWARD, deterministic, FUSED_WORKSPACE_TARGET,
                                     &split);
    else
        TRY(rows_workspace(shape, deterministic, &needed));
    if (needed > FUSED_WORKSPACE_LIMIT)
        return fail(ERROR_INPUT, "cuDNN's attention needs a workspace of %s at this length",
                    figure_bytes(needed).text);
    *bytes = fused_seed_bytes(shape) + max64(needed, fused_forward_workspace(shape));
    return OK;
}
