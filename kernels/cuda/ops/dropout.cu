/* Dropout. An item is one pack of one token's row. */
#include "kernels/cuda/common/threads.cuh"

template <typename T>
static __global__ void dropout(Dropout op, const Variables *variables) {
    restore_place(&op.place, variables);
    const int64_t packs = divide_up(op.width, PACK);
    const MaskRate rate = dropout_rate(&op);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t token = item / packs, column = item % packs * PACK;
        const Pack<T> in = load((const T *)op.in + token * op.stride, column, op.width);
        const uint64_t key = dropout_row_key(&op, token);
        float out[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            out[i] = in[i] * mask_factor(rate, key, op.first_column + column + i);
        T *row = (T *)op.out + token * op.stride;
        if (op.accumulate) {
            const Pack<T> old = load((const T *)row, column, op.width);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                out[i] += old[i];
        }
        store(row, column, op.width, out);
    }
}

extern "C" void launch_dropout(cudaStream_t stream, const Dropout *op, const Variables *variables) {
    auto kernel = FOR_DTYPE(op->dtype, dropout);
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op, variables);
}

static __global__ void seeds(MaskPlace place, const Variables *variables, int64_t count,
                             int64_t stride, int64_t *words) {
    restore_place(&place, variables);
    const uint64_t key = mask_head_key(&place, 0, 0);
    FOR_EACH_ITEM(i, count + 1) {
        words[i * stride] = i ? (int64_t)(random_bits(key, (uint64_t)i) / 2) : 0;
    }
}

extern "C" void launch_seeds(cudaStream_t stream, const MaskPlace *place,
                             const Variables *variables, int64_t count, int64_t stride,
                             int64_t *words) {
    LAUNCH_FLAT(seeds, count + 1, stream, *place, variables, count, stride, words);
}
