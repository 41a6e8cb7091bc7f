#include "kernels/cpu/vector/declarations.h"
#include "kernels/cpu/vector/noise.h"

/* The threads share out a long row in runs of this many elements. */
enum { MIX_RUN = 256 * LANES };

void VARIANT(muon_momentum)(const MuonMomentum *shared) {
    const MuonMomentum op = *shared;
    if (op.state->skip) {
        memset(op.direction, 0, (size_t)op.count * sizeof *op.direction);
        return;
    }
    const float scale = op.state->gradient_scale, rest = (float)(1 - op.beta);
#pragma omp parallel for firstprivate(op) if (op.count > PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < op.count; i += LANES) {
        int64_t left = op.count - i;
        Floats g = load_some(op.gradient_dtype, op.gradient, i, left) * scale;
        Floats momentum = load_some(op.state_dtype, op.momentum, i, left);
        momentum += (g - momentum) * rest;
        store_some(DTYPE_BF16, op.direction, i, left, momentum + (g - momentum) * rest);
        if (op.state_dtype == DTYPE_BF16)
            store_with_noise(&shared->rounding, i, left, 2, (void *[]){NULL, op.momentum},
                             (Floats[]){{0}, momentum});
        else
            store_some(DTYPE_F32, op.momentum, i, left, momentum);
    }
}

void VARIANT(muon_mix)(const MuonMix *shared) {
    const MuonMix op = *shared;
    const float divisor = muon_divisor(&op);
    const int64_t runs = divide_up(op.columns, MIX_RUN);
#pragma omp parallel for firstprivate(op) if (op.rows * op.columns > PARALLEL_ELEMENTS)
    for (int64_t run = 0; run < op.rows * runs; run++) {
        const int64_t row = run / runs, first = run % runs * MIX_RUN;
        for (int64_t i = first; i < min64(first + MIX_RUN, op.columns); i += LANES) {
            int64_t left = op.columns - i;
            Floats sum = load_some(DTYPE_BF16, op.x, row * op.x_stride + i, left) * op.x_factor;
            if (op.y)
                sum += load_some(DTYPE_F32, op.y, row * op.columns + i, left) * op.y_factor;
            store_some(DTYPE_BF16, op.out, row * op.out_stride + i, left,
                       op.norm ? sum / divisor : sum);
        }
    }
}

void VARIANT(muon_update)(const MuonUpdate *shared) {
    const MuonUpdate op = *shared;
    if (op.state->skip)
        return;
    const float kept = (float)(1 - op.lr * op.weight_decay), rate = (float)(op.lr * op.factor);
#pragma omp parallel for firstprivate(op) if (op.count > PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < op.count; i += LANES) {
        int64_t left = op.count - i;
        Floats master = load_some(op.state_dtype, op.master, i, left) * kept -
                        rate * load_some(DTYPE_BF16, op.direction, i, left);
        if (op.state_dtype == DTYPE_BF16)
            store_with_noise(&shared->rounding, i, left, 1, (void *[]){op.master},
                             (Floats[]){master});
        else
            store_some(DTYPE_F32, op.master, i, left, master);
        if (op.weight)
            store_some(op.weight_dtype, op.weight, i, left, master);
    }
}
