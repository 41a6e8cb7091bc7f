/* NF4 to any type. A pack comes from one word of codes, and neighbouring threads write
 * neighbouring packs. A thread reads so little that it loads for several packs before it stores. */
#include "kernels/cuda/common/threads.cuh"

constexpr int NF4_THREAD_PACKS = 4;
constexpr int NF4_BLOCK_PACKS = NF4_BLOCK / PACK;
constexpr int64_t NF4_TILE_PACKS = (int64_t)NF4_THREAD_PACKS * FLAT_BLOCK;

template <typename T>
static __global__ void dequantize(Dequantize op) {
    /* Each level has a bank of its own, so lookups never conflict. */
    __shared__ float levels[NF4_LEVEL_COUNT];
    if (threadIdx.x == 0) {
        constexpr float constants[] = NF4_LEVELS;
#pragma unroll
        for (int code = 0; code < NF4_LEVEL_COUNT; code++)
            levels[code] = constants[code];
    }
    __syncthreads();

    const int64_t packs = op.count / PACK;
    for (int64_t first = blockIdx.x * NF4_TILE_PACKS + threadIdx.x; first < packs;
         first += gridDim.x * NF4_TILE_PACKS) {
        float scales[NF4_THREAD_PACKS];
        uint32_t words[NF4_THREAD_PACKS];
#pragma unroll
        for (int turn = 0; turn < NF4_THREAD_PACKS; turn++) {
            const uint64_t pack = min64(first + turn * FLAT_BLOCK, packs - 1);
            const Nf4Block *block = op.blocks + pack / NF4_BLOCK_PACKS;
            scales[turn] = block->absmax;
            words[turn] = reinterpret_cast<const uint32_t *>(block->codes)[pack % NF4_BLOCK_PACKS];
        }
#pragma unroll
        for (int turn = 0; turn < NF4_THREAD_PACKS; turn++) {
            const int64_t pack = first + turn * FLAT_BLOCK;
            float out[PACK];
#pragma unroll
            for (int i = 0; i < PACK; i++)
                out[i] = levels[words[turn] >> (4 * (i ^ 1)) & 15] * scales[turn];
            if (pack < packs)
                store((T *)op.out, pack * PACK, op.count, out);
        }
    }
}

extern "C" void launch_dequantize(cudaStream_t stream, const Dequantize *op) {
    auto kernel = FOR_DTYPE(op->dtype, dequantize);
    const int64_t packs = op->count / PACK;
    LAUNCH(kernel, grid_for(divide_up(packs, NF4_TILE_PACKS)), block_for(packs, FLAT_BLOCK), 0,
           stream, *op);
}
