#include "engine/train/scoring.h"

#include "base/clock.h"
#include "base/log.h"
#include "shard/cluster/agreement.h"
#include "shard/cluster/signals.h"

static const double PROGRESS_SECONDS = 5;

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
        TRY(trainer_score_micro_batch(trainer, loader, document_mask));
        if (clock_now() - shown < PROGRESS_SECONDS)
            continue;
        shown = clock_now();
        double done = (double)(index + 1) / (double)count;
        log_progress("%.0f%% evaluated  %s left", 100 * done,
                     figure_seconds((shown - start) * (1 / done - 1)).text);
    }
    return OK;
}

Status scoring_run(Trainer *trainer, Inputs *inputs, int64_t samples, Control *control,
                   int64_t step, Score *score, bool *abandoned) {
    Phase phase = inputs_phase(
        inputs, &(Options){.seq_len = trainer->options->seq_len, .global_batch = samples});
    LoaderSettings settings = trainer_loader_settings(trainer, &phase, 1, 1);
    Loader *loader = NULL;
    StepTotals totals;
    Status status;
    TRY_OR_DONE(loader_start(inputs->rows, &settings, &loader));
    trainer_score_begin(trainer);
    TRY_OR_DONE(take_micro_batches(trainer, loader, loader_micro_batches(&settings, 1),
                                   inputs->document_mask, control, step, abandoned));
    TRY_OR_DONE(trainer_score_end(trainer, &totals));
    score->loss = totals.loss / totals.targets;
    score->accuracy = totals.hits / totals.targets;
    score->tokens = (int64_t)totals.targets;
    if (totals.targets == 0 && !*abandoned)
        status =
            fail(ERROR_INPUT, "every target that was evaluated of %s is masked, so it has no loss",
                 inputs->datasets[0].name);
done:
    loader_stop(loader);
    for (int i = 0; i < inputs->count; i++)
        dataset_rest(&inputs->datasets[i]);
    phase_free(&phase);
    return status;
}
