#include "engine/cli/config/saved_options.h"

#include "engine/cli/config/settings.h"
#include "engine/run/differences.h"

_Static_assert((int)ROLE_OPTIMIZER == (int)RESET_OPTIMIZER &&
                   (int)ROLE_SCHEDULE == (int)RESET_SCHEDULE && (int)ROLE_DATA == (int)RESET_DATA,
               "a role is the part that resets it");

Status saved_options_inherit(const Resume *resume, Options *options) {
    const json_t *saved = resume_saved_settings(resume);
    const Options given = *options;
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        if (option->role >= ROLE_FREE || option->role & resume->reset ||
            !json_present(saved, option->name))
            continue;
        json_t *value = option_get(option, options);
        bool is_auto = strcmp(setting_text(value).text, "auto") == 0;
        json_decref(value);
        if (is_auto)
            TRY(option_set(option, setting_text(json_object_get(saved, option->name)).text,
                           options));
    }
    /* A ramp that is dropped takes its start with it. */
    if (options->batch_ramp_steps == 0)
        options->batch_ramp_from = given.batch_ramp_from;
    if (options->seq_len_ramp_steps == 0)
        options->seq_len_ramp_from = given.seq_len_ramp_from;
    return OK;
}

typedef struct {
    int64_t allowed; /* the roles that may change */
    Path refused, applied;
} Changes;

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
                         Changes *changes) {
    Phase now = blend_phase(blend, phase_settings(options));
    if (!phases_share_data(before, &now))
        differences_add(changes->allowed & ROLE_DATA ? &changes->applied : &changes->refused,
                        "--data", list_sources(before).text, list_sources(&now).text);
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

static void compare_options(const json_t *saved, const Options *options, Changes *changes) {
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        bool is_type = option->offset == offsetof(Options, precision) ||
                       option->offset == offsetof(Options, grad_dtype);
        const json_t *before = json_object_get(saved, option->name);
        json_t *now = option_get(option, options);
        /* A setting that the checkpoint lacks was unset, or is newer and had its default. */
        bool differs = before ? !is_same(before, now) : now && !is_default(option, now);
        if (differs && (option->role < ROLE_FREE || is_type))
            differences_add(is_type || option->role & changes->allowed ? &changes->applied
                                                                       : &changes->refused,
                            path_format("--%s", option->name).text, setting_text(before).text,
                            setting_text(now).text);
        json_decref(now);
    }
}

Status saved_options_compare(const Start *start, const Progress *progress, const Options *options,
                             Path *applied) {
    const Resume *resume = &start->resume;
    Changes changes = {.allowed = options->accept_changes ? ~0 : resume->reset};
    differences_add_models(options->accept_changes ? &changes.applied : &changes.refused,
                           &resume->checkpoint.config, &start->model.config);
    compare_options(resume_saved_settings(resume), options, &changes);
    compare_data(progress_phase(progress), &start->data.training, options, &changes);
    *applied = changes.applied;
    if (!changes.refused.text[0])
        return OK;
    return fail(ERROR_INPUT,
                "%s is of a run with other settings: %s. Put them back, add --accept-changes, "
                "or give another --out",
                resume->checkpoint.folder.text, changes.refused.text);
}
