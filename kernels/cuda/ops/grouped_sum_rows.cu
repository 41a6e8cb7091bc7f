/* Sums of each group's rows. A block takes a band of one group's columns, and its warps divide the
 * rows among them. */
#include "kernels/cuda/common/threads.cuh"

constexpr int LAUNCH_GROUPS = 256, GROUP_BAND = WARP * PACK, GROUP_WARPS = 8;

/* Where some groups start, and the last ends. They reach the device as a launch's arguments. */
struct GroupStarts {
    int64_t of[LAUNCH_GROUPS + 1];
};

template <typename T, typename G>
static __global__ void __launch_bounds__(GROUP_WARPS *WARP, 1)
    grouped_sum_rows(const T *x, GroupStarts starts, int64_t width, G *sums, bool accumulate) {
    constexpr int AHEAD = 8; /* loads in flight, as a few large groups make too few blocks */
    __shared__ float of_warp[GROUP_WARPS][PACK][WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int64_t bands = divide_up(width, GROUP_BAND), group = blockIdx.x / bands;
    const int64_t column = blockIdx.x % bands * GROUP_BAND + lane * PACK;
    float sum[PACK] = {};
    const int64_t end = starts.of[group + 1];
    for (int64_t first = starts.of[group] + warp; first < end; first += AHEAD * GROUP_WARPS) {
        Pack<T> terms[AHEAD] = {};
#pragma unroll
        for (int j = 0; j < AHEAD; j++)
            if (const int64_t row = first + j * GROUP_WARPS; row < end)
                terms[j] = load(x + row * width, column, width);
#pragma unroll
        for (int j = 0; j < AHEAD * PACK; j++)
            sum[j % PACK] += terms[j / PACK][j % PACK];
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
        for (int other = 1; other < GROUP_WARPS; other++)
            sum[i] += of_warp[other][i][lane];
        sum[i] += old[i];
    }
    store(sums + group * width, column, width, sum);
}

template <typename T, typename G>
static void launch_group_sums(cudaStream_t stream, const GroupedSumRows &op) {
    GroupStarts starts = {};
    for (int64_t first = 0; first < op.groups.count; first += LAUNCH_GROUPS) {
        const int64_t count = min64(LAUNCH_GROUPS, op.groups.count - first);
        starts.of[0] = starts.of[LAUNCH_GROUPS];
        for (int64_t i = 0; i < count; i++)
            starts.of[i + 1] = starts.of[i] + op.groups.sizes[first + i];
        LAUNCH((grouped_sum_rows<T, G>), grid_for(count * divide_up(op.width, GROUP_BAND)),
               GROUP_WARPS * WARP, 0, stream, (const T *)op.x, starts, op.width,
               (G *)op.sums + first * op.width, op.accumulate);
    }
}

extern "C" void launch_grouped_sum_rows(cudaStream_t stream, const GroupedSumRows *op) {
    auto typed = FOR_DTYPES(op->dtype, op->gradient_dtype, launch_group_sums);
    typed(stream, *op);
}
