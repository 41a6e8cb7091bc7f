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

/* The same for other look-ups than those of the pass's ids. */
typedef struct {
    int64_t count;
    const int32_t *ids, *order; /* as embedding_backward takes them */
} Lookups;

void lookups_backward(Lookups lookups, LookupRows rows, const Pass *pass, const void *d_out,
                      Gradient gradient);
/* The rows that no token writes must not keep an earlier step's gradient. */
void lookup_zero_rows(const Pass *pass, Gradient gradient, int64_t width, int64_t first,
                      int64_t end);
