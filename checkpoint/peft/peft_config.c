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

const json_t *peft_config_tokens(const json_t *json, const char *module, bool is_embedding) {
    json_t *indices = json_present(json, "trainable_token_indices"), *ids;
    const char *name;
    json_object_foreach(indices, name, ids) {
        if (module_is_named(module, name))
            return ids;
    }
    return is_embedding && !json_is_object(indices) ? indices : NULL;
}
