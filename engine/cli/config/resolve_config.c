/* The settings that shape a run's result: which a resumed run inherits, and which may differ. */
#include "base/log.h"
#include "engine/run/run.h"
#include "engine/train/lr_schedule.h"

static Path text_of(const json_t *value) {
    if (json_is_real(value))
        return path_format("%s", digits_of(json_real_value(value)).text);
    if (json_is_string(value))
        return path_format("%s", json_string_value(value));
    Path text = {"unset"};
    if (value)
        text.text[min64((int64_t)json_dumpb(value, text.text, PATH_MAX,
                                            JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)),
                        PATH_MAX)] = '\0';
    return text;
}

static int64_t resetting(const Run *run) {
    return run->branching ? run->given->reset : 0;
}

/* What is left to `auto` stays as the run has it, whatever this version would choose. */
static Status inherit(Run *run, const json_t *saved) {
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        if (option->role >= ROLE_FREE || option->role & resetting(run) ||
            !json_present(saved, option->name))
            continue;
        json_t *value = option_get(option, &run->options);
        bool is_auto = strcmp(text_of(value).text, "auto") == 0;
        json_decref(value);
        if (is_auto)
            TRY(option_set(option, text_of(json_object_get(saved, option->name)).text,
                           &run->options));
    }
    return OK;
}

static Status resolve(Run *run) {
    TRY(run_choose_sizes(run));
    evaluator_match_record(&run->evaluator, &run->options, &run->progress.record);
    return settings_resolve(&(SettingsBasis){run->given, &run->source.config, &run->source.table,
                                             &run->progress, inputs_rows(&run->inputs)},
                            &run->options);
}

typedef struct {
    Path refused, applied;
} Changes;

static void note(Changes *changes, bool allowed, const char *prefix, const char *name,
                 const char *before, const char *now) {
    Path *list = allowed ? &changes->applied : &changes->refused;
    *list = path_format("%s%s%s%s was %s and is now %s", list->text, list->text[0] ? "; " : "",
                        prefix, name, before, now);
}

static void compare_models(const Run *run, bool allowed, Changes *changes) {
    json_t *before = model_config_to_json(&run->checkpoint.config);
    json_t *now = model_config_to_json(&run->source.config), *value;
    const char *key;
    json_t *keys = json_copy(now);
    json_object_update_missing(keys, before);
    /* It repeats other keys. */
    json_object_del(keys, "rope_parameters");
    json_object_foreach(keys, key, value) {
        const json_t *was = json_object_get(before, key), *is = json_object_get(now, key);
        if (!json_equal(is, was))
            note(changes, allowed, "", key, text_of(was).text, text_of(is).text);
    }
    json_decref(keys);
    json_decref(before);
    json_decref(now);
}

Status run_refuse_model(const Run *run) {
    Changes changes = {{""}, {""}};
    compare_models(run, false, &changes);
    return fail(ERROR_INPUT, "%s holds another model than --model %s: %s. Give another --out",
                run->checkpoint.folder.text, run->given->model, changes.refused.text);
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

static void compare_data(const Run *run, bool allowed, Changes *changes) {
    const Phase *before = progress_phase(&run->progress);
    Phase now = inputs_phase(&run->inputs, &run->options);
    if (!phases_share_data(before, &now))
        note(changes, allowed, "--", "data", list_sources(before).text, list_sources(&now).text);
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

static void compare_settings(const Run *run, const json_t *saved, Changes *changes) {
    int64_t allowed = run->given->accept_changes ? ~0 : resetting(run);
    for (const Option *option = option_table; option < option_table + option_count; option++) {
        bool is_type = option->offset == offsetof(Options, precision) ||
                       option->offset == offsetof(Options, grad_dtype);
        const json_t *before = json_object_get(saved, option->name);
        json_t *now = option_get(option, &run->options);
        /* A setting that the checkpoint lacks was unset, or is newer and had its default. */
        bool differs = before ? !json_equal(before, now) : now && !is_default(option, now);
        if (differs && (option->role < ROLE_FREE || is_type))
            note(changes, is_type || option->role & allowed, "--", option->name,
                 text_of(before).text, text_of(now).text);
        json_decref(now);
    }
    compare_data(run, allowed & ROLE_DATA, changes);
}

static Status settle_resumed(Run *run) {
    Progress *progress = &run->progress;
    const char *folder = run->checkpoint.folder.text;
    const json_t *saved = json_object_get(run->checkpoint.manifest, "settings");
    TRY(error_context(progress_from_json(run->checkpoint.manifest, progress), "%s", folder));
    if (resetting(run) & RESET_SCHEDULE)
        progress->schedule_origin = progress->step;
    if (resetting(run) & RESET_OPTIMIZER)
        progress->counts.updates = progress->counts.averaged = 0;
    if (resetting(run) & RESET_DATA)
        progress->context = 0;
    progress->origin = run->origin;
    if (run->branching)
        json_array_append_new(progress->branches, run_branch_request(run->given));
    TRY(inherit(run, saved));
    TRY(resolve(run));

    Changes changes = {{""}, {""}};
    if (!model_config_same_shape(&run->checkpoint.config, &run->source.config))
        return run_refuse_model(run);
    compare_models(run, run->given->accept_changes, &changes);
    compare_settings(run, saved, &changes);
    if (changes.refused.text[0])
        return fail(ERROR_INPUT,
                    "%s is of a run with other settings: %s. Put them back, add --accept-changes, "
                    "or give another --out",
                    folder, changes.refused.text);
    if (run->options.steps < progress->step + (resetting(run) != 0))
        return fail(ERROR_INPUT,
                    "--steps %lld counts from the run's start, and %s is already at step %lld",
                    (long long)run->options.steps, folder, (long long)progress->step);
    if (progress_phase(progress)->legacy && progress->step == 1 && run->options.steps == 1 &&
        schedule_ends_at_zero(&run->options))
        return fail(ERROR_INPUT,
                    "%s is of a run whose only step had a learning rate of 0, so no step updated "
                    "the weights; give another --out to train afresh",
                    folder);
    if (changes.applied.text[0])
        log_info("changed from step %lld on: %s", (long long)progress->step + 1,
                 changes.applied.text);
    return OK;
}

Status run_settle(Run *run) {
    Progress *progress = &run->progress;
    const Options *options = &run->options;
    progress_free(progress);
    run->options = *run->given;
    if (run->resumed) {
        TRY(settle_resumed(run));
    } else {
        progress_begin(progress, launch_random_token(), run->source.kind != SOURCE_FRESH);
        TRY(resolve(run));
    }
    progress_enter_phase(progress, inputs_phase(&run->inputs, options),
                         resetting(run) & RESET_DATA);
    return OK;
}
