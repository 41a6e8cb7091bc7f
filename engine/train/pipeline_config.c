#include "engine/train/pipeline_config.h"

#include <stdlib.h>

#include "base/memory.h"
#include "engine/train/pipeline/stage_split.h"

Stages trainer_stages(const TrainerConfig *config) {
    int units = config->table->units;
    if (config->strategy.pipeline == 1)
        return stages_whole(units);
    TokenFlops *flops =
        param_groups_unit_flops(&config->param_groups, config->model, config->table);
    int64_t *costs = NEW(int64_t, units);
    for (int unit = 0; unit < units; unit++)
        costs[unit] = (int64_t)token_flops_at(&flops[unit], trainer_usual_length(config),
                                              model_target_share(config->model));
    Stages stages =
        stage_split(costs, units, (int)config->strategy.pipeline, (int)config->strategy.chunks);
    free(costs);
    free(flops);
    return stages;
}

static Path stage_text(const TensorTable *table, Stage stage) {
    bool embedding = stage.first == EMBEDDING_UNIT, head = stage.end > head_unit(table);
    int first = stage.first + embedding - block_unit(0),
        last = stage.end - 1 - head - block_unit(0);
    if (first > last)
        return path_format("%s", head ? "head" : "embedding");
    Path layers = first == last ? path_format("%d", first) : path_format("%d-%d", first, last);
    return path_format("%s%s%s", embedding ? "embedding, " : "", layers.text, head ? ", head" : "");
}

Path trainer_stages_text(const TrainerConfig *config) {
    Stages stages = trainer_stages(config);
    Path text = {""};
    for (int stage = 0; stage < stages_count(&stages); stage++)
        text = path_format("%s%s%s", text.text, stage > 0 ? " | " : "",
                           stage_text(config->table, stages_at(&stages, stage)).text);
    return text;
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

typedef struct {
    Turn *items;
    int64_t count;
} Turns;

/* Of the model, and of a companion with weights of its own. */
typedef struct {
    CompanionKind companion;
    Turns own, guest;
} TurnLists;

/* The plan only asks which turns are of one pass, so each micro-batch may have its own. */
static void add_turn(void *context, Compute compute) {
    TurnLists *lists = context;
    Turn turn = {.chunk = compute.chunk,
                 .pass = (int)compute.micro_batch,
                 .backward = compute.direction == DIRECTION_BACKWARD};
    if (lists->companion && !turn.backward) {
        Turns *turns = lists->companion == COMPANION_SEPARATE ? &lists->guest : &lists->own;
        APPEND(turns->items, turns->count) = (Turn){.chunk = turn.chunk, .is_extra = true};
    }
    APPEND(lists->own.items, lists->own.count) = turn;
}

/* A teacher's statistics travel with its student's, which are counted already. */
static int64_t companion_head_bytes(const TrainerConfig *config, const ShardedModel *model) {
    int64_t usual = sizeof(LogitStatistics), taught = sizeof(DistillStatistics);
    return sharded_model_head_traffic(model->settings.guest ? model->settings.guest : model,
                                      config->loss.distill.has_teacher ? taught - usual : usual);
}

static Traffic listed_traffic(const TrainerConfig *config, const ShardedModel *model,
                              int64_t micro_batches) {
    Pipeline pipeline = trainer_pipeline(config, &model->settings.stages, micro_batches);
    TurnLists lists = {.companion = config->companion.kind};
    compute_order_of_rank(&pipeline, model->parallel.mesh->place[AXIS_PIPELINE], add_turn, &lists);
    Traffic traffic = sharded_model_planned_traffic(model, lists.own.items, lists.own.count);
    Traffic guest = {0};
    if (model->settings.guest)
        guest = sharded_model_planned_traffic(model->settings.guest, lists.guest.items,
                                              lists.guest.count);
    for (int i = 0; i < TRAFFIC_KINDS; i++)
        traffic.bytes[i] += guest.bytes[i];
    if (config->companion.kind)
        traffic.bytes[AXIS_TENSOR] += micro_batches * companion_head_bytes(config, model);
    free(lists.own.items);
    free(lists.guest.items);
    return traffic;
}

/* The middle of a long step repeats itself, so it is counted and not listed. A period is whole
 * rounds of the pipeline, in which the gather's ring comes back to any order of its buffers. */
Traffic trainer_planned_traffic(const TrainerConfig *config, const ShardedModel *model,
                                int64_t micro_batches) {
    enum { ROUNDS_A_PERIOD = 6, LISTED_PERIODS = 4 };
    int64_t period = ROUNDS_A_PERIOD * config->strategy.pipeline;
    int64_t repeats = max64(micro_batches / period - LISTED_PERIODS, 0);
    int64_t listed = micro_batches - repeats * period;
    Traffic traffic = listed_traffic(config, model, listed);
    Traffic longer = repeats ? listed_traffic(config, model, listed + period) : traffic;
    for (int i = 0; i < TRAFFIC_KINDS; i++)
        traffic.bytes[i] += repeats * (longer.bytes[i] - traffic.bytes[i]);
    return traffic;
}
