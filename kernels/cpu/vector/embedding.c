#include "kernels/cpu/vector/declarations.h"

void VARIANT(embedding_forward)(const EmbeddingForward *op) {
    size_t bytes = (size_t)(op->width * dtype_size(op->dtype));
#pragma omp parallel for if (op->tokens * op->width > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++) {
        int64_t row = op->ids[t] - op->first_id;
        void *out = dtype_at(op->dtype, op->out, t * op->width);
        if (row >= 0 && row < op->table_rows)
            memcpy(out, dtype_at(op->dtype, op->table, row * op->width), bytes);
        else if (!op->keeps_others)
            memset(out, 0, bytes);
    }
}

/* The first token of each run of equal ids sums the whole run. */
void VARIANT(embedding_backward)(const EmbeddingBackward *op) {
    const int64_t width = op->width;
#pragma omp parallel for schedule(dynamic, 64) if (op->tokens * width > PARALLEL_ELEMENTS)
    for (int64_t first = 0; first < op->tokens; first++) {
        int32_t id = op->ids[op->order[first]];
        int64_t row = id - op->first_id, end = first;
        if (row < 0 || row >= op->table_rows || (first > 0 && op->ids[op->order[first - 1]] == id))
            continue;
        while (end < op->tokens && op->ids[op->order[end]] == id)
            end++;
        for (int64_t i = 0; i < width; i += LANES) {
            Floats sum = {0};
            for (int64_t at = first; at < end; at++)
                sum += load_some(op->dtype, op->d_out, op->order[at] * width + i, width - i);
            sum += load_some(op->gradient_dtype, op->d_table, row * width + i, width - i);
            store_some(op->gradient_dtype, op->d_table, row * width + i, width - i, sum);
        }
    }
}

void VARIANT(one_hot)(const OneHot *op) {
    for (int64_t t = 0; t < op->tokens; t++)
        for (int64_t column = 0; column < op->width; column++)
            store_one(op->dtype, op->out, t * op->width + column, op->ids[t] == column);
}
