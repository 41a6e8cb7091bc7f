/* Micro-batches on their way from the loader to a pass on the device. With two staging buffers the
 * host stays ahead of the device, and no further. */
#pragma once

#include "data/sampling/loader.h"
#include "engine/train/objectives/objective.h"
#include "models/sharded_model.h"

enum { FEED_SLOTS = 2 };

typedef struct {
    const Objective *objective;
    ShardedModel *model;
    int64_t capacity;            /* of a micro-batch's fields, in elements */
    int32_t *fields;             /* on the device: [passes, capacity] */
    int32_t *staged[FEED_SLOTS]; /* [capacity] in host memory */
    Event *uploaded[FEED_SLOTS];
    int64_t fed;
    int64_t step_targets; /* as the loader gave them with the last micro-batch */
} Feed;

void feed_lay_out(Feed *feed, const Objective *objective, ShardedModel *model, Arena *arena);

/* Begins one of the model's passes with the loader's next micro-batch. `batch` has all but its
 * sizes and arrays. It keeps its documents if `document_mask` or the model's settings say so.
 * The one wait is for a free staging buffer. */
Status feed_next(Feed *feed, Loader *loader, Pass *pass, MicroBatch batch, bool document_mask);
/* That micro-batch's fields. */
const int32_t *feed_fields(const Feed *feed, const Pass *pass);
