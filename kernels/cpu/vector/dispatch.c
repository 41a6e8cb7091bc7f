/* Rows on their way between the tokens' order and the experts'. */
#include "kernels/cpu/vector/declarations.h"

void VARIANT(sort_choices)(const SortChoices *op) {
    memset(op->sizes, 0, (size_t)op->experts * sizeof *op->sizes);
    for (int64_t i = 0; i < op->count; i++)
        op->places[i] = op->choices[i] == NOT_ROUTED ? NOT_ROUTED : op->sizes[op->choices[i]]++;
    int32_t firsts[ROUTE_MAX_EXPERTS];
    for (int32_t expert = 0, before = 0; expert < op->experts; before += op->sizes[expert++])
        firsts[expert] = before;
    for (int64_t i = 0; i < op->count; i++)
        if (op->choices[i] != NOT_ROUTED)
            op->places[i] += firsts[op->choices[i]];
}

void VARIANT(dispatch)(const Dispatch *op) {
    const size_t bytes = (size_t)(op->width * dtype_size(op->dtype));
#pragma omp parallel for if (op->tokens * op->chosen * op->width > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++)
        for (int64_t j = 0; j < routed_rows(op->places, t, op->chosen); j++)
            memcpy(dtype_at(op->dtype, op->sorted, op->places[t * op->chosen + j] * op->width),
                   dtype_at(op->dtype, op->in, t * op->width), bytes);
}

static float shared_factor(const Combine *op, int64_t t) {
    return op->gate ? sigmoid(splat(load_one(op->dtype, op->gate, t)))[0] : 1;
}

INLINE void combine_token(DType dtype, Combine op, int64_t t) {
    const int64_t width = op.width, rows = routed_rows(op.places, t, op.chosen);
    const float factor = shared_factor(&op, t);
    for (int64_t i = 0; i < width; i += LANES) {
        Floats sum = {0};
        if (op.shared)
            sum = factor * load_some(dtype, op.shared, t * width + i, width - i);
        for (int64_t j = t * op.chosen; j < t * op.chosen + rows; j++)
            sum += (op.weights ? op.weights[j] : 1) *
                   load_some(dtype, op.sorted, op.places[j] * width + i, width - i);
        store_some(dtype, op.out, t * width + i, width - i, sum);
    }
}

void VARIANT(combine_forward)(const Combine *op) {
#pragma omp parallel for if (op->tokens * op->chosen * op->width > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++)
        if (op->dtype == DTYPE_F32)
            combine_token(DTYPE_F32, *op, t);
        else
            combine_token(WITH_F16 ? op->dtype : DTYPE_BF16, *op, t);
}

/* Replaces a term of a token's sum with its gradient, and gives that of its weight. */
static float term_gradient(DType dtype, int64_t width, const void *d_out, float weight,
                           void *term) {
    Floats products = {0};
    for (int64_t i = 0; i < width; i += LANES) {
        const Floats d = load_some(dtype, d_out, i, width - i);
        products += d * load_some(dtype, term, i, width - i);
        store_some(dtype, term, i, width - i, weight * d);
    }
    return lane_sum(products);
}

void VARIANT(combine_backward)(const Combine *op) {
    const DType dtype = op->dtype;
    const int64_t width = op->width, chosen = op->chosen;
#pragma omp parallel for if (op->tokens * chosen * width > PARALLEL_ELEMENTS)
    for (int64_t t = 0; t < op->tokens; t++) {
        const void *d_out = dtype_at(dtype, op->d_out, t * width);
        for (int64_t j = t * chosen; j < t * chosen + routed_rows(op->places, t, chosen); j++)
            op->d_weights[j] = term_gradient(dtype, width, d_out, op->weights[j],
                                             dtype_at(dtype, op->sorted, op->places[j] * width));
        if (!op->shared)
            continue;
        const float factor = shared_factor(op, t);
        const float d_factor =
            term_gradient(dtype, width, d_out, factor, dtype_at(dtype, op->shared, t * width));
        if (op->gate)
            store_one(dtype, op->gate, t, d_factor * factor * (1 - factor));
    }
}
