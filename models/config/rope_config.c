#include "models/config/rope_config.h"

#include <math.h>
#include <string.h>

#include "base/numbers.h"

#define THETA "rope_theta"
#define FRACTION "partial_rotary_factor"
#define ORIGINAL "original_max_position_embeddings"

static const char *const kind_names[] = {"default", "linear", "llama3", "yarn"};
static const double YARN_BETA_FAST = 32, YARN_BETA_SLOW = 1;

const char *rope_config_key(const char *name, RopeSpelling spelling) {
    bool neox = spelling == ROPE_SPELLING_NEOX;
    if (spelling == ROPE_SPELLING_NONE)
        return NULL;
    if (strcmp(name, THETA) == 0 || (neox && strcmp(name, "rotary_emb_base") == 0))
        return neox ? "rotary_emb_base" : THETA;
    if (strcmp(name, FRACTION) == 0 || (neox && strcmp(name, "rotary_pct") == 0))
        return neox ? "rotary_pct" : FRACTION;
    return strcmp(name, "rope_scaling") == 0 || strcmp(name, "rope_parameters") == 0
               ? "rope_scaling"
               : NULL;
}

/* As in transformers 5, a rope_scaling with anything in it replaces rope_parameters whole. */
static const char *scaling_key(const json_t *json) {
    const json_t *scaling = json_present(json, "rope_scaling");
    bool empty = !scaling || (json_is_object(scaling) && json_object_size(scaling) == 0);
    return empty ? "rope_parameters" : "rope_scaling";
}

static double yarn_magnitude(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

static Status read_yarn(const json_t *json, RopeConfig *rope) {
    double weight = 0, all_weight = 0;
    rope->beta_fast = YARN_BETA_FAST;
    rope->beta_slow = YARN_BETA_SLOW;
    rope->truncate = !json_is_null(json_object_get(json, "truncate"));
    TRY(json_optional_number(json, "beta_fast", 1e-6, 1e9, &rope->beta_fast));
    TRY(json_optional_number(json, "beta_slow", 1e-6, 1e9, &rope->beta_slow));
    TRY(json_optional_boolean(json, "truncate", &rope->truncate));
    TRY(json_optional_number(json, "mscale", 0, 100, &weight));
    TRY(json_optional_number(json, "mscale_all_dim", 0, 100, &all_weight));
    if (rope->theta <= 1)
        return fail(ERROR_INPUT, "yarn needs a " THETA " above 1");
    rope->attention_factor =
        weight > 0 && all_weight > 0
            ? yarn_magnitude(rope->factor, weight) / yarn_magnitude(rope->factor, all_weight)
            : yarn_magnitude(rope->factor, 1);
    return json_optional_number(json, "attention_factor", 1e-3, 1e3, &rope->attention_factor);
}

static Status read_llama3(const json_t *json, RopeConfig *rope) {
    TRY(json_optional_number(json, "low_freq_factor", 1e-3, 1e9, &rope->low_factor));
    TRY(json_optional_number(json, "high_freq_factor", 1e-3, 1e9, &rope->high_factor));
    if (rope->low_factor == 0 || rope->high_factor <= rope->low_factor)
        return fail(ERROR_INPUT, "it needs low_freq_factor and a larger high_freq_factor");
    return OK;
}

static Status read_kind(const json_t *json, RopeKind *kind) {
    const char *name = "default", *key;
    json_t *value;
    if (!json_is_object(json))
        return fail(ERROR_INPUT, "it must be an object or null");
    json_object_foreach((json_t *)json, key, value) {
        if (json_is_object(value))
            return fail(ERROR_INPUT, "%.60s: settings by type of layer are not supported", key);
    }
    TRY(json_optional_string(json, "type", &name));
    TRY(json_optional_string(json, "rope_type", &name));
    for (int i = 0; i < COUNT_OF(kind_names); i++)
        if (strcmp(name, kind_names[i]) == 0) {
            *kind = (RopeKind)i;
            return OK;
        }
    return fail(ERROR_INPUT,
                "rope_type %.60s is not supported; default, linear, llama3 and yarn are", name);
}

static Status read_scaling(const json_t *whole, const json_t *json, int64_t max_positions,
                           RopeConfig *rope) {
    TRY(read_kind(json, &rope->kind));
    TRY(json_optional_number(json, THETA, 1e-3, 1e30, &rope->theta));
    TRY(json_optional_number(json, FRACTION, 0, 1, &rope->fraction));
    if (rope->kind == ROPE_DEFAULT)
        return OK;
    if (rope->kind != ROPE_LINEAR) {
        rope->original_positions = max_positions;
        TRY(json_optional_integer(json_present(whole, ORIGINAL) ? whole : json, ORIGINAL, 1,
                                  MODEL_MAX_POSITIONS, &rope->original_positions));
    }
    TRY(json_optional_number(json, "factor", 1e-3, 1e9, &rope->factor));
    if (rope->kind == ROPE_YARN && json_is_null(json_object_get(json, "factor")))
        rope->factor = (double)max_positions / (double)rope->original_positions;
    if (rope->factor < 1e-3 || rope->factor > 1e9)
        return fail(ERROR_INPUT, "it needs a factor");
    return rope->kind == ROPE_LLAMA3 ? read_llama3(json, rope)
           : rope->kind == ROPE_YARN ? read_yarn(json, rope)
                                     : OK;
}

/* For NeoX, transformers 4 obeys these keys at the top level and 5 does not. */
static Status check_echo(const json_t *json, const char *key, double value) {
    if (json_present(json, key) && json_number_value(json_present(json, key)) != value)
        return fail(ERROR_INPUT, "%s differs from %s, which is %g; make them equal", key,
                    rope_config_key(key, ROPE_SPELLING_NEOX), value);
    return OK;
}

Status rope_config_read(const json_t *json, RopeSpelling spelling, int64_t max_positions,
                        RopeConfig *rope) {
    bool neox = spelling == ROPE_SPELLING_NEOX;
    *rope = (RopeConfig){0};
    if (spelling == ROPE_SPELLING_NONE)
        return OK;
    *rope = (RopeConfig){.theta = 10000, .fraction = neox ? 0.25 : 1, .attention_factor = 1};
    TRY(json_optional_number(json, rope_config_key(THETA, spelling), 1e-3, 1e30, &rope->theta));
    TRY(json_optional_number(json, rope_config_key(FRACTION, spelling), 0, 1, &rope->fraction));
    const char *key = scaling_key(json);
    if (json_present(json, key))
        TRY(error_context(read_scaling(json, json_present(json, key), max_positions, rope), "%s",
                          key));
    if (!neox)
        return rope->fraction == 1 ? OK : fail(ERROR_INPUT, FRACTION " is supported only as 1");
    TRY(check_echo(json, THETA, rope->theta));
    return check_echo(json, FRACTION, rope->fraction);
}

static void write_unless(json_t *json, const char *key, double value, double usual) {
    if (value != usual)
        json_object_set_new(json, key, json_real(value));
}

static json_t *scaling_to_json(const RopeConfig *rope) {
    json_t *json = json_pack("{s:s}", "rope_type", kind_names[rope->kind]);
    write_unless(json, "factor", rope->factor, 0);
    write_unless(json, "low_freq_factor", rope->low_factor, 0);
    write_unless(json, "high_freq_factor", rope->high_factor, 0);
    if (rope->original_positions)
        json_object_set_new(json, ORIGINAL, json_integer(rope->original_positions));
    if (rope->kind != ROPE_YARN)
        return json;
    write_unless(json, "beta_fast", rope->beta_fast, YARN_BETA_FAST);
    write_unless(json, "beta_slow", rope->beta_slow, YARN_BETA_SLOW);
    write_unless(json, "attention_factor", rope->attention_factor, yarn_magnitude(rope->factor, 1));
    if (!rope->truncate)
        json_object_set_new(json, "truncate", json_false());
    return json;
}

void rope_config_write(const RopeConfig *rope, RopeSpelling spelling, json_t *json) {
    if (spelling == ROPE_SPELLING_NONE)
        return;
    json_t *scaling = scaling_to_json(rope);
    json_object_set_new(json, rope_config_key(THETA, spelling), json_real(rope->theta));
    json_object_set_new(json, "rope_scaling",
                        rope->kind == ROPE_DEFAULT ? json_null() : json_copy(scaling));
    json_object_set_new(scaling, THETA, json_real(rope->theta));
    if (spelling == ROPE_SPELLING_NEOX) {
        json_object_set_new(json, rope_config_key(FRACTION, spelling), json_real(rope->fraction));
        json_object_set_new(scaling, FRACTION, json_real(rope->fraction));
    }
    json_object_set_new(json, "rope_parameters", scaling);
}

void rope_config_respell(json_t *json, RopeSpelling spelling) {
    static const char *const lifted[] = {THETA, FRACTION};
    if (spelling == ROPE_SPELLING_NONE)
        return;
    json_t *scaling = json_incref(json_present(json, scaling_key(json)));
    json_object_del(json, "rope_parameters");
    json_object_set_new(json, "rope_scaling", scaling ? scaling : json_null());
    for (int i = 0; i < COUNT_OF(lifted); i++) {
        const char *key = rope_config_key(lifted[i], spelling);
        if (json_present(scaling, lifted[i]))
            json_object_set(json, key, json_present(scaling, lifted[i]));
        json_object_del(scaling, lifted[i]);
        if (strcmp(key, lifted[i]) != 0 && json_number_value(json_present(json, key)) ==
                                               json_number_value(json_present(json, lifted[i])))
            json_object_del(json, lifted[i]);
    }
    if (json_present(json, ORIGINAL) && json_is_object(scaling)) {
        json_object_set(scaling, ORIGINAL, json_present(json, ORIGINAL));
        json_object_del(json, ORIGINAL);
    }
}
