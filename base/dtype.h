/* Floating-point storage types and the conversions between them. */
#pragma once

#include <float.h>
#include <stdbool.h>
#include <string.h>

#include "base/numbers.h"

/* Devices compute on F32, BF16 and F16. F64 occurs only in a step's totals. The 8-bit types of
 * fp8.h are for the operands of matmuls. */
typedef enum { DTYPE_F32, DTYPE_BF16, DTYPE_F16, DTYPE_F64, DTYPE_E4M3, DTYPE_E5M2 } DType;

typedef uint16_t Bf16;

HOST_DEVICE bool dtype_is_fp8(DType dtype) {
    return dtype == DTYPE_E4M3 || dtype == DTYPE_E5M2;
}

HOST_DEVICE bool dtype_is_16_bit(DType dtype) {
    return dtype == DTYPE_BF16 || dtype == DTYPE_F16;
}

HOST_DEVICE int64_t dtype_size(DType dtype) {
    return dtype == DTYPE_F64 ? 8 : dtype == DTYPE_F32 ? 4 : dtype_is_fp8(dtype) ? 1 : 2;
}

/* The address of element `index` of an array of `dtype`. */
HOST_DEVICE void *dtype_at(DType dtype, const void *array, int64_t index) {
    return (char *)array + index * dtype_size(dtype);
}

HOST_DEVICE float bf16_to_float(Bf16 value) {
    uint32_t bits = (uint32_t)value << 16;
    float result;
    memcpy(&result, &bits, sizeof result);
    return result;
}

/* Adds `noise`, 16 bits, below the last kept place and truncates. With uniform noise the expected
 * result is `value`. NaN stays NaN. */
HOST_DEVICE Bf16 bf16_from_float_with_noise(float value, uint32_t noise) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if ((bits & 0x7FFFFFFFu) > 0x7F800000u)
        return (Bf16)((bits >> 16) | 0x40u);
    return (Bf16)((bits + (noise & 0xFFFFu)) >> 16);
}

/* Rounds to nearest, ties to even. */
HOST_DEVICE Bf16 bf16_from_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bf16_from_float_with_noise(value, 0x7FFFu + ((bits >> 16) & 1u));
}

/* Whether a finite value rounds to infinity in fp16, whose largest number is 65504. */
HOST_DEVICE bool f16_overflows(float value) {
    const float magnitude = value < 0 ? -value : value;
    return magnitude >= 65520.0f && magnitude <= FLT_MAX;
}

/* The bits of fp32's numbers that fp16's conversions turn on. */
enum {
    F16_BIAS_GAP_BITS = (127 - 15) << 23, /* between the two exponents' biases */
    F16_LEAST_NORMAL_BITS = (127 - 14) << 23,
    F16_OVERFLOW_BITS = 0x477FF000,
    F16_SHIFTER_BITS = (127 - 1) << 23, /* ½, whose last place is fp16's least subnormal */
    F32_INFINITY_BITS = 0x7F800000,
};

HOST_DEVICE float f16_to_float(uint16_t value) {
    const uint32_t magnitude = value & 0x7FFFu;
    uint32_t bits = (magnitude << 13) + (magnitude >= 0x7C00u ? 2u : 1u) * F16_BIAS_GAP_BITS;
    float result;
    memcpy(&result, &bits, sizeof result);
    if (magnitude < 0x400u)
        result = (float)magnitude * 0x1p-24f;
    return value & 0x8000u ? -result : result;
}

/* Rounds to nearest, ties to even. */
HOST_DEVICE uint16_t f16_from_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    const uint32_t sign = (bits >> 16) & 0x8000u, magnitude = bits & 0x7FFFFFFFu;
    if (magnitude >= F16_OVERFLOW_BITS)
        return (uint16_t)(sign | (magnitude > F32_INFINITY_BITS ? 0x7E00u : 0x7C00u));
    if (magnitude >= F16_LEAST_NORMAL_BITS)
        return (uint16_t)(sign |
                          (magnitude - F16_BIAS_GAP_BITS + 0xFFFu + ((bits >> 13) & 1u)) >> 13);
    const float shifted = (sign ? -value : value) + 0.5f;
    memcpy(&bits, &shifted, sizeof bits);
    return (uint16_t)(sign | (bits - F16_SHIFTER_BITS));
}

/* These take an element of an array of F32, BF16 or F16. */
HOST_DEVICE float dtype_get(DType dtype, const void *array, int64_t index) {
    if (dtype == DTYPE_F32)
        return ((const float *)array)[index];
    const uint16_t bits = ((const uint16_t *)array)[index];
    return dtype == DTYPE_F16 ? f16_to_float(bits) : bf16_to_float(bits);
}

HOST_DEVICE void dtype_set(DType dtype, void *array, int64_t index, float value) {
    if (dtype == DTYPE_F32)
        ((float *)array)[index] = value;
    else
        ((uint16_t *)array)[index] =
            dtype == DTYPE_F16 ? f16_from_float(value) : bf16_from_float(value);
}

/* The value as such an array would hold it. */
HOST_DEVICE float dtype_round(DType dtype, float value) {
    return dtype == DTYPE_F32   ? value
           : dtype == DTYPE_F16 ? f16_to_float(f16_from_float(value))
                                : bf16_to_float(bf16_from_float(value));
}

/* "fp32", "bf16", "fp16", "fp64", "e4m3" or "e5m2". */
const char *dtype_name(DType dtype);

/* Convert host arrays, which may be unaligned, from and to F32, BF16 or F16. */
void dtype_to_floats(float *out, DType dtype, const void *in, int64_t count);
void dtype_from_floats(DType dtype, void *out, const float *in, int64_t count);
