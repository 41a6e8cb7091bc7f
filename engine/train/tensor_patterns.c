#include "engine/train/tensor_patterns.h"

#include <fnmatch.h>

#include "checkpoint/hf/hf_layout.h"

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
        return glob_matches(pattern, HEAD_MODULE ".weight") ||
               glob_matches(pattern, path_format("%s.weight", table->head_module).text);
    if (kind != NAME_FULL && (!in_base_model || kind == NAME_OF_TIED_HEAD))
        return false;
    size_t skipped = kind == NAME_WITHOUT_PREFIX ? prefix : 0;
    return glob_matches(pattern, tensor->name + skipped) ||
           glob_matches(pattern, hf_name(tensor).text + skipped);
}

bool tensor_pattern_match(const char *pattern, const TensorTable *table, bool *matched) {
    bool any = false;
    for (NameKind kind = 0; kind < NAME_KIND_COUNT && !any; kind++)
        for (int i = 0; i < table->count; i++)
            any |= matched[i] = matches(pattern, table, i, kind);
    return any;
}

Status tensor_pattern_select(const char *flag, const char *pattern, const TensorTable *table,
                             bool *matched) {
    if (tensor_pattern_match(pattern, table, matched))
        return OK;
    return fail(ERROR_INPUT, "--%s: '%s' matches no tensor; their names are like %s and %s", flag,
                pattern, table->tensors[0].name, hf_name(&table->tensors[table->count / 2]).text);
}
