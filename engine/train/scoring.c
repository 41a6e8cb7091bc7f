#include "engine/train/scoring.h"

#include "base/clock.h"
#include "base/log.h"
#include "engine/train/step.h"
#include "shard/cluster/agreement.h"
#include "shard/cluster/signals.h"

static const double PROGRESS_SECONDS = 5;

static Status score_micro_batch(Trainer *trainer, Loader *loader, bool document_mask) {
    Pass *pass = trainer->model.passes;
    TRY(feed_next(&trainer->feed, loader, pass, (MicroBatch){.forward_only = true}, document_mask));
    HeadInput input = step_forward(&trainer->model, pass);
    trainer->config.objective->evaluate(
        &(ObjectiveInput){.decoder = &trainer->model.decoder,
                          .params = &input.params,
                          .pass = pass,
                          .fields = feed_fields(&trainer->feed, pass),
                          .hidden = input.hidden,
                          .totals = trainer->score});
    return OK;
}

/* Waits for the totals over all ranks. */
static Status sum_totals(Trainer *trainer, StepTotals *totals) {
    Device *device = trainer->model.device;
    Collective *world = trainer->mesh.groups[GROUP_WORLD];
    if (world)
        collective_all_reduce(world, DTYPE_F64, sizeof(StepTotals) / sizeof(double),
                              trainer->score);
    device->backend->copy(
        device, STREAM_COMPUTE,
        &(Copy){COPY_TO_HOST, trainer->score_result, trainer->score, sizeof(StepTotals)});
    TRY(device_wait_stream(device, STREAM_COMPUTE));
    *totals = *trainer->score_result;
    sharded_model_reshard(&trainer->model); /* so that every step sends what was planned */
    return OK;
}

/* The vote also keeps replicas, which exchange nothing until the end, within a timeout of each
 * other. */
static Status take_micro_batches(Trainer *trainer, Loader *loader, int64_t count,
                                 bool document_mask, Control *control, int64_t step,
                                 bool *abandoned) {
    double start = clock_now(), shown = start;
    for (int64_t index = 0; index < count; index++) {
        int64_t signal = signals_received();
        control_mark(control, step, "evaluation");
        TRY(device_check(trainer->arena.device)); /* another rank may be waiting for its work */
        TRY(agree_on_maximum(control, "the next micro-batch to evaluate", &signal, 1));
        if ((*abandoned = signal != 0))
            return OK;
        TRY(score_micro_batch(trainer, loader, document_mask));
        if (clock_now() - shown < PROGRESS_SECONDS)
            continue;
        shown = clock_now();
        double done = (double)(index + 1) / (double)count;
        log_progress("%.0f%% evaluated  %s left", 100 * done,
                     figure_seconds((shown - start) * (1 / done - 1)).text);
    }
    return OK;
}

Status scoring_run(Trainer *trainer, Blend *blend, int64_t samples, Control *control, int64_t step,
                   Score *score, bool *abandoned) {
    Phase phase =
        blend_phase(blend, (Phase){.seq_len = trainer->config.seq_len, .global_batch = samples});
    LoaderSettings settings = trainer_loader_settings(trainer, &phase, 1, 1);
    settings.counts_targets = false;
    Loader *loader = NULL;
    StepTotals totals;
    Status status;
    TRY_OR_DONE(loader_start(blend->rows, &settings, &loader));
    Device *device = trainer->model.device;
    device->backend->zero(device, STREAM_COMPUTE, trainer->score, sizeof(StepTotals));
    TRY_OR_DONE(take_micro_batches(trainer, loader, loader_micro_batches(&settings, 1),
                                   blend->document_mask, control, step, abandoned));
    TRY_OR_DONE(sum_totals(trainer, &totals));
    score->loss = totals.loss / totals.targets;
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
