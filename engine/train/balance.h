/* The routers' side of a step: the weight of the balance loss, and its value and the experts' loads
 * over the global batch. For a model without experts all of it is nothing.
 *
 * The balance loss is a mean over sequences. But the update multiplies every gradient by the
 * nominal count of targets over the true one, so the backward pass has to multiply this term's by
 * the inverse. That is why the loader counts a step's targets before the step begins. */
#pragma once

#include "engine/telemetry/report.h"
#include "engine/train/feed.h"
#include "engine/train/objectives/objective.h"

typedef struct {
    const ShardedModel *model;
    int64_t sample_sequences; /* each document of an example counts as one */
    int64_t size;             /* of the totals */
    double *scale;            /* on the device, as are the totals */
    double *totals;
    /* In host memory. The feed's wait for a staging buffer also frees the oldest scale. */
    double *staged_scales; /* [FEED_SLOTS + 1] */
    double *results;       /* [slots, size] */
    int slots;
    int64_t steps_begun;
    LayerLoad *loads; /* [expert layers] */
} Balance;

/* `slots` steps' results may be on their way at once. */
void balance_lay_out(Balance *balance, const Feed *feed, int slots, Arena *arena);
void balance_free(Balance *balance);

/* Whether the loader has to count targets. */
bool balance_is_trained(const Balance *balance);
RouterAccount balance_account(const Balance *balance);

/* On STREAM_COMPUTE and on every rank: once the feed has the step's first micro-batch, and after
 * its last. */
void balance_begin_step(Balance *balance, const Feed *feed, StepSize size,
                        const Objective *objective);
void balance_end_step(const Balance *balance, int64_t step);

/* Once the step has ended. It lasts until the next call. */
RoutingReport balance_report(const Balance *balance, int64_t step, StepSize size);
