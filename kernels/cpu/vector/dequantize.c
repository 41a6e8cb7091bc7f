/* A block has only 16 different values. They are scaled and rounded once, into a table that stays
 * in registers, and each vector of elements is a permutation of it. */
#include "kernels/cpu/vector/declarations.h"

static const float levels[NF4_LEVEL_COUNT] = NF4_LEVELS;

#if defined(AVX512)

/* A permutation reads only the low bits of each index, so the nibbles need no masks. */
INLINE void expand_to_f32(const Nf4Block *block, float *out) {
    const Floats table = load(levels) * block->absmax;
    UNROLL
    for (int i = 0; i < NF4_BLOCK; i += LANES) {
        __m512i bytes = _mm512_cvtepu8_epi64(_mm_loadu_si64(block->codes + i / 2));
        __m512i codes = _mm512_srli_epi64(bytes, 4) | _mm512_slli_epi64(bytes, 32);
        store(out + i, _mm512_permutexvar_ps(codes, table));
    }
}

/* Here it reads five, so the table is there twice. */
INLINE void expand_to_16_bits(DType dtype, const Nf4Block *block, uint16_t *out) {
    const __m512i table =
        _mm512_broadcast_i64x4((__m256i)narrow(dtype, load(levels) * block->absmax));
    UNROLL
    for (int i = 0; i < NF4_BLOCK; i += 2 * LANES) {
        __m512i bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)(block->codes + i / 2)));
        __m512i codes = _mm512_srli_epi32(bytes, 4) | _mm512_slli_epi32(bytes, 16);
        _mm512_storeu_si512(out + i, _mm512_permutexvar_epi16(codes, table));
    }
}

#elif defined(AVX2)

/* A code's low three bits pick from each half of the table, and its fourth picks the half. */
INLINE void expand_to_f32(const Nf4Block *block, float *out) {
    const Floats low = load(levels) * block->absmax, high = load(levels + LANES) * block->absmax;
    UNROLL
    for (int i = 0; i < NF4_BLOCK; i += LANES) {
        uint32_t word;
        memcpy(&word, block->codes + i / 2, sizeof word);
        Words codes = word >> (Words){4, 0, 12, 8, 20, 16, 28, 24};
        store(out + i, _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, (__m256i)codes),
                                        _mm256_permutevar8x32_ps(high, (__m256i)codes),
                                        (Floats)(codes << 28)));
    }
}

/* AVX2 permutes bytes but not pairs of them, so each byte of a value has a table of its own. */
INLINE void expand_to_16_bits(DType dtype, const Nf4Block *block, uint16_t *out) {
    const __m256i first =
        _mm256_broadcastsi128_si256((__m128i)narrow(dtype, load(levels) * block->absmax));
    const __m256i second =
        _mm256_broadcastsi128_si256((__m128i)narrow(dtype, load(levels + LANES) * block->absmax));
    const __m256i low_byte = _mm256_set1_epi16(0xFF);
    const __m256i lows = _mm256_packus_epi16(first & low_byte, second & low_byte);
    const __m256i highs =
        _mm256_packus_epi16(_mm256_srli_epi16(first, 8), _mm256_srli_epi16(second, 8));
    UNROLL
    for (int i = 0; i < NF4_BLOCK; i += 4 * LANES) {
        /* Unpacking works within each 128 bits, which this order of the words makes up for. */
        __m256i bytes = _mm256_cvtepu8_epi16(_mm_shuffle_epi32(
            _mm_loadu_si128((const void *)(block->codes + i / 2)), _MM_SHUFFLE(3, 1, 2, 0)));
        __m256i codes =
            (_mm256_srli_epi16(bytes, 4) | _mm256_slli_epi16(bytes, 8)) & _mm256_set1_epi8(15);
        __m256i low = _mm256_shuffle_epi8(lows, codes), high = _mm256_shuffle_epi8(highs, codes);
        _mm256_storeu_si256((void *)(out + i), _mm256_unpacklo_epi8(low, high));
        _mm256_storeu_si256((void *)(out + i + NF4_BLOCK / 4), _mm256_unpackhi_epi8(low, high));
    }
}

#else

/* With no permutation to rely on, the table is in memory. */
INLINE void expand_to_f32(const Nf4Block *block, float *out) {
    float table[NF4_LEVEL_COUNT];
    for (int i = 0; i < NF4_LEVEL_COUNT; i += LANES)
        store(table + i, load(levels + i) * block->absmax);
    UNROLL
    for (int i = 0; i < NF4_BLOCK; i += 2) {
        const uint8_t byte = block->codes[i / 2];
        out[i] = table[byte >> 4];
        out[i + 1] = table[byte & 15];
    }
}

INLINE void expand_to_16_bits(DType dtype, const Nf4Block *block, uint16_t *out) {
    uint16_t table[NF4_LEVEL_COUNT];
    for (int i = 0; i < NF4_LEVEL_COUNT; i += LANES)
        store_some(dtype, table, i, LANES, load(levels + i) * block->absmax);
    UNROLL
    for (int i = 0; i < NF4_BLOCK; i += 2) {
        const uint8_t byte = block->codes[i / 2];
        out[i] = table[byte >> 4];
        out[i + 1] = table[byte & 15];
    }
}

#endif

void VARIANT(dequantize)(const Dequantize *op) {
    const Dequantize own = *op;
#pragma omp parallel for firstprivate(own) if (own.count > 8 * (int64_t)PARALLEL_ELEMENTS)
    for (int64_t block = 0; block < own.count / NF4_BLOCK; block++)
        if (own.dtype == DTYPE_F32)
            expand_to_f32(&own.blocks[block], (float *)own.out + block * NF4_BLOCK);
        else
            expand_to_16_bits(own.dtype, &own.blocks[block],
                              (uint16_t *)own.out + block * NF4_BLOCK);
}
