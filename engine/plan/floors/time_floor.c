#include "engine/plan/floors/time_floor.h"

#include "engine/plan/time/stage_time.h"
#include "engine/train/pipeline_config.h"

/* For each unit and for the end, one micro-batch's seconds in all the units before it. */
static const double *seconds_before(TimeFloor *floor, const TrainerConfig *config) {
    const Strategy *s = &config->strategy;
    MemoKey key = {{s->tensor, s->context, s->expert, s->micro_batch, s->recompute}};
    double *before = memo_find(&floor->units, key);
    if (before)
        return before;
    int units = config->table->units;
    before = memo_add(&floor->units, key, (units + 1) * (int64_t)sizeof(double));
    Prices prices = {floor->hardware, config->dtype, floor->node_ranks, config->ranks};
    Trainer trainer;
    stage_time_lay_out(&trainer, config);
    for (int unit = 0; unit < units; unit++) {
        UnitTime time = unit_time(&prices, &trainer.model, unit);
        bool is_last_block = unit + 2 == units; /* whose values may still be there */
        before[unit + 1] = before[unit] + seconds_total(time.forward) +
                           seconds_total(time.backward) +
                           (is_last_block ? 0 : seconds_total(time.again));
    }
    trainer_free(&trainer);
    return before;
}

static const Stages *stages_of(TimeFloor *floor, const TrainerConfig *config) {
    MemoKey key = {{config->strategy.pipeline, config->strategy.chunks}};
    Stages *stages = memo_find(&floor->stages, key);
    if (!stages)
        *(stages = memo_add(&floor->stages, key, sizeof *stages)) = trainer_stages(config);
    return stages;
}

/* A rank takes every micro-batch through its own stages. Before that the first must come to it, and
 * afterwards the last must go back. */
double time_floor(TimeFloor *floor, const TrainerConfig *config) {
    const double *before = seconds_before(floor, config);
    const Stages *stages = stages_of(floor, config);
    int64_t micro_batches =
        divide_up(config->global_batch, config->strategy.micro_batch * trainer_data_ranks(config));
    double longest = before[config->table->units];
    for (int rank = 0; rank < stages->ranks; rank++) {
        double own = 0;
        for (int chunk = 0; chunk < stages->chunks; chunk++) {
            Stage stage = stages_at(stages, stages_index(stages, rank, chunk));
            own += before[stage.end] - before[stage.first];
        }
        longest = fmax(longest, before[stages->first_unit[rank]] + (double)micro_batches * own);
    }
    return longest;
}

void time_floor_free(TimeFloor *floor) {
    memo_free(&floor->units);
    memo_free(&floor->stages);
}
