/* For a job that does not fit: the flags that would make it, each one tried before it is named. */
#include "base/log.h"
#include "engine/plan/planner.h"

enum { MAX_FLAGS = 4, MAX_NAMED = 3 };

typedef struct {
    const char *name, *value;
} Flag;

/* From the least to the most costly. */
static const Flag remedies[][MAX_FLAGS] = {
    {{"save-mode", "sync"}},
    {{"micro-batch", "auto"}},
    {{"reshard-after-forward", "on"}},
    {{"shard", "auto"}},
    {{"recompute", "auto"}},
    {{"micro-batch", "auto"},
     {"recompute", "auto"},
     {"shard", "auto"},
     {"reshard-after-forward", "on"}},
    {{"precision", "bf16"}},
    {{"tensor-parallel", "2"}},
    {{"tensor-parallel", "4"}},
    {{"tensor-parallel", "8"}},
    {{"offload", "activations"}},
    {{"offload", "optimizer"}},
    {{"offload", "all"}},
    {{"optimizer-state", "bf16"}, {"grad-dtype", "bf16"}},
    {{"optimizer-state", "bf16"}, {"grad-dtype", "bf16"}, {"offload", "all"}},
};

static bool would_fit(PlanRequest request, const Options *options, int ranks) {
    request.blueprint.options = options;
    request.blueprint.ranks = ranks;
    Plan plan;
    if (planner_check(&request.blueprint) != OK)
        return false;
    planner_choose(&request, &plan);
    return plan.fits;
}

static bool try_remedy(const PlanRequest *request, const Flag *flags, Path *text) {
    CommandBit command = request->blueprint.forward_only ? COMMAND_EVAL : COMMAND_TRAIN;
    Options options = *request->blueprint.options;
    *text = (Path){""};
    for (int i = 0; i < MAX_FLAGS && flags[i].name; i++) {
        const Option *option;
        if (option_find(command, flags[i].name, &option) != OK ||
            option_set(option, flags[i].value, &options) != OK)
            return false;
        *text = path_format("%s%s--%s %s", text->text, i ? " " : "", flags[i].name, flags[i].value);
    }
    return would_fit(*request, &options, request->blueprint.ranks);
}

static Path find_remedies(const PlanRequest *request) {
    Path found = {""}, text;
    for (int i = 0, named = 0; i < COUNT_OF(remedies) && named < MAX_NAMED; i++)
        if (try_remedy(request, remedies[i], &text))
            found = path_format("%s%s%s", found.text, named++ ? ", or " : "", text.text);
    for (int ranks = 2 * request->blueprint.ranks; ranks <= MAX_RANKS; ranks *= 2)
        if (would_fit(*request, request->blueprint.options, ranks))
            return path_format("%s%s%d ranks", found.text, found.text[0] ? ", or " : "", ranks);
    return found;
}

Status planner_refuse(const PlanRequest *request, const Plan *plan) {
    const Budget *budget = &request->budget;
    int64_t device = memory_use_total(&plan->use, MEMORY_DEVICE),
            host = memory_use_total(&plan->use, MEMORY_HOST);
    const char *kind = device > budget->device ? "device " : host > budget->host ? "host " : "";
    int64_t needs = device > budget->device ? device : host > budget->host ? host : device + host;
    int64_t has = device > budget->device ? budget->device
                  : host > budget->host   ? budget->host
                                          : budget->total;
    Path found = find_remedies(request);
    return fail(ERROR_INPUT, "the run does not fit: a rank needs %s of %smemory and has %s. %s%s",
                figure_bytes(needs).text, kind, figure_bytes(has).text,
                found.text[0] ? "It would fit with " : "Try a shorter --seq-len or a smaller model",
                found.text);
}
