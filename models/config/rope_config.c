#include "models/config/rope_config.h"

#include <string.h>

#include "base/numbers.h"

#define SCALING "rope_scaling"
#define PARAMETERS "rope_parameters"

enum {
    USUAL_KINDS = 1 << ROPE_DEFAULT | 1 << ROPE_LINEAR | 1 << ROPE_LLAMA3 | 1 << ROPE_YARN,
    PHI_KINDS = 1 << ROPE_DEFAULT | 1 << ROPE_LONG,
    /* With Phi's spelling only the top level counts, even where the key is missing there. */
    PHI_ORIGINAL_POSITIONS = 4096,
};

static bool is(const char *a, const char *b) {
    return b && strcmp(a, b) == 0;
}

const char *rope_config_key(const char *name, const FamilyRope *family) {
    bool neox = family->spelling == ROPE_SPELLING_NEOX;
    if (family->spelling == ROPE_SPELLING_NONE)
        return NULL;
    if (is(name, PARAMETERS))
        return rope_is_by_type(family) ? PARAMETERS : SCALING;
    if (family->spelling == ROPE_SPELLING_ONLY_BY_TYPE)
        return NULL;
    if (is(name, ROPE_THETA) || (neox && is(name, "rotary_emb_base")))
        return neox ? "rotary_emb_base" : ROPE_THETA;
    if (is(name, ROPE_FRACTION) || (neox && is(name, "rotary_pct")))
        return neox ? "rotary_pct" : ROPE_FRACTION;
    if (is(name, ROPE_ORIGINAL) && family->spelling == ROPE_SPELLING_PHI)
        return ROPE_ORIGINAL;
    return is(name, family->sliding_theta_key) ? family->sliding_theta_key
           : is(name, SCALING)                 ? SCALING
                                               : NULL;
}

void rope_config_keys(const FamilyRope *family, json_t *keys) {
    const char *names[] = {ROPE_THETA,
                           SCALING,
                           family->fraction > 0 ? rope_config_key(ROPE_FRACTION, family) : NULL,
                           ROPE_ORIGINAL,
                           family->sliding_theta_key,
                           rope_is_by_type(family) ? PARAMETERS : NULL};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (names[i] && rope_config_key(names[i], family))
            json_object_set_new(keys, names[i], json_null());
}

/* A new reference to rope_parameters or the family's default for it, or NULL. */
static json_t *parameters_of(const json_t *json, const FamilyRope *family) {
    if (json_present(json, PARAMETERS) || !family->parameters)
        return json_incref(json_present(json, PARAMETERS));
    return json_loads(family->parameters, 0, NULL);
}

/* As in transformers 5, a rope_scaling with anything in it replaces rope_parameters whole. */
static bool has_scaling(const json_t *json) {
    const json_t *scaling = json_present(json, SCALING);
    return scaling && !(json_is_object(scaling) && json_object_size(scaling) == 0);
}

static json_t *flat_settings(const json_t *json, const FamilyRope *family) {
    return has_scaling(json) ? json_incref(json_present(json, SCALING))
                             : parameters_of(json, family);
}

/* A new object. There rope_scaling is laid over the full layers' entry instead. transformers looks
 * for `truncate` beside the entries, and so never finds it. */
static json_t *settings_of_type(const json_t *json, const FamilyRope *family, const char *type) {
    json_t *parameters = parameters_of(json, family), *entry = json_present(parameters, type);
    entry = json_is_object(entry) ? json_copy(entry) : json_pack("{s:s}", "rope_type", "default");
    json_decref(parameters);
    if (is(type, FULL_ATTENTION) && has_scaling(json))
        json_object_update(entry, json_present(json, SCALING));
    json_object_del(entry, "truncate");
    return entry;
}

static Status check_types(const json_t *json) {
    json_t *parameters = json_present(json, PARAMETERS), *entry;
    const char *key;
    bool valid = !parameters || json_is_object(parameters);
    json_object_foreach(parameters, key, entry) {
        valid &= (is(key, FULL_ATTENTION) || is(key, SLIDING_ATTENTION)) &&
                 (json_is_object(entry) || json_is_null(entry));
    }
    if (!valid)
        return fail(ERROR_INPUT, PARAMETERS " may hold only an object for " FULL_ATTENTION
                                            " and one for " SLIDING_ATTENTION);
    if (has_scaling(json) && !json_is_object(json_present(json, SCALING)))
        return fail(ERROR_INPUT, SCALING " must be an object or null");
    return OK;
}

/* Releases `settings`, which may be NULL. The top level's `theta_key` may be NULL too. */
static Status read_settings(const json_t *json, json_t *settings, const FamilyRope *family,
                            const char *theta_key, int64_t max_positions, RopeConfig *rope) {
    const char *fraction_key = rope_config_key(ROPE_FRACTION, family);
    unsigned kinds = family->spelling == ROPE_SPELLING_PHI ? PHI_KINDS
                     : rope_is_by_type(family)             ? USUAL_KINDS | 1 << ROPE_PROPORTIONAL
                                                           : USUAL_KINDS;
    Status status = OK;
    rope->theta = rope->theta > 0 ? rope->theta : 10000;
    rope->fraction = family->fraction > 0 ? family->fraction : 1;
    rope->attention_factor = 1;
    if (theta_key)
        TRY_OR_DONE(json_optional_number(json, theta_key, 1e-3, 1e30, &rope->theta));
    TRY_OR_DONE(json_optional_number(json, fraction_key ? fraction_key : ROPE_FRACTION, 0, 1,
                                     &rope->fraction));
    if (!settings)
        rope->original_positions = 0;
    else
        TRY_OR_DONE(error_context(rope_scaling_read(settings, kinds, max_positions, rope), "%s",
                                  has_scaling(json) ? SCALING : PARAMETERS));
    if (!family->scales_scores)
        rope->mscale = rope->mscale_all_dim = 0;
    if (family->fraction == 0 && rope->fraction != 1 && rope->kind != ROPE_PROPORTIONAL)
        status = fail(ERROR_INPUT, ROPE_FRACTION " is supported only as 1");
done:
    json_decref(settings);
    return status;
}

static Status read_by_type(const json_t *json, const FamilyRope *family, int64_t max_positions,
                           RopeConfig *rope, RopeConfig *sliding) {
    TRY(check_types(json));
    TRY(read_settings(json, settings_of_type(json, family, FULL_ATTENTION), family, ROPE_THETA,
                      max_positions, rope));
    *sliding = (RopeConfig){.theta = family->sliding_theta};
    return read_settings(json, settings_of_type(json, family, SLIDING_ATTENTION), family,
                         family->spelling == ROPE_SPELLING_BY_TYPE ? family->sliding_theta_key
                                                                   : ROPE_THETA,
                         max_positions, sliding);
}

/* For NeoX, transformers 4 obeys these keys at the top level and 5 does not. */
static Status check_echo(const json_t *json, const FamilyRope *family, const char *key,
                         double value) {
    if (json_present(json, key) && json_number_value(json_present(json, key)) != value)
        return fail(ERROR_INPUT, "%s differs from %s, which is %g; make them equal", key,
                    rope_config_key(key, family), value);
    return OK;
}

Status rope_config_read(const json_t *json, const FamilyRope *family, int64_t max_positions,
                        RopeConfig *rope, RopeConfig *sliding) {
    *rope = (RopeConfig){.theta = family->theta};
    if (family->spelling == ROPE_SPELLING_NONE)
        return OK;
    if (rope_is_by_type(family))
        return read_by_type(json, family, max_positions, rope, sliding);
    int64_t original = family->spelling == ROPE_SPELLING_PHI ? PHI_ORIGINAL_POSITIONS : 0;
    TRY(json_optional_integer(json, ROPE_ORIGINAL, 1, MODEL_MAX_POSITIONS, &original));
    rope->original_positions = original;
    TRY(read_settings(json, flat_settings(json, family), family,
                      rope_config_key(ROPE_THETA, family), max_positions, rope));
    if (family->spelling == ROPE_SPELLING_PHI)
        rope->original_positions = original;
    if (family->spelling != ROPE_SPELLING_NEOX)
        return OK;
    TRY(check_echo(json, family, ROPE_THETA, rope->theta));
    return check_echo(json, family, ROPE_FRACTION, rope->fraction);
}

static json_t *parameters_to_json(const FamilyRope *family, int64_t max_positions,
                                  const RopeConfig *rope) {
    json_t *json = rope_scaling_to_json(rope, max_positions);
    json_object_set_new(json, ROPE_THETA, json_real(rope->theta));
    if (family->fraction > 0 || rope->kind == ROPE_PROPORTIONAL)
        json_object_set_new(json, ROPE_FRACTION, json_real(rope->fraction));
    return json;
}

static void write_older(const FamilyRope *family, int64_t max_positions, const RopeConfig *rope,
                        const RopeConfig *sliding, json_t *json) {
    json_object_set_new(json, rope_config_key(ROPE_THETA, family), json_real(rope->theta));
    json_object_set_new(json, SCALING,
                        rope->kind == ROPE_DEFAULT ? json_null()
                                                   : rope_scaling_to_json(rope, max_positions));
    if (family->fraction > 0)
        json_object_set_new(json, rope_config_key(ROPE_FRACTION, family),
                            json_real(rope->fraction));
    if (family->spelling == ROPE_SPELLING_PHI)
        json_object_set_new(json, ROPE_ORIGINAL, json_integer(rope->original_positions));
    if (family->sliding_theta_key)
        json_object_set_new(json, family->sliding_theta_key, json_real(sliding->theta));
}

void rope_config_write(const FamilyRope *family, int64_t max_positions, const RopeConfig *rope,
                       const RopeConfig *sliding, json_t *json) {
    if (family->spelling == ROPE_SPELLING_NONE)
        return;
    if (family->spelling != ROPE_SPELLING_ONLY_BY_TYPE)
        write_older(family, max_positions, rope, sliding, json);
    json_t *parameters = parameters_to_json(family, max_positions, rope);
    if (rope_is_by_type(family))
        parameters = json_pack("{s:o, s:o}", FULL_ATTENTION, parameters, SLIDING_ATTENTION,
                               parameters_to_json(family, max_positions, sliding));
    json_object_set_new(json, PARAMETERS, parameters);
}

void rope_config_carry(const FamilyRope *family, const json_t *source, json_t *json) {
    static const char *const keys[] = {"mrope_section", "mrope_interleaved"};
    json_t *settings = flat_settings(source, family);
    for (int i = 0; i < COUNT_OF(keys); i++) {
        json_t *value = json_present(settings, keys[i]);
        if (value)
            json_object_set(json_present(json, PARAMETERS), keys[i], value);
        if (value && has_scaling(json))
            json_object_set(json_present(json, SCALING), keys[i], value);
    }
    json_decref(settings);
}

static void move_key(json_t *from, const char *name, json_t *to, const char *new_name) {
    if (json_present(from, name))
        json_object_set(to, new_name, json_present(from, name));
    json_object_del(from, name);
}

/* What transformers 4 has no key for stays in the sliding layers' entry. */
static void respell_by_type(json_t *json, const FamilyRope *family) {
    json_t *full = settings_of_type(json, family, FULL_ATTENTION);
    json_t *sliding = settings_of_type(json, family, SLIDING_ATTENTION);
    move_key(full, ROPE_THETA, json, ROPE_THETA);
    if (family->sliding_theta_key)
        move_key(sliding, ROPE_THETA, json, family->sliding_theta_key);
    json_object_set_new(json, SCALING, full);
    json_object_set_new(json, PARAMETERS, json_pack("{s:o}", SLIDING_ATTENTION, sliding));
}

static void respell_flat(json_t *json, const FamilyRope *family) {
    static const char *const lifted[] = {ROPE_THETA, ROPE_FRACTION};
    json_t *scaling = flat_settings(json, family);
    json_object_del(json, PARAMETERS);
    if (family->parameters) /* or a rope_scaling of null would bring the default back */
        json_object_set_new(json, PARAMETERS, json_object());
    json_object_set_new(json, SCALING, scaling ? scaling : json_null());
    for (int i = 0; i < COUNT_OF(lifted); i++) {
        const char *key = rope_config_key(lifted[i], family);
        move_key(scaling, lifted[i], json, key);
        if (!is(key, lifted[i]) && json_number_value(json_present(json, key)) ==
                                       json_number_value(json_present(json, lifted[i])))
            json_object_del(json, lifted[i]);
    }
    if (family->spelling != ROPE_SPELLING_PHI && json_is_object(scaling))
        move_key(json, ROPE_ORIGINAL, scaling, ROPE_ORIGINAL);
}

void rope_config_respell(json_t *json, const FamilyRope *family) {
    if (family->spelling == ROPE_SPELLING_BY_TYPE && check_types(json) == OK)
        respell_by_type(json, family);
    else if (family->spelling != ROPE_SPELLING_NONE && !rope_is_by_type(family))
        respell_flat(json, family);
}
