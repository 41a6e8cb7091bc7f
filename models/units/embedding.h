/* The embedding. Each tensor rank looks up the ids in its part of the vocabulary and gives zeros
 * for the rest, so its result is summed like any split matmul's. */
#pragma once

#include "models/layers/encoder/encoder_embedding.h"
#include "models/layers/per_layer/layer_inputs.h"
#include "models/layers/residual.h"
#include "models/layers/token_rows.h"

typedef struct {
    int words;
    Placement part; /* of the words */
    int64_t padding_id;
    TokenRows token_rows;
    LayerInputs layer_inputs;
    EncoderEmbedding encoder; /* which has an encoder's positions */
    int positions; /* [max_positions, hidden] and whole on every tensor rank; or NO_TENSOR */
    int64_t max_positions;
    double factor;      /* 0 for none */
    bool rounds_factor; /* to the type of the weights, as transformers does for Gemma */
    double dropout;
    bool tied; /* a tied head on this rank writes the words' gradient first */
} Embedding;

/* A matrix with a row for each token of the vocabulary, to be declared. */
Tensor vocabulary_matrix(const ModelConfig *config);
Embedding embedding_declare(const Declaration *at);

Hidden embedding_forward(const Embedding *embedding, const Params *params, const Pass *pass);
/* `d_hidden` is [tokens, hidden]. */
void embedding_backward(const Embedding *embedding, const Params *params, const Pass *pass,
                        void *d_hidden);
