#include "engine/plan/plan.h"

#include "engine/train/pipeline_config.h"
#include "engine/train/trainer.h"

bool budget_holds(const Budget *budget, int64_t device, int64_t host) {
    return device <= budget->device && host <= budget->host && device + host <= budget->total;
}

bool plan_may_offload(const PlanRequest *request) {
    const Budget *budget = &request->budget;
    return !request->config.forward_only && (budget->host != NO_LIMIT || budget->total != NO_LIMIT);
}

static void keep_fuller(MemoryUse *fullest, const MemoryUse *use) {
    for (MemoryKind kind = 0; kind < MEMORY_KIND_COUNT; kind++)
        if (memory_use_total(use, kind) > memory_use_total(fullest, kind))
            memcpy(fullest->bytes[kind], use->bytes[kind], sizeof use->bytes[kind]);
}

/* The ranks of one stage are alike, and its first is never the smallest. */
static void measure(Plan *plan, const Budget *budget, bool gives_up) {
    const TrainerConfig *config = &plan->config;
    plan->use = (MemoryUse){0};
    plan->fits = true;
    for (int rank = 0; rank < config->ranks && (plan->fits || !gives_up);
         rank += trainer_stage_ranks(config)) {
        Trainer trainer;
        trainer_lay_out(&trainer, config, rank, NULL);
        keep_fuller(&plan->use, &trainer.arena.use);
        plan->micro_batches = trainer_micro_batches(&trainer, config->global_batch);
        if (rank == 0 && !config->forward_only)
            plan->traffic = trainer_planned_traffic(config, &trainer.model, plan->micro_batches);
        trainer_free(&trainer);
        plan->fits = budget_holds(budget, memory_use_total(&plan->use, MEMORY_DEVICE),
                                  memory_use_total(&plan->use, MEMORY_HOST));
    }
}

void plan_measure(Plan *plan, const Budget *budget) {
    measure(plan, budget, false);
}

bool plan_measure_if_it_fits(Plan *plan, const Budget *budget) {
    measure(plan, budget, true);
    return plan->fits;
}

Status plan_check_backend(const Plan *plan) {
    const TrainerConfig *config = &plan->config;
    Status status = OK;
    for (int rank = 0; rank < config->ranks && status == OK; rank += trainer_stage_ranks(config)) {
        Trainer trainer;
        trainer_lay_out(&trainer, config, rank, NULL);
        status = sharded_model_check(&trainer.model, config->backend, &config->device);
        trainer_free(&trainer);
    }
    return status;
}

int plan_idle_ranks(const TrainerConfig *config) {
    int data_ranks = trainer_data_ranks(config);
    return (int)max64(data_ranks - config->global_batch, 0) * (config->ranks / data_ranks);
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
        while (optimizer && slots <= MAX_OPTIMIZER_SLOTS && optimizer->slots[slots - 1])
            slots++;
        bytes += slots * each * tensor_elements(tensor);
    }
    return bytes;
}
