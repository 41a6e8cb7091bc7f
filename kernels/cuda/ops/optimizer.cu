/* From gradients to new weights: accumulation, the norm, the step's scalars, AdamW and LAMB. */
#include "kernels/cuda/common/noise.cuh"
#include "kernels/operations/step_state.h"

/* Elements in 16 bytes. */
template <typename T>
constexpr int LANES = 16 / sizeof(T);

template <typename T>
static __global__ void accumulate(Accumulate op) {
    constexpr int N = LANES<T>;
    FOR_EACH_ITEM(item, divide_up(op.count, N)) {
        const int64_t at = item * N;
        const auto x = load<N>((const T *)op.x, at, op.count);
        const auto old = load<N>((const T *)op.sum, at, op.count);
        uint64_t noise[N];
        draw_noise<T>(op.rounding, at, noise);
        float sum[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            sum[i] = old[i] + x[i];
        store((T *)op.sum, at, op.count, with_noise<T>(sum, noise, 0));
    }
}

extern "C" void launch_accumulate(cudaStream_t stream, const Accumulate *op) {
    auto kernel = op->dtype == DTYPE_F32 ? accumulate<float> : accumulate<Bf16>;
    LAUNCH_FLAT(kernel, divide_up(op->count * dtype_size(op->dtype), 16), stream, *op);
}

template <typename T>
static __global__ void square_shares(SquareSum op, double *shares) {
    double sum = 0;
    FOR_EACH_ITEM(item, divide_up(op.count, PACK)) {
        const Pack<T> x = load((const T *)op.x, item * PACK, op.count);
        float squares = 0;
#pragma unroll
        for (int i = 0; i < PACK; i++)
            squares += x[i] * x[i];
        sum += squares;
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        shares[blockIdx.x] = sum;
}

static __global__ void add_shares(const double *shares, int64_t count, StepTotals *totals) {
    double sum = 0;
    FOR_EACH_ITEM(share, count) {
        sum += shares[share];
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        totals->gradient_squares += sum;
}

extern "C" void launch_square_sum(cudaStream_t stream, const SquareSum *op, void *scratch) {
    const int64_t items = divide_up(op->count, 4 * PACK); /* four packs pay for a reduction */
    const int64_t count = min64(divide_up(items, FLAT_BLOCK), SUMMING_BLOCKS);
    auto kernel = FOR_DTYPE(op->dtype, square_shares);
    LAUNCH(kernel, grid_for(count), block_for(items, FLAT_BLOCK), 0, stream, *op,
           (double *)scratch);
    LAUNCH(add_shares, 1, block_for(count, FLAT_BLOCK), 0, stream, (const double *)scratch, count,
           op->totals);
}

static __global__ void step_decide(StepDecide op, const Variables *variables) {
    restore_step_decide(&op, variables);
    step_state_advance(&op);
}

extern "C" void launch_step_decide(cudaStream_t stream, const StepDecide *op,
                                   const Variables *variables) {
    LAUNCH(step_decide, 1, 1, 0, stream, *op, variables);
}

/* Worked out in fp64 and then rounded: 1 − β2 in fp32 would lose half its digits. */
struct AdamFactors {
    float beta1, rest1, beta2, rest2, epsilon;
};

static AdamFactors adam_factors(const AdamW *op) {
    return {(float)op->beta1, (float)(1 - op->beta1), (float)op->beta2, (float)(1 - op->beta2),
            (float)op->epsilon};
}

struct AdamMoments {
    float first[PACK], second[PACK];
    float quotient[PACK]; /* first / (√(second, corrected) + ε) */
};

template <typename S, typename G>
static __device__ __forceinline__ AdamMoments next_moments(const AdamW &op, const StepState &state,
                                                           AdamFactors factors, int64_t at) {
    const auto gradients = load((const G *)op.gradient, at, op.count);
    const auto firsts = load((const S *)op.first, at, op.count);
    const auto seconds = load((const S *)op.second, at, op.count);
    const float inverse_correction2 = 1 / state.correction2;
    AdamMoments next;
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        /* Explicit fused operations: an element's bits must not depend on its place in a pack,
         * which the shard layout decides. */
        const float gradient = gradients[i] * state.gradient_scale;
        next.first[i] = fmaf(factors.beta1, firsts[i], factors.rest1 * gradient);
        next.second[i] = fmaf(factors.beta2, seconds[i], factors.rest2 * gradient * gradient);
        next.quotient[i] =
            next.first[i] / fmaf(sqrtf(next.second[i]), inverse_correction2, factors.epsilon);
    }
    return next;
}

/* A thread takes a whole pack whatever the state's type, so that the 16-bit weights and gradients
 * move 16 bytes at a time too. */
template <typename S, typename G>
static __global__ void adamw(AdamW op, const Variables *variables, AdamFactors factors) {
    constexpr int N = PACK;
    const StepState state = *op.state;
    if (state.skip)
        return;
    restore_adamw(&op, variables);
    const double lr = adamw_rate(&op);
    const float rate = (float)lr / state.correction1,
                kept_weight = (float)(1 - lr * op.weight_decay);
    FOR_EACH_ITEM(item, divide_up(op.count, N)) {
        const int64_t at = item * N;
        const auto masters = load<N>((const S *)op.master, at, op.count);
        const AdamMoments next = next_moments<S, G>(op, state, factors, at);
        uint64_t noise[N];
        draw_noise<S>(op.rounding, at, noise);
        float master[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            master[i] = fmaf(-rate, next.quotient[i], masters[i] * kept_weight);
        store((S *)op.master, at, op.count, with_noise<S>(master, noise, 0));
        store((S *)op.first, at, op.count, with_noise<S>(next.first, noise, 16));
        store((S *)op.second, at, op.count, with_noise<S>(next.second, noise, 32));
        if (op.weight)
            store_as(op.weight_dtype, op.weight, at, op.count, master);
    }
}

extern "C" void launch_adamw(cudaStream_t stream, const AdamW *op, const Variables *variables) {
    const bool f32_gradient = op->gradient_dtype == DTYPE_F32;
    auto kernel = op->state_dtype == DTYPE_F32
                      ? (f32_gradient ? adamw<float, float> : adamw<float, Bf16>)
                      : (f32_gradient ? adamw<Bf16, float> : adamw<Bf16, Bf16>);
    LAUNCH_FLAT(kernel, divide_up(op->count, PACK), stream, *op, variables, adam_factors(op));
}

template <typename S, typename G>
static __global__ void lamb_shares(AdamW op, AdamFactors factors, LambSquares *shares) {
    const StepState state = *op.state;
    const float decay = (float)op.weight_decay, inverse_correction1 = 1 / state.correction1;
    LambSquares own = {};
    FOR_EACH_ITEM(item, state.skip ? 0 : divide_up(op.count, PACK)) {
        const auto masters = load((const S *)op.master, item * PACK, op.count);
        const AdamMoments next = next_moments<S, G>(op, state, factors, item * PACK);
        float weights = 0, updates = 0;
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const float update = fmaf(next.quotient[i], inverse_correction1, decay * masters[i]);
            weights += masters[i] * masters[i];
            updates += update * update;
        }
        own.weights += weights;
        own.update += updates;
    }
    own = {block_sum(own.weights), block_sum(own.update)};
    if (threadIdx.x == 0)
        shares[blockIdx.x] = own;
}

static __global__ void add_lamb_shares(const LambSquares *shares, int64_t count,
                                       LambSquares *sums) {
    LambSquares own = {};
    FOR_EACH_ITEM(share, count) {
        own.weights += shares[share].weights;
        own.update += shares[share].update;
    }
    own = {block_sum(own.weights), block_sum(own.update)};
    if (threadIdx.x == 0)
        *sums = {sums->weights + own.weights, sums->update + own.update};
}

extern "C" void launch_lamb_squares(cudaStream_t stream, const AdamW *op, void *scratch) {
    const int64_t items = divide_up(op->count, 2 * PACK); /* two packs pay for a reduction */
    const int64_t count = min64(divide_up(items, FLAT_BLOCK), SUMMING_BLOCKS);
    const bool f32_gradient = op->gradient_dtype == DTYPE_F32;
    auto kernel = op->state_dtype == DTYPE_F32
                      ? (f32_gradient ? lamb_shares<float, float> : lamb_shares<float, Bf16>)
                      : (f32_gradient ? lamb_shares<Bf16, float> : lamb_shares<Bf16, Bf16>);
    LAUNCH(kernel, grid_for(count), block_for(items, FLAT_BLOCK), 0, stream, *op, adam_factors(op),
           (LambSquares *)scratch);
    LAUNCH(add_lamb_shares, 1, block_for(count, FLAT_BLOCK), 0, stream,
           (const LambSquares *)scratch, count, op->lamb);
}
