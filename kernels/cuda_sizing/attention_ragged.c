#include "kernels/cuda_sizing/attention_ragged.h"

/* With n slots the work that is left falls as seq_len / n for each query, and the blocks that find
 * their slot empty or short grow as n. Taking such a block as a microsecond, by estimate, the sum
 * is least near the root of the length over this. */
enum { ROOT_OF_LENGTH_PER_SLOT = 8 };

int64_t ragged_slots(int64_t seq_len) {
    return max64(2, (int64_t)ceil(sqrt((double)seq_len) / ROOT_OF_LENGTH_PER_SLOT));
}

static void *take(RaggedScratch *s, void *scratch, int64_t bytes) {
    void *start = scratch ? (char *)scratch + s->bytes : NULL;
    s->bytes += round_up(bytes, 256);
    return start;
}

RaggedScratch ragged_scratch_lay_out(const AttentionSplit *split, AttentionPass pass,
                                     void *scratch) {
    const AttentionShape *piece = &split->piece;
    RaggedScratch s = {.slots = piece->batch * split->slots};
    if (s.slots == 0)
        return s;
    s.lengths = take(&s, scratch, s.slots * (int64_t)sizeof(int32_t));
    if (pass_takes(piece, pass, TENSOR_ENDS))
        s.staged[TENSOR_ENDS] =
            take(&s, scratch, s.slots * piece->seq_len * (int64_t)sizeof(int32_t));
    for (AttentionTensor tensor = 0; tensor < TENSOR_COUNT; tensor++) {
        if (tensor == TENSOR_ENDS || !pass_takes(piece, pass, tensor))
            continue;
        const TensorLayout layout = split_layout(split, tensor);
        if (!split_offsets(split, tensor)) {
            s.staged[tensor] =
                take(&s, scratch, s.slots * layout.strides[0] * dtype_size(layout.dtype));
            continue;
        }
        const int64_t elements = piece->batch * piece->seq_len * layout.strides[2];
        s.strides[tensor] = layout.strides[2];
        s.offsets[tensor] = take(&s, scratch, (s.slots + 1) * (int64_t)sizeof(int64_t));
        if (split_stages(split, tensor))
            s.staged[tensor] = take(&s, scratch, elements * dtype_size(layout.dtype));
    }
    return s;
}
