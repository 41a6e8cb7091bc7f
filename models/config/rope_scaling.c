#include "models/config/rope_scaling.h"

#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "base/path.h"

static const char *const kind_names[] = {"default", "linear",   "llama3",
                                         "yarn",    "longrope", "proportional"};
static const double YARN_BETA_FAST = 32, YARN_BETA_SLOW = 1;

double yarn_magnitude(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

static double yarn_attention_factor(const RopeConfig *rope) {
    if (rope->mscale == 0 || rope->mscale_all_dim == 0)
        return yarn_magnitude(rope->factor, 1);
    return yarn_magnitude(rope->factor, rope->mscale) /
           yarn_magnitude(rope->factor, rope->mscale_all_dim);
}

static Status read_yarn(const json_t *json, RopeConfig *rope) {
    rope->beta_fast = YARN_BETA_FAST;
    rope->beta_slow = YARN_BETA_SLOW;
    rope->truncate = !json_is_null(json_object_get(json, "truncate"));
    TRY(json_optional_number(json, "beta_fast", 1e-6, 1e9, &rope->beta_fast));
    TRY(json_optional_number(json, "beta_slow", 1e-6, 1e9, &rope->beta_slow));
    TRY(json_optional_boolean(json, "truncate", &rope->truncate));
    TRY(json_optional_number(json, "mscale", 0, 100, &rope->mscale));
    if (rope->theta <= 1)
        return fail(ERROR_INPUT, "yarn needs a " ROPE_THETA " above 1");
    rope->attention_factor = yarn_attention_factor(rope);
    return json_optional_number(json, "attention_factor", 1e-3, 1e3, &rope->attention_factor);
}

static Status read_llama3(const json_t *json, RopeConfig *rope) {
    TRY(json_optional_number(json, "low_freq_factor", 1e-3, 1e9, &rope->low_factor));
    TRY(json_optional_number(json, "high_freq_factor", 1e-3, 1e9, &rope->high_factor));
    if (rope->low_factor == 0 || rope->high_factor <= rope->low_factor)
        return fail(ERROR_INPUT, "it needs low_freq_factor and a larger high_freq_factor");
    return OK;
}

static double long_magnitude(const RopeConfig *rope, int64_t max_positions) {
    double original = (double)rope->original_positions;
    double factor = rope->factor > 0 ? rope->factor : (double)max_positions / original;
    return factor <= 1 ? 1 : sqrt(1 + log(factor) / log(original));
}

static Status read_divisors(const json_t *json, const char *key, RopeDivisors *divisors) {
    const json_t *list = json_object_get(json, key);
    divisors->count = (int64_t)json_array_size(list);
    bool valid = divisors->count > 0 && divisors->count <= ROPE_MAX_DIVISORS;
    for (int i = 0; valid && i < divisors->count; i++) {
        divisors->of_pair[i] = json_number_value(json_array_get(list, (size_t)i));
        valid = divisors->of_pair[i] >= 1e-3 && divisors->of_pair[i] <= 1e9;
    }
    return valid ? OK
                 : fail(ERROR_INPUT, "%s must list up to %d positive numbers", key,
                        ROPE_MAX_DIVISORS);
}

static Status read_long(const json_t *json, int64_t max_positions, RopeConfig *rope) {
    TRY(read_divisors(json, "short_factor", &rope->short_divisors));
    TRY(read_divisors(json, "long_factor", &rope->long_divisors));
    if (rope->original_positions < 2)
        return fail(ERROR_INPUT, "longrope needs an " ROPE_ORIGINAL " above 1");
    rope->attention_factor = long_magnitude(rope, max_positions);
    return json_optional_number(json, "attention_factor", 1e-3, 1e3, &rope->attention_factor);
}

static Status read_kind(const json_t *json, unsigned kinds, RopeKind *kind) {
    const char *name = "default", *key;
    json_t *value;
    if (!json_is_object(json))
        return fail(ERROR_INPUT, "it must be an object or null");
    json_object_foreach((json_t *)json, key, value) {
        if (json_is_object(value))
            return fail(ERROR_INPUT, "%.60s: this family has no settings by type of layer", key);
    }
    TRY(json_optional_string(json, "type", &name));
    TRY(json_optional_string(json, "rope_type", &name));
    /* These are LongRoPE's earlier names, in the families that have it. */
    if (kinds >> ROPE_LONG & 1 && (strcmp(name, "su") == 0 || strcmp(name, "yarn") == 0))
        name = kind_names[ROPE_LONG];
    Path known = {""};
    for (int i = 0; i < COUNT_OF(kind_names); i++) {
        if (!(kinds >> i & 1))
            continue;
        *kind = (RopeKind)i;
        if (strcmp(name, kind_names[i]) == 0)
            return OK;
        known = path_format("%s%s%s", known.text, i ? ", " : "", kind_names[i]);
    }
    return fail(ERROR_INPUT, "rope_type %.60s is not supported; use one of %s", name, known.text);
}

Status rope_scaling_read(const json_t *json, unsigned kinds, int64_t max_positions,
                         RopeConfig *rope) {
    TRY(read_kind(json, kinds, &rope->kind));
    TRY(json_optional_number(json, ROPE_THETA, 1e-3, 1e30, &rope->theta));
    TRY(json_optional_number(json, ROPE_FRACTION, 0, 1, &rope->fraction));
    if (rope->kind != ROPE_LLAMA3 && rope->kind != ROPE_YARN && rope->kind != ROPE_LONG) {
        rope->original_positions = 0;
    } else if (rope->original_positions == 0) {
        rope->original_positions = max_positions;
        TRY(json_optional_integer(json, ROPE_ORIGINAL, 1, MODEL_MAX_POSITIONS,
                                  &rope->original_positions));
    }
    if (rope->kind == ROPE_DEFAULT)
        return OK;
    TRY(json_optional_number(json, "factor", 1e-3, 1e9, &rope->factor));
    TRY(json_optional_number(json, "mscale_all_dim", 0, 100, &rope->mscale_all_dim));
    if (rope->kind == ROPE_PROPORTIONAL)
        return OK;
    if (rope->kind == ROPE_LONG)
        return read_long(json, max_positions, rope);
    if (rope->kind == ROPE_YARN && json_is_null(json_object_get(json, "factor")))
        rope->factor = (double)max_positions / (double)rope->original_positions;
    if (rope->factor < 1e-3 || rope->factor > 1e9)
        return fail(ERROR_INPUT, "it needs a factor");
    return rope->kind == ROPE_LLAMA3 ? read_llama3(json, rope)
           : rope->kind == ROPE_YARN ? read_yarn(json, rope)
                                     : OK;
}

static void write_unless(json_t *json, const char *key, double value, double usual) {
    if (value != usual)
        json_object_set_new(json, key, json_real(value));
}

static json_t *divisors_to_json(const RopeDivisors *divisors) {
    json_t *list = json_array();
    for (int i = 0; i < divisors->count; i++)
        json_array_append_new(list, json_real(divisors->of_pair[i]));
    return list;
}

/* transformers 4 takes LongRoPE only under the key `type`, and without the original positions. */
json_t *rope_scaling_to_json(const RopeConfig *rope, int64_t max_positions) {
    json_t *json =
        json_pack("{s:s}", rope->kind == ROPE_LONG ? "type" : "rope_type", kind_names[rope->kind]);
    write_unless(json, "factor", rope->factor, 0);
    if (rope->kind == ROPE_LONG) {
        json_object_set_new(json, "short_factor", divisors_to_json(&rope->short_divisors));
        json_object_set_new(json, "long_factor", divisors_to_json(&rope->long_divisors));
        write_unless(json, "attention_factor", rope->attention_factor,
                     long_magnitude(rope, max_positions));
        return json;
    }
    write_unless(json, "mscale", rope->mscale, 0);
    write_unless(json, "mscale_all_dim", rope->mscale_all_dim, 0);
    write_unless(json, "low_freq_factor", rope->low_factor, 0);
    write_unless(json, "high_freq_factor", rope->high_factor, 0);
    if (rope->original_positions)
        json_object_set_new(json, ROPE_ORIGINAL, json_integer(rope->original_positions));
    if (rope->kind != ROPE_YARN)
        return json;
    write_unless(json, "beta_fast", rope->beta_fast, YARN_BETA_FAST);
    write_unless(json, "beta_slow", rope->beta_slow, YARN_BETA_SLOW);
    write_unless(json, "attention_factor", rope->attention_factor, yarn_attention_factor(rope));
    if (!rope->truncate)
        json_object_set_new(json, "truncate", json_false());
    return json;
}

Status rope_size(const RopeConfig *rope, int64_t head_size, int64_t *size) {
    *size =
        rope->kind == ROPE_PROPORTIONAL ? head_size : (int64_t)((double)head_size * rope->fraction);
    if (*size % 2 != 0)
        return fail(ERROR_INPUT,
                    "rotary_pct (" ROPE_FRACTION
                    ") %g rotates %lld of a head's %lld dimensions; it "
                    "must be an even number",
                    rope->fraction, (long long)*size, (long long)head_size);
    if (rope->kind == ROPE_LONG &&
        (rope->short_divisors.count != *size / 2 || rope->long_divisors.count != *size / 2))
        return fail(ERROR_INPUT,
                    "short_factor and long_factor must each list %lld numbers, one for each pair "
                    "that is rotated",
                    (long long)*size / 2);
    return OK;
}
