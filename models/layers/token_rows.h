/* The rows that an adapter has for some tokens, such as new ones, where the rest of the embedding
 * or the head is frozen. They are copied over the frozen matrix's own before it is used. */
#pragma once

#include "models/layers/linear_layer.h"

/* For the matrix `weight`, if `wanted`. */
TokenRows token_rows_declare(const Declaration *at, int weight, bool wanted);

/* Copies them into the matrix, where they stay for as long as it is gathered. */
void token_rows_apply(const TokenRows *rows, int weight, const Params *params, const Pass *pass);

/* Rows of this tensor rank's part of the matrix that lie side by side among the adapter's too. */
typedef struct {
    int64_t first, count; /* in the part; the count may be 0 */
    int64_t own_first;    /* among the adapter's */
} TokenRun;

static inline int token_run_count(const TokenRows *rows) {
    return rows->lora ? rows->lora->token_ranges : 0;
}

TokenRun token_run(const TokenRows *rows, int index);

/* Their gradient, to be added to: it has been cleared unless it was to be added to already. Its
 * data is NULL where there are none, or they are frozen. */
Gradient token_rows_open_gradient(const TokenRows *rows, const Params *params, const Pass *pass);
