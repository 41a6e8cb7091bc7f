/* Matrices of small floats, where each block of rows and columns has a scale.
 *
 * MXFP4: `X_blocks` [..., rows, columns / 32, 16] has two codes a byte, the low one first, and
 * `X_scales` [..., rows, columns / 32] has powers of two.
 * FP8: `X` is in E4M3, and `X_scale_inv` has a float for each block. Blocks at the edges are cut.
 */
#pragma once

#include "checkpoint/safetensors/weight_files.h"

#define MXFP4_CODES "_blocks"
#define MXFP4_SCALES "_scales"
#define FP8_SCALES "_scale_inv"

typedef struct {
    int64_t rows, columns;
} BlockSize;

/* It owns nothing. */
typedef struct {
    bool is_mxfp4;
    int64_t rows, columns; /* of each of its matrices */
    BlockSize block;
    FilePlace codes, scales;
    DType scale_dtype; /* of FP8 */
} BlockScaled;

/* These check that the scales are there and fit the codes, and give the `shape` of the values. */
Status mxfp4_locate(const WeightFiles *files, const char *name, BlockScaled *tensor,
                    FileShape *shape);
Status fp8_locate(const WeightFiles *files, const char *name, BlockSize block, BlockScaled *tensor,
                  FileShape *shape);

/* Reads `count` elements of the flattened tensor, from any thread. */
Status block_scaled_read(const WeightFiles *files, const BlockScaled *tensor, int64_t first,
                         int64_t count, float *values);
