/* The pieces that units are made of. Each is told what it needs by the Decoder. */
#pragma once

#include "models/units/decoder.h"
#include "models/units/tensors.h"

/* One unit's flat buffers; forward passes have no gradients. */
typedef struct {
    const void *weights;
    GradientTarget gradients;
} UnitData;

const void *weight_of(const Decoder *decoder, const UnitData *unit, int tensor);
void *gradient_of(const Decoder *decoder, const UnitData *unit, int tensor);

/* y = x · Wᵀ + bias on `tokens` rows, where W is [out, in] and starts at `tensor`. A row of x is
 * in_stride long. */
typedef struct {
    int tensor, bias; /* the bias may be NO_TENSOR */
    int64_t tokens, in, out, in_stride;
} Linear;

void linear_forward(Decoder *decoder, const UnitData *unit, Linear linear, const void *x, void *y);
/* The weight's gradient first, so d_x may be x. */
void linear_backward(Decoder *decoder, const UnitData *unit, Linear linear, const void *x,
                     const void *d_y, void *d_x);

/* The places in a layer that have masks of their own. The embedding counts as layer 0's. */
typedef enum {
    MASK_EMBEDDING,
    MASK_PROBABILITIES,
    MASK_ATTENTION,
    MASK_FEED_FORWARD,
    MASK_SITES
} MaskSite;

MaskPlace mask_place(const Decoder *decoder, int layer, MaskSite site);
/* 0 in a pass that is forward only. */
float dropout_rate(const Decoder *decoder, double rate);

/* What happens to a split product on its way into the residual stream: it is summed over the tensor
 * ranks, rows of a tensor are added as add_rows does, and dropout is applied. */
typedef struct {
    int addend; /* a bias, the learned positions, or NO_TENSOR */
    int64_t first_row, period;
    float rate;
    MaskPlace place;
    Documents documents; /* for the learned positions */
} Branch;

/* Takes the product from `exchange`, and leaves the branch in this rank's rows of it. */
void branch_forward(Decoder *decoder, const UnitData *unit, const Branch *branch);
/* A product into `exchange`, and then that. The branch's addend is a bias, or NO_TENSOR. */
void linear_branch_forward(Decoder *decoder, const UnitData *unit, Linear linear, const void *x,
                           Branch branch);
/* Adds it to the residual stream now, where no norm of the sum follows. */
void branch_add(Decoder *decoder);
/* From d_residual, returns the product's gradient for all tokens. That may be in `exchange`. */
const void *branch_backward(Decoder *decoder, const UnitData *unit, const Branch *branch);

/* Where a norm keeps its input, this rank's tokens only, and its results. */
typedef struct {
    int tensor, bias; /* LayerNorm has a bias, and RMSNorm NO_TENSOR */
    void *input;
    float *scale;
    void *normed; /* all tokens */
} Norm;

/* Completes the residual stream into norm.input by adding the pending branch, and normalises it. */
void norm_add_forward(Decoder *decoder, const UnitData *unit, Norm norm);
/* The same results from norm.input alone. */
void norm_forward(Decoder *decoder, const UnitData *unit, Norm norm);
/* The same for a backward pass: other ranks' tokens arrive by the next normed_linear_backward(). */
void norm_recompute(Decoder *decoder, const UnitData *unit, Norm norm);

/* A norm and the product that takes its tokens from `first` to the last. The gradient of any before
 * those is already in `exchange`. */
typedef struct {
    const UnitData *norm_unit, *linear_unit;
    Norm norm;
    Linear linear;
    int64_t first;
    const void *d_y; /* [linear.tokens, linear.out] */
    bool starts;     /* d_residual is overwritten rather than added to */
    bool gathers;    /* d_residual is then made whole on every tensor rank */
} NormedLinear;

/* Both backward passes, into this rank's rows of d_residual. */
void normed_linear_backward(Decoder *decoder, const NormedLinear *op);
