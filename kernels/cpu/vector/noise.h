/* Stochastic rounding, for state that is kept in bf16. */
#pragma once

#include "kernels/cpu/vector/vector.h"

/* Stores up to three vectors in bf16 arrays, each with its own 16 bits of an element's noise. An
 * array that is NULL is passed over. */
static inline void store_with_noise(const Rounding *rounding, int64_t i, int64_t left, int arrays,
                                    void *const to[], const Floats values[]) {
    for (int lane = 0; lane < min64(LANES, left); lane++) {
        uint64_t noise = rounding_bits(rounding, i + lane);
        for (int a = 0; a < arrays; a++)
            if (to[a])
                ((Bf16 *)to[a])[i + lane] =
                    bf16_from_float_with_noise(values[a][lane], (uint32_t)(noise >> (16 * a)));
    }
}
