#include "kernels/cpu/vector/declarations.h"

void VARIANT(dropout)(const Dropout *op) {
    const DType dtype = op->dtype;
    const int64_t width = op->width;
    const MaskRate rate = dropout_rate(op);
#pragma omp parallel for if (op->tokens * width > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++) {
        const uint64_t key = dropout_row_key(op, t);
        const Words low = (Words)lane_numbers() + (uint32_t)(key + (uint64_t)op->first_column);
        const Words high = (Words){0} + (uint32_t)(key >> 32);
        const void *in = dtype_at(dtype, op->in, t * op->stride);
        void *out = dtype_at(dtype, op->out, t * op->stride);
        for (int64_t i = 0; i < width; i += LANES) {
            Floats value =
                load_some(dtype, in, i, width - i) * mask_factors(rate, low + (uint32_t)i, high);
            if (op->accumulate)
                value += load_some(dtype, out, i, width - i);
            store_some(dtype, out, i, width - i, value);
        }
    }
}
