#include "engine/train/pipeline/stop_vote.h"

#include "base/numbers.h"
#include "engine/train/pipeline/actions.h"
#include "shard/cluster/agreement.h"
#include "shard/cluster/signals.h"

/* The second stage posts a receive no sooner than this before the first stage begins its
 * micro-batch. It is also what other replicas may be ahead of rank 0's. */
enum { READ_LAG = 3 };

/* The first stage begins a micro-batch after the last has begun the one this far before it. */
static int64_t count_lag(const Pipeline *pipeline) {
    return max64(pipeline->ranks, compute_group_size(pipeline));
}

StopVote stop_vote_begin(Control *control, const char *tag, const Pipeline *pipeline,
                         int64_t micro_batches) {
    bool lags = pipeline->ranks > 1;
    return (StopVote){.control = control,
                      .tag = tag,
                      .micro_batches = micro_batches,
                      .count_lag = lags ? count_lag(pipeline) : 0,
                      .read_lag = lags ? READ_LAG : 0};
}

static Status count(StopVote *vote, int64_t *signal) {
    vote->uncounted--;
    return agree_count(vote->control, vote->tag, signal, 1);
}

static Status read_result(StopVote *vote, int64_t *signal) {
    vote->unread--;
    return agree_read(vote->control, vote->tag, signal, 1);
}

/* Nothing is sent that would be read after the last micro-batch. Rank 0 adds its own signal when it
 * counts, so one that reaches every rank takes the shorter lag alone. */
Status stop_vote_take(StopVote *vote, int64_t micro_batch, int64_t *signal) {
    int64_t left = vote->micro_batches - 1 - micro_batch, seen = signals_received();
    *signal = 0;
    if (micro_batch == 0 || vote->read_lag == 0) {
        *signal = seen;
        return agree_on_maximum(vote->control, vote->tag, signal, 1);
    }
    if (left >= vote->count_lag + vote->read_lag) {
        vote->uncounted++;
        agree_cast(vote->control, vote->tag, &seen, 1);
    }
    if (left >= vote->read_lag) {
        if (micro_batch > vote->count_lag)
            TRY(count(vote, &seen));
        vote->unread++;
        agree_announce(vote->control, vote->tag, &seen, 1);
    }
    return micro_batch > vote->read_lag ? read_result(vote, signal) : OK;
}

Status stop_vote_end(StopVote *vote) {
    while (vote->uncounted > 0)
        TRY(count(vote, &(int64_t){0}));
    while (vote->unread > 0)
        TRY(read_result(vote, &(int64_t){0}));
    return OK;
}

/* A rank notices a signal within a group, the vote takes its lags, and the pipeline then drains. */
int64_t stop_vote_delay(const Pipeline *pipeline) {
    if (pipeline->ranks == 1)
        return 0;
    return min64(pipeline->micro_batches, compute_group_size(pipeline) + count_lag(pipeline) +
                                              READ_LAG + actions_needs(pipeline, 0).window);
}
