#include "kernels/cpu/vector/declarations.h"

void VARIANT(sinks_forward)(const AttentionSinks *op) {
    const DType dtype = op->dtype;
    const int64_t size = op->value_size, tokens = op->batch * op->seq_len;
#pragma omp parallel for if (tokens * op->heads * size > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < tokens; t++)
        for (int64_t head = 0; head < op->heads; head++) {
            float *log_sum_exp = sinks_log_sum_exp(op, t, head);
            const float sink = load_one(dtype, op->sinks, head);
            const Floats kept = sigmoid(splat(*log_sum_exp - sink));
            *log_sum_exp = log_add_exp(*log_sum_exp, sink);
            void *out = dtype_at(dtype, op->out, (t * op->heads + head) * size);
            for (int64_t d = 0; d < size; d += LANES)
                store_some(dtype, out, d, size - d, load_some(dtype, out, d, size - d) * kept);
        }
}

void VARIANT(sinks_backward)(const AttentionSinks *op) {
    const DType dtype = op->dtype;
    const int64_t size = op->value_size, tokens = op->batch * op->seq_len;
#pragma omp parallel for if (tokens * op->heads * size > PARALLEL_ELEMENTS)
    for (int64_t head = 0; head < op->heads; head++) {
        const float sink = load_one(dtype, op->sinks, head);
        double sum = op->accumulate ? load_one(op->gradient_dtype, op->d_sinks, head) : 0;
        for (int64_t t = 0; t < tokens; t++) {
            const int64_t first = (t * op->heads + head) * size;
            Floats dot = {0};
            for (int64_t d = 0; d < size; d += LANES)
                dot += load_some(dtype, op->out, first + d, size - d) *
                       load_some(dtype, op->d_out, first + d, size - d);
            sum -= expf(sink - *sinks_log_sum_exp(op, t, head)) * lane_sum(dot);
        }
        store_one(op->gradient_dtype, op->d_sinks, head, (float)sum);
    }
}
