/* The input of a compressed linear layer, with each token rounded to a few levels.
 *
 * The rounded values last only until the next layer's are made, since others may read the input as
 * it is. So a weight's gradient rounds it again, and the input's passes straight through. */
#pragma once

#include "models/layers/pass.h"

typedef enum {
    INPUT_UNROUNDED, /* the layer is not compressed */
    INPUT_WHOLE,
    INPUT_SPLIT, /* each tensor rank has some columns of every token, and they find its amax
                    together */
} InputRounding;

/* Of the layer that has this matrix. */
InputRounding input_rounding_of(const ModelConfig *config, const TensorTable *table, int weight);

/* From x, [rows, width], gives what the layer multiplies, which is x itself unless the pass rounds.
 */
const void *rounded_input(InputRounding rounding, const Pass *pass, int64_t rows, int64_t width,
                          const void *x);

/* What a tensor rank sends for one such call. */
int64_t rounded_input_bytes_sent(InputRounding rounding, int64_t rows, int tensor_ranks);
