/* The work around cuDNN's ragged attention, as kernels/cuda_sizing/attention_ragged.h describes. */
#include "kernels/cuda/attention/ragged_kernels.h"
#include "kernels/cuda/common/threads.cuh"

/* `end` is the token after the slot's last. */
static __device__ void fill_slot(const RaggedScratch &s, int64_t slot, int64_t length,
                                 int64_t end) {
    s.lengths[slot] = (int32_t)length;
#pragma unroll
    for (int tensor = 0; tensor < TENSOR_COUNT; tensor++) {
        if (!s.offsets[tensor])
            continue;
        s.offsets[tensor][slot + 1] = end * s.strides[tensor];
        if (slot == 0)
            s.offsets[tensor][0] = 0;
    }
}

/* A block takes one stretch. Segments fill the slots from the first, and the stretches without one
 * fill them from the last. */
static __global__ void find_segments(RaggedPiece piece) {
    const RaggedScratch &s = piece.scratch;
    const int64_t seq_len = piece.shape.seq_len, tokens = piece.shape.batch * seq_len;
    const int64_t own = blockIdx.x, row_slots = s.slots / piece.shape.batch;
    auto cut = [&](int64_t stretch) {
        return ragged_cut(&piece.documents, seq_len, row_slots, stretch);
    };
    int filled = 0;
    for (int64_t stretch = threadIdx.x; stretch < own; stretch += blockDim.x)
        filled += cut(stretch) < cut(stretch + 1);
    filled = block_sum(filled);

    const int64_t first = cut(own), length = cut(own + 1) - first;
    const int64_t slot = length > 0 ? filled : s.slots - 1 - (own - filled);
    const int32_t position = (int32_t)(first % seq_len);
    int32_t *ends = (int32_t *)s.staged[TENSOR_ENDS] + slot * seq_len;
    for (int64_t i = threadIdx.x; i < length; i += blockDim.x)
        ends[i] = piece.documents.ends[first + i] - position;
    if (threadIdx.x == 0)
        fill_slot(s, slot, length, length > 0 ? first + length : tokens);
}

/* A block takes the documents that start among FLAT_BLOCK tokens, and the last the empty slots. */
static __global__ void find_documents(RaggedPiece piece) {
    const int seq_len = (int)piece.shape.seq_len, tokens = (int)piece.shape.batch * seq_len;
    const int first = (int)blockIdx.x * FLAT_BLOCK, end = (int)min64(first + FLAT_BLOCK, tokens);
    auto starts = [&](int token) { return piece.documents.starts[token] == token % seq_len; };
    int slot = 0;
    for (int token = (int)threadIdx.x; token < first; token += (int)blockDim.x)
        slot += starts(token);
    slot = block_sum(slot);
    if (threadIdx.x > 0)
        return;
    for (int token = first, next; token < end; token = next) {
        next = token / seq_len * seq_len + piece.documents.ends[token];
        if (starts(token))
            fill_slot(piece.scratch, slot++, next - token, next);
    }
    while (end == tokens && slot < piece.scratch.slots)
        fill_slot(piece.scratch, slot++, 0, tokens);
}

extern "C" void launch_find_segments(cudaStream_t stream, const RaggedPiece *piece) {
    if (piece->shape.most_documents)
        LAUNCH_FLAT(find_documents, piece->shape.batch * piece->shape.seq_len, stream, *piece);
    else
        LAUNCH(find_segments, grid_for(piece->scratch.slots),
               block_for(piece->shape.seq_len, FLAT_BLOCK), 0, stream, *piece);
}

/* An item is one head of one token. */
static __global__ void copy_log_sum_exp(RaggedPiece piece, bool to_scratch) {
    const int64_t seq_len = piece.shape.seq_len, heads = piece.shape.heads;
    float *by_head = (float *)piece.tensors[TENSOR_LOG_SUM_EXP];
    float *by_token = (float *)piece.scratch.staged[TENSOR_LOG_SUM_EXP];
    FOR_EACH_ITEM(item, piece.shape.batch * seq_len * heads) {
        const int64_t token = item / heads;
        const int64_t at = (token / seq_len * heads + item % heads) * seq_len + token % seq_len;
        if (to_scratch)
            by_token[item] = by_head[at];
        else
            by_head[at] = by_token[item];
    }
}

/* An item is one position of one head of a slot. cuDNN reads whole tiles, so what lies past a
 * document is given a finite value. */
static __global__ void copy_padded_log_sum_exp(RaggedPiece piece, bool to_scratch) {
    const RaggedScratch &s = piece.scratch;
    const int64_t seq_len = piece.shape.seq_len, heads = piece.shape.heads;
    const int64_t length = split_sequence_length(&piece.shape);
    float *by_head = (float *)piece.tensors[TENSOR_LOG_SUM_EXP];
    float *by_slot = (float *)s.staged[TENSOR_LOG_SUM_EXP];
    FOR_EACH_ITEM(item, s.slots * heads * length) {
        const int64_t position = item % length, head = item / length % heads;
        const int64_t slot = item / length / heads;
        const int64_t token = s.offsets[TENSOR_Q][slot] / s.strides[TENSOR_Q] + position;
        const int64_t at = (token / seq_len * heads + head) * seq_len + token % seq_len;
        const bool filled = position < s.lengths[slot];
        if (to_scratch)
            by_slot[item] = filled ? by_head[at] : 0;
        else if (filled)
            by_head[at] = by_slot[item];
    }
}

extern "C" void launch_copy_log_sum_exp(cudaStream_t stream, const RaggedPiece *piece,
                                        bool to_scratch) {
    const AttentionShape *shape = &piece->shape;
    if (piece->scratch.offsets[TENSOR_LOG_SUM_EXP])
        LAUNCH_FLAT(copy_log_sum_exp, shape->batch * shape->seq_len * shape->heads, stream, *piece,
                    to_scratch);
    else
        LAUNCH_FLAT(copy_padded_log_sum_exp,
                    piece->scratch.slots * shape->heads * split_sequence_length(shape), stream,
                    *piece, to_scratch);
}

/* Of a token's staged gradients. Head sizes are whole packs. */
HOST_DEVICE int64_t staged_packs(const RaggedScratch *s) {
    return (s->strides[TENSOR_D_Q] + s->strides[TENSOR_D_K] + s->strides[TENSOR_D_V]) / PACK;
}

/* An item is one pack of one token. It only moves bits, so Bf16 stands for fp16 too. */
static __global__ void unstage_gradients(RaggedPiece piece) {
    const RaggedScratch &s = piece.scratch;
    const int64_t packs = staged_packs(&s);
    FOR_EACH_ITEM(item, piece.shape.batch * piece.shape.seq_len * packs) {
        const int64_t token = item / packs;
        int64_t column = item % packs * PACK;
#pragma unroll
        for (int tensor = TENSOR_D_Q; tensor <= TENSOR_D_V; tensor++) {
            const int64_t width = s.strides[tensor];
            const int64_t stride =
                tensor == TENSOR_D_Q ? piece.shape.q_stride : piece.shape.kv_stride;
            if (0 <= column && column < width)
                store((Bf16 *)piece.tensors[tensor] + token * stride, column, width,
                      load((const Bf16 *)s.staged[tensor] + token * width, column, width));
            column -= width;
        }
    }
}

extern "C" void launch_unstage_gradients(cudaStream_t stream, const RaggedPiece *piece) {
    const int64_t tokens = piece->shape.batch * piece->shape.seq_len;
    LAUNCH_FLAT(unstage_gradients, tokens * staged_packs(&piece->scratch), stream, *piece);
}
