/* VDPBF16PS and VCVTNE2PS2BF16 as Intel's manual defines them, in place of the header of this name.
 */
#pragma once

#include "kernels/cpu/vector/vector.h"

INLINE bool bf16_instructions_suit(void) {
    return true;
}

INLINE Floats flush_subnormal(Words bits) {
    return (Floats)(bits & ((Words)((bits & 0x7F800000u) != 0) | 0x80000000u));
}

/* The upper pair comes first, and each sum is rounded. A product of two bf16 values is exact. */
static __attribute__((unused)) Floats add_pair_products(Floats sum, Floats a, Floats b) {
    Floats upper =
        flush_subnormal((Words)a & 0xFFFF0000u) * flush_subnormal((Words)b & 0xFFFF0000u);
    Floats lower = flush_subnormal((Words)a << 16) * flush_subnormal((Words)b << 16);
    sum = flush_subnormal((Words)(flush_subnormal((Words)sum) + upper));
    return flush_subnormal((Words)(sum + lower));
}

static __attribute__((unused)) Floats round_to_pairs(Floats low, Floats high) {
    Halves halves[2] = {narrow(DTYPE_BF16, flush_subnormal((Words)low)),
                        narrow(DTYPE_BF16, flush_subnormal((Words)high))};
    Floats pairs;
    memcpy(&pairs, halves, sizeof pairs);
    return pairs;
}
