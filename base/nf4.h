/* NF4, the 4-bit type of QLoRA. A flat array is cut into blocks of 64 elements, and each element is
 * one of 16 levels times its block's largest magnitude. A block holds its own scale, so a slice of
 * whole blocks can be sharded, gathered and stored as plain bytes. */
#pragma once

#include "base/numbers.h"

enum { NF4_BLOCK = 64, NF4_LEVEL_COUNT = 16 };

typedef struct {
    float absmax;
    uint8_t codes[NF4_BLOCK / 2]; /* two a byte, the high nibble first */
} Nf4Block;

/* The level of each code, as an initialiser, which device code can use too. */
#define NF4_LEVELS                                                                                 \
    {                                                                                              \
        -1.0f, -0.6961928009986877f, -0.5250730514526367f, -0.39491748809814453f,                  \
            -0.28444138169288635f, -0.18477343022823334f, -0.09105003625154495f, 0.0f,             \
            0.07958029955625534f, 0.16093020141124725f, 0.24611230194568634f,                      \
            0.33791524171829224f, 0.44070982933044434f, 0.5626170039176941f, 0.7229568362236023f,  \
            1.0f                                                                                   \
    }

/* Here and below, `count` is in elements and a multiple of NF4_BLOCK. */
HOST_DEVICE int64_t nf4_bytes(int64_t count) {
    return count / NF4_BLOCK * (int64_t)sizeof(Nf4Block);
}

/* Gives bitsandbytes' codes and scales. A block with a NaN or an infinity comes back with no finite
 * value. Quantising what nf4_dequantize() gave changes nothing, unless a scale is below 1e-38.
 * Outside a parallel region, a large array is shared among OpenMP's threads. */
void nf4_quantize(const float *values, int64_t count, Nf4Block *blocks);
void nf4_dequantize(const Nf4Block *blocks, int64_t count, float *values);
