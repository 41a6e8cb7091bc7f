/* Micro-batches on their way from the loader to a pass on the device. With two staging buffers the
 * host stays ahead of the device, and no further. */
#pragma once

#include "data/sampling/loader.h"
#include "engine/telemetry/report.h"
#include "engine/train/kept_fields.h"
#include "models/layers/token_pick.h"

enum { FEED_SLOTS = 2 };
/* A step's counts are copied after its first micro-batch, so they stay for one step more. */
enum { COUNT_SLOTS = FEED_SLOTS + 1 };

/* What the host knows of a micro-batch that is on the device. */
typedef struct {
    LoadedBatch loaded;
    int64_t picked;
    int64_t kept; /* of each sequence at most, if it drops tokens; otherwise 0 */
} FedBatch;

typedef struct {
    BatchFormat format;
    ShardedModel *model;
    int64_t capacity;            /* of a micro-batch's fields and its pick, in elements */
    int slots;                   /* micro-batches that may be in use at once */
    int32_t *fields;             /* on the device: [slots, capacity] */
    int32_t *staged[FEED_SLOTS]; /* [capacity] in host memory */
    FedBatch *batches;           /* [slots] in host memory */
    KeptTokens *kept;            /* [slots, layers] there too, in a run that drops tokens */
    Event *uploaded[FEED_SLOTS];
    int64_t fed;
    LoadedBatch last;

    /* Of examples alone. */
    BatchCounts *counts;        /* on the device: the global batch's */
    BatchCounts *staged_counts; /* [COUNT_SLOTS]: this rank's go up, and the sum comes back */
} Feed;

void feed_lay_out(Feed *feed, BatchFormat format, ShardedModel *model, int slots, Arena *arena);

/* Puts the loader's next micro-batch on the device, in place of the one `slots` before it. The one
 * wait is for a free staging buffer. */
Status feed_load(Feed *feed, Loader *loader, int64_t micro_batch, Dropping dropping);
/* Once a training step's first micro-batch is loaded, on every rank: queues the sum of `counts`. */
void feed_begin_step(Feed *feed, int64_t step);
/* Of a step of that size, from its end until COUNT_SLOTS more have begun. The padding of rows
 * counts, and that of examples does not. Where a sequence keeps only some tokens, it is the mean of
 * what the layers have computed. */
int64_t feed_step_tokens(const Feed *feed, int64_t step, StepSize size, int64_t kept);
/* This rank's term of that sum, if the loader counts. Of the ranks that share samples, one has it.
 */
BatchCounts feed_own_counts(const Feed *feed);

/* Begins a pass of one that is there. `batch` has all but its sizes and arrays. It keeps its
 * documents if `document_mask` or the model's settings say so. */
void feed_begin_pass(const Feed *feed, int64_t micro_batch, Pass *pass, MicroBatch batch,
                     bool document_mask);
/* Of each of its rows. */
int64_t feed_length(const Feed *feed, int64_t micro_batch);
/* The tokens of this context rank's run that have a target. */
TokenPick feed_pick(const Feed *feed, int64_t micro_batch);
/* Of training on the micro-batch that was loaded last, on all the ranks that share it. A token that
 * is dropped saves the `inner` part. */
double feed_flops(const Feed *feed, int64_t micro_batch, const TokenFlops *flops,
                  const TokenFlops *inner);
