/* Brings each matrix of a sharded array in bf16 to one rank, its owner, and takes it back to all
 * the ranks that hold a part of it. The array is laid out as an optimizer's states are.
 *
 * The ranks of a pipeline's stage, replicas too, share out its matrices. They are dealt in order
 * of size, but an expert's go to a rank that holds them, so that few of those move. Each way takes
 * one call of transfers in GROUP_WORLD, on STREAM_COMPUTE.
 */
#pragma once

#include "engine/train/optimizers/optimizer.h"

typedef struct {
    int64_t rows, columns;
} MatrixShape;

static inline MatrixShape tensor_matrix_shape(const Tensor *tensor) {
    return (MatrixShape){tensor->rows / tensor_matrices(tensor), tensor->columns};
}

/* It lies in bands of `band` columns, one after the other, each dense. The last may be narrower. */
typedef struct {
    MatrixShape shape;
    int64_t band;
    Bf16 *values;
} OwnedMatrix;

typedef struct {
    Transfer *transfers;
    Copy *copies; /* of the parts that the owner holds itself */
    int transfer_count, copy_count;
} MatrixMoves;

typedef struct {
    Device *device;
    const Mesh *mesh;
    OptimizerStates states;
    Bf16 *arrays[MAX_PARAM_GROUPS]; /* one for each of those */
    Bf16 *inbox; /* for the matrices that this rank owns, and does not hold whole */
    int64_t most_elements, longest_short_side; /* of any matrix of the stage */

    OwnedMatrix *owned; /* these only with a device */
    int owned_count;
    MatrixMoves to_owners, to_holders;
} MatrixExchange;

/* All of the states' tensors are matrices of blocks. A stage's ranks take the same memory. */
void matrix_exchange_lay_out(MatrixExchange *exchange, const OptimizerStates *states, Arena *arena);
void matrix_exchange_free(MatrixExchange *exchange);

/* Where the array has the element at that offset of a state. */
Bf16 *matrix_exchange_at(const MatrixExchange *exchange, const State *state, int64_t offset);

void matrix_exchange_gather(const MatrixExchange *exchange);
void matrix_exchange_scatter(const MatrixExchange *exchange);
