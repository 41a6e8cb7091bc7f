/* Sums of each group's rows. A block takes a band of one group's columns, and its warps divide the
 * rows among them. */
#include "kernels/cuda/common/threads.cuh"

constexpr int LAUNCH_GROUPS = 256, BAND = WARP * PACK, WARPS = 8;

/* Where some groups start, and the last ends. They reach the device as a launch's arguments. */
struct Starts {
    int64_t of[LAUNCH_GROUPS + 1];
};

template <typename T, typename G>
static __global__ void __launch_bounds__(WARPS *WARP)
    grouped_sum_rows(const T *x, Starts starts, int64_t width, G *sums, bool accumulate) {
    __shared__ float of_warp[WARPS][PACK][WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int64_t bands = divide_up(width, BAND), group = blockIdx.x / bands;
    const int64_t column = blockIdx.x % bands * BAND + lane * PACK;
    float sum[PACK] = {};
    for (int64_t row = starts.of[group] + warp; row < starts.of[group + 1]; row += WARPS) {
        const Pack<T> term = load(x + row * width, column, width);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sum[i] += term[i];
    }
#pragma unroll
    for (int i = 0; i < PACK; i++)
        of_warp[warp][i][lane] = sum[i];
    __syncthreads();
    if (warp > 0)
        return;
    const Pack<G> old = load(sums + group * width, column, accumulate ? width : 0);
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        for (int other = 1; other < WARPS; other++)
            sum[i] += of_warp[other][i][lane];
        sum[i] += old[i];
    }
    store(sums + group * width, column, width, sum);
}

template <typename T, typename G>
static void launch(cudaStream_t stream, const GroupedSumRows &op) {
    Starts starts = {};
    for (int64_t first = 0; first < op.groups.count; first += LAUNCH_GROUPS) {
        const int64_t count = min64(LAUNCH_GROUPS, op.groups.count - first);
        starts.of[0] = starts.of[LAUNCH_GROUPS];
        for (int64_t i = 0; i < count; i++)
            starts.of[i + 1] = starts.of[i] + op.groups.sizes[first + i];
        LAUNCH((grouped_sum_rows<T, G>), grid_for(count * divide_up(op.width, BAND)), WARPS * WARP,
               0, stream, (const T *)op.x, starts, op.width, (G *)op.sums + first * op.width,
               op.accumulate);
    }
}

extern "C" void launch_grouped_sum_rows(cudaStream_t stream, const GroupedSumRows *op) {
    auto typed = op->dtype == DTYPE_F32            ? launch<float, float>
                 : op->gradient_dtype == DTYPE_F32 ? launch<Bf16, float>
                                                   : launch<Bf16, Bf16>;
    typed(stream, *op);
}
