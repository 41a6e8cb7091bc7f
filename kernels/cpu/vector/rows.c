#include "kernels/cpu/vector/declarations.h"

void VARIANT(add_rows)(const AddRows *op) {
    const DType dtype = op->dtype;
    const int64_t width = op->width;
#pragma omp parallel for if (op->tokens * width > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++) {
        const void *in = dtype_at(dtype, op->in, t * width);
        const int64_t position = document_position(&op->documents, op->first + t, op->period);
        const void *row = dtype_at(dtype, op->rows, position * width);
        void *out = dtype_at(dtype, op->out, t * width);
        for (int64_t i = 0; i < width; i += LANES)
            store_some(dtype, out, i, width - i,
                       load_some(dtype, in, i, width - i) + load_some(dtype, row, i, width - i));
    }
}

/* A task sums a band of columns that is wide enough for its rows to be fetched ahead. */
enum { BAND = 256 };

static void sum_band(SumRows op, int64_t row, int64_t column) {
    const int64_t count = min64(BAND, op.width - column);
    Floats sums[BAND / LANES] = {0};
    for (int64_t t = sum_rows_find_token(&op, row, 0); t < op.tokens;
         t = sum_rows_next_token(&op, row, t))
        for (int64_t i = 0; i < count; i += LANES)
            sums[i / LANES] += load_some(op.dtype, op.x, t * op.width + column + i, count - i);
    void *out = dtype_at(op.gradient_dtype, op.sums, row * op.width + column);
    for (int64_t i = 0; i < count; i += LANES) {
        if (op.accumulate)
            sums[i / LANES] += load_some(op.gradient_dtype, out, i, count - i);
        store_some(op.gradient_dtype, out, i, count - i, sums[i / LANES]);
    }
}

void VARIANT(sum_rows)(const SumRows *op) {
    const int64_t bands = divide_up(op->width, BAND);
#pragma omp parallel for if (op->tokens * op->width > PARALLEL_ELEMENTS)
    for (int64_t task = 0; task < sum_rows_count(op) * bands; task++)
        sum_band(*op, task / bands, task % bands * BAND);
}

void VARIANT(grouped_sum_rows)(const GroupedSumRows *op) {
#pragma omp parallel if (row_groups_total(op->groups) * op->width > PARALLEL_ELEMENTS)
    for (int64_t group = 0, first = 0; group < op->groups.count;
         first += op->groups.sizes[group++]) {
        const SumRows part = {.dtype = op->dtype,
                              .gradient_dtype = op->gradient_dtype,
                              .tokens = op->groups.sizes[group],
                              .width = op->width,
                              .period = 1,
                              .x = dtype_at(op->dtype, op->x, first * op->width),
                              .sums = dtype_at(op->gradient_dtype, op->sums, group * op->width),
                              .accumulate = op->accumulate};
#pragma omp for schedule(dynamic) nowait
        for (int64_t column = 0; column < op->width; column += BAND)
            sum_band(part, 0, column);
    }
}
