#include "kernels/cuda/common/shares.cuh"

/* Lanes that take one share's columns in a block, a pack each: 128 bytes together. */
constexpr int ROW_LANES = 4, COLUMNS = ROW_LANES * PACK;

/* A block takes COLUMNS columns, and its groups of ROW_LANES lanes divide the shares among them. */
template <typename G>
static __global__ void __launch_bounds__(MAX_BLOCK) sum_shares(Shares shares) {
    __shared__ float of_warp[MAX_BLOCK / WARP][COLUMNS];
    const int within = threadIdx.x % ROW_LANES * PACK, warp = threadIdx.x / WARP;
    const int64_t column = (int64_t)blockIdx.x * COLUMNS + within;
    float sum[PACK] = {};
    for (int share = threadIdx.x / ROW_LANES; share < shares.count;
         share += blockDim.x / ROW_LANES) {
        const Pack<float> term = load(shares.rows + share * shares.width, column, shares.width);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sum[i] += term[i];
    }
#pragma unroll
    for (int i = 0; i < PACK; i++) {
#pragma unroll
        for (int distance = ROW_LANES; distance < WARP; distance *= 2)
            sum[i] += __shfl_xor_sync(0xFFFFFFFFu, sum[i], distance);
        if (threadIdx.x % WARP < ROW_LANES)
            of_warp[warp][within + i] = sum[i];
    }
    __syncthreads();
    if (threadIdx.x >= ROW_LANES)
        return;
    const Pack<G> old = load((const G *)shares.sums, column, shares.accumulate ? shares.width : 0);
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        for (unsigned other = 1; other < blockDim.x / WARP; other++)
            sum[i] += of_warp[other][within + i];
        sum[i] += old[i];
    }
    store((G *)shares.sums, column, shares.width, sum);
}

void launch_sum_shares(cudaStream_t stream, const Shares &shares) {
    constexpr int64_t FEWEST_TERMS = 4;
    auto kernel = FOR_DTYPE(shares.dtype, sum_shares);
    LAUNCH(kernel, grid_for(divide_up(shares.width, COLUMNS)),
           block_for(divide_up(shares.count, FEWEST_TERMS) * ROW_LANES, MAX_BLOCK), 0, stream,
           shares);
}
