/* What `plan` prints, as text or as JSON. */
#pragma once

#include "engine/cli/options/options.h"
#include "engine/plan/mesh_table.h"

typedef struct {
    const Options *options; /* as they were given */
    const PlanRequest *request;
    Plan plan; /* of the flags or, in a search, the best */
    MeshTable table;
    bool is_measured; /* the times are by this machine's rates, and not by the request's hardware */
    double run_seconds; /* 0 where the flags give no length */
    char *command;      /* that trains with the plan; NULL unless a search has found one */
} PlanReport;

void plan_report_print_text(const PlanReport *report);
void plan_report_print_json(const PlanReport *report);

static inline long long plan_replicas(const Plan *plan) {
    return trainer_data_ranks(&plan->config) / plan->config.strategy.shard;
}
