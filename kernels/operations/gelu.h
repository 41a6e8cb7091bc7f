/* The constants of GELU's two forms, for every back end. */
#pragma once

/* The tanh form of Φ(x) is the logistic function of x · (GELU_LINEAR + GELU_CUBIC · x²). */
#define GELU_LINEAR 1.5957691216057308f /* 2 · sqrt(2 / π) */
#define GELU_CUBIC (0.044715f * GELU_LINEAR)

#define SQRT_HALF 0.7071067811865476f
/* The normal density at 0. */
#define NORMAL_PEAK 0.3989422804014327f
