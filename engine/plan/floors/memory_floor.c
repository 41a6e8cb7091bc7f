#include "engine/plan/floors/memory_floor.h"

#include "engine/train/pipeline_config.h"
#include "engine/train/trainer.h"

/* Sets of purposes. */
enum {
    OF_PASSES =
        1 << PURPOSE_ACTIVATIONS | 1 << PURPOSE_LOSS | 1 << PURPOSE_WORKSPACE | 1 << PURPOSE_DATA,
    OF_STATE = ~OF_PASSES,
    OF_SHARDS = 1 << PURPOSE_WEIGHTS | 1 << PURPOSE_GRADIENTS | 1 << PURPOSE_OPTIMIZER,
};

static MemoryUse count(const TrainerConfig *config) {
    Trainer trainer;
    trainer_lay_out(&trainer, config, 0, NULL);
    MemoryUse use = trainer.arena.use;
    trainer_free(&trainer);
    return use;
}

static Bytes bytes_for(const MemoryUse *use, int purposes) {
    Bytes bytes = {0};
    for (Purpose purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        if (purposes & 1 << purpose) {
            bytes.device += use->bytes[MEMORY_DEVICE][purpose];
            bytes.host += use->bytes[MEMORY_HOST][purpose];
        }
    return bytes;
}

static const Bytes *remember(Memo *memo, MemoKey key, const MemoryUse *use, int purposes) {
    Bytes *bytes = memo_add(memo, key, sizeof *bytes);
    *bytes = bytes_for(use, purposes);
    return bytes;
}

/* Of the pipeline's first rank, if it had no other ranks beside it. */
static const MemoryUse *use_alone(MemoryFloor *floor, const TrainerConfig *config) {
    const Strategy *given = &config->strategy;
    MemoKey key = {{given->pipeline, given->chunks, given->offload_optimizer}};
    MemoryUse *use = memo_find(&floor->whole_states, key);
    if (use)
        return use;
    TrainerConfig alone = *config;
    Strategy *strategy = &alone.strategy;
    alone.fp8 = false; /* which matrices have codes too depends on the mesh */
    alone.ranks = (int)given->pipeline;
    alone.global_batch = strategy->micro_batch = 1;
    strategy->tensor = strategy->context = strategy->expert = strategy->shard = 1;
    use = memo_add(&floor->whole_states, key, sizeof *use);
    *use = count(&alone);
    return use;
}

static int64_t library_bytes(MemoryFloor *floor, const TrainerConfig *config) {
    const Strategy *s = &config->strategy;
    MemoKey key = {{s->tensor, s->context, s->pipeline, s->expert, s->shard}};
    int64_t *bytes = memo_find(&floor->libraries, key);
    if (!bytes) {
        Mesh mesh = mesh_at(trainer_mesh_shape(config), 0);
        bytes = memo_add(&floor->libraries, key, sizeof *bytes);
        *bytes = trainer_library_bytes(config, &mesh, MEMORY_DEVICE);
    }
    return *bytes;
}

/* The ranks of one copy of a stage together hold what one rank would hold of it. */
Bytes memory_floor_of_shards(MemoryFloor *floor, const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    Bytes whole = bytes_for(use_alone(floor, config), OF_SHARDS);
    int64_t ranks = strategy->tensor * strategy->context * strategy->shard;
    return (Bytes){whole.device / ranks + library_bytes(floor, config), whole.host / ranks};
}

/* Weights that stay gathered are whole on each rank, as are gradients that are reduced once. */
static Bytes least_state(MemoryFloor *floor, const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    Bytes bytes = memory_floor_of_shards(floor, config);
    if (strategy->reshard_after_forward)
        return bytes;
    const int64_t *alone = use_alone(floor, config)->bytes[MEMORY_DEVICE];
    /* Of the weights, their compressed values and their mask, only the second is gathered. */
    const Compression *compression = &config->model->compression;
    int64_t arrays = 1 + compression_changes_weights(compression) + compression_prunes(compression);
    int64_t whole =
        alone[PURPOSE_WEIGHTS] / arrays / (config->fp8 ? dtype_size(config->dtype) : 1) +
        (unit_costs_reduce_once(config) ? alone[PURPOSE_GRADIENTS] : 0);
    int64_t parts = max64(strategy->tensor, strategy->expert);
    bytes.device +=
        whole / parts - whole / (strategy->tensor * strategy->context * strategy->shard);
    return bytes;
}

static int passes_in_flight(MemoryFloor *floor, const TrainerConfig *config, const Stages *stages) {
    int64_t micro_batches = trainer_micro_batches_of(config, config->global_batch);
    MemoKey key = {{stages->ranks, stages->chunks, micro_batches}};
    int *passes = memo_find(&floor->pass_counts, key);
    if (!passes) {
        Pipeline pipeline = trainer_pipeline(config, stages, micro_batches);
        passes = memo_add(&floor->pass_counts, key, sizeof *passes);
        *passes = actions_needs(&pipeline, 0).passes;
    }
    return *passes;
}

/* Every pass has room for the largest of the rank's stages. */
static Bytes kept_activations(MemoryFloor *floor, const TrainerConfig *config) {
    if (config->forward_only)
        return (Bytes){0};
    const RowCosts *row = unit_costs_of_row(floor->costs, config);
    const Stages *stages = unit_costs_stages(floor->costs, config);
    int blocks = 0, passes = stages->ranks > 1 ? passes_in_flight(floor, config, stages) : 1;
    for (int chunk = 0; chunk < stages->chunks; chunk++) {
        Stage stage = stages_at(stages, stages_index(stages, 0, chunk));
        blocks = (int)max64(blocks, unit_costs_backward_blocks(row, config->table, stage));
    }
    int offloaded = unit_costs_offloaded_blocks(&config->strategy, blocks, passes);
    int64_t each = passes * config->strategy.micro_batch * row->kept_bytes;
    return (Bytes){(blocks - offloaded) * each, offloaded * each};
}

Bytes memory_floor(MemoryFloor *floor, const TrainerConfig *config, Counting counting) {
    const Strategy *s = &config->strategy;
    MemoKey passes_key = {{s->tensor, s->context, s->pipeline, s->chunks, s->expert, s->micro_batch,
                           s->recompute, s->offload_activations}};
    MemoKey state_key = {{s->tensor, s->context, s->pipeline, s->chunks, s->expert, s->shard,
                          s->reshard_after_forward, s->frozen, s->offload_optimizer, s->save_mode}};
    const Bytes *passes = memo_find(&floor->passes, passes_key),
                *state = memo_find(&floor->states, state_key);
    if ((!passes && counting >= COUNT_PASSES) || (!state && counting == COUNT_BOTH)) {
        MemoryUse use = count(config);
        passes = passes ? passes : remember(&floor->passes, passes_key, &use, OF_PASSES);
        state = state ? state : remember(&floor->states, state_key, &use, OF_STATE);
    }
    Bytes first = state ? *state : least_state(floor, config),
          second = passes ? *passes : kept_activations(floor, config);
    return (Bytes){first.device + second.device, first.host + second.host};
}

int64_t memory_floor_on_device(MemoryFloor *floor, const TrainerConfig *config) {
    return least_state(floor, config).device + kept_activations(floor, config).device;
}

void memory_floor_free(MemoryFloor *floor) {
    memo_free(&floor->passes);
    memo_free(&floor->states);
    memo_free(&floor->whole_states);
    memo_free(&floor->pass_counts);
    memo_free(&floor->libraries);
}
