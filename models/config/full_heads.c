#include "models/config/full_heads.h"

#include <stdlib.h>
#include <string.h>

#include "base/path.h"
#include "models/config/family.h"

#define SIZE_KEY "global_head_dim"
#define COUNT_KEY "num_global_key_value_heads" /* which counts only with attention_k_eq_v */
#define PER_LAYER "per_layer_config"
#define LAYER_SIZE "head_dim"
#define LAYER_COUNT "num_key_value_heads"

static bool has_own_heads(const Family *family) {
    return family->defaults.full_head_size > 0;
}

/* Its keys are numbers, which may begin with zeros. */
static const json_t *exceptions_of(const json_t *all, int64_t layer) {
    const char *key;
    json_t *entry;
    json_object_foreach((json_t *)all, key, entry) {
        char *end;
        if (strtoll(key, &end, 10) == layer && end != key && !*end)
            return entry;
    }
    return NULL;
}

static Status read_exceptions(const json_t *entry, const ModelConfig *config, int64_t *size,
                              int64_t *count) {
    *size = config->head_size, *count = config->kv_heads;
    size_t known = !!json_present(entry, LAYER_SIZE) + !!json_present(entry, LAYER_COUNT);
    if (entry && (!json_is_object(entry) || json_object_size(entry) != known))
        return fail(ERROR_INPUT, "a layer may have only its own " LAYER_SIZE " and " LAYER_COUNT);
    TRY(json_optional_integer(entry, LAYER_SIZE, 1, MODEL_MAX_WIDTH, size));
    return json_optional_integer(entry, LAYER_COUNT, 1, MODEL_MAX_HEADS, count);
}

/* The last layer is a full one. */
static Status read_per_layer(const json_t *all, ModelConfig *config) {
    size_t found = 0;
    TRY(read_exceptions(exceptions_of(all, config->layers - 1), config, &config->full_head_size,
                        &config->full_kv_heads));
    for (int layer = 0; layer < config->layers; layer++) {
        const json_t *entry = exceptions_of(all, layer);
        AttentionSpec spec = model_layer(config, layer).attention;
        int64_t size, count;
        TRY(read_exceptions(entry, config, &size, &count));
        if (size != spec.head_size || count != spec.kv_heads)
            return fail(
                ERROR_INPUT,
                "layer %d differs; only full layers may have heads of their own, and all the same",
                layer);
        found += entry != NULL;
    }
    return !all || (json_is_object(all) && found == json_object_size(all))
               ? OK
               : fail(ERROR_INPUT,
                      "it must be an object whose keys are layers, which count from 0");
}

Status full_heads_read(const json_t *json, ModelConfig *config) {
    if (!has_own_heads(config->family))
        return OK;
    if (json_object_get(json, PER_LAYER))
        return error_context(read_per_layer(json_present(json, PER_LAYER), config), PER_LAYER);
    config->full_kv_heads = config->kv_heads;
    if (config->values_from_keys)
        TRY(json_optional_integer(json, COUNT_KEY, 1, MODEL_MAX_HEADS, &config->full_kv_heads));
    return json_optional_integer(json, SIZE_KEY, 1, MODEL_MAX_WIDTH, &config->full_head_size);
}

void full_heads_write(const ModelConfig *config, json_t *json) {
    if (!has_own_heads(config->family))
        return;
    json_int_t size = config->full_head_size, count = config->full_kv_heads;
    json_object_update_new(json, json_pack("{s:I, s:I}", SIZE_KEY, size, COUNT_KEY, count));
    if (config->values_from_keys || count == config->kv_heads)
        return;
    json_t *all = json_object();
    for (int layer = 0; layer < config->layers; layer++)
        if (config->layer_types[layer] == LAYER_FULL)
            json_object_set_new(all, path_format("%d", layer).text,
                                json_pack("{s:I, s:I}", LAYER_SIZE, size, LAYER_COUNT, count));
    json_object_set_new(json, PER_LAYER, all);
}

void full_heads_keys(const Family *family, json_t *keys) {
    if (has_own_heads(family))
        json_object_update_new(keys, json_pack("{sn sn}", SIZE_KEY, COUNT_KEY));
}

void full_heads_uncover(const Family *family, const char *name, json_t *json) {
    bool covered = strcmp(name, SIZE_KEY) == 0 || strcmp(name, COUNT_KEY) == 0 ||
                   strcmp(name, "num_hidden_layers") == 0 || strcmp(name, "layer_types") == 0;
    if (!has_own_heads(family) || !covered || !json_object_get(json, PER_LAYER))
        return;
    const json_t *last =
        exceptions_of(json_present(json, PER_LAYER),
                      json_integer_value(json_object_get(json, "num_hidden_layers")) - 1);
    json_t *size = json_present(last, LAYER_SIZE), *count = json_present(last, LAYER_COUNT);
    json_object_set(json, SIZE_KEY, size ? size : json_present(json, LAYER_SIZE));
    json_object_set(json, COUNT_KEY, count ? count : json_null());
    json_object_del(json, PER_LAYER);
}
