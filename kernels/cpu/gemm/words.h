/* Operands as the matmuls take them: in 32-bit words, each with WORD neighbours along the depth.
 *
 * A word is one float or, where the build sets PAIRED, two bf16 values; such a build takes bf16
 * operands only. Words are typed as floats either way. "Along" a matrix the depth runs through a
 * row, and "across" it through a column.
 */
#pragma once

#include "kernels/cpu/vector/vector.h"

#if PAIRED
#include "kernels/cpu/gemm/bf16_instructions.h"
#endif

enum { WORD = PAIRED ? 2 : 1 };

INLINE int64_t words_for(int64_t elements) {
    return (elements + WORD - 1) / WORD;
}

/* A matrix from some element to its far corner. Beyond that it reads as zeros. */
typedef struct {
    DType dtype;
    void *data;
    int64_t stride, rows, columns;
    bool inside; /* see view_inside() */
} View;

INLINE View view_from(View view, int64_t row, int64_t column) {
    return (View){view.dtype,
                  dtype_at(view.dtype, view.data, row * view.stride + column),
                  view.stride,
                  view.rows - row,
                  view.columns - column,
                  view.inside};
}

/* Whether a corner is in the matrix, and of this type. Its loads, through view_inside(), test
 * nothing. */
INLINE bool view_covers(View view, const DType dtype, int64_t rows, int64_t columns) {
    const bool is_built = dtype == DTYPE_F32 ? !PAIRED : (dtype == DTYPE_F16) == WITH_F16;
    return is_built && view.dtype == dtype && rows <= view.rows && columns <= view.columns;
}

INLINE View view_inside(View view, const DType dtype) {
    return (View){dtype, view.data, view.stride, view.rows, view.columns, true};
}

INLINE int64_t view_left(View view, int64_t row, int64_t column) {
    if (view.inside)
        return 2 * LANES;
    return row < view.rows && column < view.columns ? view.columns - column : 0;
}

INLINE Floats view_load(View view, int64_t row, int64_t column) {
    return load_some(PAIRED ? DTYPE_BF16 : view.dtype, view.data, row * view.stride + column,
                     view_left(view, row, column));
}

#if PAIRED

INLINE Floats add_products(Floats sum, Floats a, Floats b) {
    return add_pair_products(sum, a, b);
}

/* Words `word` onwards of a row. */
INLINE Floats load_along(View view, int64_t row, int64_t word) {
    const Bf16 *from = (const Bf16 *)view.data + row * view.stride + 2 * word;
    int64_t left = view_left(view, row, 2 * word);
    Floats words = {0};
    if (__builtin_expect(left >= 2 * LANES, 1))
        memcpy(&words, from, sizeof words);
    else
        words = load_few_halves(from, left);
    return words;
}

/* Word `word` of columns `column` onwards. */
INLINE Floats load_across(View view, int64_t word, int64_t column) {
    return (Floats)((Words)view_load(view, 2 * word, column) >> 16 |
                    (Words)view_load(view, 2 * word + 1, column));
}

/* Two vectors of neighbours, as words. */
INLINE void store_along(float *to, Floats low, Floats high) {
    store(to, round_to_pairs(low, high));
}

/* Two neighbouring rows, as words in rows of `pitch`. */
INLINE void store_across(float *to, int64_t pitch, Floats even, Floats odd) {
    (void)pitch;
    DoubleHalves halves = (DoubleHalves)round_to_pairs(even, odd);
    store(to,
          (Floats)SHUFFLE(DoubleHalves, halves, halves, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6,
                          22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31));
}

INLINE void store_two_rounded(Bf16 *to, Floats low, Floats high) {
    Floats pairs = round_to_pairs(low, high);
    memcpy(to, &pairs, sizeof pairs);
}

#else

/* A tile fills AVX2's registers. Left to choose among the instruction's forms, GCC moves the sums
 * about and spills one, which costs a quarter of the speed. */
INLINE Floats add_products(Floats sum, Floats a, Floats b) {
#if defined(AVX2) || defined(AVX512)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

INLINE Floats load_along(View view, int64_t row, int64_t word) {
    return view_load(view, row, word);
}

INLINE Floats load_across(View view, int64_t word, int64_t column) {
    return view_load(view, word, column);
}

INLINE void store_along(float *to, Floats low, Floats high) {
    store(to, low);
    store(to + LANES, high);
}

INLINE void store_across(float *to, int64_t pitch, Floats even, Floats odd) {
    store(to, even);
    store(to + pitch, odd);
}

INLINE void store_two_rounded(Bf16 *to, Floats low, Floats high) {
    const DoubleHalves both = narrow_two(low, high);
    memcpy(to, &both, sizeof both);
}

#endif
