/* Loss scaling for fp16, as PyTorch's GradScaler does it.
 *
 * The backward pass is that of the loss times a scale, which lifts small gradients into fp16's
 * range. The scale lives on the device. An operation that starts a gradient from the loss takes its
 * address and multiplies by it in fp32, before anything is rounded; step_decide takes it out again,
 * and moves it.
 */
#pragma once

#include <float.h>
#include <stdbool.h>

#include "base/numbers.h"

#define FIRST_LOSS_SCALE 0x1p16f
/* Gradients that are not finite at this scale have another fault, so the search ends here. */
#define LEAST_SOUGHT_LOSS_SCALE 0x1p-16f
enum { LOSS_SCALE_GROWTH_STEPS = 2000 };

typedef struct {
    float value;        /* for the next backward pass; 0 in a run that does not scale */
    int32_t good_steps; /* since the last overflow or doubling */
    int32_t found;      /* 1 once a moving scale has given finite gradients */
} LossScale;

/* `scale` is NULL where there is none. */
HOST_DEVICE float loss_scale_of(const float *scale) {
    return scale ? *scale : 1;
}

/* It stays a normal number, so that it can always be divided by. */
HOST_DEVICE void loss_scale_move(LossScale *scale, bool overflowed) {
    scale->found |= !overflowed;
    scale->good_steps = overflowed ? 0 : (scale->good_steps + 1) % LOSS_SCALE_GROWTH_STEPS;
    if (overflowed && scale->value >= 2 * FLT_MIN)
        scale->value /= 2;
    else if (!overflowed && scale->good_steps == 0 && scale->value <= FLT_MAX / 2)
        scale->value *= 2;
}
