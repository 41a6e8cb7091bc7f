#include "engine/run/exporter.h"

#include <malloc.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/hf/export_writer.h"
#include "checkpoint/sharded/catalog.h"
#include "checkpoint/source_export.h"
#include "shard/cluster/signals.h"

/* DIR-step-00000100, or model-step-00000100.tar.gz. */
static Path target_on_the_way(const ExportSettings *settings, int64_t step) {
    Path last = path_absolute(settings->target);
    const char *suffix = export_writer_suffix(last.text);
    return path_format("%.*s-" STEP_NAME "%s", (int)(strlen(last.text) - strlen(suffix)), last.text,
                       (long long)step, suffix);
}

static bool is_within(const char *path, const char *folder) {
    Path inner = path_format("%s/", path_absolute(path).text),
         outer = path_format("%s/", path_absolute(folder).text);
    return strncmp(inner.text, outer.text, strlen(outer.text)) == 0;
}

static Status check_place(const char *target, const char *run, const char *checkpoint_dir) {
    if (is_within(run, target) || is_within(target, path_join(run, CHECKPOINTS_FOLDER).text) ||
        (checkpoint_dir && is_within(checkpoint_dir, target)))
        return fail(ERROR_INPUT, "%s would replace the run's own files; give another, such as %s",
                    target, path_join(run, "export").text);
    TRY(export_check_target(target));
    Path parent = path_parent(path_absolute(target).text);
    while (!path_exists(parent.text))
        parent = path_parent(parent.text);
    if (!path_is_folder(parent.text) || access(parent.text, W_OK) != 0)
        return fail(ERROR_INPUT, "%s is not a folder that can be written to", parent.text);
    return OK;
}

Status exporter_check_place(const char *target, const char *run, const char *checkpoint_dir) {
    return target ? error_context(check_place(target, run, checkpoint_dir), "--export") : OK;
}

static bool is_cancelled(const void *context) {
    return ((const Exporter *)context)->cancelled || signals_received();
}

static Status export_step(Exporter *exporter, int64_t step, const char *target) {
    const ExportSettings *settings = exporter->settings;
    ModelSource source;
    Status status = source_open(
        path_absolute(catalog_path(exporter->checkpoints.text, step).text).text, NULL, &source);
    const char *recorded = base_model_path(source.base_record);
    if (recorded && strcmp(recorded, exporter->base.text) != 0)
        source.base_folder = exporter->base;
    if (status == OK && source_is_untrained(&source))
        status = fail(ERROR_INPUT, "no step up to it has updated the weights");
    if (status == OK)
        status = source_export(&source,
                               &(ExportRequest){target, settings->format, settings->dtype,
                                                settings->max_file_bytes, is_cancelled, exporter});
    source_close(&source);
    malloc_trim(0);
    return error_context(status, "step %lld was not exported to %s", (long long)step, target);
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
        Path target = target_on_the_way(exporter->settings, next.step);
        Status status = is_cancelled(exporter) ? OK : export_step(exporter, next.step, target.text);
        if (status != OK && !is_cancelled(exporter)) {
            failure_keep(&exporter->failure, status);
            log_warning("%s; training goes on", error_message());
        }
        file_close(&next.pin);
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
    TRY(catalog_list(checkpoints, &catalog));
    for (int i = catalog.count - 1; i >= 0; i--)
        if (!path_exists(target_on_the_way(settings, catalog.steps[i]).text))
            exporter_offer(exporter, catalog.steps[i]);
    free(catalog.steps);
    return OK;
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
    free(exporter->queue);
}

Status exporter_finish(Exporter *exporter, int64_t step, bool finished, int *exit_status) {
    const ExportSettings *settings = exporter->settings;
    if (!settings)
        return OK;
    exporter->cancelled = *exit_status == EXIT_INTERRUPTED;
    drain(exporter);
    if (finished && step == 0)
        return fail(ERROR_SYSTEM, "--export-best: no step has been evaluated, so none is the best; "
                                  "without that flag, the same command exports the last");
    if (finished) {
        Status status = export_step(exporter, step, settings->target);
        if (status != OK && is_cancelled(exporter)) {
            log_info("the export was interrupted; the same command makes it");
            *exit_status = EXIT_INTERRUPTED;
            return OK;
        }
        if (status != OK)
            return error_context(ERROR_SYSTEM,
                                 "the run is saved, and the same command exports again");
    }
    if (failure_raise(&exporter->failure) != OK)
        log_warning("%s; the same command tries again while that checkpoint is kept",
                    error_message());
    return OK;
}

void exporter_close(Exporter *exporter) {
    exporter->cancelled = true;
    drain(exporter);
}
