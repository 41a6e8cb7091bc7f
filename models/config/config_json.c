#include "models/config/config_json.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/operations/operations.h"
#include "models/config/encoder_config.h"
#include "models/config/family.h"
#include "models/config/full_heads.h"

#define ERF FEED_FORWARD_GELU_ERF, FEED_FORWARD_GEGLU_ERF
#define TANH FEED_FORWARD_GELU_TANH, FEED_FORWARD_GEGLU_TANH

/* What a name means without a gate and with one. The first name of a kind is the usual one. */
static const struct {
    const char *name;
    FeedForwardKind kind, gated;
} activations[] = {
    {"silu", FEED_FORWARD_SWIGLU, FEED_FORWARD_SWIGLU},
    {"swish", FEED_FORWARD_SWIGLU, FEED_FORWARD_SWIGLU},
    {"gelu", ERF},
    {"gelu_python", ERF},
    {"gelu_new", TANH},
    {"gelu_pytorch_tanh", TANH},
    {"gelu_fast", TANH},
    {"gelu_accurate", TANH},
};

static Status check_fixed_keys(const json_t *json, const FixedKey *fixed) {
    for (; fixed->name; fixed++) {
        const json_t *given = json_present(json, fixed->name);
        json_t *supported = json_loads(fixed->supported, JSON_DECODE_ANY, NULL);
        bool same = !given || json_equal(given, supported) ||
                    (json_is_number(given) && json_is_number(supported) &&
                     json_number_value(given) == json_number_value(supported));
        json_decref(supported);
        if (!same)
            return fail(ERROR_INPUT, "%s is supported only as %s", fixed->name, fixed->supported);
    }
    return OK;
}

static Status read_activation(const json_t *json, const FamilyKey *key, ModelConfig *config) {
    const char *name = NULL;
    bool gated = model_is_gated(config), any = key->type == KEY_GATE;
    TRY(json_optional_string(json, key->name, &name));
    if (!name)
        return OK;
    for (int i = 0; i < COUNT_OF(activations); i++) {
        bool silu = activations[i].kind == FEED_FORWARD_SWIGLU;
        if (strcmp(name, activations[i].name) == 0 && (any || gated == silu)) {
            config->feed_forward_kind = gated ? activations[i].gated : activations[i].kind;
            config->gelu_name = silu ? NULL : activations[i].name;
            return OK;
        }
    }
    return fail(ERROR_INPUT, "%s %.60s is not supported; it must be %s", key->name, name,
                any     ? "silu, gelu or gelu_pytorch_tanh"
                : gated ? "silu"
                        : "gelu or gelu_new");
}

static Status read_layers(const json_t *list, const char *key, uint8_t *bits) {
    bool valid = !list || json_is_array(list);
    for (size_t i = 0; valid && i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        int64_t layer = json_integer_value(item);
        valid = json_is_integer(item) && layer >= 0 && layer < MODEL_MAX_LAYERS;
        if (valid)
            bits[layer / 8] |= (uint8_t)(1 << layer % 8);
    }
    return valid ? OK : fail(ERROR_INPUT, "%s must be a list of layers, which count from 0", key);
}

static json_t *layers_value(const uint8_t *bits) {
    json_t *list = json_array();
    for (int layer = 0; layer < MODEL_MAX_LAYERS; layer++)
        if (bits[layer / 8] >> (layer % 8) & 1)
            json_array_append_new(list, json_integer(layer));
    return list;
}

static Status read_key(const json_t *json, const FamilyKey *key, ModelConfig *config) {
    void *field = (char *)config + key->offset;
    switch (key->type) {
    case KEY_SIZE:
        return *(int64_t *)field ? json_optional_integer(json, key->name, 1, key->max, field)
                                 : json_need_integer(json, key->name, 1, key->max, field);
    case KEY_DERIVED:
        if (json_is_null(json_object_get(json, key->name)))
            *(int64_t *)field = 0;
        return json_optional_integer(json, key->name, 1, key->max, field);
    case KEY_COUNT: return json_optional_integer(json, key->name, 0, key->max, field);
    case KEY_NUMBER: return json_optional_number(json, key->name, 0, 1e3, field);
    case KEY_RATE: return json_optional_number(json, key->name, 0, 0.999, field);
    case KEY_FACTOR:
    case KEY_LIMIT:
        if (key->type == KEY_LIMIT && json_is_null(json_object_get(json, key->name)))
            *(double *)field = 0;
        return json_optional_number(json, key->name, 1e-9, 1e9, field);
    case KEY_SWITCH:
    case KEY_FLAG:
        if (key->type == KEY_FLAG && json_is_null(json_object_get(json, key->name)))
            *(bool *)field = false;
        return json_optional_boolean(json, key->name, field);
    case KEY_LAYERS: return read_layers(json_present(json, key->name), key->name, field);
    default: return read_activation(json, key, config);
    }
}

/* NULL for a key that is left out. */
static json_t *key_value(const FamilyKey *key, const ModelConfig *config) {
    const void *field = (const char *)config + key->offset;
    if (key->writing == WRITE_NEVER)
        return NULL;
    switch (key->type) {
    case KEY_SIZE:
    case KEY_COUNT: return json_integer(*(const int64_t *)field);
    case KEY_DERIVED:
        return *(const int64_t *)field ? json_integer(*(const int64_t *)field) : json_null();
    case KEY_NUMBER:
    case KEY_RATE:
        return key->writing == WRITE_UNLESS_ZERO && *(const double *)field == 0
                   ? NULL
                   : json_real(*(const double *)field);
    case KEY_FACTOR:
    case KEY_LIMIT:
        return *(const double *)field == 0 ? json_null() : json_real(*(const double *)field);
    case KEY_SWITCH:
    case KEY_FLAG: return json_boolean(*(const bool *)field);
    case KEY_LAYERS: return layers_value(field);
    default:
        for (int i = 0; i < COUNT_OF(activations); i++)
            if (activations[i].kind == config->feed_forward_kind ||
                activations[i].gated == config->feed_forward_kind)
                return json_string(config->gelu_name ? config->gelu_name : activations[i].name);
        return NULL;
    }
}

static const char *key_of(const ModelConfig *config, const void *field) {
    const FamilyKey *key = config->family->keys;
    while (key->name && (const char *)config + key->offset != (const char *)field)
        key++;
    return key->name ? key->name : "the head size";
}

static Status check_multiple(const ModelConfig *config, const int64_t *whole, const int64_t *part) {
    if (*whole % *part == 0)
        return OK;
    return fail(ERROR_INPUT, "%s %lld is not a multiple of %s %lld", key_of(config, whole),
                (long long)*whole, key_of(config, part), (long long)*part);
}

static Status derive_sizes(ModelConfig *config) {
    if (config->latent.kv_rank)
        return OK; /* its sizes have nothing to do with the hidden size */
    if (config->family->heads_divide_hidden || config->head_size == 0)
        TRY(check_multiple(config, &config->hidden, &config->heads));
    if (config->head_size == 0)
        config->head_size = config->hidden / config->heads;
    if (config->kv_heads == 0)
        config->kv_heads = config->heads;
    if (config->feed_forward == 0)
        config->feed_forward = 4 * config->hidden;
    if (config->delta.key_heads > 0)
        TRY(check_multiple(config, &config->delta.value_heads, &config->delta.key_heads));
    return check_multiple(config, &config->heads, &config->kv_heads);
}

static Status check_head_size(const char *key, int64_t size) {
    if (size % 2 == 0 && size <= ATTENTION_MAX_HEAD_SIZE)
        return OK;
    return fail(ERROR_INPUT, "%s is %lld; it must be even and at most %d", key, (long long)size,
                ATTENTION_MAX_HEAD_SIZE);
}

static Status check_equal_if_given(const ModelConfig *config, const int64_t *value,
                                   const int64_t *wanted) {
    if (*value == 0 || *value == *wanted)
        return OK;
    return fail(ERROR_INPUT, "%s is %lld; with latent attention it must equal %s, which is %lld",
                key_of(config, value), (long long)*value, key_of(config, wanted),
                (long long)*wanted);
}

/* transformers means the rotary part by the head size. */
static Status derive_latent_heads(ModelConfig *config) {
    TRY(check_equal_if_given(config, &config->kv_heads, &config->heads));
    TRY(check_equal_if_given(config, &config->head_size, &config->latent.rotary_size));
    config->kv_heads = config->heads;
    config->head_size = config->latent.plain_size + config->latent.rotary_size;
    config->rotary_size = config->latent.rotary_size;
    TRY(check_head_size("qk_rope_head_dim", config->rotary_size));
    TRY(check_head_size("qk_nope_head_dim + qk_rope_head_dim", config->head_size));
    return check_head_size("v_head_dim", config->latent.value_size);
}

static Status derive_heads(ModelConfig *config) {
    if (config->latent.kv_rank)
        return derive_latent_heads(config);
    TRY(check_head_size(key_of(config, &config->head_size), config->head_size));
    TRY(check_head_size("the full layers' head_dim (global_head_dim)", config->full_head_size));
    if (config->full_kv_heads && config->heads % config->full_kv_heads != 0)
        return fail(ERROR_INPUT, "num_global_key_value_heads %lld does not divide the %lld heads",
                    (long long)config->full_kv_heads, (long long)config->heads);
    if (rope_is_by_type(&config->family->rope))
        TRY(rope_size(&config->sliding_rope, config->head_size, &config->sliding_rotary_size));
    return rope_size(&config->rope,
                     config->full_head_size ? config->full_head_size : config->head_size,
                     &config->rotary_size);
}

static Status check_at_most(const ModelConfig *config, const int64_t *value, const int64_t *limit) {
    if (*value <= *limit)
        return OK;
    return fail(ERROR_INPUT, "%s %lld is more than %s %lld", key_of(config, value),
                (long long)*value, key_of(config, limit), (long long)*limit);
}

static Status derive_experts(ModelConfig *config) {
    ExpertSpec *experts = &config->experts;
    const RouteRule *route = &experts->route;
    if (config->family->switched_experts && !experts->beside_mlp)
        *experts = (ExpertSpec){0};
    if (experts->beside_mlp && (!experts->count || !experts->chosen || !experts->width))
        return fail(ERROR_INPUT, "%s needs %s, %s and %s", key_of(config, &experts->beside_mlp),
                    key_of(config, &experts->count), key_of(config, &experts->chosen),
                    key_of(config, &experts->width));
    if (experts->count == 0)
        return OK;
    if (experts->width == 0)
        experts->width = config->feed_forward;
    if (experts->shared_count)
        experts->shared_width = experts->shared_count * experts->width;
    TRY(check_at_most(config, &experts->chosen, &experts->count));
    if (route->groups == 0)
        return OK;
    TRY(check_multiple(config, &experts->count, &route->groups));
    TRY(check_at_most(config, &route->kept_groups, &route->groups));
    int64_t members = experts->count / route->groups;
    if (members < 2 || members * route->kept_groups < experts->chosen)
        return fail(ERROR_INPUT,
                    "%s %lld gives groups of %lld; each needs two experts, and the %s that are "
                    "kept need %s between them",
                    key_of(config, &route->groups), (long long)route->groups, (long long)members,
                    key_of(config, &route->kept_groups), key_of(config, &experts->chosen));
    return OK;
}

static Status check_borrowers(const ModelConfig *config) {
    size_t owners = (size_t)max64(config->layers - config->kv_borrowers, 0);
    for (size_t layer = owners; layer < (size_t)config->layers; layer++)
        if (!memchr(config->layer_types, config->layer_types[layer], owners))
            return fail(ERROR_INPUT,
                        "%s %lld leaves layer %zu no earlier one of its type to take its keys and "
                        "values from",
                        key_of(config, &config->kv_borrowers), (long long)config->kv_borrowers,
                        layer);
    return OK;
}

static Status check_layer_inputs(const ModelConfig *config) {
    return config->layer_input_size
               ? check_at_most(config, &config->vocabulary, &config->layer_input_vocabulary)
               : OK;
}

/* As in PyTorch, a negative id counts from the end. */
static Status read_padding_id(const json_t *json, ModelConfig *config) {
    const FamilyPadding *padding = &config->family->padding;
    const json_t *given = json_object_get(json, "pad_token_id");
    int64_t id = padding->id;
    config->padding_id = NO_PADDING_ID;
    if (padding->trains || (given ? json_is_null(given) : !padding->has_default))
        return OK;
    TRY(json_optional_integer(json, "pad_token_id", -config->vocabulary, INT32_MAX, &id));
    config->padding_id = id < 0 ? config->vocabulary + id : id;
    return OK;
}

static Status read_special_tokens(const json_t *json, ModelConfig *config) {
    static const char *const keys[] = {"bos_token_id", "eos_token_id", "pad_token_id"};
    json_t *tokens = json_object();
    for (int i = 0; i < COUNT_OF(keys); i++)
        if (json_object_get(json, keys[i]))
            json_object_set(tokens, keys[i], json_object_get(json, keys[i]));
    /* transformers could not load an export whose default lies outside its vocabulary. */
    if (config->padding_id >= config->vocabulary)
        json_object_set_new(tokens, "pad_token_id", json_null());
    size_t capacity = sizeof config->special_tokens - 1;
    size_t bytes = json_dumpb(tokens, config->special_tokens, capacity, JSON_COMPACT);
    json_decref(tokens);
    return bytes <= capacity ? OK : fail(ERROR_INPUT, "eos_token_id lists too many tokens");
}

Status model_config_from_json(const json_t *json, ModelConfig *config) {
    const Family *family;
    TRY(family_of(json, &family));
    *config = family->defaults;
    config->family = family;
    TRY(check_fixed_keys(json, family->fixed));
    for (const FamilyKey *key = family->keys; key->name; key++)
        TRY(read_key(json, key, config));
    TRY(rope_config_read(json, &family->rope, config->max_positions, &config->rope,
                         &config->sliding_rope));
    TRY(derive_sizes(config));
    TRY(derive_experts(config));
    TRY(layer_config_read(&family->layers, json, config));
    TRY(full_heads_read(json, config));
    TRY(derive_heads(config));
    TRY(check_borrowers(config));
    TRY(check_layer_inputs(config));
    TRY(read_padding_id(json, config));
    TRY(encoder_config_read(json, config));
    return read_special_tokens(json, config);
}

json_t *model_config_to_json(const ModelConfig *config) {
    const Family *family = config->family;
    json_t *json = json_pack("{s:[s], s:s}", ARCHITECTURES_KEY, model_architecture(config),
                             "model_type", family->name);
    for (const FamilyKey *key = family->keys; key->name; key++) {
        json_t *value = key_value(key, config);
        if (value)
            json_object_set_new(json, key->name, value);
    }
    layer_config_write(&family->layers, config, json);
    full_heads_write(config, json);
    rope_config_write(&family->rope, config->max_positions, &config->rope, &config->sliding_rope,
                      json);
    json_object_update_new(json, json_loads(config->special_tokens, 0, NULL));
    return json;
}
