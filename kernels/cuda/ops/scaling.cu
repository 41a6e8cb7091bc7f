/* Scaling and clipping. An item is one pack. */
#include "kernels/cuda/common/threads.cuh"

template <typename T>
static __global__ void scale(Scale op) {
    const int64_t packs = divide_up(op.width, PACK);
    const float cap = op.soft_cap, weight = op.weight ? to_float(*(const T *)op.weight) : 1;
    const float factor = op.factor * weight / (cap > 0 ? cap : 1);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t token = item / packs, column = item % packs * PACK;
        const Pack<T> in = load((const T *)op.in + token * op.in_stride, column, op.width);
        T *row = (T *)op.out + token * op.out_stride;
        const float of_row = op.row_factors ? factor * op.row_factors[token] : factor;
        float out[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            out[i] = in[i] * of_row;
        if (cap > 0) {
#pragma unroll
            for (int i = 0; i < PACK; i++)
                out[i] = cap * tanhf(out[i]);
        }
        if (op.accumulate) {
            const Pack<T> old = load((const T *)row, column, op.width);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                out[i] += old[i];
        }
        store(row, column, op.width, out);
    }
}

extern "C" void launch_scale(cudaStream_t stream, const Scale *op) {
    auto kernel = FOR_DTYPE(op->dtype, scale);
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op);
}

template <typename T>
static __global__ void clip_forward(Clip op) {
    FOR_EACH_ITEM(item, divide_up(op.count, PACK)) {
        const Pack<T> x = load((const T *)op.x, item * PACK, op.count);
        float out[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            out[i] = fabsf(x[i]) > op.limit ? copysignf(op.limit, x[i]) : x[i];
        store((T *)op.saved, item * PACK, op.count, x);
        store((T *)op.x, item * PACK, op.count, out);
    }
}

extern "C" void launch_clip_forward(cudaStream_t stream, const Clip *op) {
    auto kernel = FOR_DTYPE(op->dtype, clip_forward);
    LAUNCH_FLAT(kernel, divide_up(op->count, PACK), stream, *op);
}

template <typename T>
static __global__ void clip_backward(Clip op) {
    FOR_EACH_ITEM(item, divide_up(op.count, PACK)) {
        const Pack<T> d_out = load((const T *)op.x, item * PACK, op.count);
        const Pack<T> saved = load((const T *)op.saved, item * PACK, op.count);
        float d_in[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            d_in[i] = fabsf(saved[i]) > op.limit ? 0 : d_out[i];
        store((T *)op.x, item * PACK, op.count, d_in);
    }
}

extern "C" void launch_clip_backward(cudaStream_t stream, const Clip *op) {
    auto kernel = FOR_DTYPE(op->dtype, clip_backward);
    LAUNCH_FLAT(kernel, divide_up(op->count, PACK), stream, *op);
}

template <typename T>
static __global__ void tanh_backward(TanhBackward op) {
    FOR_EACH_ITEM(item, divide_up(op.count, PACK)) {
        const Pack<T> d_out = load((const T *)op.gradient, item * PACK, op.count);
        const Pack<T> out = load((const T *)op.out, item * PACK, op.count);
        float d_in[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            d_in[i] = d_out[i] * (1 - out[i] * out[i]);
        store((T *)op.gradient, item * PACK, op.count, d_in);
    }
}

extern "C" void launch_tanh_backward(cudaStream_t stream, const TanhBackward *op) {
    auto kernel = FOR_DTYPE(op->dtype, tanh_backward);
    LAUNCH_FLAT(kernel, divide_up(op->count, PACK), stream, *op);
}
