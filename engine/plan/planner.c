#include "engine/plan/planner.h"

#include "data/sampling/blend.h"
#include "models/units/tensors.h"

/* Beyond these a larger micro-batch is no faster, and only takes memory. */
enum { CPU_TOKEN_CAP = 2048, CUDA_TOKEN_CAP = 32768 };
/* Positions are 32-bit on the device. */
enum { MAX_MICRO_BATCH_TOKENS = 1 << 28 };

static Status refuse_tensor_degree(const TrainerConfig *blueprint) {
    const ModelConfig *config = blueprint->config;
    Path valid = {"1"};
    for (int degree = 2; degree <= config->heads; degree++)
        if (model_splits_over(config, degree))
            valid = path_format("%s, %d", valid.text, degree);
    return fail(ERROR_INPUT,
                "--tensor-parallel %lld must divide the %lld heads, and divide or be a multiple of "
                "the %lld "
                "key/value heads; valid values: %s",
                (long long)blueprint->options->tensor_parallel, (long long)config->heads,
                (long long)config->kv_heads, valid.text);
}

static Status refuse_shard(int64_t shard, int data_ranks) {
    Path valid = {"1"};
    for (int size = 2; size <= data_ranks; size++)
        if (data_ranks % size == 0)
            valid = path_format("%s, %d", valid.text, size);
    return fail(ERROR_INPUT,
                "--shard %lld must divide the %d data-parallel ranks; valid values: %s",
                (long long)shard, data_ranks, valid.text);
}

static bool every_rank_has_tokens(const Options *options, int64_t micro_batch) {
    int64_t tokens = micro_batch * options->seq_len, ranks = options->tensor_parallel;
    return (ranks - 1) * divide_up(tokens, ranks) < tokens;
}

Status planner_check_length(const ModelConfig *config, int64_t seq_len) {
    if (config->learned_positions && seq_len > config->max_positions)
        return fail(ERROR_INPUT, "--seq-len %lld is beyond the model's %lld learned positions",
                    (long long)seq_len, (long long)config->max_positions);
    return OK;
}

static Status check_ramp(const char *name, int64_t given, Ramp ramp, int64_t least, int64_t full) {
    if (given != AUTO && ramp.steps == 0)
        return fail(ERROR_INPUT, "--%s-ramp-from needs --%s-ramp-steps", name, name);
    if (ramp.steps > 0 && (ramp.from < least || ramp.from > full))
        return fail(ERROR_INPUT, "--%s-ramp-from is %lld; here it must be from %lld to %lld", name,
                    (long long)ramp.from, (long long)least, (long long)full);
    return OK;
}

Status planner_check(const TrainerConfig *blueprint) {
    const Options *options = blueprint->options;
    int tensor = (int)options->tensor_parallel;
    if (!model_splits_over(blueprint->config, tensor))
        return refuse_tensor_degree(blueprint);
    TRY(planner_check_length(blueprint->config, options->seq_len));
    if (blueprint->ranks % tensor != 0)
        return fail(ERROR_INPUT,
                    "--tensor-parallel %d must divide the number of ranks, which is %d", tensor,
                    blueprint->ranks);
    if (options->shard != AUTO && blueprint->ranks / tensor % options->shard != 0)
        return refuse_shard(options->shard, blueprint->ranks / tensor);
    int64_t rows = divide_up(options->global_batch, blueprint->ranks / tensor);
    int64_t micro_batch = options->micro_batch == AUTO ? 1 : min64(options->micro_batch, rows);
    if (!every_rank_has_tokens(options, micro_batch))
        return fail(ERROR_INPUT, "--seq-len %lld is too short to share among %d tensor ranks",
                    (long long)options->seq_len, tensor);
    TRY(check_ramp("batch", options->batch_ramp_from, options_batch_ramp(options), 1,
                   options->global_batch));
    /* From the square on, every tensor rank has tokens at any length. */
    TRY(check_ramp("seq-len", options->seq_len_ramp_from, options_length_ramp(options),
                   tensor * tensor, options->seq_len));
    if (micro_batch * options->seq_len > MAX_MICRO_BATCH_TOKENS)
        return fail(ERROR_INPUT, "--micro-batch times --seq-len is over %d tokens",
                    MAX_MICRO_BATCH_TOKENS);
    if (options->precision == DTYPE_F32 &&
        (options->optimizer_state == DTYPE_BF16 || options->grad_dtype == DTYPE_BF16))
        return fail(ERROR_INPUT,
                    "--optimizer-state bf16 and --grad-dtype bf16 need --precision bf16");
    return OK;
}

static void measure(const PlanRequest *request, Plan *plan) {
    TrainerConfig blueprint = request->blueprint;
    blueprint.options = &plan->options;
    Trainer trainer;
    trainer_lay_out(&trainer, &blueprint, 0, NULL);
    plan->use = trainer.arena.use;
    if (!blueprint.forward_only)
        plan->traffic = trainer_planned_traffic(&trainer);
    plan->micro_batches = trainer.micro_batches;
    trainer_free(&trainer);
    int64_t device = memory_use_total(&plan->use, MEMORY_DEVICE),
            host = memory_use_total(&plan->use, MEMORY_HOST);
    plan->fits = device <= request->budget.device && host <= request->budget.host &&
                 device + host <= request->budget.total;
}

/* A size that leaves more than a sixteenth of the rows masked is passed over. */
static void choose_micro_batch(const PlanRequest *request, Plan *plan) {
    const Options *given = request->blueprint.options;
    int64_t rows =
        divide_up(given->global_batch, request->blueprint.ranks / given->tensor_parallel);
    if (given->micro_batch != AUTO) {
        plan->options.micro_batch = min64(given->micro_batch, rows);
        measure(request, plan);
        return;
    }
    int64_t cap =
        strcmp(request->blueprint.backend->name, "cpu") == 0 ? CPU_TOKEN_CAP : CUDA_TOKEN_CAP;
    plan->options.micro_batch = 1;
    measure(request, plan);
    for (int64_t size = min64(rows, cap / given->seq_len); plan->fits && size > 1; size--) {
        if (16 * (round_up(rows, size) - rows) > rows ||
            size != divide_up(rows, divide_up(rows, size)) || !every_rank_has_tokens(given, size))
            continue;
        Plan larger = *plan;
        larger.options.micro_batch = size;
        measure(request, &larger);
        if (larger.fits) {
            *plan = larger;
            return;
        }
    }
}

static void choose_recompute(const PlanRequest *request, Plan *plan) {
    int64_t given = request->blueprint.options->recompute;
    for (int64_t mode = RECOMPUTE_NONE; mode <= RECOMPUTE_FULL && !plan->fits; mode++)
        if (given == AUTO || given == mode) {
            plan->options.recompute = mode;
            choose_micro_batch(request, plan);
        }
}

void planner_choose(const PlanRequest *request, Plan *plan) {
    const Options *given = request->blueprint.options;
    *plan = (Plan){.options = *given};
    if (given->save_mode == AUTO)
        plan->options.save_mode = SAVE_SYNC;

    int data_ranks = request->blueprint.ranks / (int)given->tensor_parallel;
    int64_t least = max64(1, min64(data_ranks, request->node_ranks / given->tensor_parallel));
    while (data_ranks % least != 0)
        least--;
    for (int64_t shard = 1; shard <= data_ranks && !plan->fits; shard++)
        if (given->shard == AUTO ? shard >= least && data_ranks % shard == 0
                                 : shard == given->shard) {
            plan->options.shard = shard;
            choose_recompute(request, plan);
        }

    if (plan->fits && given->save_mode == AUTO) {
        Plan background = *plan;
        background.options.save_mode = SAVE_ASYNC;
        measure(request, &background);
        if (background.fits)
            *plan = background;
    }
}

Status planner_check_backend(const PlanRequest *request, const Plan *plan) {
    TrainerConfig blueprint = request->blueprint;
    blueprint.options = &plan->options;
    Trainer trainer;
    trainer_lay_out(&trainer, &blueprint, 0, NULL);
    Status status = decoder_check(&trainer.decoder, blueprint.backend, &blueprint.device);
    trainer_free(&trainer);
    return status;
}

Budget budget_within_options(Budget budget, const Options *options) {
    if (options->device_memory != AUTO)
        budget.device = min64(budget.device, options->device_memory);
    if (options->host_memory != AUTO)
        budget.host = min64(budget.host, options->host_memory);
    return budget;
}

int64_t plan_checkpoint_bytes(const TrainerConfig *blueprint) {
    return STATE_KIND_COUNT * tensor_table_parameters(blueprint->table) *
           dtype_size((DType)blueprint->options->optimizer_state);
}
