/* Rotary positions. An item is one pack of the first half of what turns in a head, with its partner
 * in the second. */
#include "kernels/cuda/common/threads.cuh"

template <typename T>
static __global__ void rope(Rope op) {
    const int pairs = (int)op.rotated / 2, packs = (pairs + PACK - 1) / PACK;
    const int64_t token_packs = op.heads * packs;
    const float sign = op.inverse ? -1.0f : 1.0f;
    FOR_EACH_ITEM(item, op.tokens * token_packs) {
        const int64_t token = item / token_packs;
        const int within = (int)(item % token_packs), column = within % packs * PACK;
        T *head = (T *)op.x + token * op.stride + within / packs * op.head_size;
        const float *angles = rope_angles(&op, token);
        const Pack<T> low = load(head, column, pairs), high = load(head + pairs, column, pairs);
        const Pack<float> cosines = load(angles, column, pairs);
        const Pack<float> sines = load(angles + pairs, column, pairs);
        float new_low[PACK], new_high[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            new_low[i] = low[i] * cosines[i] - high[i] * (sign * sines[i]);
            new_high[i] = high[i] * cosines[i] + low[i] * (sign * sines[i]);
        }
        store(head, column, pairs, new_low);
        store(head + pairs, column, pairs, new_high);
    }
}

extern "C" void launch_rope(cudaStream_t stream, const Rope *op) {
    auto kernel = FOR_DTYPE(op->dtype, rope);
    LAUNCH_FLAT(kernel, op->tokens * op->heads * divide_up(op->rotated / 2, PACK), stream, *op);
}
