/* LoRA on a linear layer: y += B · low, where low = scale · A · dropout(x).
 *
 * With tensor parallelism it needs no exchange of its own. Where the layer's rows are split, so are
 * B's, and every rank holds A; where its columns are, so are A's, and every rank holds B. Either
 * way each rank has a term of the gradient of what all hold, and the reducer sums those.
 *
 * A backward pass computes `low` again rather than keep it. It takes all of a pass's tokens. */
#pragma once

#include "models/layers/linear_layer.h"

/* Declares A and B for each part of the layer whose `targets` entry is set. */
void lora_declare(const Declaration *at, const bool targets[MAX_LINEAR_PARTS], Linear *linear);
/* Raises the scratch's sizes to what the layer needs. */
void lora_need(const Linear *linear, LinearNeeds *needs);

/* Multiplies a [rows, width] buffer by the scale, in place. */
void lora_rescale(const Pass *pass, float scale, int64_t rows, int64_t width, void *low);

void lora_forward(const Linear *linear, const Params *params, const Pass *pass, const void *x,
                  void *y);

/* Leaves the gradient of `low` in the scratch, for the other two in either order. */
void lora_begin_backward(const Linear *linear, const Params *params, const Pass *pass,
                         const void *d_y);
void lora_weight_gradients(const Linear *linear, const Params *params, const Pass *pass,
                           const void *x, const void *d_y);
/* Adds to d_x. */
void lora_input_gradient(const Linear *linear, const Params *params, const Pass *pass, void *d_x);
