/* RMSNorm of a part of each row. A warp takes a row's sum; in the passes an item is one pack. */
#include "kernels/cuda/common/shares.cuh"

template <typename T, bool DOTS>
static __global__ void wide_norm_sums(WideNorm op) {
    FOR_EACH_ITEM(item, op.tokens * WARP) {
        const int64_t token = item / WARP;
        float sum = 0;
        for (int64_t column = item % WARP * PACK; column < op.width; column += WARP * PACK) {
            const Pack<T> x = load((const T *)op.x + token * op.stride, column, op.width);
            Pack<T> weight = {}, saved = {};
            if constexpr (DOTS) {
                weight = load((const T *)op.weight, column, op.width);
                saved = load((const T *)op.saved + token * op.width, column, op.width);
            }
#pragma unroll
            for (int i = 0; i < PACK; i++)
                sum = fmaf(x[i], DOTS ? weight[i] * saved[i] : x[i], sum);
        }
        sum = lanes_reduce(sum, Sum());
        if (item % WARP == 0)
            (DOTS ? op.dots : op.squares)[token] = sum;
    }
}

extern "C" void launch_wide_norm_sums(cudaStream_t stream, const WideNorm *op) {
    auto squares = FOR_DTYPE(op->dtype, wide_norm_sums, false);
    auto dots = FOR_DTYPE(op->dtype, wide_norm_sums, true);
    auto kernel = op->dots ? dots : squares;
    LAUNCH_FLAT(kernel, op->tokens * WARP, stream, *op);
}

template <typename T>
static __global__ void wide_norm_forward(WideNorm op) {
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t token = item / packs, column = item % packs * PACK;
        T *row = (T *)op.x + token * op.stride;
        const Pack<T> x = load((const T *)row, column, op.width);
        const Pack<T> weight = load((const T *)op.weight, column, op.width);
        const float r = wide_norm_inverse_rms(&op, token);
        float out[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            out[i] = x[i] * r * weight[i];
        store((T *)op.saved + token * op.width, column, op.width, x);
        store(row, column, op.width, out);
    }
}

extern "C" void launch_wide_norm_forward(cudaStream_t stream, const WideNorm *op) {
    auto kernel = FOR_DTYPE(op->dtype, wide_norm_forward);
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op);
}

/* A part takes every parts-th token, and leaves its share of d_weight in its row of `shares`. */
template <typename T>
static __global__ void wide_norm_backward(WideNorm op, int64_t parts, float *shares) {
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, parts * packs) {
        const int64_t part = item / packs, column = item % packs * PACK;
        const Pack<T> weight = load((const T *)op.weight, column, op.width);
        float d_weight[PACK] = {};
        for (int64_t token = part; token < op.tokens; token += parts) {
            T *row = (T *)op.x + token * op.stride;
            const Pack<T> d_out = load((const T *)row, column, op.width);
            const Pack<T> saved = load((const T *)op.saved + token * op.width, column, op.width);
            const float r = wide_norm_inverse_rms(&op, token);
            const float projection = r * op.dots[token] / (float)op.whole_width;
            float d_in[PACK];
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                d_weight[i] += d_out[i] * (saved[i] * r);
                d_in[i] = r * (d_out[i] * weight[i] - saved[i] * r * projection);
            }
            store(row, column, op.width, d_in);
        }
        store(shares + part * op.width, column, op.width, d_weight);
    }
}

extern "C" void launch_wide_norm_backward(cudaStream_t stream, const WideNorm *op, void *scratch) {
    const int64_t packs = divide_up(op->width, PACK);
    const int64_t parts = min64(op->tokens, min64(max64(SHARING_THREADS / packs, 1), MAX_SHARES));
    auto kernel = FOR_DTYPE(op->dtype, wide_norm_backward);
    LAUNCH_FLAT(kernel, parts * packs, stream, *op, parts, (float *)scratch);
    launch_sum_shares(stream, {(float *)scratch, parts, op->width, op->gradient_dtype, op->d_weight,
                               op->accumulate});
}
