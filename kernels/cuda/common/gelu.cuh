/* The two forms of GELU's Φ. */
#pragma once

#include "kernels/cuda/common/threads.cuh"
#include "kernels/operations/gelu.h"

/* Φ(x) and its derivative. */
struct Gate {
    float value, slope;
};

static __device__ __forceinline__ Gate gate_of(float x, bool tanh_form) {
    if (!tanh_form)
        return {0.5f + 0.5f * erff(x * SQRT_HALF), NORMAL_PEAK * fast_exp(-0.5f * x * x)};
    const float value = sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x));
    return {value, value * (1 - value) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x)};
}
