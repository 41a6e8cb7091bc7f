#include "models/config/changes.h"

#include <string.h>

#include "base/numbers.h"
#include "models/config/config_json.h"
#include "models/config/encoder_config.h"
#include "models/config/family.h"
#include "models/config/full_heads.h"
#include "models/config/wrapper.h"

enum {
    LINEAR = 1 << ROPE_LINEAR,
    LLAMA3 = 1 << ROPE_LLAMA3,
    YARN = 1 << ROPE_YARN,
    LONG = 1 << ROPE_LONG,
    PROPORTIONAL = 1 << ROPE_PROPORTIONAL,
};

/* The keys within rope_scaling, and the kinds of scaling that use each. */
static const struct {
    const char *name;
    int kinds;
} scaling_keys[] = {
    {"rope_type", ~0},
    {"factor", LINEAR | LLAMA3 | YARN | LONG | PROPORTIONAL},
    {"original_max_position_embeddings", LLAMA3 | YARN},
    {"low_freq_factor", LLAMA3},
    {"high_freq_factor", LLAMA3},
    {"beta_fast", YARN},
    {"beta_slow", YARN},
    {"attention_factor", YARN | LONG},
    {"truncate", YARN},
    {"short_factor", LONG},
    {"long_factor", LONG},
};

static bool is(const char *a, const char *b) {
    return strcmp(a, b) == 0;
}

/* As an object's keys. Those that are fixed are left out, since they have only one value. */
static json_t *settable_keys(const Family *family) {
    json_t *keys = json_object();
    for (const FamilyKey *key = family->keys; key->name; key++)
        json_object_set_new(keys, key->name, json_null());
    layer_config_keys(&family->layers, keys);
    full_heads_keys(family, keys);
    rope_config_keys(&family->rope, keys);
    if (family->names->encoder.next_sentence)
        json_object_set_new(keys, ARCHITECTURES_KEY, json_null());
    json_object_update_new(keys,
                           json_pack("{sn sn sn}", "bos_token_id", "eos_token_id", "pad_token_id"));
    return keys;
}

static Status check_key(const Family *family, const char *name) {
    json_t *keys = settable_keys(family), *unused;
    bool known = json_object_get(keys, name) || rope_config_key(name, &family->rope);
    for (const FixedKey *fixed = family->fixed; fixed->name; fixed++)
        known |= is(fixed->name, name);
    Path list = {""};
    const char *key;
    json_object_foreach(keys, key, unused) {
        list = path_format("%s%s%s", list.text, list.text[0] ? ", " : "", key);
    }
    json_decref(keys);
    return known ? OK
                 : fail(ERROR_INPUT, "%s has no key '%.60s'; its keys are %s", family->name, name,
                        list.text);
}

/* Removes the keys that would win over `name`. */
static void uncover(json_t *json, const Family *family, const char *name, const json_t *value) {
    for (const FamilyKey *key = family->keys; key->name; key++)
        for (const FamilyKey *other = key + 1; is(key->name, name) && other->name; other++)
            if (other->offset == key->offset)
                json_object_del(json, other->name);
    full_heads_uncover(family, name, json);
    layer_config_uncover(&family->layers, name, value, json);
    if (is(name, "rope_parameters") && rope_is_by_type(&family->rope))
        json_object_del(json, "rope_scaling");
}

/* Takes Python's True, False and None too. */
static json_t *value_of(const char *text) {
    if (is(text, "True") || is(text, "False"))
        return json_boolean(is(text, "True"));
    if (is(text, "None"))
        return json_null();
    json_t *value = json_loads(text, JSON_DECODE_ANY, NULL);
    return value ? value : json_text(text);
}

static Status set_scaling_key(json_t *json, const char *name, const char *text) {
    Path list = {""};
    for (int i = 0; i < COUNT_OF(scaling_keys); i++) {
        list = path_format("%s%s%s", list.text, i ? ", " : "", scaling_keys[i].name);
        if (!is(name, scaling_keys[i].name))
            continue;
        if (!json_is_object(json_object_get(json, "rope_scaling")))
            json_object_set_new(json, "rope_scaling", json_object());
        json_object_set_new(json_object_get(json, "rope_scaling"), name, value_of(text));
        return OK;
    }
    return fail(ERROR_INPUT, "rope_scaling has no key '%.60s'; its keys are %s", name, list.text);
}

static Status apply(json_t *json, const Family *family, const char *change) {
    const char *equals = strchr(change, '=');
    if (!equals)
        return fail(ERROR_INPUT, "it must have the form KEY=VALUE");
    Path key = path_format("%.*s", (int)strcspn(change, ".="), change);
    TRY(check_key(family, key.text));
    const char *rotary = rope_config_key(key.text, &family->rope), *dot = change + strlen(key.text);
    if (dot != equals && !(rotary && is(rotary, "rope_scaling")))
        return fail(ERROR_INPUT, "%s has no keys within it", key.text);
    if (rotary)
        rope_config_respell(json, &family->rope);
    if (dot != equals)
        return set_scaling_key(json, path_format("%.*s", (int)(equals - dot - 1), dot + 1).text,
                               equals + 1);
    json_t *value = value_of(equals + 1);
    uncover(json, family, key.text, value);
    json_object_set_new(json, rotary ? rotary : key.text, value);
    return OK;
}

/* Some keys count only together with others. */
static Status check_effect(const json_t *json, const ModelConfig *config, const char *change) {
    bool windowed = false;
    for (int layer = 0; layer < config->layers; layer++)
        windowed |= model_window(config, layer) > 0;
    if (!windowed &&
        ((starts_with(change, "sliding_window=") && json_present(json, "sliding_window")) ||
         (starts_with(change, "max_window_layers=") && !config->window)))
        return fail(ERROR_INPUT, "no layer would have a window; that needs %s",
                    config->family->layers.rule == LAYERS_SLIDE_FROM
                        ? "use_sliding_window=true, a sliding_window, and fewer max_window_layers "
                          "than layers"
                    : config->family->layers.switched
                        ? "use_sliding_window=true, a sliding_window, and a layer that slides"
                        : SLIDING_ATTENTION " in layer_types");
    if (starts_with(change, "num_global_key_value_heads=") && !config->values_from_keys)
        return fail(ERROR_INPUT, "it has no effect without attention_k_eq_v=true");
    if (!starts_with(change, "rope_scaling") &&
        (!starts_with(change, "rope_parameters") || rope_is_by_type(&config->family->rope)))
        return OK;
    for (int i = 0; i < COUNT_OF(scaling_keys); i++) {
        const char *name = scaling_keys[i].name;
        bool named = strstr(change, path_format(".%s=", name).text) ||
                     strstr(change, path_format("\"%s\"", name).text);
        if (named && !(scaling_keys[i].kinds & 1 << config->rope.kind))
            return fail(ERROR_INPUT, "%s has no effect with this rope_scaling.rope_type", name);
    }
    return OK;
}

/* The key of a text model may be named as it lies within a wrapper's config.json. */
static const char *within_text(const Family *family, const char *change) {
    bool is_nested = wrapper_around(family) && starts_with(change, TEXT_CONFIG_KEY ".");
    return is_nested ? change + strlen(TEXT_CONFIG_KEY ".") : change;
}

Status model_config_with_changes(json_t *json, const Names *changes, ModelConfig *config) {
    if (!changes || changes->count == 0)
        return model_config_from_json(json, config);
    const Family *family;
    TRY(family_of(json, &family));
    for (int i = 0; i < changes->count; i++)
        TRY(error_context(apply(json, family, within_text(family, changes->items[i])),
                          "--model-set %.200s", changes->items[i]));
    TRY(error_context(model_config_from_json(json, config), "with --model-set"));
    for (int i = 0; i < changes->count; i++)
        TRY(error_context(check_effect(json, config, within_text(family, changes->items[i])),
                          "--model-set %.200s", changes->items[i]));
    return OK;
}
