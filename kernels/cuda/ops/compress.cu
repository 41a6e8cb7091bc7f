/* Quantisation and pruning. An item is one lane's share of what the arrays have of a group. Short
 * groups, which weights have, take a few lanes each, and long ones a whole warp. */
#include "kernels/cuda/common/threads.cuh"

constexpr int FEW_LANES = 4, SHORT_GROUP = 128;

/* Whole warps of them, since lanes reduce together. */
HOST_DEVICE int64_t items_of(const Compress *op, int lanes) {
    return round_up(compress_runs(op) * lanes, WARP);
}

template <int LANES, typename T>
static __device__ float amax_of(const T *in, int64_t count, int lane) {
    float most = 0;
    for (int64_t at = lane * PACK; at < count; at += LANES * PACK) {
        const Pack<T> values = load(in, at, count);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            most = fmaxf(most, fabsf(values[i]));
    }
    return lanes_reduce<LANES>(most, Max());
}

/* A run past the last one is empty. */
template <typename T, int LANES>
static __global__ void group_amax(Compress op) {
    FOR_EACH_ITEM(item, items_of(&op, LANES)) {
        const GroupRun run = compress_run(&op, item / LANES);
        const int lane = (int)(item % LANES);
        const float amax = amax_of<LANES>((const T *)op.in + run.offset, run.count, lane);
        if (run.count > 0 && lane == 0)
            op.amaxes[run.entry] = amax;
    }
}

template <typename T, int LANES>
static __global__ void compress(Compress op) {
    FOR_EACH_ITEM(item, items_of(&op, LANES)) {
        const GroupRun run = compress_run(&op, item / LANES);
        const int lane = (int)(item % LANES);
        const T *in = (const T *)op.in + run.offset;
        float scale = 0;
        if (op.bits)
            scale = quantize_scale(op.dtype, op.bits,
                                   !op.amaxes      ? amax_of<LANES>(in, run.count, lane)
                                   : run.count > 0 ? op.amaxes[run.entry]
                                                   : 0);
        for (int64_t at = lane * PACK; at < run.count; at += LANES * PACK) {
            const Pack<T> values = load(in, at, run.count);
            const Pack<Bf16> mask =
                op.mask ? load(op.mask + run.offset, at, run.count) : Pack<Bf16>{};
            float results[PACK];
#pragma unroll
            for (int i = 0; i < PACK; i++)
                results[i] = op.mask && mask[i] == 0 ? 0
                             : op.bits ? quantize_code(op.bits, scale, values[i]) * scale
                                       : values[i];
            store((T *)op.out + run.offset, at, run.count, results);
        }
    }
}

static int lanes_for(const Compress *op) {
    return op->group <= SHORT_GROUP ? FEW_LANES : WARP;
}

extern "C" void launch_group_amax(cudaStream_t stream, const Compress *op) {
    auto kernel = lanes_for(op) == WARP ? FOR_DTYPE(op->dtype, group_amax, WARP)
                                        : FOR_DTYPE(op->dtype, group_amax, FEW_LANES);
    LAUNCH_FLAT(kernel, items_of(op, lanes_for(op)), stream, *op);
}

extern "C" void launch_compress(cudaStream_t stream, const Compress *op) {
    auto kernel = lanes_for(op) == WARP ? FOR_DTYPE(op->dtype, compress, WARP)
                                        : FOR_DTYPE(op->dtype, compress, FEW_LANES);
    LAUNCH_FLAT(kernel, items_of(op, lanes_for(op)), stream, *op);
}
