/* A run's checkpoints: what goes into one, and what follows its commit. */
#include <unistd.h>

#include "base/log.h"
#include "checkpoint/sharded/catalog.h"
#include "checkpoint/sharded/manifest.h"
#include "checkpoint/source_weights.h"
#include "engine/run/resume/recorded_layout.h"
#include "engine/run/run.h"

bool run_saves(const Run *run) {
    return run->trainer.config.strategy.save_mode != SAVE_OFF;
}

Status run_keep_carried(Run *run) {
    const char *checkpoints = run->start->folder.checkpoints.text;
    if (!run_saves(run) || param_groups_need_base(&run->trainer.config.param_groups))
        return OK;
    SavedCarried saved;
    const Carried *carried;
    Status status = source_carried(&run->start->model, &saved, &carried);
    if (status == OK && carried->count > 0)
        status = saved.carried.count ? saved_carried_adopt(&saved, checkpoints, &run->carried)
                                     : saved_carried_write(carried, checkpoints, &run->carried);
    saved_carried_close(&saved);
    return status;
}

static Status permit(void *context) {
    return run_folder_confirm(&((Run *)context)->start->folder);
}

static void flush_metrics(Run *run) {
    metrics_flush(&run->metrics);
    run->flushed = run->metrics.lines.file;
}

static Status secure_metrics(void *context) {
    Run *run = context;
    if (fdatasync(run->flushed.descriptor) != 0)
        return fail_errno(ERROR_SYSTEM, "cannot sync the metrics");
    TRY(permit(run));
    return mirror_update(&run->mirror, &run->flushed);
}

void run_link_best(const Run *run) {
    const KeptCheckpoint *best = retention_best(&run->retention, run->progress->record.fingerprint);
    if (catalog_mark_best(run->start->folder.checkpoints.text, best ? best->step : -1) != OK)
        log_warning("%s", error_message());
}

static Status take_in(Run *run, int64_t step) {
    TRY(retention_add(&run->retention, step));
    if (run->config->evaluation.keep_best)
        run_link_best(run);
    return OK;
}

/* The exporter comes first, so that it has pinned what it needs. */
static void after_last_resort(void *context, int64_t step) {
    Run *run = context;
    exporter_offer(&run->exporter, step);
    if (take_in(run, step) != OK)
        log_warning("the checkpoint of step %lld cannot be read back: %s", (long long)step,
                    error_message());
}

static void after_commit(void *context, int64_t step) {
    Run *run = context;
    after_last_resort(run, step);
    if (retention_prune(&run->retention) != OK)
        log_warning("an old checkpoint was not deleted: %s", error_message());
}

static void describe_compression(const ShardedModel *model, json_t *description) {
    SavedCompression saved = {model->config->compression, model->settings.dtype};
    if (compression_is_any(&saved.compression))
        manifest_compression_describe(model->is_compressing ? &saved : &(SavedCompression){0},
                                      description);
}

Status run_start_saving(Run *run) {
    const Progress *progress = run->progress;
    const RunFolder *folder = &run->start->folder;
    json_t *layout = recorded_layout_of(&run->trainer.config);
    SaveRequest request = {
        .folder = folder->checkpoints,
        .step = progress->step,
        .description = progress_to_json(progress, &run->start->model.config, run->settings, layout),
        .tokenizer = &run->start->tokenizer,
        .carried = &run->carried,
        .permit = permit,
        .secure = secure_metrics,
        .committed = progress_doubts_weights(progress) ? after_last_resort : after_commit,
        .context = run};
    if (run->job->self->rank == 0) {
        flush_metrics(run);
        json_object_set_new(request.description, OWNER_KEY,
                            json_bytes(path_absolute(folder->path.text).text));
    }
    source_describe(&run->start->model, param_groups_need_base(&run->trainer.config.param_groups),
                    request.description);
    describe_compression(&run->trainer.model, request.description);
    companion_source_describe(&run->start->companion, request.description);
    return saver_start(&run->trainer.saver, run->job->control, &request);
}

void run_save_evaluation(Run *run) {
    int64_t step = run->progress->step;
    Path checkpoint = catalog_path(run->start->folder.checkpoints.text, step);
    flush_metrics(run);
    if (secure_metrics(run) != OK ||
        manifest_amend(checkpoint.text, progress_evaluation_to_json(run->progress)) != OK ||
        take_in(run, step) != OK)
        log_warning("step %lld's checkpoint lacks its scores: %s", (long long)step,
                    error_message());
}
