/* Rows on their way between the tokens' order and the experts'. */
#include "kernels/cuda/common/threads.cuh"

/* The sort counts, and then places. In both a block takes a part of the choices, and each of its
 * threads walks through them in order for one expert: that is stable, and needs no atomics. */
constexpr int SMALLEST_SORT_PART = 128;

static __global__ void count_choices(SortChoices op, int64_t part_size, int32_t *counts) {
    const int expert = threadIdx.x;
    const int64_t first = blockIdx.x * part_size, end = min64(first + part_size, op.count);
    int32_t count = 0;
#pragma unroll 8
    for (int64_t i = first; i < end; i++)
        count += op.choices[i] == expert;
    if (expert < op.experts)
        counts[blockIdx.x * op.experts + expert] = count;
}

static __global__ void place_choices(SortChoices op, int64_t part_size, const int32_t *counts) {
    __shared__ int32_t sizes[ROUTE_MAX_EXPERTS];
    const int expert = threadIdx.x;
    int32_t size = 0, place = 0;
    for (unsigned part = 0; expert < op.experts && part < gridDim.x; part++) {
        const int32_t count = counts[part * op.experts + expert];
        size += count;
        place += part < blockIdx.x ? count : 0;
    }
    sizes[expert] = size;
    __syncthreads();
    if (expert >= op.experts)
        return;
    if (blockIdx.x == 0)
        op.sizes[expert] = size;
    for (int before = 0; before < expert; before++)
        place += sizes[before];
    const int64_t first = blockIdx.x * part_size, end = min64(first + part_size, op.count);
    for (int64_t i = first; i < end; i++) {
        const int32_t choice = op.choices[i];
        if (choice == expert)
            op.places[i] = place++;
        else if (choice == NOT_ROUTED && expert == 0)
            op.places[i] = NOT_ROUTED;
    }
}

extern "C" void launch_sort_choices(cudaStream_t stream, const SortChoices *op, void *scratch) {
    const int64_t part_size = max64(divide_up(op->count, SORT_PARTS), SMALLEST_SORT_PART);
    const unsigned parts = grid_for(divide_up(op->count, part_size));
    const unsigned threads = block_for(op->experts, MAX_BLOCK);
    LAUNCH(count_choices, parts, threads, 0, stream, *op, part_size, (int32_t *)scratch);
    LAUNCH(place_choices, parts, threads, 0, stream, *op, part_size, (const int32_t *)scratch);
}

/* An item is one pack of a token's row, which is read once. */
template <typename T>
static __global__ void dispatch(Dispatch op) {
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t t = item / packs, column = item % packs * PACK;
        const Pack<T> values = load((const T *)op.in + t * op.width, column, op.width);
        for (int64_t j = 0, rows = routed_rows(op.places, t, op.chosen); j < rows; j++)
            store((T *)op.sorted + op.places[t * op.chosen + j] * op.width, column, op.width,
                  values);
    }
}

extern "C" void launch_dispatch(cudaStream_t stream, const Dispatch *op) {
    auto kernel = FOR_DTYPE(op->dtype, dispatch);
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op);
}

template <typename T>
static __device__ float shared_factor(const Combine &op, int64_t t) {
    return op.gate ? sigmoid(to_float(((const T *)op.gate)[t])) : 1;
}

template <typename T>
static __global__ void combine_forward(Combine op) {
    constexpr int AHEAD = 4; /* loads in flight */
    const int64_t packs = divide_up(op.width, PACK);
    FOR_EACH_ITEM(item, op.tokens * packs) {
        const int64_t t = item / packs, column = item % packs * PACK;
        float sum[PACK] = {};
        if (op.shared) {
            const Pack<T> shared = load((const T *)op.shared + t * op.width, column, op.width);
            const float factor = shared_factor<T>(op, t);
#pragma unroll
            for (int i = 0; i < PACK; i++)
                sum[i] = factor * shared[i];
        }
        const int64_t end = t * op.chosen + routed_rows(op.places, t, op.chosen);
        for (int64_t first = t * op.chosen; first < end; first += AHEAD) {
            Pack<T> terms[AHEAD] = {};
            float weights[AHEAD] = {};
#pragma unroll
            for (int j = 0; j < AHEAD; j++)
                if (first + j < end) {
                    terms[j] = load((const T *)op.sorted + op.places[first + j] * op.width, column,
                                    op.width);
                    weights[j] = op.weights ? op.weights[first + j] : 1;
                }
#pragma unroll
            for (int j = 0; j < AHEAD * PACK; j++)
                sum[j % PACK] += weights[j / PACK] * terms[j / PACK][j % PACK];
        }
        store((T *)op.out + t * op.width, column, op.width, sum);
    }
}

extern "C" void launch_combine_forward(cudaStream_t stream, const Combine *op) {
    auto kernel = FOR_DTYPE(op->dtype, combine_forward);
    LAUNCH_FLAT(kernel, op->tokens * divide_up(op->width, PACK), stream, *op);
}

/* A warp replaces a term of token t's sum with its gradient, and gets that of its weight. */
template <typename T>
static __device__ float term_gradient(const Combine &op, int64_t t, float weight, T *term) {
    float products = 0;
    for (int64_t column = threadIdx.x % WARP * PACK; column < op.width; column += WARP * PACK) {
        const Pack<T> d_out = load((const T *)op.d_out + t * op.width, column, op.width);
        const Pack<T> values = load(term, column, op.width);
        float d_term[PACK];
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            products += d_out[i] * values[i];
            d_term[i] = weight * d_out[i];
        }
        store(term, column, op.width, d_term);
    }
    return lanes_reduce(products, Sum());
}

/* The warps of a token's terms are neighbours, so that its d_out comes from memory once. */
template <typename T>
static __global__ void combine_backward(Combine op, int64_t terms) {
    const bool leads = threadIdx.x % WARP == 0;
    FOR_EACH_ITEM(item, op.tokens * terms * WARP) {
        const int64_t t = item / WARP / terms, term = item / WARP % terms, j = t * op.chosen + term;
        if (term == op.chosen) {
            const float factor = shared_factor<T>(op, t);
            const float d_factor = term_gradient(op, t, factor, (T *)op.shared + t * op.width);
            if (leads && op.gate)
                set_rounded((T *)op.gate + t, d_factor * factor * (1 - factor));
        } else if (op.places[j] != NOT_ROUTED) {
            const float d_weight =
                term_gradient(op, t, op.weights[j], (T *)op.sorted + op.places[j] * op.width);
            if (leads)
                op.d_weights[j] = d_weight;
        }
    }
}

extern "C" void launch_combine_backward(cudaStream_t stream, const Combine *op) {
    auto kernel = FOR_DTYPE(op->dtype, combine_backward);
    const int64_t terms = op->chosen + (op->shared != NULL);
    LAUNCH_FLAT(kernel, op->tokens * terms * WARP, stream, *op, terms);
}
