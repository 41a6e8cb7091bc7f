/* The tensor cores' matmul of 16 × 16 fragments of bf16 or fp16, as mma.h has it. A lane holds half
 * a row of the sums, and so the row of the left operand and the half of the right one that go into
 * it. */
#pragma once

#include "base/dtype.h"
#include "tests/sim/kernel/grid.h"

struct __half;
struct __nv_bfloat16;

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <typename Use, int M, int N, int K, typename T, typename Order = void>
struct fragment {
    static_assert(M == 16 && N == 16 && K == 16, "other shapes are not modelled");
    static constexpr int ROWS = std::is_same_v<Use, matrix_b> ? 16 : 1;
    static constexpr int COLUMNS = std::is_same_v<Use, matrix_a> ? 16 : 8;
    float at[ROWS][COLUMNS];

    static int first_row() { return ROWS == 16 ? 0 : sim_thread->lane / 2; }
    static int first_column() { return COLUMNS == 16 ? 0 : sim_thread->lane % 2 * 8; }
};

using Sums = fragment<accumulator, 16, 16, 16, float>;

/* A GPU wants a fragment to start on 32 bytes, and its rows on 16. */
template <typename T>
void check_alignment(const T *data, unsigned stride) {
    if ((uintptr_t)data % 32 != 0 || stride * sizeof(T) % 16 != 0)
        __builtin_trap();
}

inline void fill_fragment(Sums &sums, float value) {
    for (float &sum : sums.at[0])
        sum = value;
}

template <typename Use, typename T, typename Order>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Order> &to, const T *from, unsigned stride) {
    static_assert(std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>);
    constexpr DType DTYPE = std::is_same_v<T, __half> ? DTYPE_F16 : DTYPE_BF16;
    check_alignment(from, stride);
    const size_t down = std::is_same_v<Order, row_major> ? stride : 1;
    const size_t across = std::is_same_v<Order, row_major> ? 1 : stride;
    const T *corner = from + to.first_row() * down + to.first_column() * across;
    for (int i = 0; i < to.ROWS; i++)
        for (int j = 0; j < to.COLUMNS; j++)
            to.at[i][j] = dtype_get(DTYPE, corner, i * down + j * across);
}

template <typename Left, typename Right>
void mma_sync(Sums &to, const Left &a, const Right &b, const Sums &from) {
    to = from;
    for (int k = 0; k < 16; k++)
        for (int j = 0; j < Sums::COLUMNS; j++)
            to.at[0][j] += a.at[0][k] * b.at[k][j];
}

inline void store_matrix_sync(float *to, const Sums &sums, unsigned stride, layout_t) {
    check_alignment(to, stride);
    memcpy(to + Sums::first_row() * stride + Sums::first_column(), sums.at, sizeof sums.at);
}

} // namespace nvcuda::wmma
