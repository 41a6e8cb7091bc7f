/* RMSNorm of rows whose columns are divided among ranks. operations.h has the conventions. */
#pragma once

#include "kernels/operations/operations.h"

/* Each pass is wide_norm_sums, which the caller adds up over the ranks, and then the pass itself.
 * With r = 1 / sqrt(squares / whole_width + epsilon):
 *
 * Forward, `dots` is NULL. The sums are squares = Σ x². The pass copies x to `saved`, and then
 * multiplies it by r · weight in place.
 *
 * Backward, x holds the output's gradient. The sums are dots = Σ x · weight · saved. The pass gives
 * d_weight = or += the sum over tokens of x · saved · r, and turns x into
 * r · (x · weight − saved · r² · dots / whole_width). */
typedef struct {
    DType dtype, gradient_dtype; /* gradient_dtype is dtype or F32 */
    int64_t tokens, width, stride, whole_width;
    float epsilon;
    void *x;               /* [tokens, width] */
    void *saved;           /* [tokens, width], dense */
    const void *weight;    /* [width] */
    float *squares, *dots; /* [tokens] */
    void *d_weight;        /* [width] of gradient_dtype */
    bool accumulate;
} WideNorm;

HOST_DEVICE float wide_norm_inverse_rms(const WideNorm *op, int64_t token) {
    return 1 / sqrtf(op->squares[token] / (float)op->whole_width + op->epsilon);
}
