/* The samples of one step of a run, worked out from its newest checkpoint's phases. A step past
 * that checkpoint is shown as the run would take it. */
#include <stdlib.h>

#include "base/numbers.h"
#include "engine/cli/config/settings.h"
#include "engine/cli/inspect/inspect.h"
#include "engine/cli/inspect/row_report.h"
#include "engine/run/resume/progress.h"

typedef struct {
    ModelSource source;
    Progress progress;
    const Phase *phase;
    Options settings; /* of the run's data */
    double mask_rate; /* or 0 */
    Blend blend;
    Tokenizer *tokenizer;
} History;

/* Earlier releases saved their one test set as a text, and not as a list. */
static void add_sets(const json_t *sets, Names *names) {
    if (json_is_string(sets))
        names_add(names, json_bytes_value(sets));
    for (size_t i = 0; i < json_array_size(sets); i++)
        add_sets(json_array_get(sets, i), names);
}

static Status read_settings(History *history) {
    static const char *const names[] = {"split", "token-type", "document-mask", "objective",
                                        "tokenizer"};
    const json_t *saved =
        json_object_get(source_checkpoint(&history->source)->manifest, "settings");
    TRY(options_parse(COMMAND_TRAIN, 0, NULL, &history->settings));
    history->settings.seq_len = history->phase->seq_len;
    history->settings.packing = !history->phase->unpacked;
    for (int i = 0; i < COUNT_OF(names); i++) {
        const Option *option;
        TRY(option_find(COMMAND_TRAIN, names[i], &option));
        if (*report_text(saved, names[i]))
            TRY(option_set(option, report_text(saved, names[i]), &history->settings));
    }
    history->mask_rate = json_number_value(json_object_get(saved, "mask-rate"));
    add_sets(json_object_get(saved, "eval-data"), &history->settings.eval_data);
    add_sets(json_object_get(saved, "test-data"), &history->settings.test_data);
    return OK;
}

/* Sources that are only remembered come last, and are never drawn from. */
static Status open_data(History *history) {
    const Phase *phase = history->phase;
    Names *paths = &history->settings.data;
    int used = phase->source_count;
    while (phase->sources[used - 1].weight == 0)
        used--;
    for (int i = 0; i < used; i++)
        names_add(paths, phase->sources[i].path);
    int64_t vocabulary = history->source.config.vocabulary;
    Names evaluated = {0};
    BlendSettings settings = blend_settings(&history->settings);
    EvaluationPaths sets = evaluation_paths(&history->settings);
    evaluation_files(&sets, blend_hints(&settings, vocabulary), phase->legacy, &evaluated);
    ObjectiveDataSettings wanted = objective_data_settings(&history->settings);
    PreparingSettings preparing = preparing_settings(&history->settings);
    ObjectiveData objective = {.settings = &wanted,
                               .preparing = &preparing,
                               .model = &history->source,
                               .vocabulary = vocabulary,
                               .reading = {SPLIT_TRAIN, &evaluated, phase->legacy},
                               .kind = objective_kind(&history->settings),
                               .earlier_mask_rate = history->mask_rate};
    Status status = objective_data_open(&objective, &settings, paths, &history->blend);
    names_free(&evaluated);
    TRY(status);
    TRY(blend_cut(&history->blend, row_shape(&history->settings), PART_TRAIN));
    for (int i = 0; i < used; i++)
        if (history->blend.rows[i].fingerprint != phase->sources[i].fingerprint ||
            history->blend.rows[i].count != phase->sources[i].rows)
            return fail(ERROR_INPUT, "%s, or its --split, has changed since that step",
                        paths->items[i]);
    return OK;
}

static Status open_tokenizer(const Options *options, History *history) {
    TRY(row_report_tokenizer(options->tokenizer, &history->blend.datasets[0], &history->tokenizer));
    return history->tokenizer ? OK
                              : row_report_models_tokenizer(&history->source, &history->tokenizer);
}

static Status open_history(const Options *options, const char *path, History *history) {
    TRY(source_open(path, NULL, &history->source));
    TRY(progress_from_json(source_checkpoint(&history->source)->manifest, &history->progress));
    history->phase = progress_phase_at(&history->progress, options->step);
    double steps = (double)(options->step - history->phase->first_step);
    if (steps < 0 || steps * (double)history->phase->global_batch > 1e18)
        return fail(ERROR_INPUT, "%s has no step %lld", path, (long long)options->step);
    TRY(read_settings(history));
    TRY(open_data(history));
    return open_tokenizer(options, history);
}

static void print_text(const json_t *report) {
    printf("step %lld has %lld samples of %lld\n", report_number(report, "step"),
           report_number(report, "global_batch"), report_number(report, "seq_len"));
    row_report_print(json_object_get(report, "samples"));
}

Status inspect_step(const Options *options, const char *path) {
    Status status;
    History history = {0};
    json_t *samples = json_array();
    TRY_OR_DONE(open_history(options, path, &history));
    const Phase *phase = history.phase;
    StepSize size = phase_step_size(phase, options->step);
    for (int64_t row = 0; row < size.samples && row != options->samples; row++) {
        Sample sample = phase_sample(phase, options->step, row);
        Rows *rows = &history.blend.rows[sample.source];
        ExampleDraw draw = {sample.row, sample.epoch, (uint64_t)phase->seed};
        TRY_OR_DONE(
            rows->examples.reader
                ? row_report_add_example(rows, draw, history.tokenizer, samples)
                : row_report_add(rows, sample.row, size.seq_len, history.tokenizer, samples));
    }
    report_print(options,
                 json_pack("{s:I, s:I, s:I, s:O}", "step", (json_int_t)options->step,
                           "global_batch", (json_int_t)size.samples, "seq_len",
                           (json_int_t)size.seq_len, "samples", samples),
                 print_text);
done:
    json_decref(samples);
    tokenizer_close(history.tokenizer);
    blend_close(&history.blend);
    options_free(&history.settings);
    progress_free(&history.progress);
    source_close(&history.source);
    return status;
}
