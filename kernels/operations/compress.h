/* Rounding to a few evenly spaced levels, and pruning, for models that train as they will be run.
 *
 * The values of a group share a scale, which is their amax over 2^(bits − 1). A value becomes a
 * whole number of scales, its code. The codes run from −2^(bits − 1) to one below the opposite, so
 * a positive amax loses one step. This is DeepSpeed's symmetric rule.
 */
#pragma once

#include "kernels/operations/operations.h"

enum { QUANTIZE_MIN_BITS = 2, QUANTIZE_MAX_BITS = 8 };

HOST_DEVICE float quantize_half_range(int bits) {
    return (float)(1 << (bits - 1));
}

/* As `dtype` holds it, which changes only one of fp16's subnormals. */
HOST_DEVICE float quantize_scale(DType dtype, int bits, float amax) {
    return dtype_round(dtype, amax / quantize_half_range(bits));
}

/* Ties go to even. A group of zeros stays zeros, NaN stays NaN, and no code is −0. */
HOST_DEVICE float quantize_code(int bits, float scale, float value) {
    const float limit = quantize_half_range(bits);
    const float code = rintf(value / (scale == 0 ? 1 : scale));
    return code < -limit ? -limit : code > limit - 1 ? limit - 1 : code + 0.0f;
}

/* out = in, rounded to its group's levels unless `bits` is 0, and then 0 wherever the mask is.
 *
 * The arrays are `count` elements of a dense part of a matrix, from its element `first` on. The
 * part is `columns` wide and begins at the matrix's `first_column`. A group is `group` neighbours
 * in a row of the matrix, so the arrays may have only some of it. Its amax leaves NaN out.
 *
 * Where groups are shared, group_amax() first writes the amax of what the arrays have of each, and
 * leaves the other entries alone. The caller then makes each the largest that any holder found. */
typedef struct {
    DType dtype;
    int bits;
    int64_t first, count, columns, first_column, group;
    const void *in;
    const Bf16 *mask; /* of 0 and 1, or NULL */
    void *out;        /* may be `in` */
    /* [the part's rows, row_groups], where a row of the matrix has that many groups. With NULL each
     * group's amax is that of the arrays' own elements. */
    float *amaxes;
    int64_t row_groups;
} Compress;

/* What the arrays have of one group, which may be nothing. */
typedef struct {
    int64_t offset, count;
    int64_t entry; /* of `amaxes` */
} GroupRun;

/* That touch one row of the part. */
HOST_DEVICE int64_t compress_row_runs(const Compress *op) {
    return divide_up(op->first_column + op->columns, op->group) - op->first_column / op->group;
}

HOST_DEVICE int64_t compress_runs(const Compress *op) {
    return (divide_up(op->first + op->count, op->columns) - op->first / op->columns) *
           compress_row_runs(op);
}

HOST_DEVICE GroupRun compress_run(const Compress *op, int64_t index) {
    const int64_t in_row = compress_row_runs(op), row = op->first / op->columns + index / in_row;
    const int64_t group = op->first_column / op->group + index % in_row;
    const int64_t column = group * op->group - op->first_column;
    const int64_t row_offset = row * op->columns - op->first;
    const int64_t start = max64(row_offset + max64(column, 0), 0);
    const int64_t end = min64(row_offset + min64(column + op->group, op->columns), op->count);
    GroupRun run = {start, max64(end - start, 0), row * op->row_groups + group};
    return run;
}
