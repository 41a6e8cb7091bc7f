/* The measures of an array: each block leaves its share in scratch, and one block adds them up. */
#include "kernels/cuda/common/threads.cuh"

static __device__ __forceinline__ Measures of_block(const Measures &own) {
    const double squares = block_sum(own.squares), magnitudes = block_sum(own.magnitudes);
    const double nonzeros = block_sum(own.nonzeros);
    return {squares, magnitudes, block_reduce((float)own.largest, Max(), 0.0f), nonzeros};
}

template <typename T>
static __global__ void measure_shares(Measure op, Measures *shares) {
    Measures own = {};
    FOR_EACH_ITEM(item, divide_up(op.count, PACK)) {
        const Pack<T> x = load((const T *)op.x, item * PACK, op.count);
        float squares = 0, magnitudes = 0, largest = 0, nonzeros = 0;
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            squares += x[i] * x[i];
            magnitudes += fabsf(x[i]);
            largest = fmaxf(largest, fabsf(x[i]));
            nonzeros += x[i] != 0 ? 1.0f : 0.0f;
        }
        const Measures pack = {squares, magnitudes, largest, nonzeros};
        measures_add(&own, &pack);
    }
    own = of_block(own);
    if (threadIdx.x == 0)
        shares[blockIdx.x] = own;
}

static __global__ void add_measures(const Measures *shares, int64_t count, Measures *totals) {
    Measures own = {};
    FOR_EACH_ITEM(share, count) {
        measures_add(&own, &shares[share]);
    }
    own = of_block(own);
    if (threadIdx.x == 0)
        measures_add(totals, &own);
}

extern "C" void launch_measure(cudaStream_t stream, const Measure *op, void *scratch) {
    const int64_t items = divide_up(op->count, 4 * PACK); /* four packs pay for a reduction */
    const int64_t count = min64(divide_up(items, FLAT_BLOCK), SUMMING_BLOCKS);
    auto kernel = FOR_DTYPE(op->dtype, measure_shares);
    LAUNCH(kernel, grid_for(count), block_for(items, FLAT_BLOCK), 0, stream, *op,
           (Measures *)scratch);
    LAUNCH(add_measures, 1, block_for(count, FLAT_BLOCK), 0, stream, (const Measures *)scratch,
           count, op->totals);
}
