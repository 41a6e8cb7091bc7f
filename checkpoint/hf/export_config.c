#include "checkpoint/hf/export_config.h"

#include <string.h>

#include "data/tokenizer/special.h"
#include "models/config/config_json.h"
#include "models/config/family.h"
#include "models/config/wrapper.h"

/* The key that an export adds. */
#define VERSION_KEY "tessera_version"
/* The first release that reads the file as it is meant. Given an older one or none, transformers
 * takes a large tokenizer for Mistral's, and advises replacing its pattern. */
#define TRANSFORMERS_VERSION "5.0.0"

/* They name files of the source that an export does not have. */
static const char *const dropped_keys[] = {"auto_map", "transformers_weights"};

static bool describes(const json_t *json, const json_t *own) {
    ModelConfig config;
    if (model_config_from_json(json, &config) != OK)
        return false;
    json_t *read = model_config_to_json(&config);
    bool same = json_equal(read, own);
    json_decref(read);
    return same;
}

/* transformers checks the length of such a list even in a family that makes no use of it. */
static bool lists_other_layers(const ModelConfig *config, const char *key, const json_t *value) {
    return path_has_suffix(key, "layer_types") && json_is_array(value) &&
           (int64_t)json_array_size(value) != config->layers;
}

/* The source's value stays wherever it means the same model, which after --model-set it may not.
 * Rotary settings keep the spellings that transformers 4 and 5 read alike. */
static void add_source_keys(const ModelConfig *config, json_t *source, json_t **json) {
    json_t *own = json_incref(*json), *value;
    const char *key;
    json_object_foreach(source, key, value) {
        if (json_object_get(own, key) &&
            (rope_config_key(key, &config->family->rope) || strcmp(key, "architectures") == 0))
            continue;
        if (lists_other_layers(config, key, value))
            continue;
        json_t *trial = json_copy(*json);
        json_object_set(trial, key, value);
        bool same = describes(trial, own);
        json_decref(same ? *json : trial);
        *json = same ? trial : *json;
    }
    json_decref(own);
}

/* transformers no longer reads GPT-2's n_ctx, but converters do. It follows n_positions unless the
 * source had the two apart. */
static void add_context_length(const json_t *source, json_t *json) {
    json_t *positions = json_object_get(json, "n_positions"),
           *context = json_present(source, "n_ctx");
    if (positions && (!context || json_equal(context, json_object_get(source, "n_positions"))))
        json_object_set(json, "n_ctx", positions);
}

/* RoBERTa's positions were trained from its own. Otherwise the data's tokenizer names it. */
static Status set_encoder_padding(const ModelConfig *config, const SavedTokenizer *saved,
                                  json_t *json) {
    int32_t id = config->encoder.counts_from_padding ? (int32_t)config->padding_id : NO_TOKEN;
    if (id == NO_TOKEN && saved->from_data && tokenizer_files_have_vocabulary(&saved->files)) {
        Tokenizer *tokenizer = NULL;
        Status status = tokenizer_open(&saved->files, &tokenizer);
        if (status == OK)
            status = special_padding(tokenizer, &saved->files, &id);
        tokenizer_close(tokenizer);
        TRY(status);
    }
    if (id != NO_TOKEN && id < config->vocabulary)
        json_object_set_new(json, "pad_token_id", json_integer(id));
    return OK;
}

/* `json` is the text model's, and becomes the wrapper's. */
static void wrap(const json_t *source, const char *dtype, json_t **json) {
    json_object_set_new(*json, "dtype", json_string(dtype));
    json_object_del(*json, "torch_dtype");
    json_t *outer = wrapper_with_text_config(source, *json);
    json_decref(*json);
    *json = outer;
}

Status export_config(const ModelConfig *config, const SavedTokenizer *saved, DType dtype,
                     json_t **json) {
    const char *name = dtype == DTYPE_F32    ? "float32"
                       : dtype == DTYPE_BF16 ? "bfloat16"
                                             : "float16";
    json_t *source;
    *json = model_config_to_json(config);
    TRY(wrapper_text_config(saved->source_config, &source));
    add_source_keys(config, source, json);
    rope_config_carry(&config->family->rope, source, *json);
    add_context_length(source, *json);
    json_decref(source);
    TRY(saved_tokenizer_token_ids(saved, *json));
    if (model_is_encoder(config))
        TRY(set_encoder_padding(config, saved, *json));
    if (wrapper_of(saved->source_config))
        wrap(saved->source_config, name, json);
    for (int i = 0; i < COUNT_OF(dropped_keys); i++)
        json_object_del(*json, dropped_keys[i]);
    if (saved->from_data)
        json_object_del(*json, "tokenizer_class");
    json_object_update_new(*json, json_pack("{s:s, s:s, s:s, s:s}", "dtype", name, "torch_dtype",
                                            name, "transformers_version", TRANSFORMERS_VERSION,
                                            VERSION_KEY, TESSERA_VERSION));
    return OK;
}

/* transformers keeps our key when it saves a model of its own, but writes its own version and, from
 * 5 on, no torch_dtype. */
bool export_config_is_ours(const char *text) {
    json_t *config = json_loads(text, 0, NULL);
    const char *version = json_string_value(json_object_get(config, "transformers_version"));
    bool ours = json_present(config, VERSION_KEY) && json_present(config, "torch_dtype") &&
                (!version || strcmp(version, TRANSFORMERS_VERSION) == 0);
    json_decref(config);
    return ours;
}
