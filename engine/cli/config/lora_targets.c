#include "engine/cli/config/lora_targets.h"

#include <stdlib.h>

#include "base/memory.h"
#include "checkpoint/hf/hf_layout.h"
#include "models/adapter.h"

/* What of a matrix is named, as bits. The halves are those of the experts' gate and up. */
enum { NAMED_WHOLE = 1, NAMED_GATE = 2, NAMED_UP = 4, NAMED_HALVES = NAMED_GATE | NAMED_UP };

typedef struct {
    const TensorTable *table;
    const bool *whole;
    bool old_modules;   /* see adapter_follows_old_modules() */
    bool as_parameters; /* every name is also looked for among the parameters */
    uint8_t *named;     /* by tensor */
} Search;

static bool is_called(const Search *search, const char *module, const char *name) {
    return module_is_named(module, name) ||
           module_is_named(hf_name_in_files(search->table, module).text, name);
}

/* By the modules that a stack's experts had under transformers 4, or a router by its own. */
static int match_old_modules(const Search *search, const Tensor *tensor, const char *name) {
    const StackFiles *stack = tensor->in_hf.stack;
    Path module = tensor_module(tensor);
    if (!stack || !stack->down)
        return !stack && is_called(search, module.text, name) ? NAMED_WHOLE : 0;
    const char *leaves[] = {stack->down, stack->gate, stack->up};
    for (int i = tensor->in_hf.gated; i < (tensor->in_hf.gated ? 3 : 1); i++)
        if (is_called(search, path_format("%s.%s", module.text, leaves[i]).text, name))
            return NAMED_WHOLE << i;
    return 0;
}

static int match_module(const Search *search, const Tensor *tensor, const char *name) {
    bool all = strcmp(name, ALL_LINEAR) == 0;
    if (!adapter_target_is_parameter(tensor))
        return all || module_is_named(tensor_module(tensor).text, name) ? NAMED_WHOLE : 0;
    if (!search->old_modules)
        return 0;
    if (all)
        return tensor->in_hf.gated ? NAMED_HALVES : NAMED_WHOLE;
    return match_old_modules(search, tensor, name);
}

static int match_parameter(const Search *search, const Tensor *tensor, const char *name) {
    if (!adapter_target_is_parameter(tensor))
        return 0;
    return is_called(search, tensor->name, name) ? NAMED_WHOLE : 0;
}

typedef int (*Match)(const Search *search, const Tensor *tensor, const char *name);

/* Marks what the name matches. Gives how many those are, and adds to `added` those that get LoRA.
 */
static int mark(const Search *search, Match match, const char *name, int *added) {
    const TensorTable *table = search->table;
    int count = 0;
    for (int i = 0; i < table->count; i++) {
        const Tensor *tensor = &table->tensors[i];
        int bits = adapter_can_target(table, tensor) ? match(search, tensor, name) : 0;
        count += bits != 0;
        *added += bits && !search->whole[i];
        search->named[i] |= search->whole[i] ? 0 : bits;
    }
    return count;
}

static Status refuse_target(const TensorTable *table, const char *name) {
    const Tensor *tensors = table->tensors;
    bool is_head =
        strcmp(name, hf_head_module(table)) == 0 || strcmp(name, table->head_module) == 0;
    if (is_head || module_is_named(tensor_module(&tensors[EMBEDDING_TENSOR]).text, name))
        return fail(ERROR_INPUT,
                    "--lora-targets: LoRA goes only on the blocks' matrices; to train %s, give "
                    "--train-also '*%s.weight'",
                    name, name);
    Path names = {" "};
    for (const Tensor *tensor = tensors; tensor < tensors + table->count; tensor++) {
        if (!adapter_can_target(table, tensor))
            continue;
        Path module = tensor_module(tensor);
        const char *last = strrchr(module.text, '.') + 1;
        Path entry = adapter_target_is_parameter(tensor)
                         ? path_format(" %s%s, ", last, strrchr(tensor->name, '.'))
                         : path_format(" %s, ", last);
        if (!strstr(names.text, entry.text))
            names = path_format("%s%s", names.text, entry.text + 1);
    }
    return fail(ERROR_INPUT,
                "--lora-targets: '%.100s' is no linear layer; this model has%sor " ALL_LINEAR, name,
                names.text);
}

static int match_old_parameter(const Search *search, const Tensor *tensor, const char *name) {
    return adapter_target_is_parameter(tensor) ? match_old_modules(search, tensor, name) : 0;
}

static Status add_name(Search *search, const char *name) {
    int added = 0, found = mark(search, match_module, name, &added);
    if (!found || search->as_parameters) {
        int parameters = mark(search, match_parameter, name, &added);
        search->as_parameters |= !found && parameters;
        found += parameters;
    }
    if (!found && !mark(search, match_old_parameter, name, &added))
        return refuse_target(search->table, name);
    return added ? OK
                 : fail(ERROR_INPUT,
                        "--lora-targets %s has no effect, because --train-also trains it whole",
                        name);
}

static Status add_names(Search *search, const char *list) {
    for (const char *at = list;; at++) {
        at += strspn(at, " ");
        int length = (int)strcspn(at, ",");
        TRY(add_name(search, path_format("%.*s", length, at).text));
        if (!*(at += length))
            return OK;
    }
}

static Status take_targets(const Search *search, LoraConfig *lora) {
    memset(lora->targets, 0, sizeof lora->targets);
    for (int i = 0; i < search->table->count; i++) {
        const Tensor *tensor = &search->table->tensors[i];
        int named = search->named[i];
        if (named == NAMED_GATE || named == NAMED_UP)
            return fail(ERROR_INPUT,
                        "--lora-targets: the routed experts' %s and %s are one matrix, %s; name "
                        "both, or only other modules by longer names",
                        tensor->in_hf.stack->gate, tensor->in_hf.stack->up, tensor->name);
        if (named)
            adapter_add_target(lora, tensor);
        if ((named & NAMED_HALVES) == NAMED_HALVES)
            adapter_double_gate_up(lora);
    }
    return OK;
}

Status lora_targets_choose(const char *list, const TensorTable *plain, const bool *whole,
                           LoraConfig *lora) {
    Search search = {plain, whole, adapter_follows_old_modules(plain), false,
                     NEW(uint8_t, plain->count)};
    Status status = add_names(&search, list);
    if (status == OK && search.as_parameters) /* which the earlier names did not know */
        status = add_names(&search, list);
    if (status == OK)
        status = take_targets(&search, lora);
    free(search.named);
    return status;
}
