/* The steps of a run, with the reports, evaluations and saves between them. */
#include <math.h>

#include "base/clock.h"
#include "base/host/host.h"
#include "base/log.h"
#include "checkpoint/sharded/catalog.h"
#include "engine/run/run.h"
#include "engine/run/votes.h"
#include "engine/train/executor.h"
#include "engine/train/objectives/distillation.h"
#include "shard/cluster/signals.h"

enum { MAX_FAILED_SAVES = 3 };
static const double STATUS_SECONDS = 10;

typedef struct {
    Run *run;
    Votes votes;
    Traffic sent[RESULT_SLOTS], counted;
    double flops[RESULT_SLOTS];
    double last_status;
} Loop;

static bool is_first_rank(const Loop *loop) {
    return loop->run->job->self->rank == 0;
}

static double rate_of(const Run *run, int64_t step) {
    const LrSchedule *schedule = &run->config->lr;
    int64_t origin = progress_taken(run->progress, schedule->origin, schedule->unit);
    return lr_schedule_rate(schedule,
                            progress_taken(run->progress, step - 1, schedule->unit) - origin,
                            progress_taken(run->progress, step, schedule->unit) - origin);
}

/* After the first few, only where an epoch takes long enough not to flood the log. */
static void announce_epochs(const Phase *phase, int64_t step) {
    for (int i = 0; i < phase->source_count; i++) {
        const PhaseSource *source = &phase->sources[i];
        int64_t epoch = (phase_counter(phase, i, step + 1) - 1) / source->rows;
        if (epoch > max64(phase_counter(phase, i, step) - 1, 0) / source->rows &&
            (epoch < 10 || phase->global_batch * 100 < source->rows))
            log_info("%s ran out: epoch %lld begins in step %lld",
                     phase->source_count > 1 ? source->path : "the data", (long long)epoch + 1,
                     (long long)step);
    }
}

static const char *remedy_for_skips(const Run *run) {
    const TrainerConfig *config = &run->trainer.config;
    if (run->progress->counts.overflowed && config->update.loss_scale != AUTO)
        return "the gradients overflow fp16, so lower --loss-scale or leave it out";
    return config->dtype == DTYPE_F16
               ? "fp16's range may be too small for this model, so use --precision bf16, or roll "
                 "back with --resume PATH and a lower --lr"
               : "roll back with --resume PATH and a lower --lr";
}

static Status report_step(Loop *loop, int64_t step) {
    Run *run = loop->run;
    Trainer *trainer = &run->trainer;
    Device *device = run->job->device;
    const Phase *phase = progress_phase(run->progress);
    StepSize size = phase_step_size(phase, step);
    int64_t kept = trainer_kept_tokens(trainer, step, size);
    int64_t tokens = feed_step_tokens(&trainer->feed, step, size, kept);
    run->progress->token_correction += tokens - size.samples * size.seq_len;
    StepReport report = {
        .step = step,
        .samples = phase_samples(phase, step + 1),
        .step_tokens = tokens,
        .kept_tokens = trainer->config.dropping.from ? kept : 0,
        .tokens = progress_true_tokens(run->progress, step),
        .epoch = phase_epoch(phase, step + 1),
        .lr = rate_of(run, step),
        .seconds = device->backend->event_seconds(device, trainer_step_end(trainer, step - 1),
                                                  trainer_step_end(trainer, step)),
        .sent = loop->sent[step % RESULT_SLOTS],
        .state = *trainer_result(trainer, step),
        .terms = distillation_terms(trainer->config.objective,
                                    &trainer_result(trainer, step)->totals, &trainer->config.loss),
        .routing = balance_report(&trainer->balance, step, size),
        .scores = run->evaluator.scores,
        .score_count = run->evaluator.score_count};
    report.state.loss = report.terms.items[0].value;
    run->evaluator.score_count = 0;
    run->reported = step;
    deadline_note_step(&run->deadline, report.seconds,
                       trainer_micro_batches(trainer, size.samples));
    run->progress->counts = report.state;
    /* A step without a target says nothing of the weights, nor does the search for a scale. */
    if (report.state.targets > 0 && !report.state.seeking_scale)
        run->progress->skipped_in_a_row =
            report.state.skip && !report.state.spike ? run->progress->skipped_in_a_row + 1 : 0;
    TRY(rank_stats_take(&trainer->timeline, &trainer->statistics, run->job->control, step,
                        loop->flops[step % RESULT_SLOTS], &report.stats));
    profile_note_step(&run->profile, step, report.seconds, &report.stats);
    TRY(profile_after_step(&run->profile, step, false));
    if (step == loop->votes.first_step)
        TRY(job_log_free_memory(run->job, step));
    if (!is_first_rank(loop))
        return OK;

    TRY(run_folder_check(&run->start->folder));
    announce_epochs(phase, step);
    metrics_add(&run->metrics, &report);
    if (clock_now() - loop->last_status > STATUS_SECONDS) {
        loop->last_status = clock_now();
        run_folder_set_status(&run->start->folder, "running", step, run->config->steps, NULL);
    }
    if (run->progress->skipped_in_a_row >= run->config->stop.max_skipped_steps)
        return fail(ERROR_DEVICE,
                    "%lld steps in a row were not finite, up to step %lld, and nothing has been "
                    "saved since they began; %s",
                    (long long)run->progress->skipped_in_a_row, (long long)step,
                    remedy_for_skips(run));
    return OK;
}

/* Waits for the steps up to `last`, and reports them. All ranks do so at the same points. */
static Status collect(Loop *loop, int64_t last) {
    Run *run = loop->run;
    for (int64_t step = run->reported + 1; step <= last; step++) {
        TRY(device_wait_event(run->job->device, trainer_step_end(&run->trainer, step)));
        TRY(report_step(loop, step));
    }
    return OK;
}

static Status check_saves(Loop *loop) {
    Saver *saver = &loop->run->trainer.saver;
    if (!is_first_rank(loop) || saver->failures_in_a_row < MAX_FAILED_SAVES)
        return OK;
    TRY(saver_wait(saver));
    return fail(ERROR_SYSTEM, "%d checkpoints in a row could not be saved: %s", MAX_FAILED_SAVES,
                saver->outcome.message);
}

static bool is_best(const Run *run) {
    return run->config->evaluation.keep_best &&
           run->progress->record.best_step == run->progress->step;
}

/* While steps are being skipped the weights may be at fault, so only a launch's last save is made.
 */
static Status save(Loop *loop, bool last) {
    Run *run = loop->run;
    Saver *saver = &run->trainer.saver;
    int64_t step = run->progress->step;
    loop->votes.save = false;
    loop->votes.last_save = clock_now();
    if (!run_saves(run))
        return OK;
    control_mark(run->job->control, step, "saving");
    TRY(collect(loop, step));
    TRY(saver_wait(saver));
    TRY(check_saves(loop));
    if (saver->saved_step == step || (progress_doubts_weights(run->progress) && !last))
        return OK;
    return run_start_saving(run);
}

static bool is_multiple(int64_t step, int64_t period) {
    return period > 0 && step % period == 0;
}

/* The step is reported with its scores, and the next one's time and traffic start after them. */
static Status evaluate(Loop *loop, int64_t step) {
    Run *run = loop->run;
    Device *device = run->job->device;
    mllog_begin_evaluation(&run->metrics.mllog);
    span_begin(device, COST_NONE, "evaluation");
    TRY(evaluator_run(&run->evaluator, &run->trainer, run->job->control, step,
                      &run->progress->record, &run->progress->evaluation_owed));
    span_end(device);
    TRY(collect(loop, step));
    device->backend->record(device, STREAM_COMPUTE, trainer_step_end(&run->trainer, step));
    loop->counted = mesh_traffic(&run->trainer.mesh);
    loop->votes.save |= is_best(run);
    return OK;
}

/* Step 1's time and traffic start after it. A signal that cuts it short is acted on by that step's
 * first vote. */
static Status evaluate_initial_weights(Loop *loop) {
    Run *run = loop->run;
    Evaluator *evaluator = &run->evaluator;
    TRY(evaluator_run(evaluator, &run->trainer, run->job->control, 0, &run->progress->record,
                      &(bool){false}));
    if (is_first_rank(loop))
        metrics_add_initial(&run->metrics, evaluator->scores, evaluator->score_count);
    evaluator->score_count = 0;
    loop->counted = mesh_traffic(&run->trainer.mesh);
    return OK;
}

/* An evaluation that an earlier launch cut short may yet end the run, or find its best step. */
static Status evaluate_late(Loop *loop) {
    Run *run = loop->run;
    Evaluator *evaluator = &run->evaluator;
    Progress *progress = run->progress;
    int64_t step = progress->step;
    progress->evaluation_owed = false;
    if (!evaluator_is_due(evaluator, step))
        return OK;
    mllog_begin_evaluation(&run->metrics.mllog);
    TRY(evaluator_run(evaluator, &run->trainer, run->job->control, step, &progress->record,
                      &progress->evaluation_owed));
    if (is_first_rank(loop) && !progress->evaluation_owed) {
        const Phase *phase = progress_phase(progress);
        metrics_add_late(&run->metrics,
                         &(StepReport){.step = step,
                                       .samples = phase_samples(phase, step + 1),
                                       .tokens = progress_true_tokens(progress, step),
                                       .scores = evaluator->scores,
                                       .score_count = evaluator->score_count});
        if (run->trainer.saver.saved_step == step)
            run_save_evaluation(run);
    }
    evaluator->score_count = 0;
    loop->counted = mesh_traffic(&run->trainer.mesh);
    return OK;
}

/* A state from elsewhere is saved at once, because its source may go. */
static Status before_first_step(Loop *loop) {
    Run *run = loop->run;
    if (run->progress->evaluation_owed)
        TRY(evaluate_late(loop));
    if (is_first_rank(loop))
        TRY(exporter_start(&run->exporter, &run->config->export,
                           run->start->folder.checkpoints.text,
                           base_model_path(run->start->model.base_record)));
    TRY(save(loop, true));
    TRY(saver_wait(&run->trainer.saver));
    if (run->progress->step == 0 && evaluator_is_due(&run->evaluator, 0))
        TRY(evaluate_initial_weights(loop));
    return OK;
}

static Status begin_step(Loop *loop, int64_t step) {
    Run *run = loop->run;
    TRY(profile_before_step(&run->profile, step));
    timeline_begin_step(&run->trainer.timeline, step);
    if (!loop->votes.save)
        return OK;
    span_begin(run->job->device, COST_SAVING, "saving");
    TRY(save(loop, false));
    span_end(run->job->device);
    return OK;
}

static int64_t next_step(const Loop *loop) {
    return loop->run->progress->step + 1;
}

static Status before_micro_batch(void *context, int64_t micro_batch, bool *stop) {
    Loop *loop = context;
    Run *run = loop->run;
    /* Stages are at different micro-batches, so the executor marks where each is. */
    bool marks = micro_batch == 0 || !run_has_pipeline(run);
    if (marks)
        control_mark(run->job->control, next_step(loop), "the vote");
    TRY(check_saves(loop));
    TRY(votes_before_micro_batch(&loop->votes, micro_batch));
    TRY(collect(loop, loop->votes.ended));
    *stop = loop->votes.signal || (micro_batch == 0 && loop->votes.stop);
    if (*stop)
        return OK;
    if (micro_batch == 0)
        TRY(begin_step(loop, next_step(loop)));
    if (marks)
        control_mark(run->job->control, next_step(loop), "forward and backward");
    return OK;
}

/* A step that is evaluated is reported with its scores, so all before it are reported first. So
 * they are in a pipeline, whose ranks meet at no other point within a step. */
static Status before_update(void *context) {
    Loop *loop = context;
    int64_t step = next_step(loop);
    control_mark(loop->run->job->control, step, "the update");
    bool all = evaluator_is_due(&loop->run->evaluator, step) || run_has_pipeline(loop->run);
    return collect(loop, step - (all ? 1 : RESULT_SLOTS));
}

static void count_traffic(Loop *loop, int64_t step) {
    Traffic now = mesh_traffic(&loop->run->trainer.mesh);
    for (int kind = 0; kind < TRAFFIC_KINDS; kind++)
        loop->sent[step % RESULT_SLOTS].bytes[kind] = now.bytes[kind] - loop->counted.bytes[kind];
    loop->counted = now;
}

/* It is part of the step that it follows, which is evaluated and saved as compressed. */
static Status begin_compression(Run *run) {
    control_mark(run->job->control, run->progress->step, "beginning to compress");
    log_info("compression begins after step %lld", (long long)run->progress->step);
    return sharded_model_ready_weights(&run->trainer.model, COMPRESS_NOW);
}

/* Sets `stopping`, without finishing the step, if the votes say so. */
static Status take_step(Loop *loop, bool *stopping) {
    Run *run = loop->run;
    const RunConfig *config = run->config;
    int64_t step = next_step(loop);
    TRY(executor_train(&run->trainer,
                       &(Step){.number = step,
                               .size = phase_step_size(progress_phase(run->progress), step),
                               .lr = rate_of(run, step),
                               .loader = run->loader,
                               .document_mask = run->trainer.config.document_mask},
                       &(StepHooks){before_micro_batch, before_update, loop}, stopping));
    if (*stopping)
        return votes_after_stop(&loop->votes);
    count_traffic(loop, step);
    loop->flops[step % RESULT_SLOTS] = run->trainer.step_flops;
    run->progress->step = step;
    if (step == config->compress_from)
        TRY(begin_compression(run));
    if (evaluator_is_due(&run->evaluator, step))
        TRY(evaluate(loop, step));
    if (step == loop->votes.first_step && run->deadline.applies) /* timed before more are queued */
        TRY(collect(loop, step));

    loop->votes.save |= is_multiple(step, config->save.every) ||
                        is_multiple(step, config->save.keep_every) ||
                        is_multiple(step, config->export.every);
    if (step - loop->votes.first_step + 1 == config->stop.after_steps)
        loop->votes.stop = STOP_AFTER_STEPS;
    return OK;
}

static void announce_best(const Run *run) {
    const RunConfig *config = run->config;
    const ScoreRecord *record = &run->progress->record;
    if (!config->evaluation.keep_best || record->best_step == 0)
        return;
    Path link =
        path_join(path_join(run->start->folder.path.text, CHECKPOINTS_FOLDER).text, BEST_LINK);
    bool exports_other =
        config->export.target && !config->export.best && record->best_step != run->progress->step;
    log_info("the best step is %lld, with eval_loss %.4f; to export it: tessera export %s --out "
             "DIR%s",
             (long long)record->best_step, record->best_loss, shell_quoted(link.text).text,
             exports_other ? ". --export takes the last step, unless you add --export-best" : "");
}

/* It is not saved, so that a command that mends the cause can start afresh. */
static Status check_updated(const Loop *loop) {
    const Run *run = loop->run;
    if (!run_is_finished(run) || run->progress->counts.updates > 0)
        return OK;
    if (run->progress->counts.overflowed)
        return fail(
            ERROR_DEVICE,
            "no step updated the weights, so there is no trained model to export: the "
            "gradients still overflowed fp16 at a loss scale of %g; give more --steps, or a "
            "lower --loss-scale",
            run->progress->counts.used_loss_scale);
    return fail(run->progress->skipped_in_a_row > 0 ? ERROR_DEVICE : ERROR_INPUT,
                "no step updated the weights, so there is no trained model to export: all were "
                "skipped, %s",
                run->progress->skipped_in_a_row > 0
                    ? "with a loss or a gradient that was not finite"
                    : "for want of a target; 'tessera inspect' shows what the data trains on");
}

static void announce_end(const Loop *loop, int *exit_status) {
    static const char *const reasons[] = {[STOP_AFTER_STEPS] = "--stop-after",
                                          [STOP_RUNTIME] = "--max-runtime",
                                          [STOP_REQUESTED] = "the stop file"};
    Run *run = loop->run;
    long long step = run->progress->step, steps = run->config->steps;
    /* A stop that was asked for stands, or the job would be queued again and run on. */
    bool asked = !run->progress->evaluation_owed &&
                 (loop->votes.stop == STOP_AFTER_STEPS || loop->votes.stop == STOP_REQUESTED);
    bool finished = run_is_finished(run), interrupted = !finished && !asked && loop->votes.signal;
    const char *state = finished ? "finished" : interrupted ? "interrupted" : "stopped";
    const char *reason =
        finished      ? target_reached(&run->config->evaluation, &run->progress->record, step)
        : interrupted ? signals_name((int)loop->votes.signal)
                      : reasons[loop->votes.stop];
    *exit_status = interrupted ? EXIT_INTERRUPTED : 0;
    if (is_first_rank(loop) && !run_folder_is_finished(&run->start->folder, step))
        run_folder_set_status(&run->start->folder, state, step, steps, reason);
    /* Only now, so that a kill does not lose the request. */
    if (is_first_rank(loop) && asked && loop->votes.stop == STOP_REQUESTED)
        run_folder_take_request(&run->start->folder, STOP_FILE);
    bool has_target = run->config->evaluation.target_loss != AUTO ||
                      run->config->evaluation.target_accuracy != AUTO;
    const ScoreRecord *record = &run->progress->record;
    metrics_finish(&run->metrics, finished && (reason || !has_target),
                   record->has_initial ? record->initial_loss : NAN);
    if (finished && reason)
        log_info("%s has been reached", reason);
    if (!finished)
        log_info("%s at step %lld of %lld by %s; %s", state, step, steps, reason,
                 !run_saves(run) ? "saving is off" : "the same command carries on");
    else if (step < loop->votes.first_step)
        log_info("the run has already finished, at step %lld", step);
    else
        log_info(
            "finished at step %lld in %s, with %lld skipped; rank 0 peaked at %s of host memory",
            step, figure_seconds(clock_now() - run->launched).text,
            (long long)run->progress->counts.skipped_steps, figure_bytes(host_peak_bytes()).text);
    announce_best(run);
}

Status run_loop(Run *run, int *exit_status) {
    Loop loop = {.run = run, .votes = votes_open(run), .last_status = clock_now()};
    Device *device = run->job->device;
    Saver *saver = &run->trainer.saver;
    TRY(before_first_step(&loop));
    device->backend->record(device, STREAM_COMPUTE,
                            trainer_step_end(&run->trainer, run->progress->step));
    for (bool stopping = false;
         !run_is_finished(run) && !run->progress->evaluation_owed && !stopping;)
        TRY(take_step(&loop, &stopping));
    if (run->progress->evaluation_owed) {
        TRY(votes_count(&loop.votes));
        log_info(
            "the run was stopped while step %lld was evaluated; the next launch begins with that",
            (long long)run->progress->step);
    }

    TRY(collect(&loop, run->progress->step));
    TRY(check_updated(&loop));
    TRY(save(&loop, true));
    TRY(saver_wait(saver));
    TRY(profile_after_step(&run->profile, run->progress->step, true));
    if (run_saves(run) && saver->saved_step != run->progress->step)
        return fail(ERROR_SYSTEM, "the last checkpoint, of step %lld, could not be saved: %s",
                    (long long)run->progress->step, saver->outcome.message);
    announce_end(&loop, exit_status);
    return OK;
}
