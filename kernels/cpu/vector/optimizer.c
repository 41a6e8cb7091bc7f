#include "kernels/cpu/vector/declarations.h"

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

/* Stores up to three vectors in bf16 arrays, each with its own 16 bits of an element's noise. */
static void store_with_noise(const Rounding *rounding, int64_t i, int64_t left, int arrays,
                             void *const to[], const Floats values[]) {
    for (int lane = 0; lane < min64(LANES, left); lane++) {
        uint64_t noise = rounding_bits(rounding, i + lane);
        for (int a = 0; a < arrays; a++)
            ((Bf16 *)to[a])[i + lane] =
                bf16_from_float_with_noise(values[a][lane], (uint32_t)(noise >> (16 * a)));
    }
}

void VARIANT(adamw)(const AdamW *shared) {
    const AdamW op = *shared;
    const StepState state = *op.state;
    if (state.skip)
        return;
    const float kept = (float)(1 - op.lr * op.weight_decay);
    const float step = (float)(op.lr / state.correction1), epsilon = (float)op.epsilon;
    const float rest1 = (float)(1 - op.beta1), rest2 = (float)(1 - op.beta2);
    const float beta2 = (float)op.beta2, inverse2 = 1 / state.correction2;
#pragma omp parallel for firstprivate(op) if (op.count > PARALLEL_ELEMENTS)
    for (int64_t i = 0; i < op.count; i += LANES) {
        int64_t left = op.count - i;
        Floats g = load_some(op.gradient_dtype, op.gradient, i, left) * state.gradient_scale;
        Floats first = load_some(op.state_dtype, op.first, i, left);
        first += (g - first) * rest1;
        Floats second = load_some(op.state_dtype, op.second, i, left) * beta2 + g * g * rest2;
        Floats master = load_some(op.state_dtype, op.master, i, left) * kept -
                        step * (first / (square_root(second) * inverse2 + epsilon));
        if (op.state_dtype == DTYPE_BF16) {
            store_with_noise(&shared->rounding, i, left, 3,
                             (void *[]){op.master, op.first, op.second},
                             (Floats[]){master, first, second});
            continue;
        }
        store_some(DTYPE_F32, op.master, i, left, master);
        store_some(DTYPE_F32, op.first, i, left, first);
        store_some(DTYPE_F32, op.second, i, left, second);
        if (op.weight)
            store_some(op.weight_dtype, op.weight, i, left, master);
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
