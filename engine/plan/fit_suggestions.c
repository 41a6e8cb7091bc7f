#include "engine/plan/fit_suggestions.h"

#include "base/log.h"

enum { MAX_CHANGES = 4, MAX_NAMED = 3 };

typedef enum {
    NO_CHANGE,
    SAVE_IN_FOREGROUND,
    ANY_MICRO_BATCH,
    RESHARD,
    ANY_SHARD,
    ANY_FROZEN,
    ANY_RECOMPUTE,
    BF16_WEIGHTS,
    DIVIDE_EXPERTS,
    TENSOR_2,
    TENSOR_4,
    TENSOR_8,
    OFFLOAD_ACTIVATIONS_ALONE,
    OFFLOAD_OPTIMIZER_ALONE,
    OFFLOAD_ALL,
    BF16_STATE,
} Change;

/* From the least to the most costly. */
static const Change suggestions[][MAX_CHANGES] = {
    {SAVE_IN_FOREGROUND},
    {ANY_MICRO_BATCH},
    {RESHARD},
    {ANY_SHARD},
    {ANY_FROZEN},
    {ANY_RECOMPUTE},
    {ANY_MICRO_BATCH, ANY_RECOMPUTE, ANY_SHARD, RESHARD},
    {BF16_WEIGHTS},
    {DIVIDE_EXPERTS},
    {TENSOR_2},
    {TENSOR_4},
    {TENSOR_8},
    {OFFLOAD_ACTIVATIONS_ALONE},
    {OFFLOAD_OPTIMIZER_ALONE},
    {OFFLOAD_ALL},
    {BF16_STATE},
    {BF16_STATE, OFFLOAD_ALL},
};

static void offload(Strategy *strategy, bool activations, bool optimizer) {
    strategy->offload_activations = activations;
    strategy->offload_optimizer = optimizer;
}

/* These two make a change and give its flags, or give NULL for one that is not theirs. */
static const char *change_any_job(Change change, TrainerConfig *config) {
    Strategy *strategy = &config->strategy;
    switch (change) {
    case ANY_MICRO_BATCH: strategy->micro_batch = AUTO; return "--micro-batch auto";
    case RESHARD: strategy->reshard_after_forward = true; return "--reshard-after-forward on";
    case ANY_SHARD: strategy->shard = AUTO; return "--shard auto";
    case BF16_WEIGHTS: config->dtype = DTYPE_BF16; return "--precision bf16";
    case TENSOR_2: strategy->tensor = 2; return "--tensor-parallel 2";
    case TENSOR_4: strategy->tensor = 4; return "--tensor-parallel 4";
    case TENSOR_8: strategy->tensor = 8; return "--tensor-parallel 8";
    default: return NULL;
    }
}

static const char *change_training(Change change, TrainerConfig *config) {
    Strategy *strategy = &config->strategy;
    switch (change) {
    case SAVE_IN_FOREGROUND: strategy->save_mode = SAVE_SYNC; return "--save-mode sync";
    case ANY_FROZEN: strategy->frozen = AUTO; return "--frozen-weights auto";
    case ANY_RECOMPUTE: strategy->recompute = AUTO; return "--recompute auto";
    case OFFLOAD_ACTIVATIONS_ALONE: offload(strategy, true, false); return "--offload activations";
    case OFFLOAD_OPTIMIZER_ALONE: offload(strategy, false, true); return "--offload optimizer";
    case OFFLOAD_ALL: offload(strategy, true, true); return "--offload all";
    case BF16_STATE:
        config->state_dtype = config->gradient_dtype = DTYPE_BF16;
        return "--optimizer-state bf16 --grad-dtype bf16";
    default: return change_any_job(change, config);
    }
}

/* Gives no flags for a change that the job does not have. */
static Path make_change(Change change, PlanRequest *request) {
    TrainerConfig *config = &request->config;
    if (change == DIVIDE_EXPERTS) {
        config->strategy.expert = planner_most_expert_ranks(config, request->node_ranks);
        return path_format("--expert-parallel %lld", (long long)config->strategy.expert);
    }
    const char *flags = (config->forward_only ? change_any_job : change_training)(change, config);
    return path_format("%s", flags ? flags : "");
}

static bool would_fit(const PlanRequest *request) {
    Plan plan;
    if (valid_meshes_check(&request->config) != OK)
        return false;
    planner_choose(request, &plan);
    return plan.fits;
}

static bool try_suggestion(PlanRequest request, const Change *changes, Path *text) {
    *text = (Path){""};
    for (int i = 0; i < MAX_CHANGES && changes[i] != NO_CHANGE; i++) {
        Path flags = make_change(changes[i], &request);
        if (!flags.text[0])
            return false;
        *text = path_format("%s%s%s", text->text, i ? " " : "", flags.text);
    }
    return would_fit(&request);
}

static Path find_suggestions(PlanRequest request) {
    Path found = {""}, text;
    for (int i = 0, named = 0; i < COUNT_OF(suggestions) && named < MAX_NAMED; i++)
        if (try_suggestion(request, suggestions[i], &text))
            found = path_format("%s%s%s", found.text, named++ ? ", or " : "", text.text);
    const char *joint = found.text[0] ? ", or " : "";
    while ((request.config.ranks *= 2) <= MAX_RANKS) {
        if (would_fit(&request))
            return path_format("%s%s%d ranks", found.text, joint, request.config.ranks);
        /* More ranks alone do not shrink a layer's gathered experts. */
        if (tensor_table_experts(request.config.table) > 0 &&
            try_suggestion(request, (Change[MAX_CHANGES]){DIVIDE_EXPERTS}, &text))
            return path_format("%s%s%d ranks and %s", found.text, joint, request.config.ranks,
                               text.text);
    }
    return found;
}

Status fit_suggestions_refuse(const PlanRequest *request, const Plan *plan) {
    const Budget *budget = &request->budget;
    int64_t device = memory_use_total(&plan->use, MEMORY_DEVICE),
            host = memory_use_total(&plan->use, MEMORY_HOST);
    const char *kind = device > budget->device ? "device " : host > budget->host ? "host " : "";
    int64_t needs = device > budget->device ? device : host > budget->host ? host : device + host;
    int64_t has = device > budget->device ? budget->device
                  : host > budget->host   ? budget->host
                                          : budget->total;
    Path found = find_suggestions(*request);
    return fail(
        ERROR_INPUT,
        "the run does not fit: a rank needs %s of %smemory and has %s, so it misses by %s. %s%s",
        figure_bytes(needs).text, kind, figure_bytes(has).text, figure_bytes(needs - has).text,
        found.text[0] ? "It would fit with " : "Try a shorter --seq-len or a smaller model",
        found.text);
}
