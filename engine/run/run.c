#include "engine/run/run.h"

#include "base/clock.h"
#include "base/log.h"
#include "shard/cluster/agreement.h"

static Status open_first_weights(Run *run) {
    ModelSource *source = &run->start->model;
    source->seed = run->config->trainer.seed;
    TRY(source_open_weights(source, trainer_file_threads(&run->job->settings)));
    return run->job->self->rank == 0 ? origin_of(source, &run->progress->origin) : OK;
}

static Status load_state(Run *run) {
    ShardedModel *model = &run->trainer.model;
    Resume *resume = &run->start->resume;
    if (!resume->found)
        return sharded_model_load(model, FILL_WEIGHTS, source_read, &run->start->model);
    TRY(checkpoint_index(&resume->checkpoint, trainer_file_threads(&run->job->settings)));
    return sharded_model_load(model,
                              resume->reset & RESET_OPTIMIZER ? FILL_WEIGHTS : FILL_EVERY_SLOT,
                              checkpoint_read, &resume->checkpoint);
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
    bool resumed = run->start->resume.found;
    int64_t step = run->progress->step;
    if (!resumed)
        TRY(open_first_weights(run));
    control_mark(job->control, step, "reserving memory");
    trainer_lay_out(trainer, planned, job->self->rank, job->device);
    TRY(trainer_prepare(trainer, job->control, step));

    control_mark(job->control, step, "loading");
    double began = clock_now();
    Status status = load_state(run);
    if (status != OK && (status != ERROR_INPUT || !resumed))
        return status;
    TRY(agree_on_outcome(job->control, "loading", status, damage));
    if (damage->status != OK) {
        TRY(device_wait_stream(job->device, STREAM_COMPUTE));
        trainer_free(trainer);
        return OK;
    }
    log_weights(run, clock_now() - began);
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
    return run->progress->step == run->config->steps ||
           target_reached(&run->config->evaluation, &run->progress->record, run->progress->step);
}

Status run_finish(Run *run, int *exit_status) {
    int64_t step = run->config->export.best ? run->progress->record.best_step : run->progress->step;
    return exporter_finish(&run->exporter, step, run_is_finished(run), exit_status);
}

void run_close(Run *run) {
    loader_stop(run->loader);
    trainer_free(&run->trainer);
    exporter_close(&run->exporter);
    metrics_close(&run->metrics);
    profile_close(&run->profile);
    json_decref(run->settings);
}
