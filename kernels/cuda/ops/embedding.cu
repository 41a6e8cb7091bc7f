/* The embedding. An item is one pack of one token's row. */
#include "kernels/cuda/common/threads.cuh"

template <typename T>
static __global__ void embedding_forward(EmbeddingForward op) {
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t token = item / packs, column = item % packs * PACK;
        const int64_t row = op.ids[token] - op.first_id;
        Pack<T> values = {};
        if (0 <= row && row < op.table_rows)
            values = load((const T *)op.table + row * op.width, column, op.width);
        else if (op.keeps_others)
            continue;
        store((T *)op.out + token * op.width, column, op.width, values);
    }
}

extern "C" void launch_embedding_forward(cudaStream_t stream, const EmbeddingForward *op) {
    auto kernel = FOR_DTYPE(op->dtype, embedding_forward);
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op);
}

/* Where, in `order`, the run of `id` that begins at `begin` ends. Most runs are one token long, so
 * the search doubles its step and then halves it. */
static __device__ int64_t run_end(const EmbeddingBackward &op, int64_t begin, int32_t id) {
    int64_t last = begin, step = 1;
    for (; last + step < op.tokens && op.ids[op.order[last + step]] == id; step *= 2)
        last += step;
    for (step /= 2; step > 0; step /= 2)
        if (last + step < op.tokens && op.ids[op.order[last + step]] == id)
            last += step;
    return last + 1;
}

/* Equal ids are neighbours in `order`, and the threads of the first of them sum them all. */
template <typename T, typename G>
static __global__ void embedding_backward(EmbeddingBackward op) {
    constexpr int AHEAD = 4; /* loads in flight, which a frequent token's long run needs */
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t begin = item / packs, column = item % packs * PACK;
        const int32_t id = op.ids[op.order[begin]];
        const int64_t row = id - op.first_id;
        if (row < 0 || row >= op.table_rows || (begin > 0 && op.ids[op.order[begin - 1]] == id))
            continue;

        float sum[PACK] = {};
        for (int64_t place = begin, end = run_end(op, begin, id); place < end; place += AHEAD) {
            Pack<T> terms[AHEAD] = {};
#pragma unroll
            for (int j = 0; j < AHEAD; j++)
                if (place + j < end)
                    terms[j] = load((const T *)op.d_out + op.order[place + j] * op.width, column,
                                    op.width);
#pragma unroll
            for (int j = 0; j < AHEAD * PACK; j++)
                sum[j % PACK] += terms[j / PACK][j % PACK];
        }
        G *d_row = (G *)op.d_table + row * op.width;
        const Pack<G> old = load(d_row, column, op.width);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            sum[i] += old[i];
        store(d_row, column, op.width, sum);
    }
}

extern "C" void launch_embedding_backward(cudaStream_t stream, const EmbeddingBackward *op) {
    auto kernel = FOR_DTYPES(op->dtype, op->gradient_dtype, embedding_backward);
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op);
}

template <typename T>
static __global__ void one_hot(OneHot op) {
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t token = item / packs, column = item % packs * PACK;
        float out[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++)
            out[i] = op.ids[token] == column + i;
        store((T *)op.out + token * op.width, column, op.width, out);
    }
}

extern "C" void launch_one_hot(cudaStream_t stream, const OneHot *op) {
    auto kernel = FOR_DTYPE(op->dtype, one_hot);
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op);
}
