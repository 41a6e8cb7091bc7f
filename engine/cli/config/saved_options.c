#include "engine/cli/config/saved_options.h"

#include "engine/cli/config/settings.h"
#include "engine/run/resume/differences.h"

_Static_assert((int)ROLE_OPTIMIZER == (int)RESET_OPTIMIZER &&
                   (int)ROLE_SCHEDULE == (int)RESET_SCHEDULE && (int)ROLE_DATA == (int)RESET_DATA,
               "a role is the part that resets it");

static bool is_auto(const Option *option, const Options *options) {
    json_t *value = option_get(option, options);
    bool result = strcmp(setting_text(value).text, "auto") == 0;
    json_decref(value);
    return result;
}

json_t *saved_options_given(const Options *given) {
    json_t *names = json_array();
    for (const Option *option = option_table; option < option_table + option_count; option++)
        if (option->role < ROLE_FREE && option->fallback && strcmp(option->fallback, "auto") == 0 &&
            !is_auto(option, given))
            json_array_append_new(names, json_string(option->name));
    return names;
}

static Status inherit_one(const json_t *saved, const Option *option, Options *options) {
    return json_present(saved, option->name) && is_auto(option, options)
               ? option_set(option, setting_text(json_object_get(saved, option->name)).text,
                            options)
               : OK;
}

Status saved_options_inherit_preferences(const Checkpoint *checkpoint, Options *options) {
    const json_t *saved = json_object_get(checkpoint->manifest, "settings");
    for (const Option *option = option_table; option < option_table + option_count; option++)
        if (starts_with(option->name, "preference-"))
            TRY(inherit_one(saved, option, options));
    return OK;
}

Status saved_options_inherit(const Resume *resume, Options *options) {
    const json_t *saved = resume_saved_settings(resume);
    const Options given = *options;
    for (const Option *option = option_table; option < option_table + option_count; option++)
        if (option->role < ROLE_FREE && !(option->role & resume->reset))
            TRY(inherit_one(saved, option, options));
    /* To leave the flag out must not delete what it has kept. */
    if (option_origin(options, "keep") == FROM_DEFAULT &&
        (resume->keep == 0 || resume->keep > options->keep))
        options->keep = resume->keep;
    /* A ramp that is dropped takes its start with it. */
    if (!has_batch_ramp(options))
        options->batch_ramp_from = given.batch_ramp_from;
    if (options->seq_len_ramp_steps == 0)
        options->seq_len_ramp_from = given.seq_len_ramp_from;
    return OK;
}

static Path *list_for(Changes *changes, bool allowed) {
    return allowed ? &changes->applied : &changes->refused;
}

static Path list_sources(const Phase *phase) {
    Path text = {""};
    for (const PhaseSource *source = phase->sources; source < phase->sources + phase->source_count;
         source++)
        if (source->weight > 0)
            text = path_format("%s%s%s (%lld tokens, fingerprint %016llx)", text.text,
                               text.text[0] ? ", " : "", source->path, (long long)source->tokens,
                               (unsigned long long)source->fingerprint);
    return text;
}

static void compare_data(const Phase *before, const Blend *blend, const Options *options,
                         Path *list) {
    Phase now = blend_phase(blend, phase_settings(options));
    if (!phases_share_data(before, &now))
        differences_add(list, "--data", list_sources(before).text, list_sources(&now).text);
    phase_free(&now);
}

static bool is_default(const Option *option, const json_t *value) {
    Options defaults = {0};
    json_t *usual = option->fallback && option_set(option, option->fallback, &defaults) == OK
                        ? option_get(option, &defaults)
                        : NULL;
    bool same = json_equal(usual, value);
    json_decref(usual);
    options_free(&defaults);
    return same;
}

/* A checkpoint may have a path that is not UTF-8 as json_text() gives it. */
static bool is_same(const json_t *before, const json_t *now) {
    json_t *lossy = json_is_string(now) ? json_text(json_bytes_value(now)) : NULL;
    bool same = json_equal(before, now) || json_equal(before, lossy);
    json_decref(lossy);
    return same;
}

static bool goes_with_more_steps(const Option *option, const json_t *saved,
                                 const Options *options) {
    bool is_share = strncmp(option->name, "warmup-", strlen("warmup-")) == 0 &&
                    option_origin(options, "warmup-fraction") != FROM_DEFAULT;
    return (option->offset == offsetof(Options, steps) || is_share) &&
           options->steps > json_integer_value(json_object_get(saved, "steps"));
}

/* `allowed` has the roles that may change. */
static void compare_options(const json_t *saved, const Options *options, int64_t allowed,
                            Changes *changes) {
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        bool is_type = option->offset == offsetof(Options, precision) ||
                       option->offset == offsetof(Options, loss_scale) ||
                       option->offset == offsetof(Options, grad_dtype) ||
                       option->offset == offsetof(Options, grad_reduce_dtype);
        const json_t *before = json_object_get(saved, option->name);
        json_t *now = option_get(option, options);
        /* A setting that the checkpoint lacks was unset, or is newer and had its default. */
        bool differs = before ? !is_same(before, now) : now && !is_default(option, now);
        if (differs && (option->role < ROLE_FREE || is_type)) {
            differences_add(list_for(changes, is_type || option->role & allowed),
                            path_format("--%s", option->name).text, setting_text(before).text,
                            setting_text(now).text);
            *(goes_with_more_steps(option, saved, options) ? &changes->lengthens
                                                           : &changes->reshapes) = true;
        }
        json_decref(now);
    }
}

Changes saved_options_compare(const Start *start, const Progress *progress,
                              const Options *options) {
    const Resume *resume = &start->resume;
    int64_t allowed = options->accept_changes ? ~0 : resume->reset;
    Changes changes = {0};
    differences_add_models(list_for(&changes, options->accept_changes), &resume->checkpoint.config,
                           &start->model.config);
    compare_data(progress_phase(progress), &start->data.training, options,
                 list_for(&changes, allowed & ROLE_DATA));
    changes.reshapes = changes.applied.text[0] || changes.refused.text[0];
    compare_options(resume_saved_settings(resume), options, allowed, &changes);
    return changes;
}
