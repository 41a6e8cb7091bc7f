#include "engine/train/tensor_patterns.h"

#include <fnmatch.h>

#include "checkpoint/hf/hf_layout.h"

/* A pattern is tried on one kind of name only if it matches none of the kinds before, so that 'l*'
 * means lm_head and not every layer as well. */
typedef enum {
    NAME_FULL,
    NAME_WITHOUT_PREFIX,
    NAME_OF_TIED_HEAD,
    NAME_WRAPPED,
    NAME_WRAPPED_OLD,
    NAME_KIND_COUNT
} NameKind;

typedef struct {
    const char *pattern;
    const TensorTable *table;
    NameKind kind;
    /* A stack of which it matches only some of the slices, and one of those. */
    const Tensor *torn;
    int slice;
} Search;

static bool glob_matches(const Search *search, const char *name) {
    return fnmatch(search->pattern, name, 0) == 0;
}

static bool spelling_matches(const Search *search, const char *name) {
    const TensorTable *table = search->table;
    size_t prefix = strlen(table->prefix);
    switch (search->kind) {
    case NAME_FULL: return glob_matches(search, name);
    case NAME_WITHOUT_PREFIX:
        return starts_with(name, table->prefix) && glob_matches(search, name + prefix);
    case NAME_WRAPPED:
    case NAME_WRAPPED_OLD:
        return table->wrappable &&
               glob_matches(search, hf_name_wrapped(table, name,
                                                    search->kind == NAME_WRAPPED ? HF_WRAPPED
                                                                                 : HF_WRAPPED_OLD)
                                        .text);
    default: return false;
    }
}

static bool name_matches(const Search *search, const char *name) {
    return spelling_matches(search, name) ||
           spelling_matches(search, hf_name_in_files(search->table, name).text);
}

/* A part of a fused tensor goes by the name of the whole, and by its own. A stack goes by its own,
 * and by those of all its slices together. */
static bool matches(Search *search, int index) {
    const TensorTable *table = search->table;
    const Tensor *tensor = &table->tensors[index];
    bool is_tied = table->head == EMBEDDING_TENSOR;
    if (index == table->head && search->kind == (is_tied ? NAME_OF_TIED_HEAD : NAME_FULL))
        return glob_matches(search, path_format("%s.weight", hf_head_module(table)).text) ||
               glob_matches(search, path_format("%s.weight", table->head_module).text);
    int slices = 0, last = 0;
    for (int slice = 0; slice < hf_slices(tensor); slice++)
        if (name_matches(search, hf_slice_name(tensor, slice).text)) {
            slices++;
            last = slice;
        }
    if (slices > 0 && slices < hf_slices(tensor) && !search->torn) {
        search->torn = tensor;
        search->slice = last;
    }
    return slices > 0 || name_matches(search, tensor->name) ||
           name_matches(search, hf_name(tensor).text);
}

static bool search_table(Search *search, bool *matched) {
    bool any = false;
    for (search->kind = 0; search->kind < NAME_KIND_COUNT && !any; search->kind++)
        for (int i = 0; i < search->table->count; i++)
            any |= matched[i] = matches(search, i);
    return any;
}

bool tensor_pattern_match(const char *pattern, const TensorTable *table, bool *matched) {
    return search_table(&(Search){.pattern = pattern, .table = table}, matched);
}

Status tensor_pattern_select(const char *flag, const char *pattern, const TensorTable *table,
                             bool *matched) {
    Search search = {.pattern = pattern, .table = table};
    if (!search_table(&search, matched))
        return fail(ERROR_INPUT, "--%s: '%s' matches no tensor%s; their names are like %s and %s",
                    flag, pattern,
                    table->wrappable ? " of the text model, and nothing else trains" : "",
                    table->tensors[0].name, hf_name(&table->tensors[table->count / 2]).text);
    if (!search.torn)
        return OK;
    return fail(ERROR_INPUT,
                "--%s: '%s' matches %s but not all of %s, in which a layer's experts train as one "
                "tensor; match that whole, as '*%s' does, or leave it out",
                flag, pattern,
                hf_name_in_files(table, hf_slice_name(search.torn, search.slice).text).text,
                search.torn->name, strrchr(search.torn->name, '.') + 1);
}
