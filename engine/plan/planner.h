/* Chooses the layout that a job leaves to `auto`, by laying candidates out against a counting
 * arena.
 *
 * A host's ranks shard together, and the group widens until the job fits. Within a group size it
 * takes the least recomputation, then the largest micro-batch. Every rank gets the same answer.
 */
#pragma once

#include "engine/train/trainer.h"

#define NO_LIMIT INT64_MAX

/* Bytes a rank. `total` binds where device and host memory are the same memory. */
typedef struct {
    int64_t device, host, total;
} Budget;

typedef struct {
    TrainerConfig blueprint; /* its options may still say AUTO */
    int node_ranks;
    Budget budget;
} PlanRequest;

typedef struct {
    Options options; /* the request's, sharing its strings, with the layout decided */
    bool fits;       /* if not, this is the smallest layout that was allowed */
    MemoryUse use;
    Traffic traffic; /* of rank 0 */
    int64_t micro_batches;
} Plan;

/* Refuses a mesh or types that cannot work at any size, with the values that can. */
Status planner_check(const TrainerConfig *blueprint);
/* The part of that which needs no mesh. */
Status planner_check_length(const ModelConfig *config, int64_t seq_len);
void planner_choose(const PlanRequest *request, Plan *plan);
/* Refuses a chosen layout whose settings the back end is sure to refuse. */
Status planner_check_backend(const PlanRequest *request, const Plan *plan);
/* Says by how much `plan` does not fit, and which flags would make it. Always fails. */
Status planner_refuse(const PlanRequest *request, const Plan *plan);

/* Narrows a budget to --device-memory and --host-memory. */
Budget budget_within_options(Budget budget, const Options *options);
/* Uncompressed. */
int64_t plan_checkpoint_bytes(const TrainerConfig *blueprint);
