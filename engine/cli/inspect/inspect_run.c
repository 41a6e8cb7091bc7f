/* What a run or a checkpoint holds, and whether it is valid. */
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/escape.h"
#include "base/file.h"
#include "base/log.h"
#include "checkpoint/base_model.h"
#include "checkpoint/sharded/catalog.h"
#include "checkpoint/sharded/reader.h"
#include "checkpoint/sharded/saved_carried.h"
#include "checkpoint/sharded/saved_tokenizer.h"
#include "engine/cli/inspect/inspect.h"
#include "engine/cli/inspect/run_summary.h"
#include "engine/run/resume/companion_source.h"
#include "engine/run/resume/progress.h"
#include "engine/run/resume/recorded_layout.h"
#include "engine/telemetry/history.h"

enum { DETAILED_CURVE_ROWS = 12 };

typedef struct {
    json_int_t raw, stored;
} Sizes;

static Sizes sizes_of(const Checkpoint *checkpoint, int64_t first_group, int64_t end_group) {
    Sizes sizes = {0, 0};
    for (int64_t i = checkpoint->starts[first_group]; i < checkpoint->starts[end_group]; i++) {
        const FrameRecord *record = &checkpoint->frames[i].record;
        sizes.raw += record->region.count * dtype_size((DType)record->dtype);
        sizes.stored += record->bytes;
    }
    return sizes;
}

static json_t *describe_compression(const SavedCompression *saved) {
    json_t *description = json_object();
    manifest_compression_describe(saved, description);
    json_t *entry = json_incref(json_object_get(description, COMPRESSION_KEY));
    json_decref(description);
    bool begun = compression_is_any(&saved->compression);
    json_object_set_new(entry, "begun", json_boolean(begun));
    if (begun)
        json_object_set_new(entry, "text", json_string(compression_text(&saved->compression).text));
    return entry;
}

static void add_contents(const Checkpoint *checkpoint, json_t *report) {
    json_t *tensors = json_array();
    Sizes weights = {0, 0},
          all = sizes_of(checkpoint, 0, checkpoint->table.count * MAX_STATE_SLOTS);
    for (int i = 0; i < checkpoint->table.count; i++) {
        const Tensor *tensor = &checkpoint->table.tensors[i];
        if (tensor->storage != STORAGE_OWN)
            continue;
        int64_t group = i * MAX_STATE_SLOTS;
        Sizes own = sizes_of(checkpoint, group, group + 1),
              whole = sizes_of(checkpoint, group, group + MAX_STATE_SLOTS);
        weights = (Sizes){weights.raw + own.raw, weights.stored + own.stored};
        json_array_append_new(
            tensors,
            json_pack("{s:s, s:o, s:s, s:I, s:I}", "name", tensor->name, "shape",
                      json_pack(tensor->is_matrix ? "[I, I]" : "[I]", (json_int_t)tensor->rows,
                                (json_int_t)tensor->columns),
                      "dtype",
                      dtype_name((DType)checkpoint->frames[checkpoint->starts[group]].record.dtype),
                      "raw_bytes", whole.raw, "stored_bytes", whole.stored));
    }
    json_object_update_new(
        report, json_pack("{s:I, s:O?, s:O?, s:I, s:I, s:I, s:I, s:I, s:o}", "step",
                          (json_int_t)checkpoint->step, "version",
                          json_object_get(checkpoint->manifest, "version"), "layout",
                          json_object_get(checkpoint->manifest, "layout"), "parameters",
                          (json_int_t)tensor_table_parameters(&checkpoint->table), "raw_bytes",
                          all.raw, "stored_bytes", all.stored, "weights_raw_bytes", weights.raw,
                          "weights_stored_bytes", weights.stored, "tensors", tensors));
    if (model_is_encoder(&checkpoint->config))
        json_object_set_new(report, "encoder", json_true());
    if (json_present(checkpoint->manifest, COMPRESSION_KEY))
        json_object_set_new(report, "compression", describe_compression(&checkpoint->compressed));
    if (checkpoint->config.lora.rank)
        json_object_set_new(report, "lora_rank", json_integer(checkpoint->config.lora.rank));
    if (base_model_name(checkpoint_base(checkpoint)))
        json_object_set_new(report, "base",
                            json_bytes(base_model_name(checkpoint_base(checkpoint))));
    const json_t *companion = json_object_get(checkpoint->manifest, COMPANION_KEY);
    if (json_present(companion, "path"))
        json_object_set_new(report, "companion",
                            json_pack("{s:O?, s:O}", "role", json_object_get(companion, "role"),
                                      "path", json_object_get(companion, "path")));
}

/* Adds nothing for a checkpoint that a running job has deleted meanwhile. A valid one's manifest
 * replaces `manifest`. */
static void add_checkpoint(const char *path, bool verify, json_t *list, json_t **manifest,
                           Failure *damage) {
    Checkpoint checkpoint;
    Status status = checkpoint_open(path, &checkpoint);
    if (status == OK)
        status = checkpoint_index(&checkpoint, 1);
    if (status == OK && verify)
        status = checkpoint_verify(&checkpoint);
    if (status == OK && verify)
        status = saved_tokenizer_verify(&checkpoint);
    if (status == OK && verify)
        status = saved_carried_verify(&checkpoint);
    if (status == OK || path_exists(path)) {
        json_t *report = json_pack("{s:o, s:o, s:b}", "path", json_bytes(path), "damage",
                                   status == OK ? json_null() : json_text(error_message()),
                                   "verified", verify && status == OK);
        failure_keep(damage, status);
        if (status == OK)
            add_contents(&checkpoint, report);
        json_array_append_new(list, report);
    }
    if (status == OK) {
        json_decref(*manifest);
        *manifest = json_incref(checkpoint.manifest);
    }
    checkpoint_close(&checkpoint);
}

static double percent(const json_t *object, const char *part, const char *whole) {
    return 100.0 * (double)report_number(object, part) / (double)report_number(object, whole);
}

static void print_tensors(const json_t *checkpoint) {
    const json_t *tensors = json_object_get(checkpoint, "tensors");
    printf("\ntensors of step %lld, with the optimizer's state for those that train:\n",
           report_number(checkpoint, "step"));
    for (size_t i = 0; i < json_array_size(tensors); i++) {
        const json_t *tensor = json_array_get(tensors, i);
        char *shape = json_dumps(json_object_get(tensor, "shape"), 0);
        print_line("  %-48s %-16s %s %11s %5.1f%%", report_text(tensor, "name"), shape,
                   report_text(tensor, "dtype"),
                   figure_bytes(report_number(tensor, "stored_bytes")).text,
                   percent(tensor, "stored_bytes", "raw_bytes"));
        free(shape);
    }
}

static void print_state(const json_t *report) {
    const json_t *status = json_present(report, "status"),
                 *history = json_present(report, "metrics");
    const json_t *initial = json_present(report, "initial_eval_loss"),
                 *best = json_present(report, "best_eval_loss");
    if (status)
        print_line("%s at step %lld of %lld%s%s", report_text(status, "state"),
                   report_number(status, "step"), report_number(status, "steps"),
                   *report_text(status, "reason") ? ": " : "", report_text(status, "reason"));
    if (json_is_true(json_object_get(report, "died")))
        printf("but its job is gone, and left no word; the same command carries on\n");
    history_print_step(history);
    if (initial)
        printf("initial_eval_loss %.4f before step 1\n", json_number_value(initial));
    if (best)
        printf("best eval_loss %.4f at step %lld\n", json_number_value(best),
               report_number(report, "best_step"));
    history_print_scores(history);
}

static void print_short(const json_t *report) {
    print_state(report);
    run_summary_print(report);
}

static void print_details(const json_t *report) {
    const json_t *list = json_object_get(report, "checkpoints"), *newest = NULL;
    print_state(report);
    history_print_curve(json_object_get(report, "metrics"), DETAILED_CURVE_ROWS);
    if (json_present(report, "metrics"))
        putchar('\n');
    if (json_array_size(list) == 0)
        printf("no checkpoints\n");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i), *layout = json_object_get(entry, "layout");
        if (json_present(entry, "damage")) {
            print_line("%s: DAMAGED: %s", report_text(entry, "path"), report_text(entry, "damage"));
            continue;
        }
        newest = entry;
        long long expert = report_number(layout, "expert"),
                  chunks = report_number(layout, "chunks");
        print_line("%s: step %lld, %s parameters, from %s%s%s, %s, "
                   "compressed to %.1f%% (weights %.1f%%)%s",
                   report_text(entry, "path"), report_number(entry, "step"),
                   figure_count((double)report_number(entry, "parameters")).text,
                   recorded_layout_axes(layout).text,
                   chunks ? path_format(" in %lld chunks", chunks).text : "",
                   expert ? path_format(" with experts over %lld", expert).text : "",
                   figure_bytes(report_number(entry, "stored_bytes")).text,
                   percent(entry, "stored_bytes", "raw_bytes"),
                   percent(entry, "weights_stored_bytes", "weights_raw_bytes"),
                   json_is_true(json_object_get(entry, "verified")) ? ", verified" : "");
    }
    run_summary_print_base(newest);
    if (newest)
        print_tensors(newest);
}

/* A run's checkpoints all name one base. */
static Status verify_base(const char *path, const json_t *manifest) {
    const json_t *record = json_present(manifest, BASE_KEY);
    WholeModel base = {0};
    Status status = record ? base_model_open(record, "", path, ONE_READER, &base) : OK;
    whole_model_close(&base);
    return status;
}

/* A job that was killed could not say so, but its lock went with it. */
static bool has_died(const char *path, const json_t *status) {
    if (strcmp(report_text(status, "state"), "running") != 0)
        return false;
    int lock = open(path_join(path, ".lock").text, O_RDONLY | O_CLOEXEC);
    if (lock < 0)
        return false;
    bool is_free = file_lock(lock, false) == LOCK_TAKEN;
    close(lock);
    return is_free;
}

/* A checkpoint knows the losses from before a branch, and forgets those of other validation data.
 */
static EvalLosses saved_losses(const json_t *manifest) {
    EvalLosses losses = {.initial = NAN, .best = NAN};
    Progress progress = {0};
    const ScoreRecord *record = &progress.record;
    if (manifest && progress_from_json(manifest, &progress) == OK)
        losses = (EvalLosses){.step = progress.step,
                              .best_step = record->best_step,
                              .initial = record->has_initial ? record->initial_loss : NAN,
                              .best = record->best_step > 0 ? record->best_loss : NAN};
    progress_free(&progress);
    return losses;
}

Status inspect_run(const Options *options, const char *path, int *exit_status) {
    Catalog catalog = {0};
    json_t *state = NULL;
    if (path_is_folder(path) && !is_checkpoint(path))
        TRY(catalog_list(catalog_of(path).text, &catalog));
    (void)json_read(path_join(path, "status.json").text, &state); /* a checkpoint has none */

    Failure damage = {0};
    json_t *list = json_array(), *newest = NULL;
    if (is_checkpoint(path))
        add_checkpoint(path, options->verify, list, &newest, &damage);
    for (int i = catalog.count - 1; i >= 0; i--)
        add_checkpoint(catalog_path(catalog_of(path).text, catalog.steps[i]).text, options->verify,
                       list, &newest, &damage);
    free(catalog.steps);
    if (options->verify)
        failure_keep(&damage, verify_base(path, newest));

    bool finished = strcmp(report_text(state, "state"), "finished") == 0;
    EvalLosses losses = saved_losses(newest);
    json_t *history = history_read(path, finished ? 0 : report_number(state, "steps"), &losses);
    report_print(options,
                 json_pack("{s:o, s:o?, s:b, s:o?, s:o?, s:o?, s:O?, s:o?, s:o}", "path",
                           json_bytes(path), "status", state, "died", has_died(path, state),
                           "initial_eval_loss", json_real(losses.initial), "best_eval_loss",
                           json_real(losses.best), "best_step",
                           losses.best_step > 0 ? json_integer(losses.best_step) : NULL, "export",
                           json_object_get(json_object_get(newest, "settings"), "export"),
                           "metrics", history, "checkpoints", list),
                 options->details || is_checkpoint(path) ? print_details : print_short);
    json_decref(newest);
    if (!options->verify || damage.status == OK)
        return OK;
    *exit_status = 1;
    return failure_raise(&damage);
}
