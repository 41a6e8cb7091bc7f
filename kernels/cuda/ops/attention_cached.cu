/* Attention against a cache. A block takes one head of one new token. Its warps divide the keys
 * among them, each with a softmax of its own, and a lane holds one pack of the head. */
#include <float.h>

#include "kernels/cuda/common/threads.cuh"

constexpr int MAX_WARPS = 16;
/* Keys that a warp has in flight. */
constexpr int KEY_RUN = 4;
static_assert(WARP * PACK >= ATTENTION_MAX_HEAD_SIZE, "a warp holds a whole head");

template <typename T>
static __global__ void fill_cache(CachedAttention op) {
    const int64_t width = op.shape.kv_heads * op.shape.head_size, packs = divide_up(width, PACK);
    FOR_EACH_ITEM(item, op.shape.seq_len * packs) {
        const int64_t token = item / packs, column = item % packs * PACK;
        const int64_t from = token * op.shape.kv_stride;
        T *row = (T *)op.cache + (op.first + token) * 2 * width;
        store(row, column, width, load((const T *)op.k + from, column, width));
        store(row + width, column, width, load((const T *)op.v + from, column, width));
    }
}

/* A warp's softmax and a lane's part of its output, relative to `max`. */
struct Running {
    float max = -FLT_MAX, sum = 0, out[PACK] = {};

    __device__ __forceinline__ void raise(float new_max) {
        const float shrink = fast_exp(max - new_max);
        max = new_max;
        sum *= shrink;
#pragma unroll
        for (int i = 0; i < PACK; i++)
            out[i] *= shrink;
    }
};

/* Adds the first `count` keys from `keys` on, or a run of them. `divisor` is 1 / scale. */
template <typename T>
static __device__ __forceinline__ void add_keys(const AttentionShape &shape, float divisor,
                                                Pack<T> query, const T *keys, int64_t count,
                                                Running &so_far) {
    const int64_t size = shape.head_size, width = shape.kv_heads * size;
    const int column = threadIdx.x % WARP * PACK;
    Pack<T> key[KEY_RUN] = {}, value[KEY_RUN] = {};
#pragma unroll
    for (int j = 0; j < KEY_RUN; j++)
        if (j < count) {
            key[j] = load(keys + 2 * j * width, column, size);
            value[j] = load(keys + (2 * j + 1) * width, column, size);
        }
#pragma unroll
    for (int j = 0; j < KEY_RUN; j++)
        if (j < count) {
            float dot = 0;
#pragma unroll
            for (int i = 0; i < PACK; i++)
                dot += query[i] * key[j][i];
            const float score = lanes_reduce(dot, Sum()) / divisor;
            so_far.raise(fmaxf(so_far.max, score));
            const float weight = fast_exp(score - so_far.max);
            so_far.sum += weight;
#pragma unroll
            for (int i = 0; i < PACK; i++)
                so_far.out[i] += weight * value[j][i];
        }
}

template <typename T>
static __global__ void __launch_bounds__(MAX_WARPS *WARP, 1)
    attend(CachedAttention op, float divisor) {
    __shared__ float of_warp[MAX_WARPS][WARP * PACK];
    const AttentionShape &shape = op.shape;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    const int64_t size = shape.head_size, row = 2 * shape.kv_heads * size;
    for (int64_t job = blockIdx.x; job < shape.seq_len * shape.heads; job += gridDim.x) {
        const int64_t token = job / shape.heads, head = job % shape.heads;
        const int64_t end = op.first + token + 1;
        const T *keys = (const T *)op.cache + head / (shape.heads / shape.kv_heads) * size;
        const Pack<T> query =
            load((const T *)op.q + token * shape.q_stride + head * size, lane * PACK, size);
        Running so_far;
        for (int64_t key = attention_first_key(&shape, end - 1) + warp * KEY_RUN; key < end;
             key += warps * KEY_RUN)
            add_keys(shape, divisor, query, keys + key * row, end - key, so_far);

        so_far.raise(block_reduce(so_far.max, Max(), -FLT_MAX));
        const float total = block_sum(lane == 0 ? so_far.sum : 0.0f);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            of_warp[warp][lane * PACK + i] = so_far.out[i];
        __syncthreads();
        for (int column = threadIdx.x; column < size; column += blockDim.x) {
            float sum = 0;
            for (int other = 0; other < warps; other++)
                sum += of_warp[other][column];
            set_rounded((T *)op.out + job * size + column, sum / total);
        }
    }
}

extern "C" void launch_cached_attention(cudaStream_t stream, const CachedAttention *op) {
    const AttentionShape &shape = op->shape;
    const bool f32 = shape.dtype == DTYPE_F32;
    auto fill = f32 ? fill_cache<float> : fill_cache<Bf16>;
    LAUNCH_FLAT(fill, shape.seq_len * divide_up(shape.kv_heads * shape.head_size, PACK), stream,
                *op);
    if (!op->out)
        return;
    const int64_t runs = divide_up(op->first + shape.seq_len, KEY_RUN);
    auto kernel = f32 ? attend<float> : attend<Bf16>;
    LAUNCH(kernel, grid_for(shape.seq_len * shape.heads), block_for(runs * WARP, MAX_WARPS * WARP),
           0, stream, *op, (float)(1 / shape.scale));
}
