/* The two AVX-512 bf16 instructions. Both treat subnormal numbers as zero. The tests also build
 * this folder with another header in this one's place, to run it on any processor. */
#pragma once

#include <immintrin.h>

#include "kernels/cpu/vector/vector.h"

/* AMD's multiply bf16 at twice the rate of fp32. On Intel's, oneDNN keeps the matmuls: it has the
 * matrix unit there. */
INLINE bool bf16_instructions_suit(void) {
    return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
}

/* In each lane, sum plus the products of a's two values with b's. */
INLINE Floats add_pair_products(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

/* All of `low` and then all of `high`, each rounded to the nearest bf16. */
INLINE Floats round_to_pairs(Floats low, Floats high) {
    return (Floats)_mm512_cvtne2ps_pbh(high, low);
}
