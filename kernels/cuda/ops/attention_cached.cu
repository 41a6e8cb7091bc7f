/* Attention against a cache. A block takes one head of one new token. Its warps divide the keys
 * among them, each with a softmax of its own, and a lane holds one pack of N of the head. */
#include <float.h>

#include "kernels/cuda/common/threads.cuh"

template <int N>
constexpr int MAX_WARPS = 16 * PACK / N;
/* Keys that a warp has in flight. */
template <int N>
constexpr int KEY_RUN = 4 * PACK / N;
static_assert(WARP * 2 * PACK >= ATTENTION_MAX_HEAD_SIZE, "a warp holds a whole head");

template <typename T>
static __global__ void fill_cache(CachedAttention op, int64_t packs) {
    const int64_t keys = op.shape.kv_heads * op.shape.head_size;
    const int64_t values = op.shape.kv_heads * op.shape.value_size;
    FOR_EACH_ITEM(item, op.shape.seq_len * packs) {
        const int64_t token = item / packs, column = item % packs * PACK;
        const int64_t from = token * op.shape.kv_stride;
        T *row = (T *)op.cache + (op.first + token) * (keys + values);
        store(row, column, keys, load((const T *)op.k + from, column, keys));
        store(row + keys, column, values, load((const T *)op.v + from, column, values));
    }
}

/* A warp's softmax and a lane's part of its output, relative to `max`. */
template <int N>
struct Running {
    float max = -FLT_MAX, sum = 0, out[N] = {};

    __device__ __forceinline__ void raise(float new_max) {
        const float shrink = fast_exp(max - new_max);
        max = new_max;
        sum *= shrink;
#pragma unroll
        for (int i = 0; i < N; i++)
            out[i] *= shrink;
    }
};

/* Adds the first `count` keys from `keys` on, or a run of them. `divisor` is 1 / scale. */
template <typename T, int N>
static __device__ __forceinline__ void add_keys(const AttentionShape &shape, float divisor,
                                                Pack<T, N> query, const T *keys, const T *values,
                                                int64_t count, Running<N> &so_far) {
    const int64_t row = attention_cache_width(&shape);
    const int column = threadIdx.x % WARP * N;
    Pack<T, N> key[KEY_RUN<N>] = {}, value[KEY_RUN<N>] = {};
#pragma unroll
    for (int j = 0; j < KEY_RUN<N>; j++)
        if (j < count) {
            key[j] = load<N>(keys + j * row, column, shape.head_size);
            value[j] = load<N>(values + j * row, column, shape.value_size);
        }
#pragma unroll
    for (int j = 0; j < KEY_RUN<N>; j++)
        if (j < count) {
            float dot = 0;
#pragma unroll
            for (int i = 0; i < N; i++)
                dot += query[i] * key[j][i];
            float score = lanes_reduce(dot, Sum()) / divisor;
            if (shape.soft_cap > 0)
                score = shape.soft_cap * tanhf(score / shape.soft_cap);
            so_far.raise(fmaxf(so_far.max, score));
            const float weight = fast_exp(score - so_far.max);
            so_far.sum += weight;
#pragma unroll
            for (int i = 0; i < N; i++)
                so_far.out[i] += weight * value[j][i];
        }
}

template <typename T, int N>
static __global__ void __launch_bounds__(MAX_WARPS<N> *WARP, 1)
    attend(CachedAttention op, float divisor) {
    __shared__ float of_warp[MAX_WARPS<N>][WARP * N];
    const AttentionShape &shape = op.shape;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    const int64_t size = shape.head_size, row = attention_cache_width(&shape);
    for (int64_t job = blockIdx.x; job < shape.seq_len * shape.heads; job += gridDim.x) {
        const int64_t token = job / shape.heads, head = job % shape.heads;
        const int64_t end = op.first + token + 1, kv_head = head / (shape.heads / shape.kv_heads);
        const T *keys = (const T *)op.cache + kv_head * size;
        const T *values = (const T *)op.cache + shape.kv_heads * size + kv_head * shape.value_size;
        const Pack<T, N> query =
            load<N>((const T *)op.q + token * shape.q_stride + head * size, lane * N, size);
        Running<N> so_far;
        for (int64_t key = attention_first_key(&shape, end - 1) + warp * KEY_RUN<N>; key < end;
             key += warps * KEY_RUN<N>)
            add_keys(shape, divisor, query, keys + key * row, values + key * row, end - key,
                     so_far);

        so_far.raise(block_reduce(so_far.max, Max(), -FLT_MAX));
        const float total = block_sum(lane == 0 ? so_far.sum : 0.0f);
#pragma unroll
        for (int i = 0; i < N; i++)
            of_warp[warp][lane * N + i] = so_far.out[i];
        __syncthreads();
        for (int column = threadIdx.x; column < shape.value_size; column += blockDim.x) {
            float sum = 0;
            for (int other = 0; other < warps; other++)
                sum += of_warp[other][column];
            set_rounded((T *)op.out + job * shape.value_size + column, sum / total);
        }
        if (threadIdx.x == 0)
            op.log_sum_exp[head * shape.seq_len + token] = so_far.max + logf(total);
    }
}

template <int N>
static void launch_attend(cudaStream_t stream, const CachedAttention *op) {
    const AttentionShape &shape = op->shape;
    const int64_t runs = divide_up(op->first + shape.seq_len, KEY_RUN<N>);
    auto kernel = FOR_DTYPE(shape.dtype, attend, N);
    LAUNCH(kernel, grid_for(shape.seq_len * shape.heads),
           block_for(runs * WARP, MAX_WARPS<N> * WARP), 0, stream, *op, (float)(1 / shape.scale));
}

extern "C" void launch_cached_attention(cudaStream_t stream, const CachedAttention *op) {
    const AttentionShape &shape = op->shape;
    const int64_t widest = max64(shape.head_size, shape.value_size);
    const int64_t packs = divide_up(shape.kv_heads * widest, PACK);
    auto fill = FOR_DTYPE(shape.dtype, fill_cache);
    LAUNCH_FLAT(fill, shape.seq_len * packs, stream, *op, packs);
    if (op->out)
        (widest <= WARP * PACK ? launch_attend<PACK> : launch_attend<2 * PACK>)(stream, op);
}
