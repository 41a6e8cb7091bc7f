/* The sum of what ranks have sent. An item is one pack of every part. */
#include "kernels/cuda/common/threads.cuh"

template <typename S, typename T>
static __global__ void sum_parts(SumParts op) {
    FOR_EACH_ITEM(item, divide_up(op.count, PACK)) {
        const int64_t at = item * PACK;
        const Pack<T> first = load((const T *)op.x, at, op.count);
        float sum[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sum[i] = first[i];
        for (int64_t part = 1; part < op.parts; part++) {
            const Pack<T> next = load((const T *)op.x + part * op.count, at, op.count);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                sum[i] += next[i];
        }
        if (op.accumulate) {
            const Pack<S> old = load((const S *)op.sum, at, op.count);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                sum[i] += old[i];
        }
        store((S *)op.sum, at, op.count, sum);
    }
}

template <typename T>
static auto kernel_for_sums(DType sum_dtype) {
    return FOR_DTYPE(sum_dtype, sum_parts, T);
}

extern "C" void launch_sum_parts(cudaStream_t stream, const SumParts *op) {
    auto kernel = FOR_DTYPE(op->dtype, kernel_for_sums)(op->sum_dtype);
    LAUNCH_FLAT(kernel, divide_up(op->count, PACK), stream, *op);
}
