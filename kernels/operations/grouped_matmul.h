/* Operations on rows that are sorted into groups, each of which has a matrix of its own, as the
 * tokens of a mixture's experts are. operations.h's rules hold, except that a group may be empty.
 */
#pragma once

#include "kernels/operations/operations.h"

/* Group g has the sizes[g] rows after those of the groups before it. */
typedef struct {
    int64_t count;
    const int32_t *sizes; /* [count] in ordinary host memory, read before the call returns */
} RowGroups;

static inline int64_t row_groups_total(RowGroups groups) {
    int64_t total = 0;
    for (int64_t group = 0; group < groups.count; group++)
        total += groups.sizes[group];
    return total;
}

/* A matmul for each group. `matmul` has the first group's addresses, and is matmul_is_tuned().
 *
 * - Where a is not transposed, a group takes its rows of a and c, and its own b; `m` is unused.
 *   This is the forward pass, and the input's gradient.
 * - Where a is transposed, and b is not, a group takes its rows of both, and its own c; `k` is
 *   unused. This is the weights' gradient. An empty group's c becomes zeros, unless it accumulates.
 */
typedef struct {
    Matmul matmul;
    RowGroups groups;
    int64_t matrix_stride; /* elements from one group's own matrix to the next's */
    const void *bias;      /* [groups, n], added to a group's rows as in BiasedMatmul; or NULL */
} GroupedMatmul;

/* The matmul of a group whose rows start at `first_row`. Its m or its k may be 0. */
static inline Matmul grouped_matmul_part(const GroupedMatmul *op, int64_t group,
                                         int64_t first_row) {
    Matmul part = op->matmul;
    const bool sums_rows = part.a.transposed;
    const int64_t own = group * op->matrix_stride;
    *(sums_rows ? &part.k : &part.m) = op->groups.sizes[group];
    part.a.data = dtype_at(part.a.dtype, part.a.data, first_row * part.a.stride);
    part.b.data = dtype_at(part.b.dtype, part.b.data, sums_rows ? first_row * part.b.stride : own);
    part.c = dtype_at(part.c_dtype, part.c, sums_rows ? own : first_row * part.c_stride);
    return part;
}

static inline bool grouped_matmul_writes(const GroupedMatmul *op, int64_t group) {
    return op->groups.sizes[group] > 0 || (op->matmul.a.transposed && !op->matmul.accumulate);
}

static inline const void *grouped_matmul_bias(const GroupedMatmul *op, int64_t group) {
    return op->bias ? dtype_at(op->matmul.c_dtype, op->bias, group * op->matmul.n) : NULL;
}

/* The gradient of that bias: sums[g] = or += Σ x[t] over the rows t of group g. */
typedef struct {
    DType dtype, gradient_dtype; /* gradient_dtype is dtype or F32 */
    RowGroups groups;
    int64_t width;
    const void *x; /* [rows, width] */
    void *sums;    /* [groups, width] of gradient_dtype */
    bool accumulate;
} GroupedSumRows;
