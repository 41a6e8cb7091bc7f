/* Stopping in time for the end of a Slurm job, whose signals may come late or not at all.
 *
 * The deadline is the alarm of signals.h, so start-up, steps, evaluations and exports heed it as
 * they do a signal. It lies before SLURM_JOB_END_TIME by a margin that follows the run's measured
 * micro-batches and saves.
 */
#pragma once

#include "engine/run/job.h"
#include "engine/train/trainer.h"

typedef struct {
    bool applies;                             /* to some rank; the same on all */
    double end;                               /* on clock_now(); 0 where this rank knows of none */
    double duration;                          /* from this launch to the end */
    double micro_batch_seconds, save_seconds; /* 0 until measured */
} Deadline;

/* Every rank calls it. A value that is junk or past is left out with a warning. If there is no
 * deadline, or none is `wanted`, the other calls do nothing. */
Status deadline_open(Deadline *deadline, Job *job, bool wanted);
void deadline_note_step(Deadline *deadline, double seconds, int64_t micro_batches);
/* Moves the alarm to suit what has been measured. Call it before each vote. Until the launch has
 * `trained` a step, there is nothing to leave time to save. `stop_delay` is stop_vote_delay()'s. */
void deadline_review(Deadline *deadline, const Trainer *trainer, bool trained, int64_t stop_delay);
/* Whether the end is near and no save has been timed, so that one should be made now. */
bool deadline_wants_save(const Deadline *deadline, const Trainer *trainer);
