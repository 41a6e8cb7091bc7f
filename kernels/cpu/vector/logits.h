/* A row of logits, as the losses read it. */
#pragma once

#include "kernels/cpu/vector/declarations.h"

/* Lanes past the last class read as −∞. */
INLINE Floats load_logits(DType dtype, const void *row, int64_t i, int64_t classes) {
    Floats x = load_some(dtype, row, i, classes - i);
    if (classes - i < LANES)
        x = choose(lane_numbers() < (int32_t)(classes - i), x, splat(-INFINITY));
    return x;
}

/* −∞ for a row without classes. */
INLINE float largest_logit(DType dtype, const void *row, int64_t classes) {
    Floats top = splat(-INFINITY), other = top;
    for (int64_t i = 0; i < classes; i += LANES) {
        Floats next = larger(load_logits(dtype, row, i, classes), other); /* two chains in turn */
        other = top;
        top = next;
    }
    top = larger(top, other);
    float max = -INFINITY;
    for (int lane = 0; lane < LANES; lane++)
        max = top[lane] > max ? top[lane] : max;
    return max;
}

/* Summing in runs of this many keeps the error from growing with the vocabulary. */
enum { LOGIT_RUN = 64 * LANES };

INLINE Floats cap_slope(Floats logits, float cap) {
    Floats ratio = logits * (1 / cap);
    return larger(1.0f - ratio * ratio, splat(0));
}
