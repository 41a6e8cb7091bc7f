/* The arguments of an operation that change from step to step, or from micro-batch to micro-batch.
 *
 * A graph freezes its kernels' arguments. So an operation that goes into one has these taken out,
 * and its kernel is given their address on the device and puts them back. With NULL for that
 * address the operation is whole. Either way the kernel computes with the same values.
 */
#pragma once

#include "kernels/operations/distillation.h"
#include "kernels/operations/optimizers.h"

typedef struct {
    uint64_t key; /* of dropout, or of stochastic rounding */
    int64_t first_sequence;
    double number; /* the loss's scale, the nominal targets or the learning rate */
} Variables;

/* As many as fit in the 4 KiB of a launch's arguments, which is how they reach the device. */
enum { MAX_VARIABLES = 160 };

typedef struct {
    Variables of[MAX_VARIABLES];
} VariableTable;

/* Each `take` leaves zeros in the operation, and says whether its kernel needs what was there. */

static inline bool take_place(MaskPlace *place, float rate, Variables *variables) {
    *variables = (Variables){place->key, place->first_sequence, 0};
    place->key = 0, place->first_sequence = 0;
    return rate > 0;
}

HOST_DEVICE void restore_place(MaskPlace *place, const Variables *variables) {
    if (variables)
        place->key = variables->key, place->first_sequence = variables->first_sequence;
}

static inline bool take_from_dropout(Dropout *op, Variables *variables) {
    return take_place(&op->place, op->rate, variables);
}

static inline bool take_from_norm_forward(NormForward *op, Variables *variables) {
    return take_place(&op->dropout.place, op->dropout.rate, variables);
}

static inline bool take_from_norm_backward(NormBackward *op, Variables *variables) {
    return take_place(&op->dropout.place, op->dropout.rate, variables);
}

static inline bool take_from_attention(Attention *op, Variables *variables) {
    return take_place(&op->place, op->shape.dropout, variables);
}

static inline bool take_from_cross_entropy(CrossEntropy *op, Variables *variables) {
    *variables = (Variables){0, 0, op->scale};
    op->scale = 0;
    return true;
}

HOST_DEVICE void restore_cross_entropy(CrossEntropy *op, const Variables *variables) {
    if (variables)
        op->scale = (float)variables->number;
}

static inline bool take_from_distill(Distill *op, Variables *variables) {
    return take_from_cross_entropy(&op->student, variables);
}

static inline bool take_from_step_decide(StepDecide *op, Variables *variables) {
    *variables = (Variables){0, 0, op->nominal_targets};
    op->nominal_targets = 0;
    return true;
}

HOST_DEVICE void restore_step_decide(StepDecide *op, const Variables *variables) {
    if (variables)
        op->nominal_targets = variables->number;
}

static inline bool take_from_adamw(AdamW *op, Variables *variables) {
    *variables = (Variables){op->rounding.key, 0, op->lr};
    op->rounding.key = 0, op->lr = 0;
    return true;
}

HOST_DEVICE void restore_adamw(AdamW *op, const Variables *variables) {
    if (variables)
        op->rounding.key = variables->key, op->lr = variables->number;
}

static inline bool take_from_lamb_squares(AdamW *op, Variables *variables) {
    take_from_adamw(op, variables);
    return false;
}

static inline bool take_from_muon_momentum(MuonMomentum *op, Variables *variables) {
    *variables = (Variables){op->rounding.key, 0, 0};
    op->rounding.key = 0;
    return op->state_dtype == DTYPE_BF16;
}

HOST_DEVICE void restore_muon_momentum(MuonMomentum *op, const Variables *variables) {
    if (variables)
        op->rounding.key = variables->key;
}

static inline bool take_from_muon_update(MuonUpdate *op, Variables *variables) {
    *variables = (Variables){op->rounding.key, 0, op->lr};
    op->rounding.key = 0, op->lr = 0;
    return true;
}

HOST_DEVICE void restore_muon_update(MuonUpdate *op, const Variables *variables) {
    if (variables)
        op->rounding.key = variables->key, op->lr = variables->number;
}
