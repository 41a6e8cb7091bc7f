/* The operations that turn a step's gradients into new weights. operations.h has the conventions.
 */
#pragma once

#include "kernels/operations/loss.h"

/* totals->gradient_squares += Σ x². */
typedef struct {
    DType dtype;
    int64_t count;
    const void *x;
    StepTotals *totals;
} SquareSum;

typedef struct {
    double squares, magnitudes; /* Σ x² and Σ |x| */
    double largest;             /* of |x|, leaving NaN out */
    double nonzeros;            /* a NaN is one */
} Measures;

HOST_DEVICE void measures_add(Measures *totals, const Measures *more) {
    totals->squares += more->squares;
    totals->magnitudes += more->magnitudes;
    totals->largest = more->largest > totals->largest ? more->largest : totals->largest;
    totals->nonzeros += more->nonzeros;
}

/* Adds the measures of x to the totals. */
typedef struct {
    DType dtype;
    int64_t count;
    const void *x;
    Measures *totals;
} Measure;

/* The optimizer's scalars. They live on the device, so that no step waits for the host. */
typedef struct {
    int64_t updates;       /* Adam's count */
    int64_t skipped_steps; /* in the whole run */
    int64_t skip;          /* 1 if this step changes nothing */
    double loss, gradient_norm, targets;
    float gradient_scale;
    float correction1, correction2; /* 1 − β1^updates and sqrt(1 − β2^updates) */
    /* A spike is also `skip`, and counts among `skipped_steps`. */
    int64_t spike, spikes;
    int64_t averaged;    /* finite steps that have gone into typical_norm */
    double typical_norm; /* a running mean of gradient_norm, with spikes cut to their limit */
    StepTotals totals;   /* of this step */
    LossScale loss_scale;
    float used_loss_scale; /* by this step; 0 in a run that does not scale */
    bool overflowed;       /* its scaled gradients were not finite, although its loss was */
    bool seeking_scale;    /* and that was in the search for the run's first scale */
} StepState;

/* Turns the totals into the state as step_state_advance() says, and zeroes the totals. */
typedef struct {
    StepTotals *totals;
    StepState *state;
    double nominal_targets; /* the loss gradient was scaled by 1 / nominal_targets */
    double clip;            /* 0 for none */
    double beta1, beta2;
    double spike_factor; /* a norm over this times the typical one is a spike; 0 for never */
    bool moves_loss_scale;
} StepDecide;

/* Where an array's elements lie in their logical tensor, which keys stochastic rounding so that the
 * layout does not change it. The array is elements `first` onwards of a box that is box_columns
 * wide and starts at element `origin` of a tensor that is tensor_columns wide. */
typedef struct {
    uint64_t key;
    int64_t origin, first, box_columns, tensor_columns;
} Rounding;

/* Four 16-bit noises for element i of the array. */
HOST_DEVICE uint64_t rounding_bits(const Rounding *rounding, int64_t i) {
    int64_t position = rounding->first + i;
    if (rounding->box_columns != rounding->tensor_columns)
        position +=
            position / rounding->box_columns * (rounding->tensor_columns - rounding->box_columns);
    return random_bits(rounding->key, (uint64_t)(rounding->origin + position));
}

typedef struct LambSquares LambSquares; /* see optimizers.h */

/* torch.optim.AdamW on gradient · state->gradient_scale; nothing is written if state->skip.
 *
 * With F32 state, `weight`, if not NULL, receives the new master rounded to nearest. With BF16
 * state, the master, `first` and `second` are rounded by bf16_from_float_with_noise() with bits
 * 0–15, 16–31 and 32–47 of rounding_bits(), after the update has used their fp32 values. */
typedef struct {
    DType state_dtype, gradient_dtype; /* F32 or BF16 */
    DType weight_dtype;                /* BF16 or F16 */
    int64_t count;
    void *master, *first, *second; /* [count] of state_dtype: the weight and its two moments */
    void *weight;                  /* [count] of weight_dtype; NULL with BF16 state */
    const void *gradient;          /* [count] of gradient_dtype */
    const StepState *state;
    double lr, beta1, beta2, epsilon, weight_decay;
    Rounding rounding;
    LambSquares *lamb; /* or NULL; the rate is adamw_rate() */
} AdamW;

/* sum += x, in F32 or BF16. A BF16 sum is rounded with bits 0–15 of rounding_bits(). */
typedef struct {
    DType dtype;
    int64_t count;
    const void *x;
    void *sum;
    Rounding rounding;
} Accumulate;
