#include "models/config/layer_config.h"

#include <string.h>

#include "base/numbers.h"

#define TYPES "layer_types"
#define WINDOW "sliding_window"
#define SWITCH "use_sliding_window"
#define BOUND "max_window_layers"
#define ROTATES "no_rope_layers" /* in spite of its name, 1 is a layer that rotates */

static const char *const type_names[] = {[LAYER_FULL] = FULL_ATTENTION,
                                         [LAYER_SLIDING] = SLIDING_ATTENTION,
                                         [LAYER_LINEAR] = "linear_attention"};

/* What transformers takes for a missing max_window_layers. */
enum { DEFAULT_BOUND = 28 };

static LayerType other_type(const FamilyLayers *layers) {
    return layers->other == LAYER_FULL ? LAYER_SLIDING : layers->other;
}

static bool has_window(const FamilyLayers *layers) {
    return layers->rule != LAYERS_FULL && other_type(layers) == LAYER_SLIDING;
}

static bool has_list(const FamilyLayers *layers) {
    return layers->rule != LAYERS_FULL && layers->rule != LAYERS_ALL_SLIDE;
}

static bool has_bound(const FamilyLayers *layers) {
    return layers->rule == LAYERS_SLIDE_FROM || layers->rule == LAYERS_PERIODIC_UNTIL;
}

static bool ends_period(int64_t layer, int64_t period) {
    return (layer + 1) % period == 0;
}

static Status read_window(const FamilyLayers *layers, const json_t *json, ModelConfig *config) {
    bool used = has_window(layers) && !layers->switched;
    if (layers->switched)
        TRY(json_optional_boolean(json, SWITCH, &used));
    /* There transformers makes its masks from the list alone. */
    used |= layers->rule == LAYERS_UNROTATED_SLIDE && json_present(json, TYPES);
    if (used && !json_is_null(json_object_get(json, WINDOW)))
        return json_optional_integer(json, WINDOW, 1, MODEL_MAX_POSITIONS, &config->window);
    config->window = 0;
    return OK;
}

static Status read_unrotated(const json_t *list, int64_t period, ModelConfig *config) {
    for (int layer = 0; layer < config->layers; layer++) {
        const json_t *entry = json_array_get(list, (size_t)layer);
        if (list && !json_is_integer(entry))
            return fail(ERROR_INPUT, ROTATES " must list 0 or 1 for each of the %lld layers",
                        (long long)config->layers);
        config->unrotated[layer] =
            list ? json_integer_value(entry) == 0 : ends_period(layer, period);
    }
    return OK;
}

static Status read_types(const FamilyLayers *layers, const json_t *types, ModelConfig *config) {
    LayerType other = other_type(layers);
    if ((int64_t)json_array_size(types) != config->layers)
        return fail(ERROR_INPUT, TYPES " must list the type of each of the %lld layers",
                    (long long)config->layers);
    for (int layer = 0; layer < config->layers; layer++) {
        const char *type = json_string_value(json_array_get(types, (size_t)layer));
        if (type && strcmp(type, type_names[other]) == 0)
            config->layer_types[layer] = (uint8_t)other;
        else if (!type || strcmp(type, FULL_ATTENTION) != 0)
            return fail(ERROR_INPUT, TYPES " may hold only " FULL_ATTENTION " and %s",
                        type_names[other]);
    }
    return OK;
}

static bool is_other(const FamilyLayers *layers, const ModelConfig *config, int layer,
                     int64_t period, int64_t bound) {
    bool slides = config->window > 0;
    switch (layers->rule) {
    case LAYERS_ALL_SLIDE: return slides;
    case LAYERS_SLIDE_FROM: return slides && layer >= bound;
    case LAYERS_PERIODIC: return !ends_period(layer, period);
    case LAYERS_PERIODIC_UNTIL: return slides && layer < bound && !ends_period(layer, period);
    case LAYERS_UNROTATED_SLIDE: return slides && config->unrotated[layer];
    default: return false;
    }
}

static Status follow_rule(const FamilyLayers *layers, const json_t *json, int64_t period,
                          ModelConfig *config) {
    int64_t bound = DEFAULT_BOUND;
    if (has_bound(layers))
        TRY(json_optional_integer(json, BOUND, 0, INT32_MAX, &bound));
    for (int layer = 0; layer < config->layers; layer++)
        if (is_other(layers, config, layer, period, bound))
            config->layer_types[layer] = (uint8_t)other_type(layers);
    return OK;
}

/* The count of layers if there is none. */
static int first_of_type(const ModelConfig *config, LayerType type) {
    int layer = 0;
    while (layer < config->layers && config->layer_types[layer] != type)
        layer++;
    return layer;
}

Status layer_config_read(const FamilyLayers *layers, const json_t *json, ModelConfig *config) {
    const json_t *types = has_list(layers) ? json_present(json, TYPES) : NULL;
    int64_t period = layers->period;
    TRY(read_window(layers, json, config));
    if (layers->period_key)
        TRY(json_optional_integer(json, layers->period_key, 1, INT32_MAX, &period));
    if (layers->rule == LAYERS_UNROTATED_SLIDE)
        TRY(read_unrotated(json_present(json, ROTATES), period, config));
    TRY(types ? read_types(layers, types, config) : follow_rule(layers, json, period, config));
    if (layers->ends_full && config->layers > 0)
        config->layer_types[config->layers - 1] = LAYER_FULL;
    bool slides = first_of_type(config, LAYER_SLIDING) < config->layers;
    if (slides && config->window == 0)
        return fail(ERROR_INPUT, TYPES " has " SLIDING_ATTENTION ", which needs %sa " WINDOW,
                    layers->switched ? SWITCH " and " : "");
    if (!slides && layers->rule == LAYERS_UNROTATED_SLIDE)
        config->window = 0;
    return OK;
}

/* Writes the number of the family's rule that comes nearest to the layers' types, for readers that
 * know no list. Says whether the list is needed as well. */
static bool write_rule(const FamilyLayers *layers, const ModelConfig *config, json_t *json) {
    if (layers->rule == LAYERS_PERIODIC && layers->period_key) {
        int64_t first = first_of_type(config, LAYER_FULL);
        int64_t period = first < config->layers ? first + 1 : max64(layers->period, first + 1);
        json_object_set_new(json, layers->period_key, json_integer(period));
    }
    if (layers->rule != LAYERS_SLIDE_FROM)
        return has_list(layers);
    int first = first_of_type(config, LAYER_SLIDING);
    json_object_set_new(json, BOUND, json_integer(first));
    return memchr(config->layer_types + first, LAYER_FULL, (size_t)(config->layers - first));
}

void layer_config_write(const FamilyLayers *layers, const ModelConfig *config, json_t *json) {
    if (has_window(layers))
        json_object_set_new(json, WINDOW,
                            config->window ? json_integer(config->window) : json_null());
    if (layers->switched)
        json_object_set_new(json, SWITCH, json_boolean(config->window));
    if (!write_rule(layers, config, json))
        return;
    json_t *types = json_array(), *rotates = json_array();
    for (int layer = 0; layer < config->layers; layer++) {
        json_array_append_new(types, json_string(type_names[config->layer_types[layer]]));
        json_array_append_new(rotates, json_integer(!config->unrotated[layer]));
    }
    json_object_set_new(json, TYPES, types);
    if (layers->rule == LAYERS_UNROTATED_SLIDE)
        json_object_set(json, ROTATES, rotates);
    json_decref(rotates);
}

static void add_key(json_t *keys, const char *name, bool wanted) {
    if (wanted)
        json_object_set_new(keys, name, json_null());
}

void layer_config_keys(const FamilyLayers *layers, json_t *keys) {
    add_key(keys, WINDOW, has_window(layers));
    add_key(keys, SWITCH, layers->switched);
    add_key(keys, BOUND, has_bound(layers));
    add_key(keys, TYPES, has_list(layers));
    add_key(keys, layers->period_key, layers->period_key != NULL);
    add_key(keys, ROTATES, layers->rule == LAYERS_UNROTATED_SLIDE);
}

/* Cuts a list to fewer layers, and removes one that is too short. */
static void shorten(json_t *json, const char *key, const json_t *count) {
    json_t *list = json_deep_copy(json_object_get(json, key));
    size_t wanted = (size_t)json_integer_value(count);
    while (json_array_size(list) > wanted)
        json_array_remove(list, json_array_size(list) - 1);
    json_object_del(json, key);
    if (json_is_array(list) && json_array_size(list) == wanted)
        json_object_set(json, key, list);
    json_decref(list);
}

void layer_config_uncover(const FamilyLayers *layers, const char *name, const json_t *value,
                          json_t *json) {
    bool is_period = layers->period_key && strcmp(name, layers->period_key) == 0;
    if (strcmp(name, "num_hidden_layers") == 0) {
        shorten(json, TYPES, value);
        shorten(json, ROTATES, value);
    }
    if (is_period)
        json_object_del(json, ROTATES);
    if (is_period || strcmp(name, SWITCH) == 0 || strcmp(name, BOUND) == 0 ||
        strcmp(name, ROTATES) == 0)
        json_object_del(json, TYPES);
}
