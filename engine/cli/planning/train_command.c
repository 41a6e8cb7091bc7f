#include "engine/cli/planning/train_command.h"

#include "base/buffers.h"
#include "base/log.h"
#include "engine/plan/layout_flags.h"
#include "engine/run/job.h"

int train_command_nproc(const PlanRequest *request) {
    int each = request->node_ranks;
    return request->config.ranks % each == 0 && each <= MAX_NPROC ? each : 0;
}

static void add(Text *command, const char *words) {
    text_add(command, words, (int64_t)strlen(words));
}

static bool is_decided(const char *name) {
    return layout_flags_include(name) || strcmp(name, "nproc") == 0;
}

static void add_given_flag(Text *command, const char *name, const char *value) {
    const Option *option;
    if (option_find(COMMAND_TRAIN, name, &option) != OK || is_decided(name))
        return;
    add(command, path_format(" --%s", name).text);
    if (option->type == TYPE_SWITCH && strcmp(value, "true") == 0)
        return;
    add(command, option->type == TYPE_SWITCH || starts_with(value, "--") ? "=" : " ");
    add(command, shell_quoted(value).text);
}

void train_command_warn_of_config(const Options *given) {
    for (int i = 0; i < option_count; i++)
        if (given->origins[i] == FROM_CONFIG && !(option_table[i].commands & COMMAND_TRAIN))
            log_warning("`tessera train` refuses the line '%s' of %s; take it out before you train",
                        option_table[i].name, given->config);
}

char *train_command(const Options *given, const PlanRequest *request, const Plan *plan) {
    Text command = {0};
    add(&command, "tessera train");
    for (int i = 0; i < given->typed.count; i += 2)
        add_given_flag(&command, given->typed.items[i], given->typed.items[i + 1]);
    if (train_command_nproc(request) > 1 || given->nproc > 1)
        add(&command, path_format(" --nproc %d", (int)max64(train_command_nproc(request), 1)).text);
    add(&command, " ");
    add(&command, layout_flags_all(&plan->config).text);
    return command.data;
}
