#include "engine/train/scoring.h"

#include "base/clock.h"
#include "base/log.h"
#include "engine/train/executor.h"
#include "engine/train/pipeline/stop_vote.h"

static const double PROGRESS_SECONDS = 5;

/* Waits for the totals over all ranks. */
static Status sum_totals(Trainer *trainer, StepTotals *totals) {
    Device *device = trainer->model.device;
    Collective *world = trainer->mesh.groups[GROUP_WORLD];
    if (world)
        collective_all_reduce(world, DTYPE_F64,
                              step_totals_values(trainer->config.objective->named_sums),
                              trainer->score);
    device->backend->copy(
        device, STREAM_COMPUTE,
        &(Copy){COPY_TO_HOST, trainer->score_result, trainer->score, sizeof(StepTotals)});
    TRY(device_wait_stream(device, STREAM_COMPUTE));
    *totals = *trainer->score_result;
    sharded_model_reshard(&trainer->model); /* so that every step sends what was planned */
    companion_reshard(&trainer->companion);
    return OK;
}

typedef struct {
    const Trainer *trainer;
    StopVote vote;
    int64_t step;
    double start, shown;
} Scoring;

static void show_progress(Scoring *scoring, int64_t begun) {
    if (begun == 0 || clock_now() - scoring->shown < PROGRESS_SECONDS)
        return;
    scoring->shown = clock_now();
    double done = (double)begun / (double)scoring->vote.micro_batches;
    log_progress("%.0f%% evaluated  %s left", 100 * done,
                 figure_seconds((scoring->shown - scoring->start) * (1 / done - 1)).text);
}

/* The vote also keeps replicas, which exchange nothing until the end, within a timeout of each
 * other. */
static Status before_micro_batch(void *context, int64_t micro_batch, bool *stop) {
    Scoring *scoring = context;
    show_progress(scoring, micro_batch);
    if (micro_batch == 0 || scoring->trainer->config.strategy.pipeline == 1)
        control_mark(scoring->vote.control, scoring->step, "evaluation");
    /* Another rank may be waiting for work that this one failed to queue. */
    TRY(device_check(scoring->trainer->arena.device));
    int64_t signal;
    TRY(stop_vote_take(&scoring->vote, micro_batch, &signal));
    *stop = signal != 0;
    return OK;
}

Status scoring_run(Trainer *trainer, Blend *blend, int64_t samples, Control *control, int64_t step,
                   Score *score, bool *abandoned) {
    Phase phase =
        blend_phase(blend, (Phase){.seq_len = trainer->config.seq_len, .global_batch = samples});
    LoaderSettings settings = trainer_loader_settings(trainer, &phase, 1, 1);
    settings.counts = false;
    Loader *loader = NULL;
    StepTotals totals;
    Status status;
    TRY_OR_DONE(loader_start(blend->rows, &settings, &loader));
    Device *device = trainer->model.device;
    device->backend->zero(device, STREAM_COMPUTE, trainer->score, sizeof(StepTotals));
    StopVote vote =
        stop_vote_begin(control, "the next micro-batch to evaluate", &trainer->evaluation.pipeline,
                        trainer_micro_batches(trainer, samples));
    Scoring scoring = {trainer, vote, step, clock_now(), clock_now()};
    TRY_OR_DONE(executor_evaluate(
        trainer,
        &(Step){.size = phase_step_size(&phase, 1),
                .loader = loader,
                .document_mask = blend->document_mask,
                .forward_only = true},
        &(StepHooks){.before_micro_batch = before_micro_batch, .context = &scoring}, abandoned));
    TRY_OR_DONE(stop_vote_end(&scoring.vote));
    TRY_OR_DONE(sum_totals(trainer, &totals));
    score->terms = trainer->config.objective->terms(&totals, &trainer->config.loss);
    score->loss = score->terms.items[0].value;
    score->accuracy = totals.hits / totals.targets;
    score->tokens = (int64_t)totals.targets;
    if (totals.targets == 0 && !*abandoned)
        status =
            fail(ERROR_INPUT, "every target that was evaluated of %s is masked, so it has no loss",
                 blend->datasets[0].name);
done:
    loader_stop(loader);
    for (int i = 0; i < blend->count; i++)
        dataset_rest(&blend->datasets[i]);
    phase_free(&phase);
    return status;
}
