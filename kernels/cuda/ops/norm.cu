/* RMSNorm and, if CENTRED, LayerNorm, with the residual addition and, if DROPS, the branch's
 * dropout. A block takes a row, and each thread keeps its first pack in registers between the row's
 * sums and its result, so rows of up to 8192 are read once. The rest of a wider row is read again,
 * from the cache. */
#include "kernels/cuda/common/amax.cuh"
#include "kernels/cuda/common/shares.cuh"

static unsigned row_block(int64_t width) {
    return block_for(divide_up(width, PACK), MAX_BLOCK);
}

/* It works on a copy, since a kernel that changes its arguments may move them to local memory. */
static __device__ __forceinline__ uint64_t row_key(RowDropout dropout, const Variables *variables,
                                                   int64_t token) {
    restore_place(&dropout.place, variables);
    return row_dropout_key(&dropout, token);
}

/* The product is rounded by itself, as the dropout kernel's is. */
template <typename T>
static __device__ __forceinline__ Pack<T> dropped(Pack<T> x, float rate, uint64_t key,
                                                  int64_t column) {
    float out[PACK];
#pragma unroll
    for (int i = 0; i < PACK; i++)
        out[i] = __fmul_rn(x[i], mask_factor(mask_rate(rate), key, column + i));
    return rounded<T>(out);
}

/* Returns a pack of x, which it first stores if it is a sum. Adds its squares to `total` or, if
 * CENTRED, its values. */
template <typename T, bool CENTRED, bool DROPS>
static __device__ __forceinline__ Pack<T> read_input(const NormForward &op, int64_t row,
                                                     int64_t column, uint64_t key, float &total) {
    Pack<T> x = load((const T *)op.in + row, column, op.width);
    if (op.branch) {
        Pack<T> branch = load((const T *)op.branch + row, column, op.width);
        if constexpr (DROPS)
            branch = dropped(branch, op.dropout.rate, key, column);
        float sum[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sum[i] = x[i] + branch[i];
        x = rounded<T>(sum);
        store((T *)op.sum + row, column, op.width, x);
    }
#pragma unroll
    for (int i = 0; i < PACK; i++)
        total = CENTRED ? total + x[i] : fmaf(x[i], x[i], total);
    return x;
}

/* Of the first `present` elements. */
template <typename T>
static __device__ __forceinline__ float squared_deviations(Pack<T> x, int64_t present, float mean) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < PACK; i++)
        if (i < present)
            squares = fmaf(x[i] - mean, x[i] - mean, squares);
    return squares;
}

struct RowScale {
    float mean, inverse_rms;
};

template <bool CENTRED>
static __device__ __forceinline__ float deviation(float x, RowScale scale) {
    return CENTRED ? x - scale.mean : x;
}

template <typename T, bool CENTRED>
static __device__ __forceinline__ void write_output(const NormForward &op, int64_t row,
                                                    int64_t column, Pack<T> x, RowScale scale,
                                                    Largest &largest) {
    const Pack<T> weight = load((const T *)op.weight, column, op.width);
    float out[PACK];
#pragma unroll
    for (int i = 0; i < PACK; i++)
        out[i] = deviation<CENTRED>(x[i], scale) * scale.inverse_rms * (weight[i] + op.plus_one);
    if constexpr (CENTRED) {
        const Pack<T> bias = load((const T *)op.bias, column, op.width);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            out[i] += bias[i];
    }
    store((T *)op.out + row, column, op.width, out);
    largest.add(out, op.width - column);
}

template <typename T, bool CENTRED, bool DROPS>
static __global__ void __launch_bounds__(MAX_BLOCK)
    norm_forward(NormForward op, const Variables *variables) {
    const int first = threadIdx.x * PACK, step = blockDim.x * PACK;
    Largest largest;
    for (int64_t token = blockIdx.x; token < op.tokens; token += gridDim.x) {
        const int64_t row = token * op.width;
        const T *x = (const T *)(op.branch ? op.sum : op.in) + row;
        const uint64_t key = DROPS ? row_key(op.dropout, variables, token) : 0;
        float total = 0;
        const Pack<T> kept = read_input<T, CENTRED, DROPS>(op, row, first, key, total);
        for (int64_t column = first + step; column < op.width; column += step)
            read_input<T, CENTRED, DROPS>(op, row, column, key, total);

        RowScale scale = {};
        if constexpr (CENTRED) {
            scale.mean = block_sum(total) / (float)op.width;
            total = squared_deviations(kept, op.width - first, scale.mean);
            for (int64_t column = first + step; column < op.width; column += step)
                total +=
                    squared_deviations(load(x, column, op.width), op.width - column, scale.mean);
            if (threadIdx.x == 0)
                op.mean[token] = scale.mean;
        }
        scale.inverse_rms = 1 / sqrtf(block_sum(total) / (float)op.width + op.epsilon);
        if (threadIdx.x == 0)
            op.inverse_rms[token] = scale.inverse_rms;
        write_output<T, CENTRED>(op, row, first, kept, scale, largest);
        for (int64_t column = first + step; column < op.width; column += step)
            write_output<T, CENTRED>(op, row, column, load(x, column, op.width), scale, largest);
    }
    largest.raise<T>(op.amax);
}

#define DROPPING(kernel, op, CENTRED)                                                              \
    ((op)->dropout.rate > 0 ? FOR_DTYPE((op)->dtype, kernel, CENTRED, true)                        \
                            : FOR_DTYPE((op)->dtype, kernel, CENTRED, false))
#define VARIANT_FOR(kernel, op)                                                                    \
    ((op)->mean ? DROPPING(kernel, op, true) : DROPPING(kernel, op, false))

extern "C" void launch_norm_forward(cudaStream_t stream, const NormForward *op,
                                    const Variables *variables) {
    auto kernel = VARIANT_FOR(norm_forward, op);
    LAUNCH(kernel, grid_for(op->tokens), row_block(op->width), 0, stream, *op, variables);
}

template <typename T>
struct BackwardPacks {
    Pack<T> x, d_out, weight;
    float offset;

    __device__ __forceinline__ float weighted(int i) const {
        return d_out[i] * (weight[i] + offset);
    }
};

template <typename T>
static __device__ __forceinline__ BackwardPacks<T> read_packs(const NormBackward &op, int64_t row,
                                                              int64_t column) {
    return {load((const T *)op.x + row, column, op.width),
            load((const T *)op.d_out + row, column, op.width),
            load((const T *)op.weight, column, op.width), (float)op.plus_one};
}

/* With g = d_out · weight and x the deviations: the sums, and then the means, of g · x and of g. */
struct Moments {
    float projection, shift;
};

template <typename T, bool CENTRED>
static __device__ __forceinline__ void add_moments(const BackwardPacks<T> &packs, RowScale scale,
                                                   Moments &moments) {
    float projection = 0;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        projection += packs.weighted(i) * deviation<CENTRED>(packs.x[i], scale);
        moments.shift += packs.weighted(i);
    }
    moments.projection += projection;
}

/* With r = inverse_rms, the gradient is r · (g − x · r² · mean(g · x)), less r · mean(g) if
 * CENTRED. */
template <typename T, bool CENTRED, bool DROPS>
static __device__ __forceinline__ void
write_gradient(const NormBackward &op, int64_t row, int64_t column, const BackwardPacks<T> &packs,
               RowScale scale, Moments means, float (&d_weight)[PACK], Largest &largest) {
    Pack<T> residual = {};
    if (op.d_residual)
        residual = load((const T *)op.d_residual + row, column, op.width);
    const float r = scale.inverse_rms;
    float d_in[PACK];
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        const float normalised = deviation<CENTRED>(packs.x[i], scale) * r;
        const float g = packs.weighted(i);
        d_weight[i] += packs.d_out[i] * normalised;
        d_in[i] = residual[i] +
                  r * ((CENTRED ? g - means.shift : g) - normalised * (r * means.projection));
    }
    store((T *)op.d_in + row, column, op.width, d_in);
    if constexpr (!DROPS)
        largest.add(d_in, op.width - column);
}

/* A thread reads what it has just written again, from the cache, since it has no registers left. */
template <typename T>
static __device__ __forceinline__ void write_branch_gradient(const NormBackward &op, int64_t row,
                                                             uint64_t key, Largest &largest) {
    for (int64_t column = threadIdx.x * PACK; column < op.width; column += blockDim.x * PACK) {
        const Pack<T> d_in = load((const T *)op.d_in + row, column, op.width);
        const Pack<T> d_branch = dropped(d_in, op.dropout.rate, key, column);
        store((T *)op.d_branch + row, column, op.width, d_branch);
        largest.add(d_branch, op.width - column);
    }
}

/* A block takes every gridDim-th row, and leaves its share of d_weight in its row of `shares`. */
template <typename T, bool CENTRED, bool DROPS>
static __global__ void __launch_bounds__(MAX_BLOCK)
    norm_backward(NormBackward op, const Variables *variables, float *shares) {
    const int first = threadIdx.x * PACK, step = blockDim.x * PACK;
    float *share = shares + blockIdx.x * op.width;
    float kept_share[PACK] = {};
    Largest largest;
    for (int64_t token = blockIdx.x; token < op.tokens; token += gridDim.x) {
        const int64_t row = token * op.width;
        const RowScale scale = {CENTRED ? op.mean[token] : 0, op.inverse_rms[token]};
        Moments moments = {};
        for (int64_t column = first + step; column < op.width; column += step)
            add_moments<T, CENTRED>(read_packs<T>(op, row, column), scale, moments);
        const BackwardPacks<T> kept = read_packs<T>(op, row, first);
        add_moments<T, CENTRED>(kept, scale, moments);
        moments.projection = block_sum(moments.projection) / (float)op.width;
        if constexpr (CENTRED)
            moments.shift = block_sum(moments.shift) / (float)op.width;

        write_gradient<T, CENTRED, DROPS>(op, row, first, kept, scale, moments, kept_share,
                                          largest);
        for (int64_t column = first + step; column < op.width; column += step) {
            float sum[PACK] = {};
            write_gradient<T, CENTRED, DROPS>(op, row, column, read_packs<T>(op, row, column),
                                              scale, moments, sum, largest);
            const Pack<float> old = load(share, column, token == blockIdx.x ? 0 : op.width);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                sum[i] += old[i];
            store(share, column, op.width, sum);
        }
        if constexpr (DROPS && sizeof(T) < sizeof(float))
            write_branch_gradient<T>(op, row, row_key(op.dropout, variables, token), largest);
    }
    store(share, first, op.width, kept_share);
    /* In the loop above, fp32 would spill registers. */
    if constexpr (DROPS && sizeof(T) == sizeof(float))
        for (int64_t token = blockIdx.x; token < op.tokens; token += gridDim.x)
            write_branch_gradient<T>(op, token * op.width, row_key(op.dropout, variables, token),
                                     largest);
    largest.raise<T>(op.amax);
}

extern "C" void launch_norm_backward(cudaStream_t stream, const NormBackward *op,
                                     const Variables *variables, void *scratch) {
    const unsigned block = row_block(op->width);
    const int64_t count = min64(op->tokens, min64(SHARING_THREADS / block, MAX_SHARES));
    auto kernel = VARIANT_FOR(norm_backward, op);
    LAUNCH(kernel, grid_for(count), block, 0, stream, *op, variables, (float *)scratch);
    launch_sum_shares(stream, {(float *)scratch, count, op->width, op->gradient_dtype, op->d_weight,
                               op->accumulate});
}
