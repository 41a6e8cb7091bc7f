#include "engine/train/pipeline_config.h"

#include <stdlib.h>

#include "base/memory.h"
#include "engine/train/pipeline/stage_split.h"

/* The length at which full causal attention would see as many keys as this unit's does. */
static double attended_length(const TrainerConfig *config, int unit) {
    double length = (double)config->seq_len;
    double window = is_block_unit(config->table, unit)
                        ? (double)model_window(config->model, unit - block_unit(0))
                        : 0;
    return window > 0 && window < length ? window * (2 - window / length) : length;
}

Stages trainer_stages(const TrainerConfig *config) {
    int units = config->table->units;
    if (config->strategy.pipeline == 1)
        return stages_whole(units);
    TokenFlops *flops =
        param_groups_unit_flops(&config->param_groups, config->model, config->table);
    int64_t *costs = NEW(int64_t, units);
    for (int unit = 0; unit < units; unit++)
        costs[unit] = (int64_t)flops[unit].fixed +
                      (int64_t)(flops[unit].per_position * attended_length(config, unit));
    Stages stages =
        stage_split(costs, units, (int)config->strategy.pipeline, (int)config->strategy.chunks);
    free(costs);
    free(flops);
    return stages;
}

Pipeline trainer_pipeline(const TrainerConfig *config, const Stages *stages,
                          int64_t micro_batches) {
    if (config->forward_only)
        return pipeline_forward_only(stages->ranks, stages->chunks, micro_batches);
    int lowest = param_groups_lowest_trained(&config->param_groups, config->table);
    return (Pipeline){.ranks = stages->ranks,
                      .chunks = stages->chunks,
                      .micro_batches = micro_batches,
                      .lowest_backward =
                          stages_find(stages, (int)min64(lowest, head_unit(config->table)))};
}
