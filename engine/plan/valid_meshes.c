#include "engine/plan/valid_meshes.h"

#include <stdlib.h>

#include "base/auto.h"
#include "base/memory.h"
#include "engine/train/trainer.h"
#include "models/fp8_summary.h"
#include "shard/parallel/context_run.h"
#include "shard/parallel/stages.h"

/* Positions are 32-bit on the device. */
enum { MAX_MICRO_BATCH_TOKENS = 1 << 28 };

/* One rule for each count of a mesh. It may rely on those before it in `axes`, below. */
typedef bool Rule(const TrainerConfig *config, int64_t count);

static bool splits_pruning(const TrainerConfig *config, int64_t tensor) {
    return !config->model->compression.two_of_four ||
           pruning_splits_over(config->table, (int)tensor);
}

static bool splits_layers(const TrainerConfig *config, int64_t tensor) {
    return model_splits_over(config->model, (int)tensor) && splits_pruning(config, tensor) &&
           (!config->companion.kind || model_splits_over(config->companion.model, (int)tensor));
}

static bool takes_tensor(const TrainerConfig *config, int64_t tensor) {
    return config->ranks % tensor == 0 && splits_layers(config, tensor);
}

static bool takes_context(const TrainerConfig *config, int64_t context) {
    return config->ranks / config->strategy.tensor % context == 0;
}

static bool companion_is_shallower(const TrainerConfig *config) {
    return config->companion.kind && config->companion.model->layers < config->model->layers;
}

static int64_t fewest_layers(const TrainerConfig *config) {
    return (companion_is_shallower(config) ? config->companion.model : config->model)->layers;
}

static int64_t most_stages(const TrainerConfig *config) {
    return min64(fewest_layers(config), MAX_STAGES);
}

static int64_t ranks_left_for_pipeline(const TrainerConfig *config) {
    return config->ranks / (config->strategy.tensor * config->strategy.context);
}

static bool takes_pipeline(const TrainerConfig *config, int64_t pipeline) {
    return ranks_left_for_pipeline(config) % pipeline == 0 &&
           (pipeline == 1 || pipeline <= most_stages(config));
}

static bool takes_chunks(const TrainerConfig *config, int64_t chunks) {
    int64_t pipeline = config->strategy.pipeline;
    return chunks == 1 || (pipeline > 1 && pipeline * chunks <= most_stages(config));
}

static int64_t companion_experts(const TrainerConfig *config) {
    return config->companion.kind ? tensor_table_experts(config->companion.table) : 0;
}

static bool takes_expert(const TrainerConfig *config, int64_t expert) {
    return expert == 1 || (config->ranks / config->strategy.pipeline % expert == 0 &&
                           trainer_experts(config) > 0 && trainer_experts(config) % expert == 0 &&
                           companion_experts(config) % expert == 0);
}

/* One copy of the state holds whole expert groups. */
static bool takes_shard(const TrainerConfig *config, int64_t shard) {
    const Strategy *strategy = &config->strategy;
    return trainer_data_ranks(config) % shard == 0 &&
           shard * strategy->context * strategy->tensor % strategy->expert == 0;
}

static Path values_that_pass(const TrainerConfig *config, Rule *rule, int64_t most) {
    Path valid = {""};
    for (long long count = 1; count <= most; count++)
        if (rule(config, count))
            valid = path_format("%s%s%lld", valid.text, valid.text[0] ? ", " : "", count);
    return valid;
}

static Status refuse_tensor(const TrainerConfig *config) {
    const ModelConfig *model = config->model;
    long long tensor = config->strategy.tensor;
    if (splits_layers(config, tensor))
        return fail(ERROR_INPUT,
                    "--tensor-parallel %lld must divide the number of ranks, which is %d; valid "
                    "values: %s",
                    tensor, config->ranks,
                    values_that_pass(config, takes_tensor, model->heads).text);
    if (model_splits_over(model, (int)tensor) && !splits_pruning(config, tensor))
        return fail(ERROR_INPUT,
                    "--tensor-parallel %lld would cut through the fours of --prune 2:4; valid "
                    "values: %s",
                    tensor, values_that_pass(config, splits_layers, model->heads).text);
    Path also = {""}, full = {""}, whose = {""};
    if (model_splits_over(model, (int)tensor)) {
        model = config->companion.model;
        whose = path_format("%s's ", config->companion.role);
    }
    if (model_has_delta_layers(model))
        also = path_format(" and linear attention's %lld key heads",
                           (long long)model->delta.key_heads);
    if (model->full_kv_heads)
        full = path_format(" and the full layers' %lld", (long long)model->full_kv_heads);
    return fail(
        ERROR_INPUT,
        "--tensor-parallel %lld must divide the %s%lld heads%s, and divide or be a multiple "
        "of the %lld key/value heads%s; valid values: %s",
        tensor, whose.text, (long long)model->heads, also.text, (long long)model->kv_heads,
        full.text, values_that_pass(config, splits_layers, model->heads).text);
}

/* Names an axis that has ranks, as a factor of what must divide. */
static Path times(const char *flag, int64_t count) {
    return count > 1 ? path_format(" times --%s %lld", flag, (long long)count) : (Path){""};
}

static Status refuse_context(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    return fail(ERROR_INPUT,
                "--context-parallel %lld%s must divide the number of ranks, which is %d; valid "
                "values: %s",
                (long long)strategy->context, times("tensor-parallel", strategy->tensor).text,
                config->ranks, values_that_pass(config, takes_context, config->ranks).text);
}

static Path stage_limit(const TrainerConfig *config) {
    long long layers = fewest_layers(config);
    const char *whose = companion_is_shallower(config) ? config->companion.role : "model";
    return layers > MAX_STAGES
               ? path_format("the limit of %d", MAX_STAGES)
               : path_format("the %s's %lld layer%s", whose, layers, layers == 1 ? "" : "s");
}

static Status refuse_pipeline(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    long long pipeline = strategy->pipeline;
    Path valid = values_that_pass(config, takes_pipeline, MAX_STAGES);
    if (ranks_left_for_pipeline(config) % pipeline == 0)
        return fail(ERROR_INPUT,
                    "--pipeline-parallel %lld makes more stages than %s; valid values: %s",
                    pipeline, stage_limit(config).text, valid.text);
    return fail(ERROR_INPUT,
                "--pipeline-parallel %lld%s%s must divide the number of ranks, which is %d; valid "
                "values: %s",
                pipeline, times("context-parallel", strategy->context).text,
                times("tensor-parallel", strategy->tensor).text, config->ranks, valid.text);
}

static Status refuse_chunks(const TrainerConfig *config) {
    long long pipeline = config->strategy.pipeline, chunks = config->strategy.chunks;
    if (pipeline == 1)
        return fail(ERROR_INPUT,
                    "--pipeline-chunks %lld has no effect without a pipeline; give "
                    "--pipeline-parallel 2 or more",
                    chunks);
    return fail(ERROR_INPUT,
                "--pipeline-chunks %lld times --pipeline-parallel %lld makes more stages than %s; "
                "valid values: %s",
                chunks, pipeline, stage_limit(config).text,
                values_that_pass(config, takes_chunks, MAX_STAGES).text);
}

static Status refuse_expert(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    long long asked = strategy->expert, experts = trainer_experts(config);
    if (companion_experts(config) % asked != 0)
        experts = companion_experts(config);
    if (experts == 0)
        return fail(ERROR_INPUT,
                    "--expert-parallel %lld has no effect, because the model has no experts; "
                    "valid values: 1",
                    asked);
    return fail(ERROR_INPUT,
                "--expert-parallel %lld must divide a layer's %lld experts and the number of "
                "ranks%s, which is %lld; valid values: %s",
                asked, experts, strategy->pipeline > 1 ? " of a stage" : "",
                (long long)(config->ranks / strategy->pipeline),
                values_that_pass(config, takes_expert, config->ranks).text);
}

static Status refuse_shard(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    int data_ranks = trainer_data_ranks(config);
    Path also = {""};
    if (strategy->expert > 1)
        also = path_format(
            ", and times --tensor-parallel %lld%s be a multiple of --expert-parallel %lld",
            (long long)strategy->tensor, times("context-parallel", strategy->context).text,
            (long long)strategy->expert);
    return fail(ERROR_INPUT,
                "--shard %lld must divide the %d data-parallel ranks%s; valid values: %s",
                (long long)strategy->shard, data_ranks, also.text,
                values_that_pass(config, takes_shard, data_ranks).text);
}

static const struct {
    size_t offset; /* of the count in a Strategy */
    Rule *takes;
    Status (*refuse)(const TrainerConfig *config);
} axes[] = {
    {offsetof(Strategy, tensor), takes_tensor, refuse_tensor},
    {offsetof(Strategy, context), takes_context, refuse_context},
    {offsetof(Strategy, pipeline), takes_pipeline, refuse_pipeline},
    {offsetof(Strategy, chunks), takes_chunks, refuse_chunks},
    {offsetof(Strategy, expert), takes_expert, refuse_expert},
    {offsetof(Strategy, shard), takes_shard, refuse_shard},
};

static int64_t *count_of_axis(TrainerConfig *config, int axis) {
    return (int64_t *)((char *)&config->strategy + axes[axis].offset);
}

int64_t valid_meshes_rows(const TrainerConfig *config) {
    return divide_up(config->global_batch, trainer_data_ranks(config));
}

/* The first of the run's lengths that leaves a rank without a token, or 0. A row of examples is
 * padded until none is. */
static int64_t length_too_short(const TrainerConfig *config, int64_t micro_batch) {
    const Strategy *strategy = &config->strategy;
    if (config->documents)
        return 0;
    int first = config->length_ramp.length > 0 ? 0 : RAMP_STAGES;
    for (int stage = RAMP_STAGES; stage >= first; stage--) {
        int64_t length = ramp_length(config->length_ramp, config->seq_len, stage);
        if (!context_runs_reach_all(micro_batch * length, (int)strategy->context,
                                    (int)strategy->tensor))
            return length;
    }
    return 0;
}

bool valid_meshes_share_tokens(const TrainerConfig *config, int64_t micro_batch) {
    return length_too_short(config, micro_batch) == 0;
}

int64_t valid_meshes_least_micro_batch(const TrainerConfig *config) {
    int64_t asked = config->strategy.micro_batch;
    return asked == AUTO ? 1 : min64(asked, valid_meshes_rows(config));
}

static Status check_tokens(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    int64_t micro_batch = valid_meshes_least_micro_batch(config);
    if (micro_batch * trainer_most_sample_tokens(config) > MAX_MICRO_BATCH_TOKENS)
        return fail(ERROR_INPUT, "--micro-batch times --seq-len is over %d tokens",
                    MAX_MICRO_BATCH_TOKENS);
    long long length = length_too_short(config, micro_batch);
    if (length == 0)
        return OK;
    Path context = {""};
    if (strategy->context > 1)
        context = path_format("%lld context x ", (long long)strategy->context);
    Path what = length == config->seq_len
                    ? path_format("--seq-len %lld", length)
                    : path_format("the length of %lld that --seq-len-ramp-from leads to", length);
    return fail(ERROR_INPUT,
                "%s is too short to share among %s%lld tensor ranks; any length from %lld on is "
                "long enough",
                what.text, context.text, (long long)strategy->tensor,
                (long long)context_runs_safe_tokens((int)strategy->context, (int)strategy->tensor));
}

/* Experts are sharded over the tensor ranks too. */
static Status check_narrowing(const TrainerConfig *config) {
    const Strategy *strategy = &config->strategy;
    int64_t apart = tensor_table_experts(config->table) ? min64(strategy->expert, strategy->tensor)
                                                        : strategy->tensor;
    if (config->reduce_dtype == DTYPE_BF16 && config->ranks == apart * strategy->pipeline)
        return fail(ERROR_INPUT, "--grad-reduce-dtype bf16 would have no effect, since no ranks "
                                 "shard or replicate the model here; leave it out");
    return OK;
}

/* Only the tensor count need be decided, since no other changes a layer's widths. */
static Status check_fp8(TrainerConfig config) {
    if (!config.fp8)
        return OK;
    Strategy *strategy = &config.strategy;
    strategy->context = strategy->pipeline = strategy->expert = strategy->shard = 1;
    Mesh mesh = mesh_at(trainer_mesh_shape(&config), 0);
    return fp8_check_has_effect(config.model, &mesh);
}

/* Adds the meshes that have `config`'s counts before `axis`. */
static void list_from(TrainerConfig *config, int axis, Meshes *meshes) {
    bool follows_tensor = axis > 0 && count_of_axis(config, axis - 1) == &config->strategy.tensor;
    if (follows_tensor && check_fp8(*config) != OK)
        return;
    if (axis == COUNT_OF(axes)) {
        if (check_tokens(config) == OK && check_narrowing(config) == OK)
            APPEND(meshes->items, meshes->count) = config->strategy;
        return;
    }
    int64_t *count = count_of_axis(config, axis), given = *count;
    /* Chunks are the one count that need not divide the ranks. */
    bool divides = count != &config->strategy.chunks;
    int64_t most = given != AUTO ? given : divides ? config->ranks : most_stages(config);
    for (int64_t tried = given == AUTO ? 1 : given; tried <= most; tried++) {
        /* Past its square root, the next divisor is found from its cofactor. */
        if (given == AUTO && divides && tried * tried > most)
            tried = divide_up(most, most / tried);
        if (axes[axis].takes(config, tried)) {
            *count = tried;
            list_from(config, axis + 1, meshes);
        }
    }
    *count = given;
}

Meshes valid_meshes_list(const TrainerConfig *config) {
    Meshes meshes = {0};
    TrainerConfig tried = *config;
    list_from(&tried, 0, &meshes);
    return meshes;
}

/* Says what is wrong where each axis that is left open has its least valid count. */
static Status refuse_mesh(TrainerConfig config) {
    for (int axis = 0; axis < COUNT_OF(axes); axis++) {
        int64_t *count = count_of_axis(&config, axis);
        if (*count != AUTO && !axes[axis].takes(&config, *count))
            return axes[axis].refuse(&config);
        if (*count == AUTO)
            for (*count = 1; !axes[axis].takes(&config, *count);)
                ++*count;
    }
    TRY(check_tokens(&config));
    TRY(check_fp8(config));
    return check_narrowing(&config);
}

static Status check_ramp(const char *name, Ramp ramp, int64_t full) {
    if (ramp.length > 0 && ramp.from > full)
        return fail(ERROR_INPUT, "--%s-ramp-from is %lld; here it must be from 1 to %lld", name,
                    (long long)ramp.from, (long long)full);
    return OK;
}

Status valid_meshes_check(const TrainerConfig *config) {
    TRY(model_check_length(config->model, config->seq_len));
    if (config->companion.kind)
        TRY(error_context(model_check_length(config->companion.model, config->seq_len), "--%s",
                          config->companion.role));
    if (config->fp8)
        TRY(fp8_check_unquantised(config->model));
    if (config->fp8 && config->companion.kind)
        TRY(error_context(fp8_check_unquantised(config->companion.model), "the %s",
                          config->companion.role));
    TRY(check_ramp("batch", config->batch_ramp, config->global_batch));
    TRY(check_ramp("seq-len", config->length_ramp, config->seq_len));
    Meshes meshes = valid_meshes_list(config);
    free(meshes.items);
    if (meshes.count == 0)
        return refuse_mesh(*config);
    if (config->dtype != DTYPE_BF16 &&
        (config->state_dtype == DTYPE_BF16 || config->gradient_dtype == DTYPE_BF16))
        return fail(ERROR_INPUT,
                    "--optimizer-state bf16 and --grad-dtype bf16 need --precision bf16");
    if (config->reduce_dtype == DTYPE_F32 && config->gradient_dtype == DTYPE_BF16)
        return fail(ERROR_INPUT, "--grad-reduce-dtype fp32 needs --grad-dtype fp32; with "
                                 "--grad-reduce-dtype bf16, bf16 gradients are summed in fp32");
    return OK;
}
