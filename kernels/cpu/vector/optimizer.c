#include "kernels/cpu/vector/declarations.h"
#include "kernels/cpu/vector/noise.h"

/* A fixed number of parts keeps the sum the same on any number of threads. */
enum { SUM_PARTS = 256, SUM_RUN = 32 * LANES };

void VARIANT(square_sum)(const SquareSum *op) {
    const DType dtype = op->dtype;
    const int64_t count = op->count, share = round_up(divide_up(count, SUM_PARTS), SUM_RUN);
    double parts[SUM_PARTS];
#pragma omp parallel for if (count > PARALLEL_ELEMENTS)
    for (int part = 0; part < SUM_PARTS; part++) {
        double sum = 0;
        for (int64_t run = part * share; run < min64((part + 1) * share, count); run += SUM_RUN) {
            Floats squares = {0};
            for (int64_t i = run; i < min64(run + SUM_RUN, count); i += LANES) {
                Floats x = load_some(dtype, op->x, i, count - i);
                squares += x * x;
            }
            sum += lane_sum(squares);
        }
        parts[part] = sum;
    }
    double sum = 0;
    for (int part = 0; part < SUM_PARTS; part++)
        sum += parts[part];
    op->totals->gradient_squares += sum;
}

typedef struct {
    Floats first, second;
    Floats quotient; /* first / (√(second, corrected) + ε) */
} Moments;

/* Worked out in fp64 and then rounded: 1 − β2 in fp32 would lose half its digits. */
typedef struct {
    float gradient_scale, rest1, beta2, rest2, inverse2, epsilon;
} AdamFactors;

static AdamFactors factors_of(const AdamW *op) {
    return (AdamFactors){.gradient_scale = op->state->gradient_scale,
                         .rest1 = (float)(1 - op->beta1),
                         .beta2 = (float)op->beta2,
                         .rest2 = (float)(1 - op->beta2),
                         .inverse2 = 1 / op->state->correction2,
                         .epsilon = (float)op->epsilon};
}

INLINE Moments next_moments(const AdamW *op, AdamFactors by, int64_t i) {
    int64_t left = op->count - i;
    Floats g = load_some(op->gradient_dtype, op->gradient, i, left) * by.gradient_scale;
    Floats first = load_some(op->state_dtype, op->first, i, left);
    first += (g - first) * by.rest1;
    Floats second = load_some(op->state_dtype, op->second, i, left) * by.beta2 + g * g * by.rest2;
    return (Moments){first, second, first / (square_root(second) * by.inverse2 + by.epsilon)};
}

void VARIANT(adamw)(const AdamW *shared) {
    const AdamW op = *shared;
    if (op.state->skip)
        return;
    const double lr = adamw_rate(&op);
    const float kept = (float)(1 - lr * op.weight_decay),
                step = (float)(lr / op.state->correction1);
    const AdamFactors factors = factors_of(&op);
#pragma omp parallel for firstprivate(op) if (op.count > PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < op.count; i += LANES) {
        int64_t left = op.count - i;
        Moments next = next_moments(&op, factors, i);
        Floats master = load_some(op.state_dtype, op.master, i, left) * kept - step * next.quotient;
        if (op.state_dtype == DTYPE_BF16) {
            store_with_noise(&shared->rounding, i, left, 3,
                             (void *[]){op.master, op.first, op.second},
                             (Floats[]){master, next.first, next.second});
            continue;
        }
        store_some(DTYPE_F32, op.master, i, left, master);
        store_some(DTYPE_F32, op.first, i, left, next.first);
        store_some(DTYPE_F32, op.second, i, left, next.second);
        if (op.weight)
            store_some(op.weight_dtype, op.weight, i, left, master);
    }
}

void VARIANT(lamb_squares)(const AdamW *shared) {
    const AdamW op = *shared;
    if (op.state->skip)
        return;
    const AdamFactors factors = factors_of(&op);
    const float decay = (float)op.weight_decay, inverse1 = 1 / op.state->correction1;
    const int64_t share = round_up(divide_up(op.count, SUM_PARTS), SUM_RUN);
    LambSquares parts[SUM_PARTS] = {0};
#pragma omp parallel for firstprivate(op) if (op.count > PARALLEL_ELEMENTS)
    for (int part = 0; part < SUM_PARTS; part++)
        for (int64_t run = part * share; run < min64((part + 1) * share, op.count);
             run += SUM_RUN) {
            Floats weights = {0}, updates = {0};
            for (int64_t i = run; i < min64(run + SUM_RUN, op.count); i += LANES) {
                Floats p = load_some(op.state_dtype, op.master, i, op.count - i);
                Floats u = next_moments(&op, factors, i).quotient * inverse1 + p * decay;
                weights += p * p;
                updates += u * u;
            }
            parts[part].weights += lane_sum(weights);
            parts[part].update += lane_sum(updates);
        }
    for (int part = 0; part < SUM_PARTS; part++) {
        op.lamb->weights += parts[part].weights;
        op.lamb->update += parts[part].update;
    }
}

void VARIANT(accumulate)(const Accumulate *shared) {
    const Accumulate op = *shared;
#pragma omp parallel for firstprivate(op) if (op.count > PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < op.count; i += LANES) {
        int64_t left = op.count - i;
        Floats sum = load_some(op.dtype, op.sum, i, left) + load_some(op.dtype, op.x, i, left);
        if (op.dtype == DTYPE_BF16)
            store_with_noise(&shared->rounding, i, left, 1, (void *[]){op.sum}, (Floats[]){sum});
        else
            store_some(DTYPE_F32, op.sum, i, left, sum);
    }
}
