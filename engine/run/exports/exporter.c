#include "engine/run/exports/exporter.h"

#include <malloc.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/output/stamp.h"
#include "checkpoint/hf/export_target.h"
#include "checkpoint/source_export.h"
#include "engine/run/exports/export_record.h"
#include "engine/run/exports/export_steps.h"
#include "shard/cluster/signals.h"

static const char *const format_names[] = {
    [EXPORT_MODEL] = "model", [EXPORT_ADAPTER] = "adapter", [EXPORT_PACKED] = "packed"};

/* One export, as the run's record lists it. */
typedef struct {
    const char *checkpoints;
    Path target;
    int64_t step;
    bool on_the_way;
    json_t *made;  /* the target's entries from before */
    json_t *entry; /* its own */
} Task;

static bool is_cancelled(const void *context) {
    const Exporter *exporter = context;
    return exporter->cancelled || (!exporter->insists && signals_received());
}

/* Null if the manifest cannot be read. */
static json_t *fingerprint(const char *checkpoints, int64_t step) {
    json_t *manifest;
    if (manifest_read(catalog_path(checkpoints, step).text, &manifest, &(bool){false}) != OK)
        return json_null();
    char *shards = json_dumps(json_object_get(manifest, "files"), JSON_COMPACT);
    json_t *value =
        shards ? json_hex(manifest_compression_mix(manifest, XXH3_64bits(shards, strlen(shards))))
               : json_null();
    free(shards);
    json_decref(manifest);
    return value;
}

static Task task_open(const Exporter *exporter, const json_t *record, int64_t step,
                      bool on_the_way) {
    const ExportSettings *settings = exporter->settings;
    Task task = {.checkpoints = exporter->checkpoints.text,
                 .target = on_the_way ? export_step_path(settings->target, step)
                                      : path_format("%s", settings->target),
                 .step = step,
                 .on_the_way = on_the_way};
    const json_t *made = export_record_get(record, task.target.text);
    task.made = json_is_array(made) ? json_deep_copy(made) : json_array();
    task.entry = json_pack("{s:I, s:o, s:[s, s, I], s:b}", "step", (json_int_t)step, "checkpoint",
                           fingerprint(task.checkpoints, step), "settings",
                           format_names[settings->format], dtype_name(settings->dtype),
                           (json_int_t)settings->max_file_bytes, "on_the_way", on_the_way);
    return task;
}

static void task_close(Task *task) {
    json_decref(task->made);
    json_decref(task->entry);
}

/* NULL for none. */
static const json_t *last_made(const Task *task) {
    return json_array_get(task->made, json_array_size(task->made) - 1);
}

static bool agrees(const Task *task, const char *key) {
    return json_equal(json_present(last_made(task), key), json_present(task->entry, key));
}

/* An export on the way stays as it was made, whatever settings later launches have. */
static bool is_current(const Task *task) {
    if (!json_is_true(json_object_get(last_made(task), "done")) || !agrees(task, "checkpoint") ||
        !export_target_is_settled(task->target.text))
        return false;
    return task->on_the_way ||
           (agrees(task, "settings") &&
            export_target_holds(task->target.text, json_object_get(last_made(task), STAMP_FILES)));
}

static Status announce(void *context, json_t *files) {
    Task *task = context;
    json_t *entries = json_copy(task->made);
    json_object_set(task->entry, STAMP_FILES, files);
    json_array_append(entries, task->entry);
    return export_record_put(task->checkpoints, task->target.text, entries);
}

static Status check_exportable(const ModelSource *source, ExportFormat format) {
    if (source_is_untrained(source))
        return fail(ERROR_INPUT, "no step up to it has updated the weights");
    if (format == EXPORT_PACKED && !source_compressed_weights(source).compression.weight_bits)
        return fail(ERROR_INPUT, "its weights were not yet quantised, so it cannot be packed");
    return OK;
}

static Status write_export(Exporter *exporter, Task *task, bool *too_early) {
    const ExportSettings *settings = exporter->settings;
    Path checkpoints = path_absolute(task->checkpoints);
    ExportClaim claim = {.checkpoints = checkpoints.text,
                         .made = task->made,
                         .supersedes =
                             !json_is_true(json_object_get(last_made(task), "on_the_way")),
                         .announce = announce,
                         .context = task,
                         .like = task->on_the_way ? settings->target : NULL};
    ModelSource source;
    Status status = source_open(catalog_path(checkpoints.text, task->step).text, NULL, &source);
    const char *recorded = base_model_path(source.base_record);
    if (recorded && strcmp(recorded, exporter->base.text) != 0)
        source.base_folder = exporter->base;
    if (status == OK) {
        status = check_exportable(&source, settings->format);
        *too_early = status != OK;
    }
    if (status == OK)
        status = source_export(&source, &(ExportRequest){task->target.text, settings->format,
                                                         settings->dtype, settings->max_file_bytes,
                                                         is_cancelled, exporter, &claim});
    source_close(&source);
    malloc_trim(0);
    return status;
}

/* Sets `too_early` where the failure is that the step has nothing to export. */
static Status export_step(Exporter *exporter, int64_t step, bool on_the_way, bool *too_early) {
    Status status = OK;
    json_t *record;
    TRY(export_record_read(exporter->checkpoints.text, &record));
    Task task = task_open(exporter, record, step, on_the_way);
    json_decref(record);
    if (is_current(&task)) {
        log_info("%s already holds step %lld", task.target.text, (long long)step);
        goto done;
    }
    TRY_OR_DONE(export_record_check(task.checkpoints, task.target.text));
    TRY_OR_DONE(write_export(exporter, &task, too_early));
    json_object_set(task.entry, "done", json_true());
    status = export_record_put(task.checkpoints, task.target.text, json_pack("[O]", task.entry));
done:
    task_close(&task);
    return error_context(status, "step %lld was not exported to %s", (long long)step,
                         task.target.text);
}

/* Whether nothing is left to do for the step. */
static bool export_on_the_way(Exporter *exporter, int64_t step, const char *outlook) {
    bool too_early = false;
    if (is_cancelled(exporter))
        return false;
    Status status = export_step(exporter, step, true, &too_early);
    if (status != OK && !is_cancelled(exporter))
        log_warning("%s; %s", error_message(), outlook);
    return status == OK || too_early;
}

static bool take_next(Exporter *exporter, int index, QueuedExport *next) {
    pthread_mutex_lock(&exporter->mutex);
    while (index == exporter->queued && !exporter->closing)
        pthread_cond_wait(&exporter->changed, &exporter->mutex);
    bool any = index < exporter->queued;
    if (any)
        *next = exporter->queue[index];
    pthread_mutex_unlock(&exporter->mutex);
    return any;
}

static void *work(void *context) {
    Exporter *exporter = context;
    QueuedExport next;
    for (int index = 0; take_next(exporter, index, &next); index++) {
        if (!export_on_the_way(exporter, next.step, "training goes on"))
            continue;
        pthread_mutex_lock(&exporter->mutex);
        file_close(&exporter->queue[index].pin);
        exporter->queue[index].done = true;
        pthread_mutex_unlock(&exporter->mutex);
    }
    return NULL;
}

void exporter_offer(void *context, int64_t step) {
    Exporter *exporter = context;
    if (!exporter->running || step % exporter->settings->every != 0)
        return;
    QueuedExport entry = {.step = step};
    Path manifest = path_join(catalog_path(exporter->checkpoints.text, step).text, MANIFEST_NAME);
    if (file_open(manifest.text, &entry.pin) == OK)
        file_lock(entry.pin.descriptor, false);
    pthread_mutex_lock(&exporter->mutex);
    APPEND(exporter->queue, exporter->queued) = entry;
    pthread_cond_signal(&exporter->changed);
    pthread_mutex_unlock(&exporter->mutex);
}

static void offer_if_owed(Exporter *exporter, const json_t *record, int64_t step) {
    Task task = task_open(exporter, record, step, true);
    if (!is_current(&task)) {
        if (!json_is_true(json_object_get(last_made(&task), "done")) ||
            export_record_check(task.checkpoints, task.target.text) == OK)
            exporter_offer(exporter, step);
        else
            log_warning("step %lld is not exported again: %s", (long long)step, error_message());
    }
    task_close(&task);
}

Status exporter_start(Exporter *exporter, const ExportSettings *settings, const char *checkpoints,
                      const char *base) {
    if (!settings->target)
        return OK;
    exporter->settings = settings;
    exporter->checkpoints = path_format("%s", checkpoints);
    exporter->base = path_format("%s", base ? base : "");
    if (!settings->every)
        return OK;
    pthread_mutex_init(&exporter->mutex, NULL);
    pthread_cond_init(&exporter->changed, NULL);
    exporter->running = pthread_create(&exporter->thread, NULL, work, exporter) == 0;
    if (!exporter->running)
        return fail(ERROR_SYSTEM, "cannot start the thread for --export-every");
    Catalog catalog;
    json_t *record;
    TRY(export_record_read(checkpoints, &record));
    Status status = catalog_list(checkpoints, &catalog);
    for (int i = catalog.count - 1; i >= 0; i--)
        if (catalog.steps[i] % settings->every == 0)
            offer_if_owed(exporter, record, catalog.steps[i]);
    json_decref(record);
    free(catalog.steps);
    return status;
}

static void drain(Exporter *exporter) {
    if (!exporter->running)
        return;
    pthread_mutex_lock(&exporter->mutex);
    exporter->closing = true;
    pthread_cond_signal(&exporter->changed);
    pthread_mutex_unlock(&exporter->mutex);
    pthread_join(exporter->thread, NULL);
    exporter->running = false;
    pthread_cond_destroy(&exporter->changed);
    pthread_mutex_destroy(&exporter->mutex);
}

/* Tries once more those that failed. Whether all are made. */
static bool finish_queue(Exporter *exporter) {
    bool all = true;
    drain(exporter);
    for (int i = 0; i < exporter->queued; i++)
        if (!exporter->queue[i].done)
            all &= export_on_the_way(exporter, exporter->queue[i].step,
                                     "its checkpoint is kept, and the same command tries again");
    return all;
}

/* A launch that finds the run finished saves nothing, whatever its flags. A checkpoint that cannot
 * be opened is left for the export to report. */
static Status check_compression(const Exporter *exporter, int64_t step) {
    Checkpoint checkpoint;
    Path wanted = compression_text(&exporter->settings->compression), saved = wanted;
    if (checkpoint_open(catalog_path(exporter->checkpoints.text, step).text, &checkpoint) == OK)
        saved = compression_text(&checkpoint.compressed.compression);
    checkpoint_close(&checkpoint);
    if (strcmp(saved.text, wanted.text) == 0)
        return OK;
    return fail(
        ERROR_INPUT,
        "step %lld is not exported, because it was saved with %s, and the flags now ask for "
        "%s; raise --steps to train on with them",
        (long long)step, saved.text[0] ? saved.text : "no compression",
        wanted.text[0] ? wanted.text : "none");
}

Status exporter_finish(Exporter *exporter, int64_t step, bool finished, int *exit_status) {
    if (!exporter->settings)
        return OK;
    exporter->cancelled = *exit_status == EXIT_INTERRUPTED;
    /* No restart follows a stop that was asked for, so nothing else would make them. */
    exporter->insists = !finished && !exporter->cancelled;
    bool all_made = finish_queue(exporter);
    if (!finished)
        return OK;
    if (step == 0)
        return fail(ERROR_SYSTEM, "--export-best: no step has been evaluated, so none is the best; "
                                  "without that flag, the same command exports the last");
    TRY(check_compression(exporter, step));
    Status status = export_step(exporter, step, false, &(bool){false});
    if ((status != OK || !all_made) && is_cancelled(exporter)) {
        log_info("the export was interrupted; the same command makes it");
        *exit_status = EXIT_INTERRUPTED;
        return OK;
    }
    return error_context(status == OK ? OK : ERROR_SYSTEM,
                         "the run is saved, and the same command exports again");
}

void exporter_close(Exporter *exporter) {
    exporter->cancelled = true;
    drain(exporter);
    for (int i = 0; i < exporter->queued; i++)
        file_close(&exporter->queue[i].pin);
    free(exporter->queue);
    exporter->queue = NULL;
    exporter->queued = 0;
}
