#include "engine/plan/candidates.h"

#include "base/auto.h"

/* Beyond these tokens a larger micro-batch is no faster, and only takes memory. Context ranks share
 * them, so they may take a few rows more; with many rows, data ranks would be the faster. */
enum { CPU_TOKEN_CAP = 2048, CUDA_TOKEN_CAP = 32768, FEW_ROWS = 4 };
/* Memory is reserved for the longest examples, which may pass that cap by this factor. */
enum { LONGEST_OVER_CAP = 2 };
enum { FEW_CHUNKS = 8 };

/* As many of a host's ranks as can shard together. */
static int64_t shard_of_a_host(const TrainerConfig *config, int node_ranks) {
    const Strategy *strategy = &config->strategy;
    int data_ranks = trainer_data_ranks(config);
    int64_t shard =
        max64(1, min64(data_ranks, node_ranks / (strategy->tensor * strategy->context)));
    while (data_ranks % shard != 0)
        shard--;
    return shard;
}

/* Beyond a few chunks, only the least count that gives the stages some size is worth trying. */
static bool has_useful_chunks(const TrainerConfig *config) {
    int64_t chunks = config->strategy.chunks;
    int64_t layers = divide_up(config->model->layers, config->strategy.pipeline);
    return chunks <= FEW_CHUNKS || chunks == divide_up(layers, divide_up(layers, chunks));
}

static void take_fastest_settings(const PlanRequest *request, TrainerConfig *config) {
    Strategy *strategy = &config->strategy;
    bool shards = trainer_shards(config);
    strategy->micro_batch = valid_meshes_least_micro_batch(config);
    if (strategy->recompute == AUTO)
        strategy->recompute = RECOMPUTE_NONE;
    if (strategy->reshard_after_forward == AUTO)
        strategy->reshard_after_forward =
            strategy->pipeline == 1 && !(request->is_search && shards);
    if (strategy->frozen == AUTO)
        strategy->frozen = shards && param_groups_freeze_any(&config->param_groups)
                               ? FROZEN_GATHERED
                               : FROZEN_SHARDED;
    if (strategy->save_mode == AUTO)
        strategy->save_mode = SAVE_SYNC;
    if (request->chooses_offload)
        strategy->offload_activations = strategy->offload_optimizer = false;
}

/* Whether no other mesh differs from it only in a wider shard group or in fewer chunks. */
static bool is_leanest_mesh(const PlanRequest *request, const TrainerConfig *config) {
    const Strategy *given = &request->config.strategy, *mesh = &config->strategy;
    return (given->shard != AUTO || mesh->shard == trainer_data_ranks(config)) &&
           (given->chunks != AUTO || mesh->chunks == 1);
}

Meshes candidates_meshes(const PlanRequest *request) {
    Meshes valid = valid_meshes_list(&request->config), kept = {valid.items, 0};
    bool any_shard = request->is_search || request->config.strategy.shard != AUTO;
    TrainerConfig config = request->config;
    for (int i = 0; i < valid.count; i++) {
        config.strategy = valid.items[i];
        if (!any_shard && config.strategy.shard < shard_of_a_host(&config, request->node_ranks))
            continue;
        if (request->config.strategy.chunks == AUTO && !has_useful_chunks(&config))
            continue;
        if (request->is_lean && !is_leanest_mesh(request, &config))
            continue;
        take_fastest_settings(request, &config);
        for (Setting setting = 0; request->is_lean && setting < SETTING_OFFLOAD_ACTIVATIONS;
             setting++)
            while (candidates_economise(request, setting, &config))
                continue;
        kept.items[kept.count++] = config.strategy;
    }
    return kept;
}

/* Of the sizes that make the same count of micro-batches, the least masks the fewest rows. Among
 * many large micro-batches one row more gains nothing, so there the sizes only double. */
static bool is_useful_size(int64_t rows, int64_t size) {
    int64_t count = divide_up(rows, size), doubled = 1;
    while (doubled < size)
        doubled *= 2;
    return size == divide_up(rows, count) &&
           (size <= FEW_ROWS || count <= FEW_ROWS || rows % size == 0 ||
            count == divide_up(rows, doubled));
}

bool candidates_enlarge(const PlanRequest *request, TrainerConfig *config) {
    if (request->config.strategy.micro_batch != AUTO || request->is_lean)
        return false;
    Strategy *strategy = &config->strategy;
    int64_t rows = valid_meshes_rows(config);
    int64_t cap = request->hardware->is_cpu ? CPU_TOKEN_CAP : CUDA_TOKEN_CAP;
    int64_t each =
        max64(trainer_sample_tokens(config), trainer_most_sample_tokens(config) / LONGEST_OVER_CAP);
    int64_t shared = min64(FEW_ROWS, cap * strategy->context / each);
    int64_t most = min64(rows, max64(cap / each, shared));
    for (int64_t size = strategy->micro_batch + 1; size <= most; size++)
        if (is_useful_size(rows, size) && valid_meshes_share_tokens(config, size)) {
            strategy->micro_batch = size;
            return true;
        }
    return false;
}

static bool advance(bool is_open, int64_t last, int64_t *value) {
    bool moves = is_open && *value < last;
    *value += moves;
    return moves;
}

static bool switch_on(bool is_open, bool *value) {
    bool moves = is_open && !*value;
    *value |= moves;
    return moves;
}

bool candidates_economise(const PlanRequest *request, Setting setting, TrainerConfig *config) {
    const Strategy *given = &request->config.strategy;
    Strategy *strategy = &config->strategy;
    switch (setting) {
    case SETTING_RECOMPUTE:
        return advance(given->recompute == AUTO, RECOMPUTE_FULL, &strategy->recompute);
    case SETTING_RESHARD:
        return advance(given->reshard_after_forward == AUTO && trainer_shards(config), true,
                       &strategy->reshard_after_forward);
    case SETTING_FROZEN: return advance(given->frozen == AUTO, FROZEN_SHARDED, &strategy->frozen);
    case SETTING_OFFLOAD_ACTIVATIONS:
        return switch_on(request->chooses_offload, &strategy->offload_activations);
    default: return switch_on(request->chooses_offload, &strategy->offload_optimizer);
    }
}
