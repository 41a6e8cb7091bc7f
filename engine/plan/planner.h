/* Chooses the strategy that a job leaves to `auto`, by laying candidates out against a counting
 * arena.
 *
 * A host's ranks shard together, and the group widens until it holds the expert group and the job
 * fits. Within a group size it takes the least recomputation, then frozen weights that stay
 * gathered, then the largest micro-batch. Every rank gets the same answer.
 */
#pragma once

#include "engine/plan/valid_meshes.h"

#define NO_LIMIT INT64_MAX

/* Bytes a rank. `total` binds where device and host memory are the same memory. */
typedef struct {
    int64_t device, host, total;
} Budget;

typedef struct {
    TrainerConfig config; /* its strategy may still say AUTO */
    int node_ranks;
    Budget budget;
} PlanRequest;

typedef struct {
    TrainerConfig config; /* the request's, with the strategy decided */
    bool fits;            /* if not, this is the smallest strategy that was allowed */
    MemoryUse use;
    Traffic traffic; /* of rank 0, in a step */
    int64_t micro_batches;
} Plan;

/* The most ranks, up to `limit`, that --expert-parallel can be with a shard group to suit. */
int planner_most_expert_ranks(const TrainerConfig *config, int limit);

/* For a configuration that passes valid_meshes_check(). */
void planner_choose(const PlanRequest *request, Plan *plan);
/* Refuses a plan whose settings the back end is sure to refuse. */
Status planner_check_backend(const Plan *plan);

/* Uncompressed. */
int64_t plan_checkpoint_bytes(const TrainerConfig *config);
