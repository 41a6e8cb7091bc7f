#include "kernels/cuda_sizing/attention_split.h"

/* The largest y and z of a grid, where cuDNN's kernels put sequences and heads. */
enum { MAX_GRID_SIDE = 65535 };

static int64_t next_divisor_below(int64_t number, int64_t divisor) {
    do
        divisor--;
    while (number % divisor != 0);
    return divisor;
}

bool split_shrink(AttentionSplit *split) {
    const AttentionShape *whole = &split->whole;
    AttentionShape *piece = &split->piece;
    if (piece->batch > 1) {
        piece->batch = next_divisor_below(whole->batch, piece->batch);
        return true;
    }
    if (piece->kv_heads == 1)
        return false;
    piece->kv_heads = next_divisor_below(whole->kv_heads, piece->kv_heads);
    piece->heads = piece->kv_heads * (whole->heads / whole->kv_heads);
    return true;
}

/* As cuDNN counts them. */
static int64_t sequences_of(const AttentionSplit *split) {
    return split->piece.batch * max64(split->slots, 1);
}

bool split_start(const AttentionShape *whole, int64_t slots, AttentionSplit *split) {
    *split = (AttentionSplit){*whole, *whole, slots, false};
    const AttentionShape *piece = &split->piece;
    while (piece->batch * whole->seq_len * max64(whole->q_stride, whole->kv_stride) > INT32_MAX ||
           sequences_of(split) * piece->heads > MAX_GRID_SIDE)
        if (!split_shrink(split))
            return false;
    return true;
}

AttentionSplit split_like(const AttentionSplit *model, const AttentionShape *whole) {
    AttentionSplit split = {*whole, *whole,
                            whole->most_documents ? whole->most_documents : model->slots,
                            model->pads_log_sum_exp};
    split.piece.batch = next_divisor_below(whole->batch, model->piece.batch + 1);
    split.piece.heads = model->piece.heads;
    split.piece.kv_heads = model->piece.kv_heads;
    return split;
}

int64_t split_count(const AttentionSplit *split) {
    return split->whole.batch / split->piece.batch * (split->whole.heads / split->piece.heads);
}

int64_t split_first_token(const AttentionSplit *split, int64_t piece) {
    const int64_t cuts = split->whole.heads / split->piece.heads;
    return piece / cuts * split->piece.batch * split->whole.seq_len;
}

static bool has_kv_heads(AttentionTensor tensor) {
    return tensor == TENSOR_K || tensor == TENSOR_V || tensor == TENSOR_D_K || tensor == TENSOR_D_V;
}

static bool has_value_size(AttentionTensor tensor) {
    return tensor == TENSOR_V || tensor == TENSOR_OUT || tensor == TENSOR_D_V ||
           tensor == TENSOR_D_OUT;
}

TensorLayout split_layout(const AttentionSplit *split, AttentionTensor tensor) {
    const AttentionShape *whole = &split->whole, *piece = &split->piece;
    const int64_t length = split_sequence_length(whole), sequences = sequences_of(split);
    const int64_t size = has_value_size(tensor) ? whole->value_size : whole->head_size;
    const int64_t heads = has_kv_heads(tensor) ? piece->kv_heads : piece->heads;
    if (tensor == TENSOR_LOG_SUM_EXP && split_offsets(split, tensor))
        return (TensorLayout){.dtype = DTYPE_F32,
                              .sizes = {sequences, heads, length, 1},
                              .strides = {length * heads, 1, heads, 1}};
    /* cuDNN wants these dense, and they are: a piece with fewer heads has only one sequence, or
     * has them in scratch. */
    if (tensor == TENSOR_LOG_SUM_EXP)
        return (TensorLayout){.dtype = DTYPE_F32,
                              .sizes = {sequences, heads, length, 1},
                              .strides = {heads * length, length, 1, 1}};
    if (tensor == TENSOR_ENDS)
        return (TensorLayout){.dtype = DTYPE_F32,
                              .sizes = {sequences, 1, 1, length},
                              .strides = {length, length, length, 1}};
    int64_t row = split_stages(split, tensor)                      ? heads * size
                  : tensor == TENSOR_OUT || tensor == TENSOR_D_OUT ? whole->heads * size
                  : has_kv_heads(tensor)                           ? whole->kv_stride
                                                                   : whole->q_stride;
    return (TensorLayout){.dtype = whole->dtype,
                          .sizes = {sequences, heads, length, size},
                          .strides = {length * row, size, row, 1}};
}

void split_bind(const AttentionSplit *split, AttentionPass pass, const Attention *op, int64_t piece,
                void *addresses[TENSOR_COUNT]) {
    const AttentionShape *whole = &split->whole;
    const int64_t cuts = whole->heads / split->piece.heads, size = whole->head_size;
    const int64_t token = split_first_token(split, piece), sequence = token / whole->seq_len;
    const int64_t head = piece % cuts * split->piece.heads;
    const int64_t kv_head = piece % cuts * split->piece.kv_heads;

    const int64_t query = token * whole->q_stride + head * size;
    const int64_t key = token * whole->kv_stride + kv_head * size;
    const int64_t value = token * whole->kv_stride + kv_head * whole->value_size;
    const int64_t out = (token * whole->heads + head) * whole->value_size;
    addresses[TENSOR_Q] = dtype_at(whole->dtype, op->q, query);
    addresses[TENSOR_K] = dtype_at(whole->dtype, op->k, key);
    addresses[TENSOR_V] = dtype_at(whole->dtype, op->v, value);
    addresses[TENSOR_OUT] = dtype_at(whole->dtype, op->out, out);
    addresses[TENSOR_LOG_SUM_EXP] =
        op->log_sum_exp + (sequence * whole->heads + head) * whole->seq_len;
    if (whole->has_documents)
        addresses[TENSOR_ENDS] = (void *)(op->documents.ends + token);
    if (pass == PASS_FORWARD)
        return;
    addresses[TENSOR_D_OUT] = dtype_at(whole->dtype, op->d_out, out);
    addresses[TENSOR_D_Q] = dtype_at(whole->dtype, op->d_q, query);
    addresses[TENSOR_D_K] = dtype_at(whole->dtype, op->d_k, key);
    addresses[TENSOR_D_V] = dtype_at(whole->dtype, op->d_v, value);
}
