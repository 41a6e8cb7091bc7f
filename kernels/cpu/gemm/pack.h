/* Copies of a matrix's corner in the orders that a tile reads. All write whole vectors. */
#pragma once

#include "kernels/cpu/gemm/words.h"

/* Groups of `width` columns, `pitch` apart, each [depth in words, width]. The width is whole
 * vectors. */
typedef struct {
    float *data;
    int64_t width, pitch;
} Panels;

INLINE void copy_along(View from, int64_t rows, int64_t words, float *to, int64_t pitch) {
    for (int64_t row = 0; row < rows; row++)
        for (int64_t word = 0; word < words; word += LANES)
            store(to + row * pitch + word, load_along(from, row, word));
}

/* To [rows, pitch]. */
INLINE void pack_along(View from, int64_t rows, int64_t words, float *to, int64_t pitch) {
    const int64_t columns = round_up(words, LANES) * WORD;
    if (view_covers(from, DTYPE_BF16, rows, columns))
        copy_along(view_inside(from, DTYPE_BF16), rows, words, to, pitch);
    else if (view_covers(from, DTYPE_F32, rows, columns))
        copy_along(view_inside(from, DTYPE_F32), rows, words, to, pitch);
    else if (view_covers(from, DTYPE_F16, rows, columns))
        copy_along(view_inside(from, DTYPE_F16), rows, words, to, pitch);
    else
        copy_along(from, rows, words, to, pitch);
}

INLINE void copy_across(View from, int64_t columns, int64_t words, Panels to) {
    for (int64_t word = 0; word < words; word++) {
        float *row = to.data + word * to.width;
        for (int64_t first = 0; first < columns; first += to.width, row += to.pitch) {
            UNROLL
            for (int64_t i = 0; i < to.width; i += LANES)
                store(row + i, load_across(from, word, first + i));
        }
    }
}

INLINE void pack_across(View from, int64_t columns, int64_t words, Panels to) {
    if (view_covers(from, DTYPE_BF16, words * WORD, round_up(columns, to.width)))
        copy_across(view_inside(from, DTYPE_BF16), columns, words, to);
    else if (view_covers(from, DTYPE_F32, words * WORD, round_up(columns, to.width)))
        copy_across(view_inside(from, DTYPE_F32), columns, words, to);
    else if (view_covers(from, DTYPE_F16, words * WORD, round_up(columns, to.width)))
        copy_across(view_inside(from, DTYPE_F16), columns, words, to);
    else
        copy_across(from, columns, words, to);
}

#if defined(AVX2)
/* AVX2 shuffles quickly only within each half of a vector. */
INLINE void transpose(Floats square[LANES]) {
    Floats quads[LANES];
    UNROLL
    for (int i = 0; i < LANES; i += 4) {
        const Floats *row = square + i;
        const Floats low[] = {_mm256_unpacklo_ps(row[0], row[1]),
                              _mm256_unpacklo_ps(row[2], row[3])};
        const Floats high[] = {_mm256_unpackhi_ps(row[0], row[1]),
                               _mm256_unpackhi_ps(row[2], row[3])};
        quads[i] = _mm256_shuffle_ps(low[0], low[1], 0x44);
        quads[i + 1] = _mm256_shuffle_ps(low[0], low[1], 0xEE);
        quads[i + 2] = _mm256_shuffle_ps(high[0], high[1], 0x44);
        quads[i + 3] = _mm256_shuffle_ps(high[0], high[1], 0xEE);
    }
    UNROLL
    for (int i = 0; i < 4; i++) {
        square[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
        square[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
}
#else
/* Each round interleaves the first half of the vectors with the second. */
INLINE void transpose(Floats square[LANES]) {
    UNROLL
    for (int round = 1; round < LANES; round *= 2) {
        Floats next[LANES];
        UNROLL
        for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = interleave_low(square[i], square[i + LANES / 2]);
            next[2 * i + 1] = interleave_high(square[i], square[i + LANES / 2]);
        }
        UNROLL
        for (int i = 0; i < LANES; i++)
            square[i] = next[i];
    }
}
#endif

/* LANES rows of 2 · LANES bf16 values. They turn as pairs and are widened after, in half the
 * shuffles. */
INLINE void transpose_and_widen(View from, float *to, int64_t pitch) {
    Floats pairs[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++) {
        const Bf16 *row = (const Bf16 *)from.data + i * from.stride;
        memcpy(&pairs[i], row, sizeof pairs[i]);
        __builtin_prefetch(row + LANES * from.stride, 0, 2);
    }
    transpose(pairs);
    UNROLL
    for (int i = 0; i < LANES; i++) {
        store(to + 2 * i * pitch, (Floats)((Words)pairs[i] << 16));
        store(to + (2 * i + 1) * pitch, (Floats)((Words)pairs[i] & 0xFFFF0000u));
    }
}

INLINE void load_square(View from, Floats square[LANES]) {
    UNROLL
    for (int i = 0; i < LANES; i++) {
        square[i] = load_along(from, i, 0);
        __builtin_prefetch(view_from(from, LANES + i, 0).data, 0, 2);
    }
}

/* Rows become the panels' columns. The depth is rounded up to whole vectors. */
static __attribute__((unused)) void pack_transposed(View from, int64_t rows, int64_t words,
                                                    Panels to) {
    for (int64_t row = 0; row < round_up(rows, to.width); row += LANES) {
        float *panel = to.data + row / to.width * to.pitch + row % to.width;
        int64_t word = 0;
        for (; !PAIRED && word + 2 * LANES <= words &&
               view_covers(from, DTYPE_BF16, row + LANES, word + 2 * LANES);
             word += 2 * LANES)
            transpose_and_widen(view_from(view_inside(from, DTYPE_BF16), row, word),
                                panel + word * to.width, to.width);
        for (; word < words; word += LANES) {
            View corner = view_from(from, row, word * WORD);
            Floats square[LANES];
            if (view_covers(corner, DTYPE_BF16, LANES, LANES * WORD))
                load_square(view_inside(corner, DTYPE_BF16), square);
            else if (view_covers(corner, DTYPE_F32, LANES, LANES))
                load_square(view_inside(corner, DTYPE_F32), square);
            else if (view_covers(corner, DTYPE_F16, LANES, LANES))
                load_square(view_inside(corner, DTYPE_F16), square);
            else
                load_square(corner, square);
            transpose(square);
            UNROLL
            for (int i = 0; i < LANES; i++)
                store(panel + (word + i) * to.width, square[i]);
        }
    }
}
