/* Latent attention's heads. A team of lanes takes one head of one token. */
#include "kernels/cuda/common/threads.cuh"

constexpr int LATENT_LANES = 16;

/* A lane's packs of a run, into qkv or out of it. */
template <bool BACKWARD, typename T>
static __device__ __forceinline__ void move_run(T *apart, T *packed, int64_t count, int lane) {
    for (int64_t i = lane * PACK; i < count; i += LATENT_LANES * PACK)
        store(BACKWARD ? apart : packed, i, count, load(BACKWARD ? packed : apart, i, count));
}

/* All but the shared key's gradient. */
template <typename T, bool BACKWARD>
static __global__ void move_latent_heads(LatentHeads op) {
    const int64_t plain = op.plain_size, rotary = op.rotary_size;
    T *q = (T *)op.q, *kv = (T *)op.kv, *qkv = (T *)op.qkv;
    FOR_EACH_ITEM(item, op.tokens * op.heads * LATENT_LANES) {
        const int64_t row = item / LATENT_LANES;
        const int lane = item % LATENT_LANES;
        const LatentPlaces at = latent_places(&op, row / op.heads, row % op.heads);
        move_run<BACKWARD>(q + at.q, qkv + at.query + rotary, plain, lane);
        move_run<BACKWARD>(kv + at.kv, qkv + at.key + rotary, plain, lane);
        move_run<BACKWARD>(kv + at.kv + plain, qkv + at.value, op.value_size, lane);
        for (int64_t i = lane; i < rotary; i += LATENT_LANES) {
            const int64_t source = latent_rotary_source(&op, i);
            if (BACKWARD) {
                q[at.q + plain + source] = qkv[at.query + i];
            } else {
                qkv[at.query + i] = q[at.q + plain + source];
                qkv[at.key + i] = ((const T *)op.shared_key)[at.shared_key + source];
            }
        }
    }
}

template <typename T>
static __global__ void sum_latent_keys(LatentHeads op) {
    FOR_EACH_ITEM(item, op.tokens * op.rotary_size) {
        const int64_t token = item / op.rotary_size, i = item % op.rotary_size;
        float sum = 0;
#pragma unroll 8
        for (int64_t head = 0; head < op.heads; head++)
            sum += to_float(((const T *)op.qkv)[latent_places(&op, token, head).key + i]);
        set_rounded((T *)op.shared_key + token * op.key_stride + latent_rotary_source(&op, i), sum);
    }
}

template <bool BACKWARD>
static void launch_latent_moves(cudaStream_t stream, const LatentHeads *op) {
    auto kernel = FOR_DTYPE(op->dtype, move_latent_heads, BACKWARD);
    LAUNCH_FLAT(kernel, op->tokens * op->heads * LATENT_LANES, stream, *op);
}

extern "C" void launch_latent_heads_forward(cudaStream_t stream, const LatentHeads *op) {
    launch_latent_moves<false>(stream, op);
}

extern "C" void launch_latent_heads_backward(cudaStream_t stream, const LatentHeads *op) {
    launch_latent_moves<true>(stream, op);
    auto kernel = FOR_DTYPE(op->dtype, sum_latent_keys);
    LAUNCH_FLAT(kernel, op->tokens * op->rotary_size, stream, *op);
}
