#include "tests/sim/cublaslt/gemm.h"

#include <math.h>
#include <stdlib.h>

#include "base/fp8.h"
#include "tests/sim/core/report.h"

/* A tile of the result fills twelve 256-bit registers. */
enum { LANES = 8, TILE_ROWS = 2 * LANES, TILE_COLUMNS = 6 };
typedef float Vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float))));

static inline float get(const SimMatrix *matrix, int64_t row, int64_t column) {
    int64_t index = row * matrix->row_step + column * matrix->column_step;
    if (dtype_is_fp8(matrix->dtype))
        return fp8_to_float(matrix->dtype, ((const Fp8 *)matrix->data)[index]);
    return dtype_get(matrix->dtype, matrix->data, index);
}

static inline void set(const SimMatrix *matrix, int64_t row, int64_t column, float value) {
    int64_t index = row * matrix->row_step + column * matrix->column_step;
    dtype_set(matrix->dtype, matrix->data, index, value);
}

float sim_matrix_get(const SimMatrix *matrix, int64_t row, int64_t column) {
    return get(matrix, row, column);
}

void sim_matrix_set(const SimMatrix *matrix, int64_t row, int64_t column, float value) {
    set(matrix, row, column, value);
}

static void drop_bits(float *values, int64_t count, int dropped) {
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        bits = (bits + (1u << (dropped - 1))) >> dropped << dropped;
        if (!isnan(values[i]))
            memcpy(&values[i], &bits, sizeof bits);
    }
}

/* Copies a [rows, k] matrix into [panels, k, height] floats, with zeros below the last row. */
static float *pack(const SimGemm *gemm, SimMatrix matrix, int64_t rows, int height) {
    int64_t k = gemm->k, count = round_up(rows, height) * k;
    float *packed = sim_allocate(count * sizeof *packed);
    for (int64_t first = 0; first < rows; first += height) {
        int64_t used = min64(height, rows - first);
        for (int64_t p = 0; p < k; p++)
            for (int64_t i = 0; i < used; i++)
                packed[first * k + p * height + i] = get(&matrix, first + i, p);
    }
    if (gemm->dropped_bits)
        drop_bits(packed, count, gemm->dropped_bits);
    return packed;
}

#ifdef __x86_64__
__attribute__((target_clones("fma", "default")))
#endif
static void
multiply_panels(const float *a, const float *b, int64_t k, float tile[TILE_COLUMNS][TILE_ROWS]) {
    Vector sums[TILE_COLUMNS][2] = {0};
    for (int64_t p = 0; p < k; p++) {
        const Vector *column = (const Vector *)(a + p * TILE_ROWS);
#pragma GCC unroll 6
        for (int j = 0; j < TILE_COLUMNS; j++) {
            sums[j][0] += column[0] * b[p * TILE_COLUMNS + j];
            sums[j][1] += column[1] * b[p * TILE_COLUMNS + j];
        }
    }
    memcpy(tile, sums, sizeof sums);
}

static void store_tile(SimGemm gemm, int64_t row, int64_t column,
                       float tile[TILE_COLUMNS][TILE_ROWS]) {
    int64_t rows = min64(TILE_ROWS, gemm.m - row), columns = min64(TILE_COLUMNS, gemm.n - column);
    gemm.alpha *= (gemm.a_scale ? *gemm.a_scale : 1) * (gemm.b_scale ? *gemm.b_scale : 1);
    for (int64_t j = 0; j < columns; j++)
        for (int64_t i = 0; i < rows; i++) {
            float value = gemm.alpha * tile[j][i];
            if (gemm.beta != 0)
                value += gemm.beta * get(&gemm.c, row + i, column + j);
            if (gemm.bias.data)
                value += get(&gemm.bias, row + i, column + j);
            set(&gemm.d, row + i, column + j, value);
        }
}

void sim_gemm(const SimGemm *gemm) {
    SimMatrix b_transposed = {gemm->b.data, gemm->b.dtype, gemm->b.column_step, gemm->b.row_step};
    float *a = pack(gemm, gemm->a, gemm->m, TILE_ROWS);
    float *b = pack(gemm, b_transposed, gemm->n, TILE_COLUMNS);
    for (int64_t row = 0; row < gemm->m; row += TILE_ROWS)
        for (int64_t column = 0; column < gemm->n; column += TILE_COLUMNS) {
            float tile[TILE_COLUMNS][TILE_ROWS];
            multiply_panels(a + row * gemm->k, b + column * gemm->k, gemm->k, tile);
            store_tile(*gemm, row, column, tile);
        }
    free(a);
    free(b);
}
