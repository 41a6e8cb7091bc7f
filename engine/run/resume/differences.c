#include "engine/run/resume/differences.h"

#include "base/numbers.h"
#include "models/config/config_json.h"

Path setting_text(const json_t *value) {
    if (json_is_real(value))
        return path_format("%s", digits_of(json_real_value(value)).text);
    if (json_is_string(value))
        return path_format("%s", json_bytes_value(value));
    Path text = {"unset"};
    if (value)
        text.text[min64((int64_t)json_dumpb(value, text.text, PATH_MAX,
                                            JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)),
                        PATH_MAX)] = '\0';
    return text;
}

void differences_add(Path *list, const char *name, const char *before, const char *now) {
    *list = path_format("%s%s%s was %s and is now %s", list->text, list->text[0] ? "; " : "", name,
                        before, now);
}

void differences_add_models(Path *list, const ModelConfig *before, const ModelConfig *now) {
    json_t *old_keys = model_config_to_json(before), *new_keys = model_config_to_json(now), *value;
    json_t *keys = json_copy(new_keys);
    const char *key;
    json_object_update_missing(keys, old_keys);
    json_object_del(keys, "rope_parameters"); /* it repeats other keys */
    json_object_foreach(keys, key, value) {
        const json_t *was = json_object_get(old_keys, key), *is = json_object_get(new_keys, key);
        if (!json_equal(is, was))
            differences_add(list, key, setting_text(was).text, setting_text(is).text);
    }
    json_decref(keys);
    json_decref(old_keys);
    json_decref(new_keys);
}
