/* A linear layer over this rank's experts of a stacked tensor: y = x · W[e]ᵀ + bias[e] for the rows
 * that went to expert e, with its adapter if it has one. */
#pragma once

#include "models/layers/params.h"
#include "models/layers/rounded_input.h"

/* A tensor of one [out, in] matrix for each expert. */
typedef struct {
    int tensor;
    int64_t out, in;
} Stack;

typedef struct {
    int weight, bias; /* [experts · out, in] and [experts · out]; the bias may be NO_TENSOR */
    int64_t experts;  /* on this rank */
    int64_t in, out;  /* of one expert */
    Stack a, b;       /* LoRA's, which has no dropout here; zeros without it */
    float scale;
    InputRounding rounding;
} ExpertLinear;

/* The rows of one call, which are dense, and sorted by expert. They may be none at all. */
typedef struct {
    int64_t first;    /* the first group's expert, among this rank's */
    RowGroups groups; /* one for each expert from there on */
    /* An earlier call of this backward pass had these experts, so their gradients are added to. */
    bool again;
} ExpertRows;

/* Of declared tensors that are stacked alike. It declares the adapter's after them. */
ExpertLinear expert_linear_declare(const Declaration *at, int weight, int bias);
/* Raises the scratch's sizes to what the layer needs, if no call has more than `rows_per_token`
 * rows for each of the pass's tokens. `params` need have no buffers. */
void expert_linear_need(const ExpertLinear *linear, const Params *params, int64_t rows_per_token,
                        LinearNeeds *needs);

/* x is [rows, in] and y is [rows, out]. */
void expert_linear_forward(const ExpertLinear *linear, const Params *params, const Pass *pass,
                           ExpertRows rows, const void *x, void *y);
/* Each expert must be in some call of a backward pass, even with no rows, which zeroes its
 * gradient. The weights' gradients come first, so d_x may be x. */
void expert_linear_backward(const ExpertLinear *linear, const Params *params, const Pass *pass,
                            ExpertRows rows, const void *x, const void *d_y, void *d_x);
/* The parts of that, in this order, for an x that is computed between them. */
void expert_linear_input_gradient(const ExpertLinear *linear, const Params *params,
                                  const Pass *pass, ExpertRows rows, const void *d_y, void *d_x);
void expert_linear_weight_gradient(const ExpertLinear *linear, const Params *params,
                                   const Pass *pass, ExpertRows rows, const void *x,
                                   const void *d_y);
