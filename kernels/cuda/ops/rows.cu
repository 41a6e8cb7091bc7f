/* Rows that repeat along the tokens, as biases and learned positions do. An item is one pack. */
#include "kernels/cuda/common/shares.cuh"

template <typename T>
static __global__ void add_rows(AddRows op) {
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t token = item / packs, column = item % packs * PACK;
        const Pack<T> in = load((const T *)op.in + token * op.width, column, op.width);
        const int64_t position = document_position(&op.documents, op.first + token, op.period);
        const Pack<T> row = load((const T *)op.rows + position * op.width, column, op.width);
        float out[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            out[i] = in[i] + row[i];
        store((T *)op.out + token * op.width, column, op.width, out);
    }
}

extern "C" void launch_add_rows(cudaStream_t stream, const AddRows *op) {
    auto kernel = FOR_DTYPE(op->dtype, add_rows);
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op);
}

/* `sums` is [parts, period, width], and a part takes every parts-th of a row's tokens. With
 * documents there is one part, which may have fewer rows. */
template <typename T, typename G>
static __global__ void sum_rows(SumRows op, int64_t parts) {
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, parts * sum_rows_count(&op) * packs) {
        const int64_t row = item / packs, column = item % packs * PACK;
        float sum[PACK] = {};
        for (int64_t token =
                 sum_rows_find_token(&op, row % op.period, 0) + row / op.period * op.period;
             token < op.tokens;
             token = sum_rows_next_token(&op, row, token) + (parts - 1) * op.period) {
            const Pack<T> x = load((const T *)op.x + token * op.width, column, op.width);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                sum[i] += x[i];
        }
        G *out = (G *)op.sums + row * op.width;
        const Pack<G> old = load(out, column, op.accumulate ? op.width : 0);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sum[i] += old[i];
        store(out, column, op.width, sum);
    }
}

static void launch_parts(cudaStream_t stream, const SumRows &op, int64_t parts) {
    auto kernel = FOR_DTYPES(op.dtype, op.gradient_dtype, sum_rows);
    LAUNCH_FLAT(kernel, parts * sum_rows_count(&op) * divide_up(op.width, PACK), stream, op, parts);
}

/* Where the sums alone are too few to fill a GPU, their terms are divided into parts too. */
extern "C" void launch_sum_rows(cudaStream_t stream, const SumRows *op, void *scratch) {
    constexpr int64_t FEWEST_TERMS = 8;
    const int64_t items = op->period * divide_up(op->width, PACK);
    const int64_t parts =
        min64(op->tokens / op->period / FEWEST_TERMS, min64(SHARING_THREADS / items, MAX_SHARES));
    if (parts <= 1 || op->documents.starts)
        return launch_parts(stream, *op, 1);
    SumRows shared = *op;
    shared.gradient_dtype = DTYPE_F32, shared.sums = scratch, shared.accumulate = false;
    launch_parts(stream, shared, parts);
    launch_sum_shares(stream, {(float *)scratch, parts, op->period * op->width, op->gradient_dtype,
                               op->sums, op->accumulate});
}
