/* A training run on one rank, from its plan to the last checkpoint.
 *
 * run_open() reserves the memory and loads the state without touching the run's folder, run_begin()
 * takes the folder over, run_loop() takes the steps, and run_finish() exports.
 */
#pragma once

#include <stdatomic.h>

#include "checkpoint/sharded/saved_carried.h"
#include "engine/run/config.h"
#include "engine/run/deadline.h"
#include "engine/run/files/mirror.h"
#include "engine/run/files/retention.h"
#include "engine/run/job.h"
#include "engine/run/start.h"
#include "engine/telemetry/metrics.h"

/* The caller sets the first five, which outlive it, and zeroes the rest. */
typedef struct {
    const RunConfig *config;
    Job *job;
    Start *start;
    Progress *progress;
    double launched;

    Deadline deadline; /* the caller may open it */
    PlannedRate planned_rate;
    Trainer trainer;
    json_t *settings; /* as planned */
    struct {
        int64_t device, host;
    } fullest; /* the most bytes that any rank has reserved */
    Evaluator evaluator;
    Metrics metrics;
    Profile profile;
    Loader *loader;
    Exporter exporter;
    SavedCarried carried; /* rank 0's */
    Retention retention;  /* these three are rank 0's, and the saving thread's during a save */
    Mirror mirror;
    File flushed;             /* a view of the metrics as they were when the save began */
    _Atomic int64_t reported; /* the last step whose result is known */
} Run;

/* `damage` is set, on all ranks, if the checkpoint is not valid; the run may then be opened again,
 * from another. Close it even if this fails. */
Status run_open(Run *run, const TrainerConfig *planned, Failure *damage);
/* Says what will run, and takes the folder over. */
Status run_begin(Run *run);
/* Sets `exit_status` where the run ends early without a failure. */
Status run_loop(Run *run, int *exit_status);
/* Once the job has concluded well. A signal sets `exit_status`. */
Status run_finish(Run *run, int *exit_status);
/* Before the job is closed. */
void run_close(Run *run);

/* Whether the last step, or a target, has been reached, and evaluated if that was due. */
bool run_is_finished(const Run *run);

static inline bool run_has_pipeline(const Run *run) {
    return run->trainer.config.strategy.pipeline > 1;
}

bool run_saves(const Run *run);
/* On rank 0, while the weights are open: makes the run's own copy of the tensors that it carries.
 */
Status run_keep_carried(Run *run);
/* Starts to save the present step, on all ranks. No save may be in flight. While steps are being
 * skipped the weights may be at fault, so it then deletes nothing. */
Status run_start_saving(Run *run);
/* On rank 0: adds a late evaluation to the present step's checkpoint. */
void run_save_evaluation(Run *run);
/* On rank 0: points checkpoints/best at the best step that is kept. */
void run_link_best(const Run *run);
