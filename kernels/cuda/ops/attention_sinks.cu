/* Attention's sinks. A team of lanes takes one head of a token at a time. */
#include "kernels/cuda/common/shares.cuh"

constexpr int SINK_LANES = 8;

template <typename T>
static __global__ void sinks_forward(AttentionSinks op) {
    const int64_t rows = op.batch * op.seq_len * op.heads, size = op.value_size;
    FOR_EACH_ITEM(item, divide_up(rows * SINK_LANES, WARP) * WARP) {
        const int64_t row = item / SINK_LANES, at = min64(row, rows - 1), head = at % op.heads;
        float *log_sum_exp = sinks_log_sum_exp(&op, at / op.heads, head);
        const float without = *log_sum_exp, sink = to_float(((const T *)op.sinks)[head]);
        __syncwarp(); /* every lane has read it before one writes */
        if (row >= rows)
            continue;
        if (item % SINK_LANES == 0)
            *log_sum_exp = log_add_exp(without, sink);
        const float kept = sigmoid(without - sink);
        T *out = (T *)op.out + row * size;
        for (int64_t column = item % SINK_LANES * PACK; column < size;
             column += SINK_LANES * PACK) {
            const Pack<T> old = load(out, column, size);
            float scaled[PACK];
#pragma unroll
            for (int i = 0; i < PACK; i++)
                scaled[i] = old[i] * kept;
            store(out, column, size, scaled);
        }
    }
}

/* `shares` is [count, heads], and each team fills one element from every count-th token. */
template <typename T>
static __global__ void sinks_backward(AttentionSinks op, float *shares, int64_t count) {
    const int64_t team = ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) / SINK_LANES;
    const int64_t share = team / op.heads, head = team % op.heads, size = op.value_size;
    const float sink = to_float(((const T *)op.sinks)[head]);
    float sum = 0;
    for (int64_t t = share; share < count && t < op.batch * op.seq_len; t += count) {
        const int64_t first = (t * op.heads + head) * size;
        float dot = 0;
        for (int64_t column = threadIdx.x % SINK_LANES * PACK; column < size;
             column += SINK_LANES * PACK) {
            const Pack<T> out = load((const T *)op.out + first, column, size);
            const Pack<T> d_out = load((const T *)op.d_out + first, column, size);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                dot += out[i] * d_out[i];
        }
        sum -= fast_exp(sink - *sinks_log_sum_exp(&op, t, head)) * dot;
    }
    sum = lanes_reduce<SINK_LANES>(sum, Sum());
    if (share < count && threadIdx.x % SINK_LANES == 0)
        shares[team] = sum;
}

extern "C" void launch_sinks_forward(cudaStream_t stream, const AttentionSinks *op) {
    auto kernel = FOR_DTYPE(op->dtype, sinks_forward);
    LAUNCH_FLAT(kernel, op->batch * op->seq_len * op->heads * SINK_LANES, stream, *op);
}

extern "C" void launch_sinks_backward(cudaStream_t stream, const AttentionSinks *op,
                                      void *scratch) {
    const int64_t lanes = op->heads * SINK_LANES;
    const int64_t count = min64(op->batch * op->seq_len, divide_up(SHARING_THREADS, lanes));
    auto kernel = FOR_DTYPE(op->dtype, sinks_backward);
    LAUNCH_FLAT(kernel, count * lanes, stream, *op, (float *)scratch, count);
    launch_sum_shares(stream, {(float *)scratch, count, op->heads, op->gradient_dtype, op->d_sinks,
                               op->accumulate});
}
