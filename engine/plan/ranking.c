#include "engine/plan/ranking.h"

/* Shares of the step's time: for each axis in use, for a GPU that is full rather than empty, and
 * for weights of a pipeline or frozen ones that do not stay gathered. */
static const double AXIS_SURCHARGE = 0.002, FULLNESS_SURCHARGE = 0.004, GATHER_SURCHARGE = 0.005;
/* Of each kind of offloading. Its speed rests on the host, of which the table knows least. */
static const double OFFLOAD_SURCHARGE = 0.02;
/* A GPU's plan holds an allowance for libraries that is only an estimate. So a layout that leaves
 * less than this share of the memory free must be clearly the faster. */
static const double SAFE_SHARE = 1.0 / 32, TIGHT_SURCHARGE = 0.03;

static int axes_of(const Strategy *strategy) {
    return (strategy->tensor > 1) + (strategy->context > 1) + (strategy->pipeline > 1) +
           (strategy->chunks > 1) + (strategy->expert > 1);
}

static int repeated_gathers_of(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    int gathers =
        (strategy->pipeline > 1 && strategy->reshard_after_forward) +
        (strategy->frozen == FROZEN_SHARDED && param_groups_freeze_any(&config->param_groups));
    return gathers && trainer_shards(config) ? gathers : 0;
}

static bool is_tight(int64_t bytes, int64_t limit) {
    return (double)bytes > (1 - SAFE_SHARE) * (double)limit;
}

Merit ranking_merit(const PlanRequest *request, const TrainerConfig *config, double seconds,
                    int64_t device, int64_t host) {
    const Budget *budget = &request->budget;
    const Strategy *strategy = &config->strategy;
    double surcharge =
        AXIS_SURCHARGE * axes_of(strategy) + GATHER_SURCHARGE * repeated_gathers_of(config) +
        OFFLOAD_SURCHARGE * (strategy->offload_activations + strategy->offload_optimizer);
    if (!request->hardware->is_cpu) {
        /* By the table's size, since what a GPU has free differs a little between launches. */
        surcharge +=
            FULLNESS_SURCHARGE * fmin((double)device / (double)request->hardware->device_bytes, 1);
        if (is_tight(device, budget->device) || is_tight(host, budget->host))
            surcharge += TIGHT_SURCHARGE;
    }
    return (Merit){plan_idle_ranks(config) > 0, seconds * (1 + surcharge)};
}

Merit ranking_merit_of(const PlanRequest *request, const Plan *plan) {
    return ranking_merit(request, &plan->config, plan->time.seconds,
                         memory_use_total(&plan->use, MEMORY_DEVICE),
                         memory_use_total(&plan->use, MEMORY_HOST));
}

int ranking_compare(Merit first, Merit second) {
    if (first.idles != second.idles)
        return first.idles ? 1 : -1;
    return (first.score > second.score) - (first.score < second.score);
}
