/* A linear layer's passes, on this tensor rank's part of it, with its adapter if it has one. */
#pragma once

#include "models/layers/linear_layer.h"

/* Of `count` declared tensors that are split alike, and their biases, which may be NULL. */
Linear linear_of(const Declaration *at, const int *weights, const int *biases, int count);
/* Declares a layer of one of an encoder's heads, with a bias, which no rank splits. */
Linear linear_declare_whole(const Declaration *at, const char *prefix, const char *module,
                            EncoderHead head, int64_t out);
/* Raises the scratch's sizes to what the layer needs. `params` need have no buffers. */
void linear_need(const Linear *linear, const Params *params, LinearNeeds *needs);

/* A layer with LoRA, or in FP8, takes all of the pass's tokens at once. */
void linear_forward(const Linear *linear, const Params *params, const Pass *pass, int64_t tokens,
                    const void *x, void *y);
/* The weight's gradient comes first, so d_x may be x. */
void linear_backward(const Linear *linear, const Params *params, const Pass *pass, int64_t tokens,
                     const void *x, const void *d_y, void *d_x);

/* Whether that reads x, which a frozen layer without an adapter does not. `params` need have no
 * buffers. */
bool linear_reads_input(const Linear *linear, const Params *params);

/* The parts of that, to be interleaved with exchanges, in this order. The second takes the rows of
 * W from `first` to below `end`, and with the first of them the bias and the adapter. */
void linear_input_gradient(const Linear *linear, const Params *params, const Pass *pass,
                           int64_t tokens, const void *d_y, void *d_x);
void linear_weight_gradient(const Linear *linear, const Params *params, const Pass *pass,
                            int64_t tokens, const void *x, const void *d_y, int64_t first,
                            int64_t end);

/* Whether the back end can apply GELU's tanh form within the layer's matmuls. If so, the first of
 * these two also gives out = GELU(y), and the second multiplies d_x by GELU's slope at `in`. They
 * take all of the pass's tokens. */
bool linear_takes_gelu(const Linear *linear, const Pass *pass);
void linear_gelu_forward(const Linear *linear, const Params *params, const Pass *pass,
                         const void *x, void *y, void *out);
void linear_gelu_input_gradient(const Linear *linear, const Params *params, const Pass *pass,
                                const void *d_y, void *in, void *d_x);

/* The gradient of a tensor whose rows were added to the tokens'. `rows` has the sizes and x. */
void added_rows_gradient(int tensor, const Params *params, const Pass *pass, SumRows rows);
