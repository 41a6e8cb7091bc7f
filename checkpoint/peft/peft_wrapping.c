#include "checkpoint/peft/peft_wrapping.h"

#include "base/numbers.h"
#include "checkpoint/hf/hf_layout.h"

typedef Path (*Respelling)(const TensorTable *table, const char *name);

static json_t *with_keys_respelled(const TensorTable *table, Respelling respell, json_t *object) {
    json_t *copy = json_object(), *value;
    const char *key;
    json_object_foreach(object, key, value) {
        json_object_set(copy, respell(table, key).text, value);
    }
    return copy;
}

static void respell_config(const TensorTable *table, Respelling respell, json_t *config) {
    static const char *const keys[] = {"target_modules", "target_parameters", "modules_to_save",
                                       "trainable_token_indices"};
    for (int i = 0; i < COUNT_OF(keys); i++) {
        json_t *names = json_object_get(config, keys[i]), *name;
        size_t at;
        json_array_foreach(names, at, name) {
            if (json_is_string(name))
                json_string_set(name, respell(table, json_string_value(name)).text);
        }
        if (json_is_object(names))
            json_object_set_new(config, keys[i], with_keys_respelled(table, respell, names));
    }
}

static Path wrapped(const TensorTable *table, const char *name) {
    return hf_name_wrapped(table, name, HF_WRAPPED);
}

void peft_wrap_config(const TensorTable *table, json_t *config) {
    respell_config(table, wrapped, config);
    json_object_set_new(config, "exclude_modules",
                        json_string("(?!model\\.(language_model\\.)?layers\\.).*"));
}

void peft_unwrap(const TensorTable *table, json_t *config, json_t **entries) {
    json_t *own = with_keys_respelled(table, hf_name_unwrapped, *entries);
    json_decref(*entries);
    *entries = own;
    respell_config(table, hf_name_unwrapped, config);
}

static Status note_any(void *any, const void *data, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i++)
        *(bool *)any |= ((const char *)data)[i] != 0;
    return OK;
}

Status peft_check_towers(const Carried *outside) {
    for (int i = 0; i < outside->count; i++) {
        const char *name = outside->tensors[i].name;
        bool acts = !strstr(name, ".lora_");
        if (strstr(name, ".lora_B."))
            TRY(carried_copy(outside, i, note_any, &acts));
        if (acts)
            return fail(
                ERROR_INPUT,
                "it changes %.200s, which is outside the text model; merge the adapter with "
                "PEFT's merge_and_unload(), and give the merged model",
                name);
    }
    return OK;
}
