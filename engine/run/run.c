#include "engine/run/run.h"

#include "base/clock.h"
#include "base/log.h"
#include "bucket/request.h"
#include "checkpoint/source_weights.h"
#include "engine/run/planned_rate.h"
#include "shard/cluster/agreement.h"
#include "shard/cluster/signals.h"

/* A checkpoint of another optimizer is not damaged, so no older one may take its place. */
static Status check_slots(const ShardedModel *model, const Checkpoint *checkpoint) {
    for (int tensor = 0; tensor < model->table.count; tensor++) {
        const State *state = &model->groups[model->table.tensors[tensor].group].state;
        for (int slot = STATE_MASTER + 1; slot < state->slot_count; slot++)
            if (!checkpoint_has_slot(checkpoint, tensor, state->slots[slot].name))
                return fail(ERROR_INPUT, "%s has no %s for %s, so %s; add --reset optimizer",
                            checkpoint->folder.text, state->slots[slot].name,
                            model->table.tensors[tensor].name,
                            checkpoint_trains(checkpoint, tensor) ? "another optimizer wrote it"
                                                                  : "that was frozen");
    }
    return OK;
}

/* Masks that a checkpoint has for the same pruning stay, even if the optimizer starts afresh. */
static CompressionStart compression_start(const Run *run) {
    const Compression *wanted = &run->config->trainer.model->compression;
    const Resume *resume = &run->start->resume;
    if (run->progress->step < run->config->compress_from)
        return COMPRESS_LATER;
    return resume->found &&
                   compression_prunes_alike(wanted, &resume->checkpoint.compressed.compression)
               ? COMPRESS_WITH_LOADED_MASKS
               : COMPRESS_NOW;
}

static Status load_checkpoint(Run *run, Failure *damage) {
    ShardedModel *model = &run->trainer.model;
    Checkpoint *checkpoint = &run->start->resume.checkpoint;
    StateFill fill = run->start->resume.reset & RESET_OPTIMIZER ? FILL_WEIGHTS : FILL_OPTIMIZER;
    if (compression_start(run) == COMPRESS_WITH_LOADED_MASKS)
        fill |= FILL_MASK;
    Status status = checkpoint_index(checkpoint, trainer_file_threads(&run->job->settings));
    if (status == OK && fill & FILL_OPTIMIZER)
        TRY(check_slots(model, checkpoint));
    if (status == OK)
        status = sharded_model_load(model, fill, source_read, &run->start->model);
    if (status != OK && status != ERROR_INPUT)
        return status;
    return agree_on_outcome(run->job->control, "loading", status, damage);
}

static Status load_model(Run *run) {
    TRY(sharded_model_load(&run->trainer.model, FILL_WEIGHTS, source_read, &run->start->model));
    return agree_to_go_on(run->job->control, "loading");
}

static void log_weights(const Run *run, double seconds) {
    const Start *start = run->start;
    if (start->resume.found)
        log_info("weights: resumed from %s at step %lld, read in %.3f s",
                 start->resume.checkpoint.folder.text, (long long)run->progress->step, seconds);
    else if (start->model.kind == SOURCE_FRESH)
        log_info("weights: fresh, from seed %lld", (long long)start->model.seed);
    else
        log_info("weights: loaded from %s", start->model.where.text);
}

Status run_open(Run *run, const TrainerConfig *planned, Failure *damage) {
    Job *job = run->job;
    Trainer *trainer = &run->trainer;
    int64_t step = run->progress->step;
    TRY(planned_rate_find(job, planned, run->config->steps - step, &run->planned_rate));
    control_mark(job->control, step, "reserving memory");
    trainer_lay_out(trainer, planned, job->self->rank, job->device);
    TRY(trainer_prepare(trainer, job->control, step));

    control_mark(job->control, step, "loading");
    double began = clock_now();
    TRY(run->start->resume.found ? load_checkpoint(run, damage) : load_model(run));
    if (damage->status != OK) {
        TRY(device_wait_stream(job->device, STREAM_COMPUTE));
        trainer_free(trainer);
        return OK;
    }
    TRY(sharded_model_ready_weights(&trainer->model, compression_start(run)));
    log_weights(run, clock_now() - began);
    TRY(companion_source_load(&run->start->companion, &trainer->companion, job->control));
    run->settings = run_config_planned_settings(run->config, &planned->strategy);
    run->evaluator =
        (Evaluator){.settings = &run->config->evaluation, .sets = &run->start->data.evaluation};
    run->profile = (Profile){.range = run->config->profile,
                             .folder = path_join(run->start->folder.path.text, "profile"),
                             .timeline = &trainer->timeline,
                             .control = job->control};
    return updater_start(&trainer->updater, &run->progress->counts);
}

bool run_is_finished(const Run *run) {
    const Progress *progress = run->progress;
    return !progress->evaluation_owed &&
           (progress->step == run->config->steps ||
            target_reached(&run->config->evaluation, &progress->record, progress->step));
}

static bool is_signalled(void *context) {
    (void)context;
    return signals_received();
}

Status run_finish(Run *run, int *exit_status) {
    request_stop_when(is_signalled, NULL);
    int64_t step = run->config->export.best ? run->progress->record.best_step : run->progress->step;
    return exporter_finish(&run->exporter, step, run_is_finished(run), exit_status);
}

void run_close(Run *run) {
    loader_stop(run->loader);
    trainer_free(&run->trainer);
    saved_carried_close(&run->carried);
    exporter_close(&run->exporter);
    request_stop_when(NULL, NULL);
    retention_close(&run->retention);
    metrics_close(&run->metrics);
    profile_close(&run->profile);
    json_decref(run->settings);
}
