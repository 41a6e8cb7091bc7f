/* A thread's unit of memory traffic: N consecutive elements of fp32, bf16 or fp16, or FP8 codes,
 * which are only ever raw.
 *
 * A whole, aligned pack moves in accesses of up to 16 bytes, and any other element by element. The
 * choice is made at each access, so a kernel has one body for every size and alignment, and which
 * thread sums which elements, and with that the result's bits, does not depend on addresses. A pack
 * stays raw until its elements are asked for, so that several loads can be in flight at once.
 */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

#include "base/dtype.h"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda_sizing/kernel_scratch.h"

/* fp16's bits, as a type apart from Bf16's. */
enum class F16 : uint16_t {};

/* The instance of a template whose first argument is the element type of `dtype`. Any further
 * arguments follow it. */
#define FOR_DTYPE(dtype, name, ...)                                                                \
    ((dtype) == DTYPE_F32   ? name<float, ##__VA_ARGS__>                                           \
     : (dtype) == DTYPE_F16 ? name<F16, ##__VA_ARGS__>                                             \
                            : name<Bf16, ##__VA_ARGS__>)

/* The same where the second argument is a gradient's type, which is `dtype` or F32. */
#define FOR_DTYPES(dtype, gradient_dtype, name)                                                    \
    ((gradient_dtype) == DTYPE_F32 ? FOR_DTYPE(dtype, name, float)                                 \
     : (dtype) == DTYPE_F16        ? name<F16, F16>                                                \
                                   : name<Bf16, Bf16>)

template <typename To, typename From>
__device__ __forceinline__ To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From), "the types have one size");
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

__device__ __forceinline__ float to_float(float value) {
    return value;
}

__device__ __forceinline__ float to_float(Bf16 value) {
    return bf16_to_float(value);
}

__device__ __forceinline__ float to_float(F16 value) {
    return __half2float(__half_raw{(uint16_t)value});
}

__device__ __forceinline__ void set_rounded(float *to, float value) {
    *to = value;
}

__device__ __forceinline__ void set_rounded(Bf16 *to, float value) {
    *to = bf16_from_float(value);
}

__device__ __forceinline__ void set_rounded(F16 *to, float value) {
    *to = (F16)__half_raw(__float2half_rn(value)).x;
}

template <typename T, int N = PACK>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
    static constexpr bool IS_BF16 = std::is_same_v<T, Bf16>, IS_F16 = std::is_same_v<T, F16>;
    static constexpr int BITS = 8 * sizeof(T), IN_WORD = 32 / BITS;
    uint32_t words[N * sizeof(T) / 4];

    __device__ __forceinline__ float operator[](int i) const {
        static_assert(IN_WORD <= 2, "a code's value depends on its type");
        if constexpr (IS_BF16)
            return same_bits<float>(i % 2 ? words[i / 2] & 0xFFFF0000u : words[i / 2] << 16);
        else if constexpr (IS_F16)
            return to_float(raw(i));
        else
            return same_bits<float>(words[i]);
    }

    __device__ __forceinline__ T raw(int i) const {
        if constexpr (IN_WORD > 1)
            return (T)(words[i / IN_WORD] >> (i % IN_WORD * BITS));
        else
            return same_bits<float>(words[i]);
    }

    /* On a pack that starts zeroed. */
    __device__ __forceinline__ void set_raw(int i, T value) {
        if constexpr (IN_WORD > 1)
            words[i / IN_WORD] |= (uint32_t)value << (i % IN_WORD * BITS);
        else
            words[i] = same_bits<uint32_t>(value);
    }

    __device__ __forceinline__ static bool fits(const T *array, int64_t first, int64_t count) {
        return first + N <= count && (uintptr_t)(array + first) % alignof(Pack) == 0;
    }
};

/* Elements `first` onwards of an array of `count`. Those past its end read as `fill`, or as 0 if
 * they are codes. */
template <int N = PACK, typename T>
__device__ __forceinline__ Pack<T, N> load(const T *array, int64_t first, int64_t count,
                                           float fill = 0) {
    if (Pack<T, N>::fits(array, first, count)) {
        NOTE_ACCESSES(N * sizeof(T) / alignof(Pack<T, N>), alignof(Pack<T, N>));
        return *reinterpret_cast<const Pack<T, N> *>(array + first);
    }
    T filler = {};
    if constexpr (sizeof(T) > 1)
        set_rounded(&filler, fill);
    Pack<T, N> pack = {};
    int present = (int)max64(min64(count - first, N), 0);
    NOTE_ACCESSES(present, sizeof(T));
#pragma unroll
    for (int i = 0; i < N; i++)
        pack.set_raw(i, i < present ? array[first + i] : filler);
    return pack;
}

/* nvcc splits a struct's store into words, and does not always merge them again. It leaves a
 * 128-bit integer whole. */
template <typename T, int N>
__device__ __forceinline__ void store_whole(T *to, Pack<T, N> pack) {
    if constexpr (sizeof pack < sizeof(__uint128_t)) {
        *reinterpret_cast<Pack<T, N> *>(to) = pack;
    } else {
#pragma unroll
        for (int i = 0; i < (int)(sizeof pack / sizeof(__uint128_t)); i++) {
            const uint32_t *words = pack.words + 4 * i;
            const uint64_t low = words[0] | (uint64_t)words[1] << 32;
            const uint64_t high = words[2] | (uint64_t)words[3] << 32;
            reinterpret_cast<__uint128_t *>(to)[i] = low | (__uint128_t)high << 64;
        }
    }
}

/* Writes the elements that lie within the array's `count`. */
template <typename T, int N>
__device__ __forceinline__ void store(T *array, int64_t first, int64_t count, Pack<T, N> pack) {
    if (Pack<T, N>::fits(array, first, count)) {
        NOTE_ACCESSES(N * sizeof(T) / alignof(Pack<T, N>), alignof(Pack<T, N>));
        store_whole(array + first, pack);
        return;
    }
    int present = (int)max64(min64(count - first, N), 0);
    NOTE_ACCESSES(present, sizeof(T));
#pragma unroll
    for (int i = 0; i < N; i++)
        if (i < present)
            array[first + i] = pack.raw(i);
}

/* Rounds to nearest. */
template <typename T, int N>
__device__ __forceinline__ Pack<T, N> rounded(const float (&values)[N]) {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; i += 2)
        if constexpr (Pack<T, N>::IS_BF16) {
            __nv_bfloat162_raw pair = __floats2bfloat162_rn(values[i], values[i + 1]);
            pack.words[i / 2] = pair.x | (uint32_t)pair.y << 16;
        } else if constexpr (Pack<T, N>::IS_F16) {
            __half2_raw pair = __floats2half2_rn(values[i], values[i + 1]);
            pack.words[i / 2] = pair.x | (uint32_t)pair.y << 16;
        } else {
            pack.set_raw(i, values[i]);
            pack.set_raw(i + 1, values[i + 1]);
        }
    return pack;
}

template <typename T, int N>
__device__ __forceinline__ void store(T *array, int64_t first, int64_t count,
                                      const float (&values)[N]) {
    store(array, first, count, rounded<T>(values));
}

/* To either 16-bit type, so that a kernel with one such array need not be compiled twice. */
template <int N>
__device__ __forceinline__ void store_as(DType dtype, void *array, int64_t first, int64_t count,
                                         const float (&values)[N]) {
    if (dtype == DTYPE_F16)
        store((F16 *)array, first, count, values);
    else
        store((Bf16 *)array, first, count, values);
}
