/* What follows the words' look-up in an encoder: dropout(norm(word + position + token type)).
 *
 * Every tensor rank holds both tables whole, and takes its own tokens. The host works out the
 * positions, since RoBERTa's depend on all the ids before a token. */
#pragma once

#include "models/layers/norm.h"

typedef struct {
    int positions, types;
    int64_t max_positions, token_types; /* the tables' rows; without token types there is none */
    int64_t padding_position;           /* whose row gets no gradient, or NO_PADDING_ID */
    Norm norm;
} EncoderEmbedding;

EncoderEmbedding encoder_embedding_declare(const Declaration *at);
/* Adds its buffers to a pass of `own` tokens, and to the scratch of a backward pass. */
void encoder_embedding_lay_out_pass(const EncoderEmbedding *embedding, int64_t own, Pass *pass,
                                    Arena *arena);
void encoder_embedding_lay_out_scratch(const EncoderEmbedding *embedding, DType dtype, int64_t own,
                                       Scratch *scratch, Arena *arena);

/* From this rank's rows of the words, which it overwrites. */
Hidden encoder_embedding_forward(const EncoderEmbedding *embedding, const Params *params,
                                 const Pass *pass, void *words, RowDropout dropout);
/* From this rank's rows of its result's gradient, gives that of all tokens' words, in the scratch's
 * `exchange`. */
const void *encoder_embedding_backward(const EncoderEmbedding *embedding, const Params *params,
                                       const Pass *pass, const void *d_own, RowDropout dropout);
