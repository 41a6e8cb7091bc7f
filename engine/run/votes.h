/* The ranks' votes on when to save and stop.
 *
 * A signal, a clock or a control file only casts a vote. The ranks count the votes before every
 * micro-batch, so they all act at the same one. A signal drops the unfinished step, whose update
 * has not happened, because a step can outlast the time that a launcher allows. The rest wait for
 * the step's end, so within a pipeline's step only signals are voted on, as stop_vote.h says.
 */
#pragma once

#include "engine/run/run.h"
#include "engine/train/pipeline/stop_vote.h"

typedef enum { STOP_NONE, STOP_AFTER_STEPS, STOP_RUNTIME, STOP_REQUESTED } StopReason;

typedef struct {
    Run *run;
    int64_t first_step; /* of this launch */
    int64_t stop_delay; /* in micro-batches */
    double last_save;
    /* Votes that have passed and are not yet acted on. A rank votes for a stop (a StopReason) or a
     * save by setting it. */
    int64_t signal, stop, save;
    int64_t ended; /* the last step that is known to have ended on every rank */
    StopVote in_step;
} Votes;

Votes votes_open(Run *run);
/* Every rank waits for all the others. */
Status votes_count(Votes *votes);
/* The vote before a micro-batch of the next step. */
Status votes_before_micro_batch(Votes *votes, int64_t micro_batch);
/* Ends the voting of a step that a signal has stopped, once its remaining actions are queued. */
Status votes_after_stop(Votes *votes);
