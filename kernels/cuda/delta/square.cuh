/* A 64 × 64 matrix of floats in the registers of a block, and the matmul of two. In 16 bits the
 * matmul rounds its operands and runs on tensor cores; in fp32 it rounds nothing. */
#pragma once

#ifdef __CUDACC__ /* the simulator brings its own */
#include <mma.h>
#endif

#include "kernels/cuda/common/threads.cuh"

constexpr int SIDE = 64, SQUARE_LANES = 4, SQUARE_BLOCK = SIDE * SQUARE_LANES;

/* SQUARE_LANES neighbouring lanes share a row, and take its packs in turn. */
struct Square {
    static constexpr int PACKS = SIDE / SQUARE_LANES / PACK, OWNED = PACKS * PACK;
    float packs[PACKS][PACK];

    static __device__ __forceinline__ int row() { return threadIdx.x / SQUARE_LANES; }
    static __device__ __forceinline__ int column(int i) {
        return (i / PACK * SQUARE_LANES + threadIdx.x % SQUARE_LANES) * PACK + i % PACK;
    }
    __device__ __forceinline__ float &operator[](int i) { return packs[i / PACK][i % PACK]; }
    __device__ __forceinline__ float operator[](int i) const { return packs[i / PACK][i % PACK]; }
};

/* NOLINTNEXTLINE(bugprone-macro-parentheses): i is a name to declare. */
#define EACH_OWNED(i) _Pragma("unroll") for (int i = 0; i < Square::OWNED; i++)

static __device__ __forceinline__ Square operator+(Square a, const Square &b) {
    EACH_OWNED (i)
        a[i] += b[i];
    return a;
}

/* Element by element. */
static __device__ __forceinline__ Square operator*(Square a, const Square &b) {
    EACH_OWNED (i)
        a[i] *= b[i];
    return a;
}

/* Each thread brings its row's factor. */
static __device__ __forceinline__ Square operator*(float factor, Square a) {
    EACH_OWNED (i)
        a[i] *= factor;
    return a;
}

static __device__ __forceinline__ Square below_diagonal(Square a) {
    EACH_OWNED (i)
        a[i] = Square::column(i) < Square::row() ? a[i] : 0;
    return a;
}

/* Of the thread's row. */
static __device__ __forceinline__ float row_sum(const Square &a) {
    float sum = 0;
    EACH_OWNED (i)
        sum += a[i];
    return lanes_reduce<SQUARE_LANES>(sum, Sum());
}

/* A matrix in memory, cut into squares. What lies beyond it reads as 0, and is not written. */
template <typename T>
struct Squares {
    T *data;
    int64_t stride;
    int rows, columns;

    __device__ __forceinline__ Square get(int down, int across) const {
        const int row = down * SIDE + Square::row();
        Square square = {};
#pragma unroll
        for (int p = 0; p < Square::PACKS; p++)
            if (row < rows) {
                const Pack<T> pack =
                    load(data + row * stride, across * SIDE + Square::column(p * PACK), columns);
#pragma unroll
                for (int i = 0; i < PACK; i++)
                    square.packs[p][i] = pack[i];
            }
        return square;
    }

    __device__ __forceinline__ void set(int down, int across, const Square &square) const {
        const int row = down * SIDE + Square::row();
#pragma unroll
        for (int p = 0; p < Square::PACKS; p++)
            if (row < rows)
                store(data + row * stride, across * SIDE + Square::column(p * PACK), columns,
                      square.packs[p]);
    }
};

/* A square in shared memory. The padding spreads a column over the banks. */
template <typename T>
struct alignas(16) Staged {
    static constexpr int PITCH = SIDE + 16 / sizeof(T);
    T at[SIDE][PITCH];

    __device__ __forceinline__ void set(const Square &square) {
#pragma unroll
        for (int p = 0; p < Square::PACKS; p++)
            *reinterpret_cast<Pack<T> *>(&at[Square::row()][Square::column(p * PACK)]) =
                rounded<T>(square.packs[p]);
    }

    __device__ __forceinline__ void set_transposed(const Square &square) {
        EACH_OWNED (i)
            set_rounded(&at[Square::column(i)][Square::row()], square[i]);
    }

    /* The thread's columns of any row. */
    __device__ __forceinline__ Square get(int row = Square::row()) const {
        Square square;
#pragma unroll
        for (int p = 0; p < Square::PACKS; p++) {
            const auto pack =
                *reinterpret_cast<const Pack<T> *>(&at[row][Square::column(p * PACK)]);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                square.packs[p][i] = pack[i];
        }
        return square;
    }
};

enum Transposes { PLAIN, LEFT_TRANSPOSED, RIGHT_TRANSPOSED };

/* A block's shared memory, 32-byte aligned. Between matmuls, and after a barrier, `result` is free
 * for other uses. The whole block calls multiply(). */
template <typename T>
struct Multiplier {
    using Element = std::conditional_t<std::is_same_v<T, F16>, __half, __nv_bfloat16>;
    Staged<T> left, right;
    Staged<float> result;

    /* A warp takes two fragments of the result, side by side. */
    template <Transposes HOW = PLAIN>
    __device__ __forceinline__ Square multiply(const Square &a, const Square &b) {
        using namespace nvcuda::wmma;
        constexpr int F = 16, PITCH = Staged<T>::PITCH;
        using LeftOrder = std::conditional_t<HOW == LEFT_TRANSPOSED, col_major, row_major>;
        using RightOrder = std::conditional_t<HOW == RIGHT_TRANSPOSED, col_major, row_major>;
        const int row = threadIdx.x / WARP / 2 * F, first = threadIdx.x / WARP % 2 * 2 * F;
        left.set(a);
        right.set(b);
        __syncthreads();
        fragment<accumulator, F, F, F, float> sums[2];
        fill_fragment(sums[0], 0.0f);
        fill_fragment(sums[1], 0.0f);
#pragma unroll
        for (int k = 0; k < SIDE; k += F) {
            fragment<matrix_a, F, F, F, Element, LeftOrder> x;
            const T *from = HOW == LEFT_TRANSPOSED ? &left.at[k][row] : &left.at[row][k];
            load_matrix_sync(x, (const Element *)from, PITCH);
#pragma unroll
            for (int f = 0; f < 2; f++) {
                fragment<matrix_b, F, F, F, Element, RightOrder> y;
                const int column = first + f * F;
                from = HOW == RIGHT_TRANSPOSED ? &right.at[column][k] : &right.at[k][column];
                load_matrix_sync(y, (const Element *)from, PITCH);
                mma_sync(sums[f], x, y, sums[f]);
            }
        }
#pragma unroll
        for (int f = 0; f < 2; f++)
            store_matrix_sync(&result.at[row][first + f * F], sums[f], Staged<float>::PITCH,
                              mem_row_major);
        __syncthreads();
        return result.get();
    }
};

template <>
struct Multiplier<float> {
    Staged<float> left, right, result;

    template <Transposes HOW = PLAIN>
    __device__ __forceinline__ Square multiply(const Square &a, const Square &b) {
        HOW == LEFT_TRANSPOSED ? left.set_transposed(a) : left.set(a);
        HOW == RIGHT_TRANSPOSED ? right.set_transposed(b) : right.set(b);
        __syncthreads();
        Square sums = {};
#pragma unroll 2
        for (int k = 0; k < SIDE; k++)
            if (const float x = left.at[Square::row()][k];
                x != 0) /* as in a triangle, or padding */
                sums = sums + x * right.get(k);
        __syncthreads();
        return sums;
    }
};
