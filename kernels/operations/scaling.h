/* Operations that scale or bound each element by itself. operations.h has the conventions. */
#pragma once

#include "kernels/operations/operations.h"

/* With y = in · factor · weight, out = or += y or, with a soft cap c, c · tanh(y / c). With a
 * factor of 1 it copies or adds columns. What lies between the rows is left alone. */
typedef struct {
    DType dtype;
    int64_t tokens, width, in_stride, out_stride;
    float factor;
    float soft_cap;     /* 0 for none */
    const void *weight; /* [1], or NULL for 1 */
    const void *in;     /* [tokens, width] */
    void *out;          /* [tokens, width]; may be `in` */
    bool accumulate;
    const float *row_factors; /* [tokens], which multiply `factor`; or NULL for 1 */
} Scale;

/* The forward pass copies x to `saved`, and then clamps it to ±limit in place. The backward pass
 * takes a gradient in x, and zeroes it where `saved` is beyond that. */
typedef struct {
    DType dtype;
    int64_t count;
    float limit;
    void *x, *saved; /* [count] */
} Clip;

/* gradient ·= 1 − out², where `out` is a tanh, as a soft cap of 1 gives it. */
typedef struct {
    DType dtype;
    int64_t count;
    const void *out; /* [count] */
    void *gradient;  /* [count] */
} TanhBackward;
