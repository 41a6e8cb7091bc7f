#include "checkpoint/peft/peft_config.h"

#include "base/numbers.h"
#include "models/adapter.h"

#define MERGE_IT "merge the adapter with PEFT's merge_and_unload(), and give the merged model"

/* Keys that are read, or that change nothing once the weights are there. Every other key is one of
 * PEFT's variants of LoRA, and must be unset. */
static const char *const known_keys[] = {"peft_type",
                                         "task_type",
                                         "peft_version",
                                         "auto_mapping",
                                         "base_model_name_or_path",
                                         "revision",
                                         "inference_mode",
                                         "r",
                                         "lora_alpha",
                                         "lora_dropout",
                                         "use_rslora",
                                         "target_modules",
                                         "target_parameters",
                                         "rank_pattern",
                                         "alpha_pattern",
                                         "exclude_modules",
                                         "layers_to_transform",
                                         "layers_pattern",
                                         "modules_to_save",
                                         "bias",
                                         "trainable_token_indices",
                                         "ensure_weight_tying",
                                         "fan_in_fan_out",
                                         "init_lora_weights",
                                         "eva_config",
                                         "megatron_core",
                                         "qalora_group_size",
                                         "runtime_config"};

static bool is_unset(const json_t *value) {
    return json_is_null(value) || json_is_false(value) ||
           (json_is_object(value) && json_object_size(value) == 0) ||
           (json_is_array(value) && json_array_size(value) == 0);
}

static Status check_keys(const json_t *json) {
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)json, key, value) {
        int known = 0;
        while (known < COUNT_OF(known_keys) && strcmp(key, known_keys[known]) != 0)
            known++;
        if (known == COUNT_OF(known_keys) && !is_unset(value))
            return fail(ERROR_INPUT, "%.60s is not supported; " MERGE_IT, key);
    }
    return OK;
}

/* The other ways to begin change the base model's weights too. */
static Status check_initialisation(const json_t *json) {
    const char *way = json_string_value(json_object_get(json, "init_lora_weights"));
    if (!way || strcmp(way, "gaussian") == 0 || strcmp(way, "eva") == 0 ||
        strcmp(way, "orthogonal") == 0)
        return OK;
    return fail(ERROR_INPUT, "init_lora_weights %.60s is not supported; " MERGE_IT, way);
}

Status peft_config_read(const json_t *json, LoraConfig *lora) {
    const char *type = "missing", *task = "CAUSAL_LM";
    TRY(json_optional_string(json, "peft_type", &type));
    TRY(json_optional_string(json, "task_type", &task));
    if (strcmp(type, "LORA") != 0)
        return fail(ERROR_INPUT, "peft_type is %.60s, and only LORA is supported", type);
    if (strcmp(task, "CAUSAL_LM") != 0)
        return fail(ERROR_INPUT, "task_type is %.60s, and only CAUSAL_LM is supported", task);
    TRY(check_keys(json));
    TRY(check_initialisation(json));
    *lora = (LoraConfig){.rank = 8, .alpha = 8};
    TRY(json_optional_integer(json, "r", 1, LORA_MAX_RANK, &lora->rank));
    TRY(json_optional_number(json, "lora_alpha", 0, LORA_MAX_ALPHA, &lora->alpha));
    TRY(json_optional_number(json, "lora_dropout", 0, LORA_MAX_DROPOUT, &lora->dropout));
    return json_optional_boolean(json, "use_rslora", &lora->rslora);
}

bool peft_config_lists(const json_t *json, const char *key, const char *module) {
    const json_t *list = json_object_get(json, key);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *name = json_string_value(json_array_get(list, i));
        if (name && module_is_named(module, name))
            return true;
    }
    return false;
}

/* A pattern's key is a regular expression. This is the end of a name that it stands for, if it is
 * no more than that. */
static Path pattern_name(const char *key) {
    Path name = {""};
    key += strncmp(key, ".*\\.", 4) == 0 ? 4 : 0;
    for (size_t length = 0; *key && length + 1 < sizeof name.text; key++)
        if (key[0] != '\\' || key[1] != '.')
            name.text[length++] = *key;
    return name;
}

/* Which of the stacks' two sizes a key sets, or -1 unless it names all the matrices that have that
 * size and no other. */
static int pattern_stack(const char *key, const LoraConfig *lora, const TensorTable *plain) {
    Path name = pattern_name(key);
    int named[3] = {0}, all[3] = {0};
    for (const Tensor *tensor = plain->tensors; tensor < plain->tensors + plain->count; tensor++) {
        if (!adapter_can_target(plain, tensor) || !lora_adapts(lora, tensor))
            continue;
        int kind = tensor->stack ? tensor->in_hf.gated : 2;
        all[kind]++;
        named[kind] += module_is_named(tensor->name, name.text) ||
                       module_is_named(tensor_module(tensor).text, name.text);
    }
    for (int kind = 0; kind < 2; kind++)
        if (all[kind] > 0 && named[kind] == all[kind] && named[!kind] + named[2] == 0)
            return kind;
    return -1;
}

static Status read_pattern(const json_t *json, bool of_rank, const TensorTable *plain,
                           LoraConfig *lora) {
    const char *which = of_rank ? "rank_pattern" : "alpha_pattern", *key;
    json_t *pattern = json_object_get(json, which), *value;
    if (pattern && !json_is_object(pattern) && !is_unset(pattern))
        return fail(ERROR_INPUT, "%s must be an object", which);
    bool taken[2] = {false, false}; /* the first key that matches counts */
    json_object_foreach(pattern, key, value) {
        int kind = pattern_stack(key, lora, plain);
        if (kind < 0)
            return fail(ERROR_INPUT,
                        "%s is not supported for '%.60s', but only for the routed experts' "
                        "gate_up_proj or down_proj in all layers; " MERGE_IT,
                        which, key);
        if (taken[kind])
            continue;
        taken[kind] = true;
        LoraSize *size = &lora->stacks[kind];
        *size = size->rank ? *size : (LoraSize){lora->rank, lora->alpha};
        TRY(of_rank ? json_need_integer(pattern, key, 1, 2 * LORA_MAX_RANK, &size->rank)
                    : json_optional_number(pattern, key, 0, 2 * LORA_MAX_ALPHA, &size->alpha));
    }
    return OK;
}

Status peft_config_read_patterns(const json_t *json, const TensorTable *plain, LoraConfig *lora) {
    TRY(read_pattern(json, true, plain, lora));
    return read_pattern(json, false, plain, lora);
}

const json_t *peft_config_tokens(const json_t *json, const char *module, bool is_embedding) {
    json_t *indices = json_present(json, "trainable_token_indices"), *ids;
    const char *name;
    json_object_foreach(indices, name, ids) {
        if (module_is_named(module, name))
            return ids;
    }
    return is_embedding && !json_is_object(indices) ? indices : NULL;
}
