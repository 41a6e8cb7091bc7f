/* The RMSNorm of attention's queries and that of its keys, on this tensor rank's heads. */
#pragma once

#include "models/layers/params.h"
#include "models/layers/pass.h"

typedef struct {
    int query, key; /* their weights, or NO_TENSOR */
    float epsilon;
} QkNorms;

/* Raises the sizes of the buffers that they use. */
void qk_norms_need_bytes(const AttentionSpec *spec, DType dtype, int64_t tokens,
                         int64_t bytes[SAVED_COUNT]);
/* What a tensor rank sends in one pass, forward or backward. */
int64_t qk_norms_bytes_sent(const AttentionSpec *spec, int64_t tokens, int tensor_ranks);

/* Rows of the QKV matmul's result: values in a forward pass, and their gradients
 * in a backward pass. */
typedef struct {
    void *data;
    int64_t stride;
    bool backward;
} QkRows;

/* In place. */
void qk_norms_run(const QkNorms *norms, const AttentionSpec *spec, const Params *params,
                  const Pass *pass, QkRows rows, const BlockBuffers *saved);
