/* The vote on whether a signal stops a step, or an evaluation, before its next micro-batch.
 *
 * Stages are at different micro-batches, so a vote that all waited for would take the pipeline
 * apart. A ballot is therefore cast early, counted by rank 0 once the last stage must have cast its
 * own, and read a little after that. Nobody waits in the steady state, every rank reads the same
 * result before the same micro-batch, and replicas stay within a few micro-batches of each other.
 * Without a pipeline, and before the first micro-batch, all three happen at once.
 */
#pragma once

#include "engine/train/pipeline/compute_order.h"
#include "shard/cluster/control.h"

typedef struct {
    Control *control;
    const char *tag;
    int64_t micro_batches;
    int64_t count_lag, read_lag; /* in micro-batches, from casting to counting to reading */
    int64_t uncounted, unread;
} StopVote;

/* `pipeline` is what the list of actions was made for, which may be another count. */
StopVote stop_vote_begin(Control *control, const char *tag, const Pipeline *pipeline,
                         int64_t micro_batches);
/* Every rank calls it before its first action of each micro-batch, until it gives a signal. */
Status stop_vote_take(StopVote *vote, int64_t micro_batch, int64_t *signal);
/* After a stop, once the remaining actions are queued: takes the ballots still on their way. */
Status stop_vote_end(StopVote *vote);

/* How many more micro-batches' time a stop may take than it does without a pipeline. */
int64_t stop_vote_delay(const Pipeline *pipeline);
