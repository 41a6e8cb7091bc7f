/* Stochastic rounding, for state that is kept in bf16. */
#pragma once

#include "kernels/cuda/common/threads.cuh"

/* Rounds to bf16 with 16 bits of each noise, from bit `shift` up. fp32 needs no rounding. */
template <typename T, int N>
static __device__ __forceinline__ Pack<T, N> with_noise(const float (&values)[N],
                                                        const uint64_t (&noise)[N], int shift) {
    Pack<T, N> pack = {};
#pragma unroll
    for (int i = 0; i < N; i++)
        if constexpr (Pack<T, N>::IS_BF16)
            pack.set_raw(i, bf16_from_float_with_noise(values[i], (uint32_t)(noise[i] >> shift)));
        else
            pack.set_raw(i, values[i]);
    return pack;
}

template <typename T, int N>
static __device__ __forceinline__ void draw_noise(const Rounding &rounding, int64_t first,
                                                  uint64_t (&noise)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++)
        noise[i] = Pack<T, N>::IS_BF16 ? rounding_bits(&rounding, first + i) : 0;
}
