#include "engine/plan/planner.h"

#include <stdlib.h>

#include "engine/train/pipeline_config.h"
#include "engine/train/trainer.h"

/* Beyond these a larger micro-batch is no faster, and only takes memory. */
enum { CPU_TOKEN_CAP = 2048, CUDA_TOKEN_CAP = 32768 };

int planner_most_expert_ranks(const TrainerConfig *config, int limit) {
    int64_t experts = max64(tensor_table_experts(config->table), 1);
    while (limit > 1 && (experts % limit != 0 || config->ranks / config->strategy.pipeline % limit))
        limit--;
    return limit;
}

static void keep_fuller(MemoryUse *fullest, const MemoryUse *use) {
    for (MemoryKind kind = 0; kind < MEMORY_KIND_COUNT; kind++)
        if (memory_use_total(use, kind) > memory_use_total(fullest, kind))
            memcpy(fullest->bytes[kind], use->bytes[kind], sizeof use->bytes[kind]);
}

static void measure(const Budget *budget, Plan *plan) {
    const TrainerConfig *config = &plan->config;
    plan->use = (MemoryUse){0};
    for (int rank = 0; rank < config->ranks;
         rank += config->ranks / (int)config->strategy.pipeline) {
        Trainer trainer;
        trainer_lay_out(&trainer, config, rank, NULL);
        keep_fuller(&plan->use, &trainer.arena.use);
        plan->micro_batches = trainer_micro_batches(&trainer, config->global_batch);
        if (rank == 0 && !config->forward_only)
            plan->traffic = trainer_planned_traffic(config, &trainer.model, plan->micro_batches);
        trainer_free(&trainer);
    }
    int64_t device = memory_use_total(&plan->use, MEMORY_DEVICE),
            host = memory_use_total(&plan->use, MEMORY_HOST);
    plan->fits = device <= budget->device && host <= budget->host && device + host <= budget->total;
}

/* A size that leaves more than a sixteenth of the rows masked is passed over. */
static void choose_micro_batch(const PlanRequest *request, Plan *plan) {
    const TrainerConfig *given = &request->config;
    int64_t rows = valid_meshes_rows(given), asked = given->strategy.micro_batch;
    plan->config.strategy.micro_batch = asked == AUTO ? 1 : min64(asked, rows);
    measure(&request->budget, plan);
    if (asked != AUTO)
        return;
    int64_t cap = strcmp(given->backend->name, "cpu") == 0 ? CPU_TOKEN_CAP : CUDA_TOKEN_CAP;
    for (int64_t size = min64(rows, cap / given->seq_len); plan->fits && size > 1; size--) {
        if (16 * (round_up(rows, size) - rows) > rows ||
            size != divide_up(rows, divide_up(rows, size)) ||
            !valid_meshes_share_tokens(given, size))
            continue;
        Plan larger = *plan;
        larger.config.strategy.micro_batch = size;
        measure(&request->budget, &larger);
        if (larger.fits) {
            *plan = larger;
            return;
        }
    }
}

static void choose_frozen(const PlanRequest *request, Plan *plan) {
    const TrainerConfig *given = &request->config;
    bool matters = trainer_shards(&plan->config) && param_groups_freeze_any(&given->param_groups);
    for (int64_t mode = FROZEN_GATHERED; mode <= FROZEN_SHARDED && !plan->fits; mode++)
        if (given->strategy.frozen == AUTO ? matters || mode == FROZEN_SHARDED
                                           : given->strategy.frozen == mode) {
            plan->config.strategy.frozen = mode;
            choose_micro_batch(request, plan);
        }
}

/* A stage gathers its weights once a step, where that fits. */
static void choose_resharding(const PlanRequest *request, Plan *plan) {
    const Strategy *given = &request->config.strategy;
    for (int64_t reshard = false; reshard <= true && !plan->fits; reshard++)
        if (given->reshard_after_forward == AUTO ? reshard || given->pipeline > 1
                                                 : given->reshard_after_forward == reshard) {
            plan->config.strategy.reshard_after_forward = reshard;
            choose_frozen(request, plan);
        }
}

static void choose_recompute(const PlanRequest *request, Plan *plan) {
    int64_t given = request->config.strategy.recompute;
    for (int64_t mode = RECOMPUTE_NONE; mode <= RECOMPUTE_FULL && !plan->fits; mode++)
        if (given == AUTO || given == mode) {
            plan->config.strategy.recompute = mode;
            choose_resharding(request, plan);
        }
}

void planner_choose(const PlanRequest *request, Plan *plan) {
    const Strategy *given = &request->config.strategy;
    *plan = (Plan){.config = request->config};
    if (given->save_mode == AUTO)
        plan->config.strategy.save_mode = SAVE_SYNC;

    int data_ranks = trainer_data_ranks(&request->config);
    int64_t least =
        max64(1, min64(data_ranks, request->node_ranks / (given->tensor * given->context)));
    while (data_ranks % least != 0)
        least--;
    Meshes meshes = valid_meshes_list(&request->config);
    for (int i = 0; i < meshes.count && !plan->fits; i++)
        if (given->shard != AUTO || meshes.items[i].shard >= least) {
            plan->config.strategy.shard = meshes.items[i].shard;
            choose_recompute(request, plan);
        }
    free(meshes.items);

    if (plan->fits && given->save_mode == AUTO) {
        Plan background = *plan;
        background.config.strategy.save_mode = SAVE_ASYNC;
        measure(&request->budget, &background);
        if (background.fits)
            *plan = background;
    }
}

Status planner_check_backend(const Plan *plan) {
    Trainer trainer;
    trainer_lay_out(&trainer, &plan->config, 0, NULL);
    Status status = sharded_model_check(&trainer.model, plan->config.backend, &plan->config.device);
    trainer_free(&trainer);
    return status;
}

int64_t plan_checkpoint_bytes(const TrainerConfig *config) {
    const ParamGrouping *groups = &config->param_groups;
    int64_t bytes = 0;
    for (int i = 0; i < config->table->count; i++) {
        const Tensor *tensor = &config->table->tensors[i];
        const Optimizer *optimizer = groups->optimizers[groups->group_of[i]];
        if (param_groups_storage(groups, i) != STORAGE_OWN)
            continue;
        int64_t each = dtype_size(optimizer ? config->state_dtype : config->dtype), slots = 1;
        while (optimizer && slots < MAX_STATE_SLOTS && optimizer->slots[slots - 1])
            slots++;
        bytes += slots * each * tensor_elements(tensor);
    }
    return bytes;
}
