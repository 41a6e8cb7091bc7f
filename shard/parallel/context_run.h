/* How context ranks share a micro-batch. Its rows are laid end to end, and each rank has one run of
 * those tokens, in the order of the ranks. A run may start and end anywhere in a row. The runs'
 * lengths differ by one at most, and none is longer than rank 0's, for which plans are made. */
#pragma once

#include "shard/parallel/mesh.h"

typedef struct {
    int64_t first, count;
} ContextRun;

/* The run of any context rank, of a micro-batch of `tokens` in all. */
static inline ContextRun context_run_of(int64_t tokens, int ranks, int rank) {
    int64_t first = divide_up(tokens * rank, ranks);
    return (ContextRun){first, divide_up(tokens * (rank + 1), ranks) - first};
}

/* This rank's. */
static inline ContextRun context_run(const Mesh *mesh, int64_t tokens) {
    return context_run_of(tokens, mesh->size[AXIS_CONTEXT], mesh->place[AXIS_CONTEXT]);
}

/* The longest, which sizes every rank's buffers. */
static inline int64_t context_run_most(const Mesh *mesh, int64_t tokens) {
    return divide_up(tokens, mesh->size[AXIS_CONTEXT]);
}

/* Whether every tensor rank of every context rank has a token. */
static inline bool context_runs_reach_all(int64_t tokens, int context_ranks, int tensor_ranks) {
    int64_t least = tokens / context_ranks, most = divide_up(tokens, context_ranks);
    return (tensor_ranks - 1) * divide_up(least, tensor_ranks) < least &&
           (tensor_ranks - 1) * divide_up(most, tensor_ranks) < most;
}

/* From this many tokens on, they always have. */
static inline int64_t context_runs_safe_tokens(int context_ranks, int tensor_ranks) {
    return (int64_t)context_ranks * tensor_ranks * tensor_ranks;
}
