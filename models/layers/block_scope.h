/* How a block's layers declare their tensors: by role, under the family's names. */
#pragma once

#include "models/config/family.h"
#include "models/layers/norm.h"

typedef struct {
    const Declaration *at;
    int layer;
    char prefix[TENSOR_NAME_BYTES / 2]; /* of the names of its tensors */
} BlockScope;

BlockScope block_scope(const Declaration *at, int layer);

/* Adds a weight or a bias to the table, and gives its index. */
int scope_declare(const BlockScope *scope, BlockTensor role, Tensor tensor);
/* As linear_of(), and declares the adapter of each weight that LoRA targets. */
Linear scope_linear(const BlockScope *scope, const int *weights, const int *biases, int count);
/* These two declare the weight too: of a layer that no tensor rank splits, and of an RMSNorm of the
 * stream. Neither has a bias. */
Linear scope_whole_linear(const BlockScope *scope, BlockTensor role, int64_t out, int64_t in);
Norm scope_norm(const BlockScope *scope, BlockTensor role);
