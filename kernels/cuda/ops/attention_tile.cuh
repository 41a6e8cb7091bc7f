/* The tiles of the plain attention kernels, and the two matmuls between them.
 *
 * A tile is ROWS positions of one head, in fp32 in shared memory, padded with zeros to D columns. A
 * block owns one tile's positions and visits other tiles. Its threads form teams of eight lanes; a
 * team owns some rows, and its lanes divide those rows' scores and result columns among them.
 */
#pragma once

#include "kernels/cuda/common/threads.cuh"

constexpr int TEAM = 8;

template <int D>
struct Tile {
    /* Four tiles must fit in the 99 KiB of shared memory that the smallest GPUs give a block. */
    static constexpr int ROWS = D <= 128 ? 32 : 4096 / D;
    static constexpr int TEAMS = ROWS < 16 ? ROWS : 16, BLOCK = TEAM * TEAMS;
    static constexpr int OWNED = ROWS / TEAMS; /* rows of a team */
    static constexpr int SEEN = ROWS / TEAM;   /* scores of a lane, in each of those rows */
    static constexpr int QUADS = D / 4 / TEAM; /* runs of four result columns of a lane, likewise */
    /* The padding puts a team's eight rows in different banks. */
    static constexpr int PITCH = D + 4, FLOATS = ROWS * PITCH;
    /* A square of weights: [owned position, visited position]. */
    static constexpr int SQUARE_PITCH = ROWS + 1, SQUARE_FLOATS = ROWS * SQUARE_PITCH;

    /* The widest sums leave no registers for a second round of loads. */
    static constexpr int UNROLLED = D < 512 ? 2 : 1;

    using Quad = Pack<float, 4>;
    using Scores = float[OWNED][SEEN];
    using Sums = float[OWNED][QUADS][4];

    /* The tile's row, or column, that an index of Scores or Sums stands for. */
    static __device__ __forceinline__ int owned(int r) { return r * TEAMS + threadIdx.x / TEAM; }
    static __device__ __forceinline__ int seen(int s) { return s * TEAM + threadIdx.x % TEAM; }
    static __device__ __forceinline__ int quad_column(int q) { return 4 * seen(q); }

    static __device__ __forceinline__ Quad quad_at(const float *tile, int row, int column) {
        return *reinterpret_cast<const Quad *>(tile + row * PITCH + column);
    }

    /* The kernels are slow to compile, and only these two functions tell the 16-bit
     * types apart. So a T of Bf16 stands for both, and `dtype` says which. */
    template <typename T>
    static __device__ __forceinline__ Pack<float> widened(DType dtype, const Pack<T> &pack) {
        if constexpr (Pack<T>::IS_BF16)
            if (dtype == DTYPE_F16)
                return widened(dtype, same_bits<Pack<F16>>(pack));
        Pack<float> wide;
#pragma unroll
        for (int i = 0; i < PACK; i++)
            wide.set_raw(i, pack[i]);
        return wide;
    }

    template <typename T>
    static __device__ __forceinline__ Pack<T, 4> narrowed(DType dtype, const float (&values)[4]) {
        if constexpr (Pack<T>::IS_BF16)
            if (dtype == DTYPE_F16)
                return same_bits<Pack<T, 4>>(rounded<F16>(values));
        return rounded<T>(values);
    }

    /* Copies `rows` rows of `size` elements, or as many as a tile holds. */
    template <typename T>
    static __device__ __forceinline__ void fill(DType dtype, float *tile, const T *from,
                                                int64_t stride, int64_t rows, int size) {
#pragma unroll UNROLLED
        for (int i = threadIdx.x; i < ROWS * D / PACK; i += BLOCK) {
            const int row = i / (D / PACK), column = i % (D / PACK) * PACK;
            Pack<T> pack = {};
            if (row < rows)
                pack = load(from + row * stride, column, size);
            *reinterpret_cast<Pack<float> *>(tile + row * PITCH + column) = widened(dtype, pack);
        }
    }

    /* scores = own · visitedᵀ */
    static __device__ __forceinline__ void multiply(const float *own, const float *visited,
                                                    int size, Scores &scores) {
#pragma unroll
        for (int i = 0; i < OWNED * SEEN; i++)
            scores[i / SEEN][i % SEEN] = 0;
#pragma unroll UNROLLED
        for (int column = 0; column < size; column += 4) {
            Quad left[OWNED];
#pragma unroll
            for (int r = 0; r < OWNED; r++)
                left[r] = quad_at(own, owned(r), column);
#pragma unroll
            for (int s = 0; s < SEEN; s++) {
                const Quad right = quad_at(visited, seen(s), column);
#pragma unroll
                for (int i = 0; i < OWNED * 4; i++)
                    scores[i / 4][s] += left[i / 4][i % 4] * right[i % 4];
            }
        }
    }

    /* sums += weights · visited. A team passes its rows of weights through `square`. */
    static __device__ __forceinline__ void add_weighted(const Scores &weights, float *square,
                                                        const float *visited, Sums &sums) {
#pragma unroll
        for (int i = 0; i < OWNED * SEEN; i++)
            square[owned(i / SEEN) * SQUARE_PITCH + seen(i % SEEN)] = weights[i / SEEN][i % SEEN];
        __syncwarp();
#pragma unroll UNROLLED
        for (int row = 0; row < ROWS; row++) {
            float weight[OWNED];
#pragma unroll
            for (int r = 0; r < OWNED; r++)
                weight[r] = square[owned(r) * SQUARE_PITCH + row];
#pragma unroll
            for (int q = 0; q < QUADS; q++) {
                const Quad right = quad_at(visited, row, quad_column(q));
#pragma unroll
                for (int i = 0; i < OWNED * 4; i++)
                    sums[i / 4][q][i % 4] += weight[i / 4] * right[i % 4];
            }
        }
    }

    static __device__ __forceinline__ void scale_row(Sums &sums, int r, float factor) {
#pragma unroll
        for (int i = 0; i < QUADS * 4; i++)
            sums[r][i / 4][i % 4] *= factor;
    }

    /* The reverse of fill(), from registers. */
    template <typename T>
    static __device__ __forceinline__ void write(DType dtype, T *to, int64_t stride, int64_t rows,
                                                 int size, const Sums &sums) {
#pragma unroll
        for (int i = 0; i < OWNED * QUADS; i++)
            if (owned(i / QUADS) < rows)
                store(to + owned(i / QUADS) * stride, quad_column(i % QUADS), size,
                      narrowed<T>(dtype, sums[i / QUADS][i % QUADS]));
    }
};
