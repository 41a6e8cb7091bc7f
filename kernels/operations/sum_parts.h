/* The local sum that ends an exchange among ranks. operations.h has the conventions. */
#pragma once

#include "kernels/operations/operations.h"

/* sum = or += the parts, which are added first, in order and in fp32. The result is rounded to
 * nearest, so with one part this converts between types. */
typedef struct {
    DType dtype, sum_dtype;
    int64_t parts, count;
    const void *x; /* [parts, count] */
    void *sum;     /* [count], apart from x */
    bool accumulate;
} SumParts;
