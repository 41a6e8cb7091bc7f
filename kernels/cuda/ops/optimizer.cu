/* From gradients to new weights: accumulation, the norm, the step's scalars and AdamW. */
#include "kernels/cuda/common/threads.cuh"
#include "kernels/operations/step_state.h"

/* Elements in 16 bytes. */
template <typename T>
constexpr int LANES = 16 / sizeof(T);

/* Rounds to bf16 with 16 bits of each noise, from bit `shift` up. fp32 needs no rounding. */
template <typename T, int N>
static __device__ __forceinline__ Pack<T, N> with_noise(const float (&values)[N],
                                                        const uint64_t (&noise)[N], int shift) {
    Pack<T, N> pack = {};
#pragma unroll
    for (int i = 0; i < N; i++)
        if constexpr (Pack<T, N>::IS_BF16)
            pack.set_raw(i, bf16_from_float_with_noise(values[i], (uint32_t)(noise[i] >> shift)));
        else
            pack.set_raw(i, values[i]);
    return pack;
}

template <typename T, int N>
static __device__ __forceinline__ void draw_noise(const Rounding &rounding, int64_t first,
                                                  uint64_t (&noise)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++)
        noise[i] = Pack<T, N>::IS_BF16 ? rounding_bits(&rounding, first + i) : 0;
}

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

/* A thread takes a whole pack whatever the state's type, so that the 16-bit weights and gradients
 * move 16 bytes at a time too. */
template <typename S, typename G>
static __global__ void adamw(AdamW op, const Variables *variables, AdamFactors factors) {
    constexpr int N = PACK;
    if (op.state->skip)
        return;
    restore_adamw(&op, variables);
    const float scale = op.state->gradient_scale, rate = (float)op.lr / op.state->correction1;
    const float kept_weight = (float)(1 - op.lr * op.weight_decay);
    const float inverse_correction2 = 1 / op.state->correction2;
    FOR_EACH_ITEM(item, divide_up(op.count, N)) {
        const int64_t at = item * N;
        const auto gradients = load<N>((const G *)op.gradient, at, op.count);
        const auto masters = load<N>((const S *)op.master, at, op.count);
        const auto firsts = load<N>((const S *)op.first, at, op.count);
        const auto seconds = load<N>((const S *)op.second, at, op.count);
        uint64_t noise[N];
        draw_noise<S>(op.rounding, at, noise);
        float master[N], first[N], second[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            /* Explicit fused operations: an element's bits must not depend on its place in a pack,
             * which the shard layout decides. */
            const float gradient = gradients[i] * scale;
            first[i] = fmaf(factors.beta1, firsts[i], factors.rest1 * gradient);
            second[i] = fmaf(factors.beta2, seconds[i], factors.rest2 * gradient * gradient);
            const float root = fmaf(sqrtf(second[i]), inverse_correction2, factors.epsilon);
            master[i] = fmaf(-rate, first[i] / root, masters[i] * kept_weight);
        }
        store((S *)op.master, at, op.count, with_noise<S>(master, noise, 0));
        store((S *)op.first, at, op.count, with_noise<S>(first, noise, 16));
        store((S *)op.second, at, op.count, with_noise<S>(second, noise, 32));
        if (op.weight)
            store_as(op.weight_dtype, op.weight, at, op.count, master);
    }
}

extern "C" void launch_adamw(cudaStream_t stream, const AdamW *op, const Variables *variables) {
    const AdamFactors factors = {(float)op->beta1, (float)(1 - op->beta1), (float)op->beta2,
                                 (float)(1 - op->beta2), (float)op->epsilon};
    const bool f32_gradient = op->gradient_dtype == DTYPE_F32;
    auto kernel = op->state_dtype == DTYPE_F32
                      ? (f32_gradient ? adamw<float, float> : adamw<float, Bf16>)
                      : (f32_gradient ? adamw<Bf16, float> : adamw<Bf16, Bf16>);
    LAUNCH_FLAT(kernel, divide_up(op->count, PACK), stream, *op, variables, factors);
}
