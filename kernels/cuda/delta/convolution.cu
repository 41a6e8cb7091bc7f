/* The causal depthwise convolution. An item is one pack of channels over a run of tokens, so that
 * its weights stay in registers, and the rows that neighbouring tokens share come from the cache.
 */
#include "kernels/cuda/common/shares.cuh"

/* TAPS is at least the operation's. */
template <typename T, int TAPS>
struct Filter {
    int64_t channels, column, run, first, end;
    float weights[TAPS][PACK]; /* nearest tap first */

    __device__ __forceinline__ Filter(const Convolution &op, int64_t item, int64_t runs) {
        const int64_t tokens = op.shape.batch * op.shape.seq_len, taps = op.shape.taps;
        channels = delta_channels(&op.shape);
        column = item % convolution_packs(&op.shape) * PACK;
        run = item / convolution_packs(&op.shape);
        first = tokens * run / runs;
        end = tokens * (run + 1) / runs;
#pragma unroll
        for (int i = 0; i < TAPS * PACK; i++) {
            const int64_t back = i / PACK, c = column + i % PACK;
            weights[i / PACK][i % PACK] =
                back < taps && c < channels
                    ? to_float(((const T *)op.weight)[(c + 1) * taps - 1 - back])
                    : 0;
        }
    }

    /* The rows that the taps meet going back from token t, and zeros for the rest. */
    __device__ __forceinline__ void look_back(const Convolution &op, int64_t t,
                                              Pack<T> (&rows)[TAPS]) const {
        const int count = convolution_taps_back(&op, t);
#pragma unroll
        for (int back = 0; back < TAPS; back++) {
            rows[back] = {};
            if (back < count)
                rows[back] = load(back <= t ? (const T *)op.x + (t - back) * op.stride
                                            : (const T *)op.before +
                                                  (op.shape.taps - 1 + t - back) * op.stride,
                                  column, channels);
        }
    }

    __device__ __forceinline__ float sum(const Pack<T> (&rows)[TAPS], int i) const {
        float total = 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++)
            total += weights[tap][i] * rows[tap][i];
        return total;
    }
};

template <typename T, int TAPS>
static __global__ void __launch_bounds__(FLAT_BLOCK, 1)
    convolution_forward(Convolution op, int64_t runs) {
    FOR_EACH_ITEM(item, runs * convolution_packs(&op.shape)) {
        const Filter<T, TAPS> f(op, item, runs);
        for (int64_t t = f.first; t < f.end; t++) {
            Pack<T> rows[TAPS];
            f.look_back(op, t, rows);
            float out[PACK];
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                const float sum = f.sum(rows, i);
                out[i] = sum * sigmoid(sum);
            }
            store((T *)op.out + t * f.channels, f.column, f.channels, out);
        }
    }
}

/* Takes d_out back through the SiLU. Each run leaves its share of d_weight in its row of `shares`.
 */
template <typename T, int TAPS>
static __global__ void __launch_bounds__(FLAT_BLOCK, 1)
    convolution_weight_gradient(Convolution op, int64_t runs, float *shares) {
    FOR_EACH_ITEM(item, runs * convolution_packs(&op.shape)) {
        const Filter<T, TAPS> f(op, item, runs);
        float d_weights[TAPS][PACK] = {};
        for (int64_t t = f.first; t < f.end; t++) {
            Pack<T> rows[TAPS];
            f.look_back(op, t, rows);
            T *d_row = (T *)op.d_out + t * f.channels;
            const Pack<T> d_out = load(d_row, f.column, f.channels);
            float d_sum[PACK];
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                const float sum = f.sum(rows, i), s = sigmoid(sum);
                d_sum[i] = d_out[i] * s * (1 + sum * (1 - s));
#pragma unroll
                for (int tap = 0; tap < TAPS; tap++)
                    d_weights[tap][i] += d_sum[i] * rows[tap][i];
            }
            store(d_row, f.column, f.channels, d_sum);
        }
#pragma unroll
        for (int i = 0; i < TAPS * PACK; i++) {
            const int64_t back = i / PACK, c = f.column + i % PACK;
            if (back < op.shape.taps && c < f.channels)
                shares[(f.run * f.channels + c + 1) * op.shape.taps - 1 - back] =
                    d_weights[i / PACK][i % PACK];
        }
    }
}

template <typename T, int TAPS>
static __global__ void __launch_bounds__(FLAT_BLOCK, 1)
    convolution_input_gradient(Convolution op, int64_t runs) {
    FOR_EACH_ITEM(item, runs * convolution_packs(&op.shape)) {
        const Filter<T, TAPS> f(op, item, runs);
        for (int64_t t = f.first; t < f.end; t++) {
            const int count = convolution_taps_ahead(&op, t);
            Pack<T> rows[TAPS] = {};
#pragma unroll
            for (int ahead = 0; ahead < TAPS; ahead++)
                if (ahead < count)
                    rows[ahead] =
                        load((const T *)op.d_out + (t + ahead) * f.channels, f.column, f.channels);
            float d_x[PACK];
#pragma unroll
            for (int i = 0; i < PACK; i++)
                d_x[i] = f.sum(rows, i);
            store((T *)op.d_x + t * op.stride, f.column, f.channels, d_x);
        }
    }
}

/* Without scratch it is the forward pass. */
template <typename T, int TAPS = 4>
static void launch_convolution(cudaStream_t stream, const Convolution *op, float *scratch) {
    if constexpr (TAPS < CONVOLUTION_MAX_TAPS)
        if (op->shape.taps > TAPS)
            return launch_convolution<T, 2 * TAPS>(stream, op, scratch);
    const int64_t runs = convolution_runs(&op->shape), items = runs * convolution_packs(&op->shape);
    if (!scratch) {
        LAUNCH_FLAT((convolution_forward<T, TAPS>), items, stream, *op, runs);
        return;
    }
    LAUNCH_FLAT((convolution_weight_gradient<T, TAPS>), items, stream, *op, runs, scratch);
    LAUNCH_FLAT((convolution_input_gradient<T, TAPS>), items, stream, *op, runs);
    const Gradient &to = op->d_weight;
    if (to.data)
        launch_sum_shares(stream, {scratch, runs, delta_channels(&op->shape) * op->shape.taps,
                                   to.dtype, to.data, to.accumulate});
}

extern "C" void launch_convolution_backward(cudaStream_t stream, const Convolution *op,
                                            void *scratch) {
    FOR_DTYPE(op->shape.dtype, launch_convolution)(stream, op, (float *)scratch);
}

extern "C" void launch_convolution_forward(cudaStream_t stream, const Convolution *op) {
    launch_convolution_backward(stream, op, nullptr);
}
