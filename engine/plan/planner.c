#include "engine/plan/planner.h"

#include "engine/train/trainer.h"

/* Beyond these a larger micro-batch is no faster, and only takes memory. */
enum { CPU_TOKEN_CAP = 2048, CUDA_TOKEN_CAP = 32768 };
/* Positions are 32-bit on the device. */
enum { MAX_MICRO_BATCH_TOKENS = 1 << 28 };

static Status refuse_tensor_degree(const ModelConfig *config, int tensor) {
    Path valid = {"1"};
    for (int degree = 2; degree <= config->heads; degree++)
        if (model_splits_over(config, degree))
            valid = path_format("%s, %d", valid.text, degree);
    Path also = {""}, full = {""};
    if (model_has_delta_layers(config))
        also = path_format(" and linear attention's %lld key heads",
                           (long long)config->delta.key_heads);
    if (config->full_kv_heads)
        full = path_format(" and the full layers' %lld", (long long)config->full_kv_heads);
    return fail(ERROR_INPUT,
                "--tensor-parallel %d must divide the %lld heads%s, and divide or be a multiple of "
                "the %lld key/value heads%s; valid values: %s",
                tensor, (long long)config->heads, also.text, (long long)config->kv_heads, full.text,
                valid.text);
}

static bool divides_experts(const TrainerConfig *config, int64_t ranks) {
    return max64(tensor_table_experts(config->table), 1) % ranks == 0 && config->ranks % ranks == 0;
}

int planner_most_expert_ranks(const TrainerConfig *config, int limit) {
    while (limit > 1 && !divides_experts(config, limit))
        limit--;
    return limit;
}

static Status refuse_expert_degree(const TrainerConfig *config) {
    long long asked = config->strategy.expert, experts = tensor_table_experts(config->table);
    if (experts == 0)
        return fail(ERROR_INPUT,
                    "--expert-parallel %lld has no effect, because the model has no experts; "
                    "valid values: 1",
                    asked);
    Path valid = {"1"};
    for (int degree = 2; degree <= config->ranks; degree++)
        if (divides_experts(config, degree))
            valid = path_format("%s, %d", valid.text, degree);
    return fail(ERROR_INPUT,
                "--expert-parallel %lld must divide a layer's %lld experts and the number of "
                "ranks, which is %d; valid values: %s",
                asked, experts, config->ranks, valid.text);
}

/* One copy of the state holds whole expert groups. */
static bool is_valid_shard(const TrainerConfig *config, int64_t shard) {
    const Strategy *strategy = &config->strategy;
    return trainer_data_ranks(config) % shard == 0 &&
           shard * strategy->tensor % strategy->expert == 0;
}

static Status refuse_shard(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    int data_ranks = trainer_data_ranks(config);
    Path valid = {""}, also = {""};
    for (int size = 1; size <= data_ranks; size++)
        if (is_valid_shard(config, size))
            valid = path_format("%s%s%d", valid.text, valid.text[0] ? ", " : "", size);
    if (strategy->expert > 1)
        also = path_format(
            ", and times --tensor-parallel %lld be a multiple of --expert-parallel %lld",
            (long long)strategy->tensor, (long long)strategy->expert);
    return fail(ERROR_INPUT,
                "--shard %lld must divide the %d data-parallel ranks%s; valid values: %s",
                (long long)strategy->shard, data_ranks, also.text, valid.text);
}

static int64_t rows_a_rank(const TrainerConfig *config) {
    return divide_up(config->global_batch, trainer_data_ranks(config));
}

static bool every_rank_has_tokens(const TrainerConfig *config, int64_t micro_batch) {
    int64_t tokens = micro_batch * config->seq_len, ranks = config->strategy.tensor;
    return (ranks - 1) * divide_up(tokens, ranks) < tokens;
}

static Status check_ramp(const char *name, Ramp ramp, int64_t least, int64_t full) {
    if (ramp.steps > 0 && (ramp.from < least || ramp.from > full))
        return fail(ERROR_INPUT, "--%s-ramp-from is %lld; here it must be from %lld to %lld", name,
                    (long long)ramp.from, (long long)least, (long long)full);
    return OK;
}

Status planner_check(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    int tensor = (int)strategy->tensor;
    if (!model_splits_over(config->model, tensor))
        return refuse_tensor_degree(config->model, tensor);
    TRY(model_check_length(config->model, config->seq_len));
    if (config->ranks % tensor != 0)
        return fail(ERROR_INPUT,
                    "--tensor-parallel %d must divide the number of ranks, which is %d", tensor,
                    config->ranks);
    if (!divides_experts(config, strategy->expert))
        return refuse_expert_degree(config);
    if (strategy->shard != AUTO && !is_valid_shard(config, strategy->shard))
        return refuse_shard(config);
    int64_t micro_batch =
        strategy->micro_batch == AUTO ? 1 : min64(strategy->micro_batch, rows_a_rank(config));
    if (!every_rank_has_tokens(config, micro_batch))
        return fail(ERROR_INPUT, "--seq-len %lld is too short to share among %d tensor ranks",
                    (long long)config->seq_len, tensor);
    TRY(check_ramp("batch", config->batch_ramp, 1, config->global_batch));
    /* From the square on, every tensor rank has tokens at any length. */
    TRY(check_ramp("seq-len", config->length_ramp, tensor * tensor, config->seq_len));
    if (micro_batch * config->seq_len > MAX_MICRO_BATCH_TOKENS)
        return fail(ERROR_INPUT, "--micro-batch times --seq-len is over %d tokens",
                    MAX_MICRO_BATCH_TOKENS);
    if (config->dtype == DTYPE_F32 &&
        (config->state_dtype == DTYPE_BF16 || config->gradient_dtype == DTYPE_BF16))
        return fail(ERROR_INPUT,
                    "--optimizer-state bf16 and --grad-dtype bf16 need --precision bf16");
    return OK;
}

static void measure(const Budget *budget, Plan *plan) {
    Trainer trainer;
    trainer_lay_out(&trainer, &plan->config, 0, NULL);
    plan->use = trainer.arena.use;
    plan->micro_batches = trainer_micro_batches(&trainer, plan->config.global_batch);
    if (!plan->config.forward_only)
        plan->traffic = sharded_model_planned_traffic(&trainer.model, plan->micro_batches);
    trainer_free(&trainer);
    int64_t device = memory_use_total(&plan->use, MEMORY_DEVICE),
            host = memory_use_total(&plan->use, MEMORY_HOST);
    plan->fits = device <= budget->device && host <= budget->host && device + host <= budget->total;
}

/* A size that leaves more than a sixteenth of the rows masked is passed over. */
static void choose_micro_batch(const PlanRequest *request, Plan *plan) {
    const TrainerConfig *given = &request->config;
    int64_t rows = rows_a_rank(given), asked = given->strategy.micro_batch;
    plan->config.strategy.micro_batch = asked == AUTO ? 1 : min64(asked, rows);
    measure(&request->budget, plan);
    if (asked != AUTO)
        return;
    int64_t cap = strcmp(given->backend->name, "cpu") == 0 ? CPU_TOKEN_CAP : CUDA_TOKEN_CAP;
    for (int64_t size = min64(rows, cap / given->seq_len); plan->fits && size > 1; size--) {
        if (16 * (round_up(rows, size) - rows) > rows ||
            size != divide_up(rows, divide_up(rows, size)) || !every_rank_has_tokens(given, size))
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

static void choose_recompute(const PlanRequest *request, Plan *plan) {
    int64_t given = request->config.strategy.recompute;
    for (int64_t mode = RECOMPUTE_NONE; mode <= RECOMPUTE_FULL && !plan->fits; mode++)
        if (given == AUTO || given == mode) {
            plan->config.strategy.recompute = mode;
            choose_frozen(request, plan);
        }
}

void planner_choose(const PlanRequest *request, Plan *plan) {
    const Strategy *given = &request->config.strategy;
    *plan = (Plan){.config = request->config};
    if (given->save_mode == AUTO)
        plan->config.strategy.save_mode = SAVE_SYNC;

    int data_ranks = trainer_data_ranks(&request->config);
    int64_t least = max64(1, min64(data_ranks, request->node_ranks / given->tensor));
    while (data_ranks % least != 0)
        least--;
    for (int64_t shard = 1; shard <= data_ranks && !plan->fits; shard++)
        if (given->shard == AUTO ? shard >= least && is_valid_shard(&request->config, shard)
                                 : shard == given->shard) {
            plan->config.strategy.shard = shard;
            choose_recompute(request, plan);
        }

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
