#include "kernels/cpu/vector/declarations.h"

void VARIANT(rope)(const Rope *op) {
    const DType dtype = op->dtype;
    const int64_t half = op->rotated / 2;
    const float sign = op->inverse ? -1.0f : 1.0f;
#pragma omp parallel for if (op->tokens * op->heads * half > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++) {
        const float *angles = rope_angles(op, t);
        for (int64_t head = 0; head < op->heads; head++) {
            void *x = dtype_at(dtype, op->x, t * op->stride + head * op->head_size);
            for (int64_t i = 0; i < half; i += LANES) {
                int64_t left = half - i;
                Floats cosine = load_some(DTYPE_F32, angles, i, left);
                Floats sine = load_some(DTYPE_F32, angles, half + i, left) * sign;
                Floats low = load_some(dtype, x, i, left),
                       high = load_some(dtype, x, half + i, left);
                store_some(dtype, x, i, left, low * cosine - high * sine);
                store_some(dtype, x, half + i, left, high * cosine + low * sine);
            }
        }
    }
}
