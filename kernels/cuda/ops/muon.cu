/* Muon's steps that work element by element. */
#include "kernels/cuda/common/noise.cuh"

template <typename S, typename G>
static __global__ void muon_momentum(MuonMomentum op, const Variables *variables, float rest) {
    restore_muon_momentum(&op, variables);
    const bool skip = op.state->skip;
    const float scale = op.state->gradient_scale;
    FOR_EACH_ITEM(item, divide_up(op.count, PACK)) {
        const int64_t at = item * PACK;
        float momentum[PACK], direction[PACK] = {};
        if (!skip) {
            const auto gradients = load((const G *)op.gradient, at, op.count);
            const auto old = load((const S *)op.momentum, at, op.count);
            uint64_t noise[PACK];
            draw_noise<S>(op.rounding, at, noise);
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                momentum[i] = fmaf(fmaf(gradients[i], scale, -old[i]), rest, old[i]);
                direction[i] = fmaf(fmaf(gradients[i], scale, -momentum[i]), rest, momentum[i]);
            }
            store((S *)op.momentum, at, op.count, with_noise<S>(momentum, noise, 16));
        }
        store(op.direction, at, op.count, direction);
    }
}

extern "C" void launch_muon_momentum(cudaStream_t stream, const MuonMomentum *op,
                                     const Variables *variables) {
    const bool f32_gradient = op->gradient_dtype == DTYPE_F32;
    auto kernel = op->state_dtype == DTYPE_F32
                      ? (f32_gradient ? muon_momentum<float, float> : muon_momentum<float, Bf16>)
                      : (f32_gradient ? muon_momentum<Bf16, float> : muon_momentum<Bf16, Bf16>);
    LAUNCH_FLAT(kernel, divide_up(op->count, PACK), stream, *op, variables, (float)(1 - op->beta));
}

static __global__ void muon_mix(MuonMix op) {
    const float divisor = muon_divisor(&op);
    const int64_t packs = divide_up(op.columns, PACK);
    FOR_EACH_ITEM(item, op.rows * packs) {
        const int64_t row = item / packs, at = item % packs * PACK;
        const auto x = load(op.x + row * op.x_stride, at, op.columns);
        const auto y = op.y ? load(op.y + row * op.columns, at, op.columns) : Pack<float>{};
        float out[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            const float sum = fmaf(op.y_factor, y[i], op.x_factor * x[i]);
            out[i] = op.norm ? sum / divisor : sum;
        }
        store(op.out + row * op.out_stride, at, op.columns, out);
    }
}

extern "C" void launch_muon_mix(cudaStream_t stream, const MuonMix *op) {
    LAUNCH_FLAT(muon_mix, op->rows * divide_up(op->columns, PACK), stream, *op);
}

template <typename S>
static __global__ void muon_update(MuonUpdate op, const Variables *variables) {
    if (op.state->skip)
        return;
    restore_muon_update(&op, variables);
    const float kept = (float)(1 - op.lr * op.weight_decay), rate = (float)(op.lr * op.factor);
    FOR_EACH_ITEM(item, divide_up(op.count, PACK)) {
        const int64_t at = item * PACK;
        const auto directions = load(op.direction, at, op.count);
        const auto masters = load((const S *)op.master, at, op.count);
        uint64_t noise[PACK];
        draw_noise<S>(op.rounding, at, noise);
        float master[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            master[i] = fmaf(-rate, directions[i], masters[i] * kept);
        store((S *)op.master, at, op.count, with_noise<S>(master, noise, 0));
        if (op.weight)
            store_as(op.weight_dtype, op.weight, at, op.count, master);
    }
}

extern "C" void launch_muon_update(cudaStream_t stream, const MuonUpdate *op,
                                   const Variables *variables) {
    auto kernel = op->state_dtype == DTYPE_F32 ? muon_update<float> : muon_update<Bf16>;
    LAUNCH_FLAT(kernel, divide_up(op->count, PACK), stream, *op, variables);
}
