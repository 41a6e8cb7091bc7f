/* The order in which a pipeline's ranks take micro-batches through their stages.
 *
 * A rank runs some forward passes to warm up, then alternates forward and backward, then drains.
 * That is gradient accumulation on one rank, 1F1B with one chunk, and interleaved 1F1B with more:
 * a group of micro-batches goes through one chunk, then through the next. Groups have at least as
 * many micro-batches as there are ranks, where the step has, so that none waits for the ring.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int ranks, chunks; /* as in Stages */
    int64_t micro_batches;
    /* The lowest stage that the backward pass reaches. The count of stages means forward only. */
    int lowest_backward;
} Pipeline;

/* Forward is toward the head. */
typedef enum { DIRECTION_FORWARD, DIRECTION_BACKWARD, DIRECTIONS } Direction;

/* One micro-batch's way through one stage. */
typedef struct {
    Direction direction;
    int rank, chunk;
    int64_t micro_batch;
} Compute;

static inline int pipeline_stages(const Pipeline *pipeline) {
    return pipeline->ranks * pipeline->chunks;
}

static inline Pipeline pipeline_forward_only(int ranks, int chunks, int64_t micro_batches) {
    return (Pipeline){ranks, chunks, micro_batches, .lowest_backward = ranks * chunks};
}

static inline bool pipeline_is_forward_only(const Pipeline *pipeline) {
    return pipeline->lowest_backward == pipeline_stages(pipeline);
}

static inline int compute_stage(const Pipeline *pipeline, Compute compute) {
    return compute.chunk * pipeline->ranks + compute.rank;
}

/* Whether the backward pass reaches its stage. */
static inline bool compute_goes_backward(const Pipeline *pipeline, Compute compute) {
    return compute_stage(pipeline, compute) >= pipeline->lowest_backward;
}

/* Whether it takes a message, and whether it gives one. */
bool compute_receives(const Pipeline *pipeline, Compute compute);
bool compute_sends(const Pipeline *pipeline, Compute compute);
/* What takes its message. */
Compute compute_successor(const Pipeline *pipeline, Compute compute);

/* The micro-batches of the largest group. It is 1 without chunks. */
int64_t compute_group_size(const Pipeline *pipeline);

typedef void (*ComputeVisitor)(void *context, Compute compute);

/* Visits one rank's in its order. */
void compute_order_of_rank(const Pipeline *pipeline, int rank, ComputeVisitor visit, void *context);
/* Visits all ranks' in the order in which they would end if the stages were equal and messages took
 * no time. So each comes after all that it depends on. The time is linear in their count. */
void compute_order_of_all(const Pipeline *pipeline, ComputeVisitor visit, void *context);
