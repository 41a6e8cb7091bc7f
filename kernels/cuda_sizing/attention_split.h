/* Attention cut into equal pieces that cuDNN runs one after another with one plan, so that its
 * workspace stays bounded and no tensor that it sees reaches 2^31 elements. This is arithmetic
 * only: it needs neither cuDNN nor a device.
 *
 * A piece is some whole sequences or, once it is down to one, some key heads of that sequence with
 * all their query heads. Either way no two pieces add to the same gradient.
 */
#pragma once

#include "kernels/operations/operations.h"

typedef enum { PASS_FORWARD, PASS_BACKWARD, PASS_COUNT } AttentionPass;

typedef enum {
    TENSOR_Q,
    TENSOR_K,
    TENSOR_V,
    TENSOR_OUT,
    TENSOR_LOG_SUM_EXP,
    TENSOR_ENDS,  /* of each key's document, where a sequence may hold several */
    TENSOR_D_OUT, /* this and those below are the backward pass's alone */
    TENSOR_D_Q,
    TENSOR_D_K,
    TENSOR_D_V,
    TENSOR_COUNT,
} AttentionTensor;

typedef struct {
    AttentionShape whole, piece;
    int64_t slots; /* for each sequence, as attention_ragged.h says; 0 where they are dense */
    bool pads_log_sum_exp; /* to a whole slot for each document, as sm_8x needs it */
} AttentionSplit;

/* The length that cuDNN is told its sequences have: a row's, or else a document's in whole tiles.
 */
HOST_DEVICE int64_t split_sequence_length(const AttentionShape *shape) {
    return shape->most_documents ? round_up(shape->longest_document, 128) : shape->seq_len;
}

/* One piece's view of a tensor: [sequence, head, position, element], with strides in elements.
 * TENSOR_ENDS lines up with the scores instead, so its positions come last. In a ragged split the
 * sequences are slots, which offsets place rather than the first stride, if split_offsets(). */
typedef struct {
    DType dtype; /* F32 for the int32_t of TENSOR_ENDS */
    int64_t sizes[4], strides[4];
} TensorLayout;

/* Starts with the largest piece that cuDNN can index. False if there is none. */
bool split_start(const AttentionShape *whole, int64_t slots, AttentionSplit *split);
/* Moves on to the next smaller piece. False, with no change, if there is none. */
bool split_shrink(AttentionSplit *split);
/* Cuts a shape with the model's heads into pieces of the same heads, of no more sequences, and of
 * the same slots unless it bounds its documents. */
AttentionSplit split_like(const AttentionSplit *model, const AttentionShape *whole);
int64_t split_count(const AttentionSplit *split);
/* Where piece number `piece` begins in the whole batch. */
int64_t split_first_token(const AttentionSplit *split, int64_t piece);

/* Whether cuDNN has the tensor in scratch, and not where split_bind() says. */
static inline bool split_stages(const AttentionSplit *split, int tensor) {
    return split->slots > 0 &&
           (tensor == TENSOR_LOG_SUM_EXP || tensor == TENSOR_ENDS || tensor >= TENSOR_D_Q);
}

/* Whether offsets place its slots. */
static inline bool split_offsets(const AttentionSplit *split, int tensor) {
    return split->slots > 0 && tensor != TENSOR_ENDS &&
           !(tensor == TENSOR_LOG_SUM_EXP && split->pads_log_sum_exp);
}

TensorLayout split_layout(const AttentionSplit *split, AttentionTensor tensor);

static inline bool pass_takes(const AttentionShape *shape, AttentionPass pass, int tensor) {
    return tensor == TENSOR_ENDS ? shape->has_documents && !shape->most_documents
                                 : pass == PASS_BACKWARD || tensor < TENSOR_D_OUT;
}

/* Sets the address of each of the pass's tensors in piece number `piece`. */
void split_bind(const AttentionSplit *split, AttentionPass pass, const Attention *op, int64_t piece,
                void *addresses[TENSOR_COUNT]);
