/* A block's third branch, in which the layer's own inputs take the place of an MLP's up:
 *
 *     x += norm(projection(activation(gate(x)) · inputs))
 *
 * It runs on a tensor rank's own tokens, and no rank splits it. Its buffers are a block's, by
 * Saved. */
#pragma once

#include "models/layers/block_scope.h"
#include "models/layers/norm.h"

typedef struct {
    int layer;
    int64_t size, layers; /* with a size of 0 there is no such branch */
    FeedForwardKind kind;
    Linear gate, projection;
    Norm norm;
} InputBranch;

InputBranch input_branch_declare(const BlockScope *scope, const LayerSpec *spec);
/* Raises the sizes of the buffers that it uses, for `own` tokens. */
void input_branch_need_bytes(const InputBranch *branch, DType dtype, int64_t own,
                             int64_t bytes[SAVED_COUNT]);
void input_branch_need_scratch(const InputBranch *branch, const Params *params, LinearNeeds *needs);

/* Takes both terms of the stream. The branch that it gives is in the scratch's `exchange`. */
Hidden input_branch_forward(const InputBranch *branch, const Params *params, const Pass *pass,
                            Hidden hidden, const BlockBuffers *saved);
/* Adds to the stream's gradient, [own, hidden], and leaves that of its inputs in the scratch. */
void input_branch_backward(const InputBranch *branch, const Params *params, const Pass *pass,
                           void *d_own, const BlockBuffers *saved);
