/* Ids as rows of a matrix. operations.h has the conventions. */
#pragma once

#include "kernels/operations/operations.h"

/* out[t][c] = 1 where ids[t] is c, and otherwise 0. Where a table has only a few rows, a matmul
 * with this gives its gradient, whose long sums embedding_backward would leave to a few threads. */
typedef struct {
    DType dtype;
    int64_t tokens, width;
    const int32_t *ids; /* [tokens] */
    void *out;          /* [tokens, width] */
} OneHot;
