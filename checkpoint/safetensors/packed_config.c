#include "checkpoint/safetensors/packed_config.h"

#include "kernels/operations/compress.h"

static const char *const layout_names[] = {
    [PACKED_IN_WORDS] = "pack-quantized", [PACKED_IN_BYTES] = "int-quantized"};

/* The keys that each level may set. Those that are not read below say how the model was made or is
 * to be loaded, and do not change its numbers. */
static const char *const model_keys[] = {"quant_method",
                                         "format",
                                         "quantization_status",
                                         "config_groups",
                                         "sparsity_config",
                                         "ignore",
                                         "version",
                                         "global_compression_ratio",
                                         "run_compressed",
                                         "dequantize",
                                         "use_optimized_inference",
                                         NULL};
static const char *const group_keys[] = {"targets", "format", "weights", "input_activations", NULL};
#define SHARED_KEYS                                                                                \
    "num_bits", "type", "symmetric", "strategy", "dynamic", "observer", "observer_kwargs",         \
        "zp_dtype"
static const char *const weight_keys[] = {SHARED_KEYS, "group_size", "actorder", "scale_dtype",
                                          NULL};
static const char *const activation_keys[] = {SHARED_KEYS, NULL};

static bool is_set(const json_t *value) {
    return value && !json_is_null(value) && !json_is_false(value) &&
           !(json_is_object(value) && json_object_size(value) == 0);
}

static Status check_keys(const json_t *object, const char *const *known) {
    const char *key;
    json_t *value;
    if (!json_is_object(object))
        return fail(ERROR_INPUT, "it must be an object");
    json_object_foreach((json_t *)object, key, value) {
        const char *const *found = known;
        while (*found && strcmp(*found, key) != 0)
            found++;
        if (!*found && is_set(value))
            return fail(ERROR_INPUT, "%.60s is not supported", key);
    }
    return OK;
}

/* `text` is the library's default for the key. */
static Status need_text(const json_t *object, const char *key, const char *text,
                        const char *wanted) {
    TRY(json_optional_string(object, key, &text));
    return strcmp(text, wanted) == 0
               ? OK
               : fail(ERROR_INPUT, "%s is %.40s, and only %s is supported", key, text, wanted);
}

static Status need_boolean(const json_t *object, const char *key, bool value, bool wanted) {
    TRY(json_optional_boolean(object, key, &value));
    return value == wanted ? OK
                           : fail(ERROR_INPUT, "%s is %s, which is not supported", key,
                                  value ? "true" : "false");
}

/* What weights and activations share. */
static Status read_integers(const json_t *levels, bool dynamic, int *bits) {
    int64_t value = 8;
    TRY(need_text(levels, "type", "int", "int"));
    TRY(need_boolean(levels, "symmetric", true, true));
    TRY(need_boolean(levels, "dynamic", false, dynamic));
    TRY(json_optional_integer(levels, "num_bits", QUANTIZE_MIN_BITS, QUANTIZE_MAX_BITS, &value));
    *bits = (int)value;
    return OK;
}

/* Under these two names it only ordered the calibration, and the columns lie as they were. */
static Status check_actorder(const json_t *weights) {
    const json_t *order = json_object_get(weights, "actorder");
    const char *name = json_is_string(order) ? json_string_value(order) : "true";
    return !is_set(order) || strcmp(name, "weight") == 0 || strcmp(name, "static") == 0
               ? OK
               : fail(ERROR_INPUT,
                      "actorder is %.40s, and groups that g_idx reorders are not supported", name);
}

static Status read_weights(const json_t *weights, PackedScheme *scheme) {
    int64_t size = 0;
    TRY(read_integers(weights, false, &scheme->bits));
    TRY(json_optional_integer(weights, "group_size", -1, INT32_MAX, &size));
    const char *strategy = size > 0 ? "group" : size < 0 ? "channel" : "tensor";
    TRY(json_optional_string(weights, "strategy", &strategy));
    const bool grouped = strcmp(strategy, "group") == 0;
    if (!grouped && strcmp(strategy, "channel") != 0)
        return fail(ERROR_INPUT, "strategy is %.40s, and only group and channel are supported",
                    strategy);
    if (grouped != (size > 0))
        return fail(ERROR_INPUT, "strategy is %s, which does not go with its group_size", strategy);
    scheme->group = max64(size, 0);
    if (!packed_has_bits(scheme->bits))
        return fail(ERROR_INPUT, "num_bits is %d, and only 4 and 8 are supported", scheme->bits);
    TRY(check_actorder(weights));
    return check_keys(weights, weight_keys);
}

static Status read_activations(const json_t *activations, PackedScheme *scheme) {
    TRY(read_integers(activations, true, &scheme->activation_bits));
    TRY(need_text(activations, "strategy", "tensor", "token"));
    return check_keys(activations, activation_keys);
}

/* `format` is the model's, which a group's own overrules. */
static Status read_group(const json_t *group, const char *format, PackedScheme *scheme) {
    const json_t *weights = json_present(group, "weights"),
                 *activations = json_present(group, "input_activations");
    TRY(check_keys(group, group_keys));
    TRY(json_optional_string(group, "format", &format));
    const bool in_bytes = strcmp(format, layout_names[PACKED_IN_BYTES]) == 0;
    if (!in_bytes && strcmp(format, layout_names[PACKED_IN_WORDS]) != 0)
        return fail(ERROR_INPUT, "format is %.40s, and only %s and %s are supported", format,
                    layout_names[PACKED_IN_WORDS], layout_names[PACKED_IN_BYTES]);
    *scheme = (PackedScheme){.layout = in_bytes ? PACKED_IN_BYTES : PACKED_IN_WORDS};
    if (!json_is_object(weights))
        return fail(ERROR_INPUT, "a group without weights is not supported");
    TRY(error_context(read_weights(weights, scheme), "weights"));
    return activations ? error_context(read_activations(activations, scheme), "input_activations")
                       : OK;
}

static bool is_same(const PackedScheme *a, const PackedScheme *b) {
    return a->layout == b->layout && a->bits == b->bits && a->group == b->group &&
           a->activation_bits == b->activation_bits;
}

Status packed_config_read(const json_t *settings, PackedScheme *scheme) {
    const json_t *sparsity = json_object_get(settings, "sparsity_config");
    json_t *groups = json_object_get(settings, "config_groups"), *group;
    const char *format = "missing", *name, *first = NULL;
    TRY(check_keys(settings, model_keys));
    if (is_set(sparsity)) /* a dense one only says that some of the values are zeros */
        TRY(error_context(need_text(sparsity, "format", "missing", "dense"), "sparsity_config"));
    TRY(json_optional_string(settings, "format", &format));
    if (json_object_size(groups) == 0)
        return fail(ERROR_INPUT, "it has no config_groups");
    json_object_foreach(groups, name, group) {
        PackedScheme own = {0};
        TRY(error_context(read_group(group, format, &own), "%.60s", name));
        if (first && !is_same(&own, scheme))
            return fail(ERROR_INPUT,
                        "the config_groups %.60s and %.60s differ, and only one scheme for the "
                        "whole model is supported",
                        first, name);
        first = name;
        *scheme = own;
    }
    return need_text(settings, "quantization_status", "initialized", "compressed");
}

static json_t *write_integers(int bits, const char *strategy, int64_t group, bool dynamic) {
    return json_pack("{s:i, s:s, s:b, s:s, s:o?, s:b}", "num_bits", bits, "type", "int",
                     "symmetric", true, "strategy", strategy, "group_size",
                     group ? json_integer(group) : NULL, "dynamic", dynamic);
}

json_t *packed_config_write(const PackedScheme *scheme, json_t *ignore) {
    const char *format = layout_names[scheme->layout];
    json_t *group = json_pack(
        "{s:[s], s:s, s:o, s:o?}", "targets", "Linear", "format", format, "weights",
        write_integers(scheme->bits, scheme->group ? "group" : "channel", scheme->group, false),
        "input_activations",
        scheme->activation_bits ? write_integers(scheme->activation_bits, "token", 0, true) : NULL);
    return json_pack("{s:s, s:s, s:s, s:{s:o}, s:o}", "quant_method", PACKED_METHOD, "format",
                     format, "quantization_status", "compressed", "config_groups", "group_0", group,
                     "ignore", ignore);
}
