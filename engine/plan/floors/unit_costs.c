#include "engine/plan/floors/unit_costs.h"

#include "engine/plan/time/stage_time.h"
#include "engine/train/pipeline_config.h"

enum { SIZE_STEP = 2 };

Prices unit_costs_prices(const UnitCosts *costs, const TrainerConfig *config) {
    return (Prices){costs->hardware, config->dtype, costs->node_ranks, config->ranks,
                    .at_best = true};
}

/* A row takes no more in a larger micro-batch, so one size of a few stands for those below it. */
static int64_t priced_size(int64_t micro_batch) {
    int64_t size = 1;
    while (size < micro_batch)
        size *= SIZE_STEP;
    return size;
}

static int64_t least_kept_bytes(const ShardedModel *model) {
    int64_t least = INT64_MAX;
    for (int layer = 0; layer < model->decoder.layers; layer++) {
        ActivationSettings saved = {.layers = 1,
                                    .recompute = model->settings.recompute,
                                    .training = model->settings.backward};
        sharded_model_need_saved(model, layer, &saved);
        least = min64(least, activations_kept_bytes(&saved));
    }
    return least;
}

static double least_update(const Prices *prices, const ShardedModel *model, bool is_offloaded) {
    double least = INFINITY;
    for (int i = 0; i < model->group_count; i++)
        if (model->groups[i].state.settings.trainable)
            least =
                fmin(least, state_time_of_element(prices, &model->groups[i].state, is_offloaded));
    return isinf(least) ? 0 : least;
}

const RowCosts *unit_costs_of_row(UnitCosts *costs, const TrainerConfig *config) {
    const Strategy *s = &config->strategy;
    int64_t rows = priced_size(s->micro_batch);
    MemoKey key = {{s->tensor, s->context, s->expert, rows, s->recompute}};
    RowCosts *row = memo_find(&costs->rows, key);
    if (row)
        return row;
    int units = config->table->units;
    row = memo_add(&costs->rows, key, (int64_t)sizeof *row + (units + 1) * (int64_t)sizeof(Work));
    Prices prices = unit_costs_prices(costs, config);
    TrainerConfig priced = *config;
    priced.strategy.micro_batch = rows;
    Trainer trainer;
    stage_time_lay_out(&trainer, &priced);
    const ModelSettings *largest = &trainer.model.settings; /* which may have some padding */
    row->kept_bytes =
        (int64_t)((__int128)least_kept_bytes(&trainer.model) * trainer_most_sample_tokens(config) /
                  (largest->rows * largest->seq_len));
    for (int offloaded = 0; offloaded < COUNT_OF(row->update); offloaded++)
        row->update[offloaded] = least_update(&prices, &trainer.model, offloaded);
    for (int unit = 0; unit < units; unit++) {
        UnitTime time = unit_time(&prices, &trainer.model, unit);
        bool is_last_block = unit + 2 == units; /* whose values may still be there */
        seconds_add(&time.backward, is_last_block ? (Seconds){0} : time.again);
        Work sum = row->before[unit];
        row->before[unit + 1] = (Work){sum.forward + seconds_total(time.forward) / (double)rows,
                                       sum.backward + seconds_total(time.backward) / (double)rows};
    }
    trainer_free(&trainer);
    return row;
}

const Stages *unit_costs_stages(UnitCosts *costs, const TrainerConfig *config) {
    MemoKey key = {{config->strategy.pipeline, config->strategy.chunks}};
    Stages *stages = memo_find(&costs->stages, key);
    if (!stages) {
        stages = memo_add(&costs->stages, key, sizeof *stages);
        *stages = trainer_stages(config);
    }
    return stages;
}

void unit_costs_free(UnitCosts *costs) {
    memo_free(&costs->rows);
    memo_free(&costs->stages);
}

int unit_costs_backward_blocks(const RowCosts *row, const TensorTable *table, Stage stage) {
    int first = (int)max64(stage.first, block_unit(0)),
        end = (int)min64(stage.end, head_unit(table));
    while (first < end && row->before[first + 1].backward == 0)
        first++;
    return (int)max64(end - first, 0);
}

int unit_costs_offloaded_blocks(const Strategy *strategy, int blocks, int passes) {
    if (!strategy->offload_activations)
        return 0;
    ActivationSettings saved = {
        .layers = blocks, .passes = passes, .training = true, .horizon = strategy->offload_horizon};
    return activations_offloaded(&saved, blocks);
}
