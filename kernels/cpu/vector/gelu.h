/* The two forms of GELU's Φ. */
#pragma once

#include "kernels/cpu/vector/vector.h"
#include "kernels/operations/gelu.h"

/* Φ(x) and its derivative. */
typedef struct {
    Floats value, slope;
} Gate;

/* The tail is Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7 of erfc. */
INLINE Gate normal_gate(Floats x) {
    Floats bell = power_of_two(x * x * (-0.5f * LOG2_E));
    Floats t = 1.0f / (1.0f + larger(x, -x) * (0.3275911f * SQRT_HALF));
    Floats series = t * 1.061405429f - 1.453152027f;
    series = series * t + 1.421413741f;
    series = series * t - 0.284496736f;
    series = series * t + 0.254829592f;
    Floats tail = 0.5f * series * t * bell;
    return (Gate){choose(x < 0.0f, tail, 1.0f - tail), bell * NORMAL_PEAK};
}

INLINE Gate tanh_gate(Floats x) {
    Floats value = sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x));
    /* A value this small counts as 0, which keeps subnormal numbers out of what follows. */
    value = choose(value < 0x1p-100f, splat(0), value);
    return (Gate){value, value * (1.0f - value) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x)};
}
