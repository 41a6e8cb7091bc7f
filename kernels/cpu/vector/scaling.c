#include "kernels/cpu/vector/declarations.h"

void VARIANT(scale)(const Scale *op) {
    const DType dtype = op->dtype;
    const int64_t width = op->width;
    const float cap = op->soft_cap, weight = op->weight ? load_one(dtype, op->weight, 0) : 1;
    const float factor = op->factor * weight / (cap > 0 ? cap : 1);
#pragma omp parallel for if (op->tokens * width > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++) {
        const void *in = dtype_at(dtype, op->in, t * op->in_stride);
        void *out = dtype_at(dtype, op->out, t * op->out_stride);
        const float of_row = op->row_factors ? factor * op->row_factors[t] : factor;
        for (int64_t i = 0; i < width; i += LANES) {
            Floats value = load_some(dtype, in, i, width - i) * of_row;
            if (cap > 0)
                value = cap * hyperbolic_tangent(value);
            if (op->accumulate)
                value += load_some(dtype, out, i, width - i);
            store_some(dtype, out, i, width - i, value);
        }
    }
}

void VARIANT(clip_forward)(const Clip *op) {
    const Clip own = *op;
#pragma omp parallel for firstprivate(own) if (own.count > PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < own.count; i += LANES) {
        Floats x = load_some(own.dtype, own.x, i, own.count - i), limit = splat(own.limit);
        store_some(own.dtype, own.saved, i, own.count - i, x);
        store_some(own.dtype, own.x, i, own.count - i, choose(x > limit, limit, larger(-limit, x)));
    }
}

void VARIANT(clip_backward)(const Clip *op) {
    const Clip own = *op;
#pragma omp parallel for firstprivate(own) if (own.count > PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < own.count; i += LANES) {
        Floats saved = load_some(own.dtype, own.saved, i, own.count - i);
        store_some(own.dtype, own.x, i, own.count - i,
                   choose(larger(saved, -saved) > own.limit, splat(0),
                          load_some(own.dtype, own.x, i, own.count - i)));
    }
}

void VARIANT(tanh_backward)(const TanhBackward *op) {
    const TanhBackward own = *op;
#pragma omp parallel for firstprivate(own) if (own.count > PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < own.count; i += LANES) {
        Floats out = load_some(own.dtype, own.out, i, own.count - i);
        store_some(own.dtype, own.gradient, i, own.count - i,
                   load_some(own.dtype, own.gradient, i, own.count - i) * (1 - out * out));
    }
}
