#include "base/nf4.h"

#include <assert.h>
#include <string.h>

_Static_assert(sizeof(Nf4Block) == 36, "blocks are stored and sent as bytes");

/* Below this many elements a parallel region costs more than it saves. */
enum { PARALLEL_ELEMENTS = 1 << 20 };

/* bitsandbytes divides by no less, so that a block of zeros gets the code of 0. */
#define SMALLEST_DIVISOR 1e-38f

/* The loader picks the widest that the processor has. All give the same bits. */
#ifdef __x86_64__
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

static const float levels[NF4_LEVEL_COUNT] = NF4_LEVELS;

/* Magnitudes are ordered as their bits are, with NaN on top, where it is not lost. */
static inline __attribute__((always_inline)) float largest_magnitude(const float *values) {
    int32_t largest = 0;
    for (int i = 0; i < NF4_BLOCK; i++) {
        int32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        bits &= INT32_MAX;
        largest = bits > largest ? bits : largest;
    }
    float result;
    memcpy(&result, &largest, sizeof result);
    return result;
}

/* A code is the number of midpoints between levels that lie below the scaled value. */
WIDEST_VECTORS static void quantize_block(const float *values, Nf4Block *block) {
    const float absmax = largest_magnitude(values);
    const float inverse = 1 / (absmax < SMALLEST_DIVISOR ? SMALLEST_DIVISOR : absmax);
    int32_t codes[NF4_BLOCK];
#pragma omp simd
    for (int i = 0; i < NF4_BLOCK; i++) {
        const float scaled = values[i] * inverse;
        int32_t code = 0;
#pragma GCC unroll 16
        for (int level = 1; level < NF4_LEVEL_COUNT; level++)
            code += scaled > (levels[level - 1] + levels[level]) / 2;
        codes[i] = code;
    }
    block->absmax = absmax;
#pragma omp simd
    for (int64_t i = 0; i < NF4_BLOCK / 2; i++)
        block->codes[i] = (uint8_t)(codes[2 * i] << 4 | codes[2 * i + 1]);
}

void nf4_quantize(const float *values, int64_t count, Nf4Block *blocks) {
    assert(count % NF4_BLOCK == 0);
#pragma omp parallel for if (count >= PARALLEL_ELEMENTS)
    for (int64_t block = 0; block < count / NF4_BLOCK; block++)
        quantize_block(values + block * NF4_BLOCK, &blocks[block]);
}

void nf4_dequantize(const Nf4Block *blocks, int64_t count, float *values) {
    assert(count % NF4_BLOCK == 0);
#pragma omp parallel for if (count >= PARALLEL_ELEMENTS)
    for (int64_t block = 0; block < count / NF4_BLOCK; block++) {
        const Nf4Block own = blocks[block];
        float *out = values + block * NF4_BLOCK;
        for (int64_t i = 0; i < NF4_BLOCK / 2; i++) {
            out[2 * i] = levels[own.codes[i] >> 4] * own.absmax;
            out[2 * i + 1] = levels[own.codes[i] & 15] * own.absmax;
        }
    }
}
