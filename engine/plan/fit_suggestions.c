#include "engine/plan/fit_suggestions.h"

#include "base/auto.h"
#include "base/log.h"
#include "engine/plan/layout_flags.h"
#include "engine/plan/planner.h"
#include "engine/plan/valid_meshes.h"

enum { MAX_CHANGES = 4, MAX_NAMED = 3 };
/* How often the ranks are doubled with a whole search each time. */
enum { SEARCHED_DOUBLINGS = 5 };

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
    {TENSOR_8, OFFLOAD_ALL},
};

/* These change the mathematics of the update, so they come after every layout. */
static const Change last_resorts[][MAX_CHANGES] = {{BF16_STATE}, {BF16_STATE, OFFLOAD_ALL}};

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
    case BF16_WEIGHTS:
        config->dtype = DTYPE_BF16;
        config->fp8 = false;
        return "--precision bf16";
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
        if (config->reduce_dtype != DTYPE_F32)
            return "--optimizer-state bf16 --grad-dtype bf16";
        config->reduce_dtype = AUTO;
        return "--optimizer-state bf16 --grad-dtype bf16 --grad-reduce-dtype auto";
    default: return change_any_job(change, config);
    }
}

/* The most ranks of a host that can divide the experts. */
static int most_expert_ranks(const PlanRequest *request) {
    const TrainerConfig *config = &request->config;
    int64_t experts = max64(trainer_experts(config), 1),
            stage_ranks = config->ranks / max64(config->strategy.pipeline, 1);
    int ranks = request->node_ranks;
    while (ranks > 1 && (experts % ranks != 0 || stage_ranks % ranks != 0))
        ranks--;
    return ranks;
}

/* Gives no flags for a change that the job does not have. */
static Path make_change(Change change, PlanRequest *request) {
    TrainerConfig *config = &request->config;
    if (change == DIVIDE_EXPERTS) {
        config->strategy.expert = most_expert_ranks(request);
        return path_format("--expert-parallel %lld", (long long)config->strategy.expert);
    }
    if (change >= OFFLOAD_ACTIVATIONS_ALONE && change <= OFFLOAD_ALL && !plan_may_offload(request))
        return (Path){""};
    request->chooses_offload &= change < OFFLOAD_ACTIVATIONS_ALONE || change > OFFLOAD_ALL;
    const char *flags = (config->forward_only ? change_any_job : change_training)(change, config);
    return path_format("%s", flags ? flags : "");
}

/* From the worse to the better. */
typedef enum { DOES_NOT_FIT, FITS_WITH_IDLE_RANKS, FITS } Outcome;

static Outcome outcome_of(const PlanRequest *request, Plan *plan) {
    if (valid_meshes_check(&request->config) != OK || planner_rank(request, 1, plan) == 0)
        return DOES_NOT_FIT;
    return plan_idle_ranks(&plan->config) > 0 ? FITS_WITH_IDLE_RANKS : FITS;
}

static Outcome try_changes(PlanRequest request, const Change *changes, Path *text) {
    *text = (Path){""};
    for (int i = 0; i < MAX_CHANGES && changes[i] != NO_CHANGE; i++) {
        Path flags = make_change(changes[i], &request);
        if (!flags.text[0])
            return DOES_NOT_FIT;
        *text = path_format("%s%s%s", text->text, i ? " " : "", flags.text);
    }
    request.is_lean = request.is_search;
    return outcome_of(&request, &(Plan){0});
}

static void open_mesh(Strategy *strategy) {
    strategy->tensor = strategy->context = strategy->pipeline = strategy->chunks = AUTO;
    strategy->expert = strategy->shard = AUTO;
}

/* Finds the best of all layouts, and the flags by which it differs from the request. */
static Outcome try_any_layout(const PlanRequest *request, Path *text) {
    PlanRequest open = *request;
    Strategy *strategy = &open.config.strategy;
    open_mesh(strategy);
    strategy->micro_batch = strategy->reshard_after_forward = AUTO;
    if (!open.config.forward_only) {
        strategy->recompute = strategy->frozen = AUTO;
        strategy->save_mode = strategy->save_mode == SAVE_OFF ? SAVE_OFF : AUTO;
    }
    open.chooses_offload = plan_may_offload(request);
    Plan plan;
    Outcome outcome = outcome_of(&open, &plan);
    *text = outcome == DOES_NOT_FIT ? (Path){""}
                                    : layout_flags_changed(&request->config.strategy, &plan.config);
    return outcome;
}

static void add_once(Names *found, const Path *text) {
    for (int i = 0; i < found->count; i++)
        if (strcmp(found->items[i], text->text) == 0)
            return;
    names_add(found, text->text);
}

/* Names up to `most` of them that do as well as `wanted`, and gives their count. */
static int add_changes(const PlanRequest *request, const Change (*changes)[MAX_CHANGES], int count,
                       int most, Outcome wanted, Names *found) {
    int named = 0;
    Path text;
    for (int i = 0; i < count && named < most; i++)
        if (try_changes(*request, changes[i], &text) >= wanted) {
            add_once(found, &text);
            named++;
        }
    return named;
}

/* A host that has room for more GPUs takes them, and divides its memory among them. */
static void double_ranks(PlanRequest *request) {
    request->config.ranks *= 2;
    if (2 * request->node_ranks > request->hardware->host_ranks)
        return;
    request->node_ranks *= 2;
    request->budget.host /= request->budget.host == NO_LIMIT ? 1 : 2;
}

static Outcome try_any_mesh(const PlanRequest *request, Path *text) {
    PlanRequest lean = *request;
    lean.is_lean = true;
    return try_any_layout(&lean, text);
}

/* With the flags as they are, if that will do. More ranks alone do not shrink a layer's gathered
 * experts, or a sequence's activations. */
static Outcome try_ranks(const PlanRequest *request, bool searches, Path *flags) {
    Outcome outcome = try_changes(*request, (Change[MAX_CHANGES]){NO_CHANGE}, flags);
    if (outcome == DOES_NOT_FIT && trainer_experts(&request->config) > 0)
        outcome = try_changes(*request, (Change[MAX_CHANGES]){DIVIDE_EXPERTS}, flags);
    return outcome != FITS && searches ? try_any_mesh(request, flags) : outcome;
}

/* Ranks that would be idle are no remedy. */
static void add_more_ranks(PlanRequest request, bool searches, Names *found) {
    Outcome outcome = DOES_NOT_FIT;
    Path flags;
    for (int i = 0; outcome == DOES_NOT_FIT && 2 * request.config.ranks <= MAX_RANKS; i++) {
        double_ranks(&request);
        outcome = try_ranks(&request, searches && i < SEARCHED_DOUBLINGS, &flags);
    }
    if (outcome == FITS_WITH_IDLE_RANKS && searches)
        outcome = try_any_mesh(&request, &flags);
    if (outcome == FITS)
        names_add(found, path_format("%d ranks%s%s", request.config.ranks,
                                     flags.text[0] ? " and " : "", flags.text)
                             .text);
}

static Path find_suggestions(const PlanRequest *request) {
    Names found = {0};
    Path best, text = {""};
    Outcome outcome = try_any_layout(request, &best);
    Outcome wanted = outcome == FITS ? FITS : FITS_WITH_IDLE_RANKS;
    int named = add_changes(request, suggestions, COUNT_OF(suggestions), MAX_NAMED, wanted, &found);
    if (outcome != DOES_NOT_FIT)
        add_once(&found, &best);
    add_changes(request, last_resorts, COUNT_OF(last_resorts), MAX_NAMED - named, wanted, &found);
    add_more_ranks(*request, outcome == DOES_NOT_FIT, &found);
    for (int i = 0; i < found.count; i++)
        text = path_format("%s%s%s", text.text, i ? ", or " : "", found.items[i]);
    names_free(&found);
    return text;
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
    Path found = find_suggestions(request);
    return fail(
        ERROR_INPUT,
        "the run does not fit: a rank needs %s of %smemory and has %s, so it misses by %s. %s%s",
        figure_bytes(needs).text, kind, figure_bytes(has).text, figure_bytes(needs - has).text,
        found.text[0] ? "It would fit with " : "Try a shorter --seq-len or a smaller model",
        found.text);
}

void fit_suggestions_warn_of_idle_ranks(const PlanRequest *request, const TrainerConfig *planned) {
    int idle = plan_idle_ranks(planned);
    if (idle == 0)
        return;
    PlanRequest open = *request;
    open_mesh(&open.config.strategy);
    Plan plan;
    Path remedy = {""};
    if (outcome_of(&open, &plan) == FITS)
        remedy = path_format(", or give them all work with %s",
                             layout_flags_changed(&request->config.strategy, &plan.config).text);
    log_warning(
        "%d of the %d ranks get no data, because --global-batch is %lld; raise it to %d, or "
        "use fewer ranks%s",
        idle, planned->ranks, (long long)planned->global_batch, trainer_data_ranks(planned),
        remedy.text);
}
