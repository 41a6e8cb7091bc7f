/* What LAMB and Muon need besides AdamW and matmuls. operations.h has the conventions. */
#pragma once

#include "kernels/operations/update.h"

/* Of a whole tensor: Σ p² and Σ u², where u = m̂ / (√v̂ + ε) + weight_decay · p.
 *
 * AdamW is p −= lr · u, so LAMB is AdamW at the rate lr · ‖p‖ / ‖u‖. lamb_squares takes the
 * arguments of that update and adds their part of the two sums to `lamb`. It changes nothing else,
 * and nothing at all if state->skip. */
struct LambSquares {
    double weights, update;
};

HOST_DEVICE double adamw_rate(const AdamW *op) {
    const LambSquares *sums = op->lamb;
    return sums && sums->weights > 0 && sums->update > 0
               ? op->lr * sqrt(sums->weights / sums->update)
               : op->lr;
}

/* With g = gradient · state->gradient_scale: momentum = β · momentum + (1 − β) · g, and then
 * direction = β · momentum + (1 − β) · g, which is Nesterov's. A BF16 momentum is rounded as
 * AdamW's first moment is. If state->skip, the momentum stays and the direction is zero. */
typedef struct {
    DType state_dtype, gradient_dtype;
    int64_t count;
    void *momentum;       /* [count] of state_dtype */
    const void *gradient; /* [count] of gradient_dtype */
    Bf16 *direction;      /* [count] */
    const StepState *state;
    double beta;
    Rounding rounding;
} MuonMomentum;

/* out = (x_factor · x + y_factor · y) / muon_divisor(): all that the Newton-Schulz iteration does
 * between its matmuls. */
typedef struct {
    int64_t rows, columns;
    const Bf16 *x;
    const float *y; /* dense, or NULL for zeros */
    Bf16 *out;      /* may be x */
    int64_t x_stride, out_stride;
    float x_factor, y_factor;
    const Measures *norm; /* or NULL */
} MuonMix;

#define MUON_LEAST_NORM 1e-7f

/* The norm in bf16, as torch.optim.Muon has it. */
HOST_DEVICE float muon_divisor(const MuonMix *op) {
    return op->norm ? bf16_to_float(
                          bf16_from_float(fmaxf((float)sqrt(op->norm->squares), MUON_LEAST_NORM)))
                    : 1;
}

/* master = master · (1 − lr · weight_decay) − lr · factor · direction, stored as AdamW stores it.
 * Nothing is written if state->skip. */
typedef struct {
    DType state_dtype, weight_dtype;
    int64_t count;
    void *master;          /* [count] of state_dtype */
    void *weight;          /* [count] of weight_dtype, or NULL */
    const Bf16 *direction; /* [count] */
    const StepState *state;
    double lr, factor, weight_decay;
    Rounding rounding;
} MuonUpdate;
