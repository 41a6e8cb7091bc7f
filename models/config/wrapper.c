#include "models/config/wrapper.h"

#include <string.h>

#include "base/numbers.h"
#include "models/config/config_json.h"
#include "models/config/family.h"

#define TIED_KEY "tie_word_embeddings"
#define PAD_KEY "pad_token_id"

/* Both levels may have these, and the outer one counts. */
static const char *const shared_keys[] = {TIED_KEY, "bos_token_id", "eos_token_id"};

const Wrapper *wrapper_of(const json_t *json) {
    const char *type = json_string_value(json_object_get(json, "model_type"));
    for (const Wrapper *wrapper = wrappers; type && wrapper->name; wrapper++)
        if (strcmp(wrapper->name, type) == 0)
            return wrapper;
    return NULL;
}

const Wrapper *wrapper_around(const Family *family) {
    for (const Wrapper *wrapper = wrappers; wrapper->name; wrapper++)
        if (strcmp(wrapper->family, family->name) == 0)
            return wrapper;
    return NULL;
}

/* Gives `to` a key as `from` has it, or lacks it. */
static void copy_key(const json_t *from, const char *key, json_t *to) {
    if (json_object_get(from, key))
        json_object_set_new(to, key, json_deep_copy(json_object_get(from, key)));
    else
        json_object_del(to, key);
}

static json_t *unwrap(const Wrapper *wrapper, const json_t *json) {
    const json_t *nested = json_present(json, TEXT_CONFIG_KEY);
    json_t *text = nested ? json_deep_copy(nested) : json_object();
    json_object_set_new(text, "model_type", json_string(wrapper->family));
    for (int i = 0; i < COUNT_OF(shared_keys); i++)
        if (json_present(json, shared_keys[i]))
            copy_key(json, shared_keys[i], text);
    if (json_is_null(json_object_get(json, TIED_KEY)))
        json_object_set_new(text, TIED_KEY, json_false());
    if (wrapper->ignored)
        json_object_del(text, wrapper->ignored);
    return text;
}

Status wrapper_text_config(const json_t *json, json_t **text) {
    const Wrapper *wrapper = wrapper_of(json);
    const json_t *nested = json_present(json, TEXT_CONFIG_KEY);
    if (wrapper && nested && !json_is_object(nested))
        return fail(ERROR_INPUT, TEXT_CONFIG_KEY " must be an object");
    *text = wrapper ? unwrap(wrapper, json) : json_deep_copy(json);
    return OK;
}

/* What has not changed stays at the level that had it. The text model's own class reads the inner
 * tying and the wrapper the outer, so both are written. */
json_t *wrapper_with_text_config(const json_t *json, const json_t *text) {
    const Wrapper *wrapper = wrapper_of(json);
    const json_t *nested = json_object_get(json, TEXT_CONFIG_KEY);
    json_t *outer = json_deep_copy(json), *inner = json_deep_copy(text),
           *before = unwrap(wrapper, json);
    for (int i = 0; i < COUNT_OF(shared_keys); i++) {
        const char *key = shared_keys[i];
        if (strcmp(key, TIED_KEY) != 0 &&
            json_equal(json_object_get(before, key), json_object_get(text, key)))
            copy_key(nested, key, inner);
        else if (json_object_get(text, key))
            copy_key(text, key, outer);
    }
    if (!json_present(inner, PAD_KEY)) /* a wrapper may put it in the place of images' tokens */
        copy_key(nested, PAD_KEY, inner);
    if (wrapper->ignored)
        copy_key(nested, wrapper->ignored, inner);
    copy_key(nested, "architectures", inner);
    json_object_set_new(outer, TEXT_CONFIG_KEY, inner);
    json_decref(before);
    return outer;
}

Status wrapper_check(const json_t *json, const ModelConfig *config) {
    const Wrapper *wrapper = wrapper_of(json);
    if (!wrapper || !wrapper->ignored)
        return OK;
    json_t *text = model_config_to_json(config);
    bool is_set = json_present(text, wrapper->ignored);
    json_decref(text);
    return is_set ? fail(ERROR_INPUT,
                         "%s has no effect in a %s model, so the export would compute something "
                         "else; leave it out of --model-set",
                         wrapper->ignored, wrapper->name)
                  : OK;
}
