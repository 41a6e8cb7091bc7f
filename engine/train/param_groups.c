#include "engine/train/param_groups.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "checkpoint/hf/hf_layout.h"

/* The head's in transformers' named_parameters(), whatever a family's files call it. */
#define HEAD_PARAMETER "lm_head.weight"

/* A pattern is tried on one kind of name only if it matches none of the kinds before, so that 'l*'
 * means lm_head and not every layer as well. */
typedef enum { NAME_FULL, NAME_WITHOUT_PREFIX, NAME_OF_TIED_HEAD, NAME_KIND_COUNT } NameKind;

static bool glob_matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, 0) == 0;
}

/* A part of a fused tensor goes by the name of the whole, and by its own. */
static bool matches(const char *pattern, const TensorTable *table, int index, NameKind kind) {
    const Tensor *tensor = &table->tensors[index];
    size_t prefix = strlen(table->prefix);
    bool in_base_model = strncmp(tensor->name, table->prefix, prefix) == 0;
    if (index == table->head && kind == (in_base_model ? NAME_OF_TIED_HEAD : NAME_FULL))
        return glob_matches(pattern, HEAD_PARAMETER) ||
               glob_matches(pattern, path_format("%s.weight", table->head_module).text);
    if (!in_base_model || kind == NAME_OF_TIED_HEAD)
        return false;
    size_t skipped = kind == NAME_WITHOUT_PREFIX ? prefix : 0;
    return glob_matches(pattern, tensor->name + skipped) ||
           glob_matches(pattern, hf_name(tensor).text + skipped);
}

static Status apply(const char *flag, const char *text, bool is_decay, const TensorTable *table,
                    ParamOptions *options) {
    const char *equals = strrchr(text, '=');
    char *end = NULL;
    double value = equals ? strtod(equals + 1, &end) : -1;
    if (!(value >= 0 && value <= 1e6) || !end || end == equals + 1 || *end)
        return fail(ERROR_INPUT,
                    "--%s is '%s'; it takes a pattern and a number, such as '*embed*=0'", flag,
                    text);
    Path pattern = path_format("%.*s", (int)(equals - text), text);
    bool matched = false;
    for (NameKind kind = 0; kind < NAME_KIND_COUNT && !matched; kind++)
        for (int i = 0; i < table->count; i++)
            if (matches(pattern.text, table, i, kind)) {
                *(is_decay ? &options[i].weight_decay : &options[i].lr_factor) = value;
                matched = true;
            }
    return matched
               ? OK
               : fail(ERROR_INPUT, "--%s: '%s' matches no tensor; their names are like %s and %s",
                      flag, pattern.text, table->tensors[0].name,
                      hf_name(&table->tensors[table->count / 2]).text);
}

Status param_groups_make(const GroupingRules *settings, const TensorTable *table,
                         ParamGrouping *groups) {
    ParamOptions *options = NEW(ParamOptions, table->count);
    *groups = (ParamGrouping){.count = 1, .optimizers = {settings->optimizer}, .options = options};
    for (int i = 0; i < table->count; i++)
        options[i] =
            (ParamOptions){.weight_decay = table->tensors[i].is_matrix ? settings->weight_decay : 0,
                           .lr_factor = 1};
    const Names *decays = &settings->weight_decay_rules, *factors = &settings->lr_factor_rules;
    for (int i = 0; i < decays->count; i++)
        TRY(apply("weight-decay-for", decays->items[i], true, table, options));
    for (int i = 0; i < factors->count; i++)
        TRY(apply("lr-factor", factors->items[i], false, table, options));
    return OK;
}

void param_groups_free(ParamGrouping *groups) {
    free(groups->group_of);
    free(groups->options);
    *groups = (ParamGrouping){0};
}
