/* Packed documents as cuDNN's ragged sequences, between which it computes nothing. This is
 * arithmetic only.
 *
 * A plan is for a fixed count of ragged sequences, and an unused one is not free: cuDNN is told
 * that each may be as long as a row. So a row has a few slots, however many documents it holds. It
 * is cut into that many equal stretches, and a slot takes the documents whose middles lie in one
 * stretch. Those are a segment, within which the scores are masked as they are in a dense row. A
 * document of two stretches or more is alone in its segment, and no segment of several documents
 * passes three stretches.
 *
 * A shape that bounds the count and the length of its documents, as a row of examples does, has a
 * slot for each instead, which is only as long as a document and needs no mask. Such a plan does
 * not depend on the row's length.
 *
 * cuDNN wants a ragged log-sum-exp by token and then head, and sizes its fp32 sums by the strides
 * of the gradients. So those four tensors are staged: they lie densely in scratch, and are copied.
 * The backward pass of sm_8x takes no ragged log-sum-exp, so there it is [slot, head, position].
 */
#pragma once

#include "kernels/cuda_sizing/attention_split.h"

#ifdef __cplusplus
extern "C" {
#endif

/* For each row of this length. */
int64_t ragged_slots(int64_t seq_len);

/* The bound on a piece's tokens that cuDNN is given. The frontend puts its sums for that many in
 * front of cuDNN's own workspace, without a gap. NVIDIA's tests round the count up in this way,
 * which keeps that workspace aligned to 256 bytes. */
static inline int64_t ragged_token_bound(const AttentionShape *piece) {
    return round_up(max64(piece->batch * piece->seq_len, split_sequence_length(piece)),
                    256 / (int64_t)sizeof(float));
}

/* Where the segment of stretch number `stretch` begins among a piece's tokens: at the end of a
 * document that is nearest to the stretch's start. The stretch after the last gives their count. */
HOST_DEVICE int64_t ragged_cut(const Documents *documents, int64_t seq_len, int64_t slots,
                               int64_t stretch) {
    const int64_t row = stretch / slots * seq_len, position = stretch % slots * seq_len / slots;
    if (position == 0)
        return row;
    const int64_t start = documents->starts[row + position], end = documents->ends[row + position];
    return row + (position - start <= end - position ? start : end);
}

/* One piece's scratch. The slots that hold a segment come first, in order, and the rest are empty.
 * A tensor that the pass does not take has NULLs. */
typedef struct {
    int64_t slots;                  /* of all its rows */
    int32_t *lengths;               /* [slots] */
    int64_t *offsets[TENSOR_COUNT]; /* [slots + 1], in elements; only if split_offsets() */
    int64_t strides[TENSOR_COUNT];  /* from token to token */
    void *staged[TENSOR_COUNT];     /* those four, and TENSOR_ENDS as [slots, seq_len] */
    int64_t bytes;
} RaggedScratch;

/* With NULL for `scratch` it only counts. A dense split takes none. */
RaggedScratch ragged_scratch_lay_out(const AttentionSplit *split, AttentionPass pass,
                                     void *scratch);

/* What the kernels around a ragged plan work on. */
typedef struct {
    AttentionShape shape;        /* of the piece, with the operation's strides */
    Documents documents;         /* of its rows */
    void *tensors[TENSOR_COUNT]; /* its part of the operation's, from split_bind() */
    RaggedScratch scratch;
} RaggedPiece;

#ifdef __cplusplus
}
#endif
