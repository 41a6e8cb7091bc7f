/* A linear layer, y = x · Wᵀ + bias, on this tensor rank's part of W. */
#pragma once

#include "models/layers/params.h"
#include "models/layers/pass.h"

/* W is [out, in], and may run on into the tensors that follow it. A row of x is in_stride long. */
typedef struct {
    int weight, bias; /* the bias may be NO_TENSOR */
    int64_t in, out, in_stride;
} Linear;

void linear_forward(const Linear *linear, const Params *params, const Pass *pass, int64_t tokens,
                    const void *x, void *y);
/* The weight's gradient comes first, so d_x may be x. */
void linear_backward(const Linear *linear, const Params *params, const Pass *pass, int64_t tokens,
                     const void *x, const void *d_y, void *d_x);

/* The parts of that, to be interleaved with exchanges. The second takes the rows of W from `first`
 * to below `end`, and the bias with the first of them. */
void linear_input_gradient(const Linear *linear, const Params *params, const Pass *pass,
                           int64_t tokens, const void *d_y, void *d_x);
void linear_weight_gradient(const Linear *linear, const Params *params, const Pass *pass,
                            int64_t tokens, const void *x, const void *d_y, int64_t first,
                            int64_t end);

/* The gradient of a tensor whose rows were added to the tokens'. `rows` has the sizes and x. */
void added_rows_gradient(int tensor, const Params *params, const Pass *pass, SumRows rows);
