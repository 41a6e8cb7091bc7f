/* Vectors of LANES floats in the compiler's portable notation, so that one source serves every
 * instruction set. The build defines LANES, INSTRUCTION_SET and WITH_F16. */
#pragma once

#include <math.h>

#include "kernels/operations/operations.h"

#if defined(__AVX512BW__) && LANES == 16
#define AVX512 1
#include <immintrin.h>
#elif defined(__AVX2__) && LANES == 8
#define AVX2 1
#include <immintrin.h>
#endif

/* A function's name in this instruction set's build. */
#define JOIN_NAME(name, set) name##_##set
#define EXPAND_NAME(name, set) JOIN_NAME(name, set)
#define VARIANT(name) EXPAND_NAME(cpu_##name, INSTRUCTION_SET)

#ifdef __clang__
#define SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, (Indices){__VA_ARGS__})
#endif

/* With the sanitizers' checks in every copy, unrolled code takes minutes to compile. */
#ifdef __SANITIZE_ADDRESS__
#define INLINE static inline
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define LOG2_E 1.4426950408889634f
#define LN_2 0.6931471805599453f

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint16_t DoubleHalves __attribute__((vector_size(4 * LANES)));

/* Below this many elements a parallel region costs more than it saves. */
enum { PARALLEL_ELEMENTS = 1 << 14 };

INLINE Floats splat(float value) {
    return value - (Floats){0};
}

/* With no arithmetic, so that the word need not be a number. */
INLINE Floats splat_word(const float *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (Floats)(word | (Words){0});
}

/* `mask` is the result of a comparison. */
INLINE Floats choose(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

/* b if either is NaN. */
INLINE Floats larger(Floats a, Floats b) {
#if defined(AVX512)
    return _mm512_max_ps(a, b);
#elif defined(AVX2)
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

/* a[0], b[0], a[1], b[1] and so on, through the first half of each or the second. */
#define IN_TURN_2(i) (i), (i) + LANES, (i) + 1, (i) + 1 + LANES
#define IN_TURN_4(i) IN_TURN_2(i), IN_TURN_2((i) + 2)
#if LANES == 4
#define IN_TURN IN_TURN_2
#elif LANES == 8
#define IN_TURN IN_TURN_4
#else
#define IN_TURN(i) IN_TURN_4(i), IN_TURN_4((i) + 4)
#endif

INLINE Floats interleave_low(Floats a, Floats b) {
    return SHUFFLE(Ints, a, b, IN_TURN(0));
}

INLINE Floats interleave_high(Floats a, Floats b) {
    return SHUFFLE(Ints, a, b, IN_TURN(LANES / 2));
}

INLINE Ints lane_numbers(void) {
    Ints numbers = {0};
    UNROLL
    for (int lane = 0; lane < LANES; lane++)
        numbers[lane] = lane;
    return numbers;
}

INLINE float lane_sum(Floats x) {
    UNROLL
    for (int round = 1; round < LANES; round *= 2)
        x = interleave_low(x, x) + interleave_high(x, x);
    return x[0];
}

INLINE Floats square_root(Floats x) {
#if defined(AVX512)
    return _mm512_sqrt_ps(x);
#elif defined(AVX2)
    return _mm256_sqrt_ps(x);
#else
    UNROLL
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = sqrtf(x[lane]);
    return x;
#endif
}

INLINE Floats load(const float *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(float *to, Floats x) {
    memcpy(to, &x, sizeof x);
}

INLINE Floats widen_bf16(Halves x) {
#if defined(AVX512)
    return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)x) << 16);
#elif defined(AVX2)
    return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)x) << 16);
#else
    return (Floats)(__builtin_convertvector(x, Words) << 16);
#endif
}

/* bf16_from_float() on every lane, in its low half. */
INLINE Words round_to_halves(Floats x) {
    Words bits = (Words)x;
    Words rounded = bits + 0x7FFFu + ((bits >> 16) & 1u);
#if defined(AVX512)
    return (Words)_mm512_mask_or_epi32((__m512i)rounded, _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q),
                                       (__m512i)bits, _mm512_set1_epi32(0x400000)) >>
           16;
#elif defined(AVX2)
    return (Words)_mm256_blendv_ps((Floats)rounded, (Floats)(bits | 0x400000u),
                                   _mm256_cmp_ps(x, x, _CMP_UNORD_Q)) >>
           16;
#else
    Ints is_nan = (Ints)(bits & 0x7FFFFFFFu) > 0x7F800000;
    return (Words)choose(is_nan, (Floats)(bits | 0x400000u), (Floats)rounded) >> 16;
#endif
}

INLINE Halves narrow_bf16(Floats x) {
    const Words halves = round_to_halves(x);
#if defined(AVX512)
    return (Halves)_mm512_cvtepi32_epi16((__m512i)halves);
#elif defined(AVX2)
    return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)halves),
                                    _mm256_extracti128_si256((__m256i)halves, 1));
#else
    return __builtin_convertvector(halves, Halves);
#endif
}

/* All of `low` and then all of `high`, in bf16. */
INLINE DoubleHalves narrow_two(Floats low, Floats high) {
#if defined(AVX2)
    return (DoubleHalves)_mm256_permute4x64_epi64(
        _mm256_packus_epi32((__m256i)round_to_halves(low), (__m256i)round_to_halves(high)), 0xD8);
#else
    const Halves parts[2] = {narrow_bf16(low), narrow_bf16(high)};
    DoubleHalves both;
    memcpy(&both, parts, sizeof both);
    return both;
#endif
}

#if WITH_F16 && defined(AVX2)
INLINE Floats widen_f16(Halves x) {
    return _mm256_cvtph_ps((__m128i)x);
}

INLINE Halves narrow_f16(Floats x) {
    return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}
#else
/* With no instruction for them, these are too long to copy into every loop. */
static __attribute__((noinline, unused)) Floats widen_f16(Halves x) {
    Floats wide = {0};
    for (int lane = 0; lane < LANES; lane++)
        wide[lane] = f16_to_float(x[lane]);
    return wide;
}

static __attribute__((noinline, unused)) Halves narrow_f16(Floats x) {
    Halves halves = {0};
    for (int lane = 0; lane < LANES; lane++)
        halves[lane] = f16_from_float(x[lane]);
    return halves;
}
#endif

/* From and to either 16-bit type. */
INLINE Floats widen(DType dtype, Halves x) {
    return WITH_F16 && dtype == DTYPE_F16 ? widen_f16(x) : widen_bf16(x);
}

INLINE Halves narrow(DType dtype, Floats x) {
    return WITH_F16 && dtype == DTYPE_F16 ? narrow_f16(x) : narrow_bf16(x);
}

/* `count` 16-bit values, less than a vector's worth, and then zeros. */
INLINE Floats load_few_halves(const void *from, int64_t count) {
#if defined(AVX512)
    return (Floats)_mm512_maskz_loadu_epi16((1u << count) - 1, from);
#else
    float bytes[LANES] = {0};
    memcpy(bytes, from, (size_t)count * 2);
    return load(bytes);
#endif
}

INLINE void store_few_halves(void *to, int64_t count, Floats x) {
#if defined(AVX512)
    _mm512_mask_storeu_epi16(to, (1u << count) - 1, (__m512i)x);
#else
    float bytes[LANES];
    store(bytes, x);
    memcpy(to, bytes, (size_t)count * 2);
#endif
}

/* Reads the elements from `index`. `left` is how many the array still has; lanes past them are 0.
 */
INLINE Floats load_some(DType dtype, const void *array, int64_t index, int64_t left) {
    const bool whole = __builtin_expect(left >= LANES, 1);
    if (dtype == DTYPE_F32) {
        const float *from = (const float *)array + index;
        return whole ? load(from) : load_few_halves(from, 2 * left);
    }
    Halves halves;
    if (whole) {
        memcpy(&halves, (const uint16_t *)array + index, sizeof halves);
    } else {
        Floats few = load_few_halves((const uint16_t *)array + index, left);
        memcpy(&halves, &few, sizeof halves);
    }
    return widen(dtype, halves);
}

INLINE void store_some(DType dtype, void *array, int64_t index, int64_t left, Floats x) {
    const bool whole = __builtin_expect(left >= LANES, 1);
    if (dtype == DTYPE_F32) {
        if (whole)
            store((float *)array + index, x);
        else
            store_few_halves((float *)array + index, 2 * left, x);
        return;
    }
    Halves halves = narrow(dtype, x);
    if (whole) {
        memcpy((uint16_t *)array + index, &halves, sizeof halves);
    } else {
        Floats few = {0};
        memcpy(&few, &halves, sizeof halves);
        store_few_halves((uint16_t *)array + index, left, few);
    }
}

INLINE float load_one(DType dtype, const void *array, int64_t index) {
    if (WITH_F16)
        return dtype_get(dtype, array, index);
    return dtype == DTYPE_F32 ? ((const float *)array)[index]
                              : bf16_to_float(((const Bf16 *)array)[index]);
}

INLINE void store_one(DType dtype, void *array, int64_t index, float value) {
    if (WITH_F16)
        dtype_set(dtype, array, index, value);
    else if (dtype == DTYPE_F32)
        ((float *)array)[index] = value;
    else
        ((Bf16 *)array)[index] = bf16_from_float(value);
}

/* Writes, or adds to, one element of a gradient that is wanted. */
INLINE void gradient_set(Gradient to, int64_t index, float value) {
    if (to.data)
        store_one(to.dtype, to.data, index,
                  to.accumulate ? value + load_one(to.dtype, to.data, index) : value);
}

/* 2^x for x up to 127, within two units in the last place; NaN stays NaN. Below 2^−100 it gives 0,
 * which keeps slow subnormal numbers out of the products that follow. */
INLINE Floats power_of_two(Floats x) {
#if defined(AVX512)
    Floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
    const float shifter = 12582912.0f + 127.0f; /* leaves round(x) + 127 in the low bits */
    Floats shifted = x + shifter;
    Floats f = x - (shifted - shifter);
#endif
    /* The series is a minimax fit where f lies, in [−½, ½]. */
    Floats series = f * 1.53533618e-4f + 1.33988744e-3f;
    series = series * f + 9.61843736e-3f;
    series = series * f + 5.55033247e-2f;
    series = series * f + 2.40226479e-1f;
    series = series * f + 6.93147203e-1f;
    series = series * f + 1.0f;
#if defined(AVX512)
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-100.0f), _CMP_NLT_UQ), series,
                                  x - f);
#else
    Floats result = series * (Floats)((Words)shifted << 23);
    return (Floats)((Ints)result & ~(x < -100.0f));
#endif
}

INLINE Floats sigmoid(Floats x) {
    return 1.0f / (1.0f + power_of_two(larger(splat(-126 * LN_2), x) * -LOG2_E));
}

/* Near 0, where the exponential's form would cancel, it is a minimax fit. */
INLINE Floats hyperbolic_tangent(Floats x) {
    const Floats square = x * x;
    Floats series = square * -5.70498873e-3f + 2.06390888e-2f;
    series = series * square - 5.37397156e-2f;
    series = series * square + 1.33314422e-1f;
    series = series * square - 3.33332819e-1f;
    return choose(square < 0.625f * 0.625f, x + x * square * series, 2 * sigmoid(2 * x) - 1);
}

/* mask_factor() on every lane, from its column plus its row key's low half, and the high half. */
INLINE Floats mask_factors(MaskRate rate, Words bits, Words high_half) {
    MASK_MIX(bits, high_half);
    return choose(bits >= rate.threshold, splat(rate.scale), splat(0));
}
