/* The operations that make a matmul's FP8 operands, with current scaling: a tensor is scaled by its
 * own largest magnitude (amax), which stays on the device. operations.h has the conventions, and
 * says how an amax is raised. They take no F16. The matmuls need a Workload with `fp8`. */
#pragma once

#include "base/fp8.h"
#include "kernels/operations/operations.h"

/* The length of an operand's rows, which is a matmul's k, is padded with zeros to a multiple of
 * this. cuBLASLt wants as many bytes of alignment of every matrix, the result too. */
enum { FP8_ALIGNMENT = 16 };

HOST_DEVICE int64_t fp8_padded(int64_t length) {
    return round_up(length, FP8_ALIGNMENT);
}

/* What a tensor is multiplied by before it is rounded: the largest power of two that keeps its amax
 * in range. With a power of two the rounding of all but the smallest values does not depend on the
 * amax, and so not on how a layout cuts the tensor.
 *
 * Saturation would hide an infinity. So an amax that is not finite gives NaN, which every matmul of
 * the tensor passes on. */
HOST_DEVICE float fp8_scale(DType dtype, float amax) {
    const float least_amax = 1e-12f;
    if (!(amax < INFINITY))
        return NAN;
    const uint32_t bits = float_bits(fp8_max(dtype) / (amax > least_amax ? amax : least_amax));
    return float_from_bits(bits >> F32_MANTISSA_BITS << F32_MANTISSA_BITS);
}

/* Magnitudes are in the order of these, with NaN above infinity. */
HOST_DEVICE uint32_t magnitude_bits(float value) {
    return float_bits(value) & 0x7FFFFFFFu;
}

/* Raises *amax to that of x. */
typedef struct {
    DType dtype;
    int64_t rows, columns, stride;
    const void *x; /* [rows, columns] */
    float *amax;
} Amax;

/* In one pass, writes fp8_from_float(in · scale) as it lies, transposed or both, and 1 / scale,
 * which is the scale of a MatmulOperand. The scale is fp8_scale() of *amax; if that is NaN, so may
 * the padding be.
 *
 * Where `dtype` is `fp8_dtype`, `in` holds codes already, as a gathered weight does. They are only
 * padded and transposed, and `amax` and `inverse_scale` are unused. */
typedef struct {
    DType dtype, fp8_dtype;
    int64_t rows, columns, stride;
    const void *in; /* [rows, columns] */
    const float *amax;
    Fp8 *out;        /* [rows, fp8_padded(columns)], or NULL */
    Fp8 *transposed; /* [columns, fp8_padded(rows)], or NULL */
    float *inverse_scale;
} Fp8Cast;

enum { FP8_MAX_PIECES = 16 };

/* Flat pieces of several tensors, such as a rank's shards of a block's weights, in one launch.
 * Piece i belongs to the tensor that has slot slots[i]. Several may share a slot, and any may be
 * empty.
 *
 * pieces_amax raises amaxes[slot] to the amax of each piece, and uses nothing below `amaxes`.
 *
 * pieces_cast takes a tensor's amax as the largest in its column of `amaxes`, whose rows are what
 * an all-gather brings from the ranks. It writes each piece's codes, unpadded, and
 * inverse_scales[slot], for an empty piece too. */
typedef struct {
    DType dtype, fp8_dtype;
    int64_t piece_count; /* from 1 to FP8_MAX_PIECES */
    int64_t counts[FP8_MAX_PIECES], slots[FP8_MAX_PIECES];
    const void *in[FP8_MAX_PIECES]; /* each [count] */
    float *amaxes;                  /* [parts, part_stride] */
    int64_t parts, part_stride;
    Fp8 *out[FP8_MAX_PIECES]; /* each [count] */
    float *inverse_scales;
} Fp8Pieces;

/* It reads device memory. */
HOST_DEVICE float fp8_pieces_scale(const Fp8Pieces *op, int64_t slot) {
    uint32_t largest = 0;
    for (int64_t part = 0; part < op->parts; part++) {
        const uint32_t bits = magnitude_bits(op->amaxes[part * op->part_stride + slot]);
        largest = bits > largest ? bits : largest;
    }
    return fp8_scale(op->fp8_dtype, float_from_bits(largest));
}

/* Whether a matmul has the one form in which FP8 runs at speed, which is all that Ada and Hopper
 * have: the summed index contiguous in both operands and padded, and not E5M2 by E5M2. On a GPU,
 * n, the addresses and the bytes of c's stride must be multiples of FP8_ALIGNMENT too.
 * Any other takes the plain kernel. */
static inline bool matmul_is_fp8(const Matmul *op) {
    return dtype_is_fp8(op->a.dtype) && dtype_is_fp8(op->b.dtype) &&
           (op->a.dtype == DTYPE_E4M3 || op->b.dtype == DTYPE_E4M3) && !op->a.transposed &&
           op->b.transposed && op->k % FP8_ALIGNMENT == 0 && op->a.stride % FP8_ALIGNMENT == 0 &&
           op->b.stride % FP8_ALIGNMENT == 0;
}
