/* Per-layer embeddings: an input for each layer and token, made once beside the embedding e.
 *
 *     inputs = (norm(W · e / √hidden) + √size · table[id]) / √2
 *
 * The table is split over the vocabulary, as the embedding is. All else takes a tensor rank's own
 * tokens. The pass holds the sum, and the division by √2 is left to input_branch.h. */
#pragma once

#include "models/layers/linear.h"

typedef struct {
    int64_t size, layers; /* with a size of 0 there are none */
    int table, norm;
    Placement part; /* of the table */
    int64_t padding_id;
    Linear projection;
    float epsilon;
} LayerInputs;

LayerInputs layer_inputs_declare(const Declaration *at);

typedef struct {
    DType dtype;
    int64_t own; /* tokens of each of the tensor ranks */
    int tensor_ranks;
    bool makes; /* rather than only receives them from an earlier stage */
    bool backward;
} LayerInputsUse;

/* Adds its buffers to a pass, and to the scratch. */
void layer_inputs_lay_out_pass(const LayerInputs *inputs, const LayerInputsUse *use, Pass *pass,
                               Arena *arena);
void layer_inputs_lay_out_scratch(const LayerInputs *inputs, const LayerInputsUse *use,
                                  Scratch *scratch, Arena *arena);

/* From e, [own, hidden]. */
void layer_inputs_forward(const LayerInputs *inputs, const Params *params, const Pass *pass,
                          const void *embedded);
/* From the gradients that the blocks left in the scratch. It adds to d_hidden, [tokens, hidden], on
 * every tensor rank. The table's gradient must have been zeroed unless it accumulates. */
void layer_inputs_backward(const LayerInputs *inputs, const Params *params, const Pass *pass,
                           void *d_hidden);
