#include "engine/run/exports/export_places.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "base/output/place.h"
#include "checkpoint/hf/export_config.h"
#include "checkpoint/hf/export_target.h"
#include "checkpoint/safetensors/safetensors.h"
#include "checkpoint/source_export.h"
#include "data/selection/corpus_files.h"
#include "engine/run/exports/export_record.h"
#include "engine/run/exports/export_steps.h"
#include "engine/run/files/mirror.h"
#include "engine/telemetry/lines.h"

typedef struct {
    const ExportPlaces *places;
    const char *checkpoints;
    const ModelSource *model;
    const DataSettings *data;
    Names sets; /* the paths of the training and evaluation data */
} Survey;

/* A --checkpoint-dir may hold an export beside the checkpoints. */
static bool is_among_checkpoints(const Survey *survey, const char *target) {
    if (!place_is_within(target, survey->checkpoints))
        return false;
    Path top = path_absolute(target);
    while (!path_is_same(path_parent(top.text).text, survey->checkpoints) &&
           !path_is_root(top.text))
        top = path_parent(top.text);
    Path name = path_name(top.text);
    return !survey->places->checkpoint_dir || strncmp(name.text, "step-", 5) == 0 ||
           strcmp(name.text, BEST_LINK) == 0 || strcmp(name.text, SET_ASIDE_FOLDER) == 0 ||
           (path_is_url(target) && strcmp(name.text, MIRROR_FOLDER) == 0);
}

static bool has_name_of_run(const char *run, const char *target) {
    static const char *const names[] = {"data",      "tensorboard", "profile",  SET_ASIDE_FOLDER,
                                        CONFIG_FILE, METRICS_FILE,  STATUS_FILE};
    for (int i = 0; i < COUNT_OF(names); i++)
        if (place_is_within(target, path_join(run, names[i]).text))
            return true;
    return false;
}

static Status spare_run(const Survey *survey, const char *target) {
    const ExportPlaces *places = survey->places;
    if (!places->run)
        return OK;
    if (place_is_within(places->run, target) || place_is_within(survey->checkpoints, target) ||
        is_among_checkpoints(survey, target) || has_name_of_run(places->run, target) ||
        (places->tensorboard_dir && place_is_within(places->tensorboard_dir, target)))
        return fail(ERROR_INPUT, "%s would replace the run's own files; give another, such as %s",
                    target, path_join(places->run, "export").text);
    return OK;
}

static Status spare(const char *target, const char *input, const char *role) {
    if (input && place_holds(target, input))
        return fail(ERROR_INPUT, "%s holds the run's %s, %s; export to another folder", target,
                    role, input);
    return OK;
}

static Status spare_inputs(const Survey *survey, const char *target) {
    const PreparingSettings *preparing = &survey->data->preparing;
    TRY(source_spare(survey->model, target));
    TRY(spare(target, preparing->tokenizer, "tokenizer"));
    TRY(spare(target, preparing->rows.chat.template_name, "chat template"));
    for (int i = 0; i < survey->sets.count; i++)
        TRY(spare(target, survey->sets.items[i], "data"));
    return OK;
}

/* Whether a folder or a pattern would take in a file that is not there yet. */
static bool would_read(const char *name, const char *file) {
    size_t plain = path_exists(name) ? strlen(name) : strcspn(name, "*?[{");
    while (name[plain] && plain > 0 && name[plain - 1] != '/')
        plain--;
    Path root = path_absolute(plain ? path_format("%.*s", (int)plain, name).text : ".");
    root = path_join(root.text, "");
    if (strncmp(file, root.text, strlen(root.text)) != 0)
        return false;
    const char *below = file + strlen(root.text), *pattern = name + plain;
    if (corpus_files_ignore(below))
        return false;
    if (strncmp(pattern, "**/", 3) == 0)
        return !pattern[3] || fnmatch(pattern + 3, path_name(file).text, 0) == 0;
    return !*pattern || fnmatch(pattern, below, FNM_PATHNAME | FNM_LEADING_DIR) == 0;
}

/* The listing of a corpus leaves the run's own folder out, and nothing else. */
static Status stay_out_of_corpus(const Survey *survey, const char *flag, const char *place,
                                 const Names *files) {
    const char *run = survey->places->run;
    TokenHints hints = blend_hints(&survey->data->blend, survey->model->config.vocabulary);
    for (int i = 0; i < survey->sets.count; i++) {
        const char *set = survey->sets.items[i];
        if (path_is_same(set, place) && !path_is_folder(set))
            return fail(ERROR_INPUT, "%s %s is the run's data; give another name", flag, place);
        bool is_skipped = run && place_is_within(place, run) && !place_is_within(set, run);
        for (int j = 0; j < files->count && !is_skipped; j++)
            if (would_read(set, files->items[j]) && inputs_is_corpus(set, hints, survey->model))
                return fail(ERROR_INPUT,
                            "%s %s lies in the data %s, so the next launch would take its files "
                            "for text; give a place outside the data, or inside --out",
                            flag, place, set);
    }
    return OK;
}

static Status keep_output_out_of_corpus(const Survey *survey) {
    static const char *const samples[] = {CONFIG_NAME, SAFETENSORS_NAME, "merges.txt"};
    const ExportPlaces *places = survey->places;
    const char *const outputs[][2] = {{"--export", places->target},
                                      {"--checkpoint-dir", places->checkpoint_dir},
                                      {"--tensorboard-dir", places->tensorboard_dir},
                                      {"--mllog", places->mllog}};
    Status status = OK;
    for (int i = 0; i < COUNT_OF(outputs) && status == OK; i++) {
        if (!outputs[i][1] || path_is_url(outputs[i][1]))
            continue;
        Names files = {0};
        Path place = path_absolute(outputs[i][1]);
        if (*export_writer_suffix(place.text) || outputs[i][1] == places->mllog)
            names_add(&files, place.text);
        else
            for (int j = 0; j < COUNT_OF(samples); j++)
                names_add(&files, path_join(place.text, samples[j]).text);
        status = stay_out_of_corpus(survey, outputs[i][0], outputs[i][1], &files);
        names_free(&files);
    }
    return status;
}

static Status check_targets(const Survey *survey, int64_t step) {
    const ExportPlaces *places = survey->places;
    TRY(spare_run(survey, places->target));
    TRY(export_record_check(survey->checkpoints, places->target));
    TRY(spare_inputs(survey, places->target));
    if (!places->every)
        return OK;
    Status status = OK;
    Catalog present = export_steps_present(places->target);
    for (int i = 0; i < present.count; i++) {
        Path target = export_step_path(places->target, present.steps[i]);
        if (present.steps[i] % places->every != 0)
            continue;
        TRY_OR_DONE(spare_run(survey, target.text));
        TRY_OR_DONE(spare_inputs(survey, target.text));
        if (present.steps[i] > step)
            TRY_OR_DONE(export_record_check(survey->checkpoints, target.text));
    }
done:
    free(present.steps);
    return status;
}

Status export_places_check(const ExportPlaces *places, const char *checkpoints, int64_t step,
                           const ModelSource *model, const DataSettings *data) {
    Survey survey = {places, checkpoints, model, data, {0}};
    for (int i = 0; i < data->paths.count; i++)
        names_add(&survey.sets, data->paths.items[i]);
    for (int i = 0; i < data->evaluation.validation.count; i++)
        names_add(&survey.sets, evaluation_set_path(data->evaluation.validation.items[i]));
    for (int i = 0; i < data->evaluation.test.count; i++)
        names_add(&survey.sets, evaluation_set_path(data->evaluation.test.items[i]));
    Status status = places->target ? error_context(check_targets(&survey, step), "--export") : OK;
    if (status == OK)
        status = keep_output_out_of_corpus(&survey);
    names_free(&survey.sets);
    return status;
}
