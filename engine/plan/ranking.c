#include "engine/plan/ranking.h"

/* Surcharges, as shares of the step's time. The first is for each axis in use and for a shard group
 * that leaves its host. */
static const double AXIS = 0.002;
/* For a GPU that is full rather than empty. */
static const double FULLNESS = 0.004;
/* For each degree of recomputation, and for a pipeline's or frozen weights that do not stay
 * gathered. It is above the last, so spare memory alone is no reason to do work again. */
static const double REPEATED_WORK = 0.005;
/* For each kind of offloading. Its speed rests on the host, of which the table knows little. */
static const double OFFLOAD = 0.05;
/* A GPU's plan holds an allowance for libraries that is only an estimate. So a layout that leaves
 * less than SAFE_SHARE of the memory free must be clearly the faster. */
static const double TIGHT = 0.03, SAFE_SHARE = 1.0 / 32;
/* For that shard group outside a search. A real job's network may be far slower than the table's,
 * and gathers would then lose much more than they can gain. */
static const double UNKNOWN_NETWORK = 0.05;

static double surcharge_of_mesh(const PlanRequest *request, const Strategy *strategy) {
    int axes = (strategy->tensor > 1) + (strategy->context > 1) + (strategy->pipeline > 1) +
               (strategy->chunks > 1) + (strategy->expert > 1);
    bool leaves_host = strategy->shard > 1 &&
                       strategy->shard * strategy->context * strategy->tensor > request->node_ranks;
    return AXIS * axes + leaves_host * (request->is_search ? AXIS : UNKNOWN_NETWORK);
}

static double surcharge_of_settings(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    int gathers =
        (strategy->pipeline > 1 && strategy->reshard_after_forward) +
        (strategy->frozen == FROZEN_SHARDED && param_groups_freeze_any(&config->param_groups));
    int64_t repeats = strategy->recompute + (gathers && trainer_shards(config) ? gathers : 0);
    return REPEATED_WORK * (double)repeats +
           OFFLOAD * (strategy->offload_activations + strategy->offload_optimizer);
}

static bool is_tight(int64_t bytes, int64_t limit) {
    return (double)bytes > (1 - SAFE_SHARE) * (double)limit;
}

/* Fullness goes by the table's size, since what a GPU has free differs between launches. */
static double surcharge_of_memory(const PlanRequest *request, int64_t device, int64_t host) {
    const Budget *budget = &request->budget;
    if (request->hardware->is_cpu)
        return 0;
    return FULLNESS * fmin((double)device / (double)request->hardware->device_bytes, 1) +
           TIGHT * (is_tight(device, budget->device) || is_tight(host, budget->host));
}

Merit ranking_merit(const PlanRequest *request, const TrainerConfig *config, double seconds,
                    int64_t device, int64_t host) {
    double surcharge = surcharge_of_mesh(request, &config->strategy) +
                       surcharge_of_settings(config) + surcharge_of_memory(request, device, host);
    return (Merit){plan_idle_ranks(config) > 0, seconds * (1 + surcharge)};
}

Merit ranking_merit_of(const PlanRequest *request, const Plan *plan) {
    return ranking_merit(request, &plan->config, plan->time.seconds,
                         memory_use_total(&plan->use, MEMORY_DEVICE),
                         memory_use_total(&plan->use, MEMORY_HOST));
}
