/* The gradient of a table in which the pass's tokens looked up their rows. */
#pragma once

#include "models/layers/params.h"
#include "models/layers/pass.h"

typedef struct {
    int64_t width;
    int64_t first_id, count; /* of the rows that the gradient has */
    int64_t padding_id;      /* as ModelConfig has it */
} LookupRows;

/* Adds each token's row of d_out, [tokens, width], to the row of its id. */
void lookup_backward(LookupRows rows, const Pass *pass, const void *d_out, Gradient gradient);
