/* Tensor parallelism's exchanges of activations. One runs either in the compute stream's order, or
 * beside that stream, on STREAM_EXCHANGE. Without tensor parallelism they are nothing. */
#pragma once

#include "kernels/arena.h"
#include "shard/parallel/mesh.h"

typedef struct {
    const Mesh *mesh;
    Event *computed, *exchanged;
    bool under_way;
} TensorParallel;

typedef enum {
    EXCHANGE_GATHER, /* every rank gets each part from its owner */
    EXCHANGE_SUM,    /* each part's owner gets its sum over the ranks */
} ExchangeKind;

typedef struct {
    ExchangeKind kind;
    DType dtype;
    int64_t count;
    void *buffer; /* [tensor ranks, count], in place */
    bool beside;  /* later compute leaves the buffer alone until tensor_parallel_finish() */
} Exchange;

void tensor_parallel_lay_out(TensorParallel *parallel, const Mesh *mesh, Arena *arena);

/* Follows the compute queued so far. While one is under way beside compute, the tensor group takes
 * only others like it. */
void tensor_parallel_exchange(TensorParallel *parallel, const Exchange *exchange);
/* After this, STREAM_COMPUTE sees the results of all exchanges. */
void tensor_parallel_finish(TensorParallel *parallel);
