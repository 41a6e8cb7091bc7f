/* A request for a layout, and a layout with what it takes of memory, traffic and time. */
#pragma once

#include "engine/plan/time/step_time.h"

#define NO_LIMIT INT64_MAX

/* Bytes a rank. `total` binds where device and host memory are the same memory. */
typedef struct {
    int64_t device, host, total;
} Budget;

bool budget_holds(const Budget *budget, int64_t device, int64_t host);

typedef struct {
    TrainerConfig config; /* its strategy may still say AUTO */
    int node_ranks;
    Budget budget;
    const Hardware *hardware;
    bool chooses_offload; /* whatever the strategy says of it */
    /* Also takes what `train` never makes of AUTO: a shard group of less than a host, and weights
     * that stay gathered without a pipeline. */
    bool is_search;
    /* Asks only what fits, which is quicker: what is on AUTO saves all the memory that it can,
     * except by offloading. */
    bool is_lean;
} PlanRequest;

/* Offloading is never proposed to a host whose memory is not known. */
bool plan_may_offload(const PlanRequest *request);

typedef struct {
    TrainerConfig config; /* the request's, with the strategy decided */
    bool fits;
    MemoryUse use;   /* each kind of memory on the rank that has most of it */
    Traffic traffic; /* of rank 0, in a step */
    int64_t micro_batches;
    StepTime time;
} Plan;

/* Fills all but the time, by laying the configuration out against a counting arena. */
void plan_measure(Plan *plan, const Budget *budget);
/* The same, but it gives up at the first rank that does not fit. */
bool plan_measure_if_it_fits(Plan *plan, const Budget *budget);
/* Refuses a plan whose settings the back end is sure to refuse. */
Status plan_check_backend(const Plan *plan);

/* Of a decided mesh: the ranks that get no sequence in a step. */
int plan_idle_ranks(const TrainerConfig *config);
/* Uncompressed. */
int64_t plan_checkpoint_bytes(const TrainerConfig *config);
