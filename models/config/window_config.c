#include "models/config/window_config.h"

#include <string.h>

#include "models/config/family.h"

#define FULL "full_attention"
#define SLIDING "sliding_attention"

/* What transformers takes for a missing key. */
enum { DEFAULT_WINDOW = 4096, DEFAULT_FULL_LAYERS = 28 };

static void mark(ModelConfig *config, int64_t layer) {
    config->windowed[layer / 8] |= (uint8_t)(1 << layer % 8);
}

static Status read_layer_types(const json_t *types, ModelConfig *config) {
    if ((int64_t)json_array_size(types) != config->layers)
        return fail(ERROR_INPUT, "layer_types must list the type of each of the %lld layers",
                    (long long)config->layers);
    for (int64_t layer = 0; layer < config->layers; layer++) {
        const char *type = json_string_value(json_array_get(types, (size_t)layer));
        if (type && strcmp(type, FULL) == 0)
            continue;
        if (!type || strcmp(type, SLIDING) != 0)
            return fail(ERROR_INPUT, "layer_types may hold only " FULL " and " SLIDING);
        if (config->window == 0)
            return fail(ERROR_INPUT, "layer_types has " SLIDING
                                     ", which needs use_sliding_window and a sliding_window");
        mark(config, layer);
    }
    return OK;
}

Status window_config_read(const json_t *json, ModelConfig *config) {
    WindowSpelling spelling = config->family->window;
    bool used = spelling == WINDOW_ALL_LAYERS;
    int64_t full_layers = 0;
    if (spelling == WINDOW_BY_LAYER)
        TRY(json_optional_boolean(json, "use_sliding_window", &used));
    if (used && !json_is_null(json_object_get(json, "sliding_window"))) {
        config->window = DEFAULT_WINDOW;
        TRY(json_optional_integer(json, "sliding_window", 1, MODEL_MAX_POSITIONS, &config->window));
    }
    if (spelling == WINDOW_BY_LAYER) {
        if (json_present(json, "layer_types"))
            return read_layer_types(json_present(json, "layer_types"), config);
        full_layers = DEFAULT_FULL_LAYERS;
        TRY(json_optional_integer(json, "max_window_layers", 0, INT32_MAX, &full_layers));
    }
    for (int64_t layer = full_layers; config->window && layer < config->layers; layer++)
        mark(config, layer);
    return OK;
}

void window_config_write(const ModelConfig *config, json_t *json) {
    WindowSpelling spelling = config->family->window;
    if (spelling == WINDOW_NEVER)
        return;
    json_object_set_new(json, "sliding_window",
                        config->window ? json_integer(config->window) : json_null());
    if (spelling == WINDOW_ALL_LAYERS)
        return;
    int first = 0;
    while (first < config->layers && !model_window(config, first))
        first++;
    json_object_set_new(json, "use_sliding_window", json_boolean(config->window));
    json_object_set_new(json, "max_window_layers", json_integer(first));

    /* The list is needed only where the windowed layers are not all the last ones. */
    json_t *types = json_array();
    bool needed = false;
    for (int layer = 0; layer < config->layers; layer++) {
        json_array_append_new(types, json_string(model_window(config, layer) ? SLIDING : FULL));
        needed |= layer > first && !model_window(config, layer);
    }
    if (needed)
        json_object_set(json, "layer_types", types);
    json_decref(types);
}
