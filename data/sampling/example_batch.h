/* Examples on their way into a micro-batch, whose arrays have no places until its length is known.
 */
#pragma once

#include "data/examples/source.h"
#include "data/sampling/batch.h"

typedef struct {
    BatchFormat format;
    int64_t seq_len;                /* of a document, at most */
    int32_t *ids, *targets, *types; /* [samples · documents · seq_len] */
    int32_t *bounds;                /* [samples · documents + 1] */
    int32_t *labels, *places;       /* [samples] */
    int64_t count;
} ExampleBatch;

int64_t example_batch_bytes(const BatchFormat *format, int64_t seq_len);
ExampleBatch example_batch_make(const BatchFormat *format, int64_t seq_len);
/* Takes one that is zeroed too. */
void example_batch_free(ExampleBatch *batch);

/* The room for the next example. Once it has been filled, add it, with its place in the global
 * batch. */
Example example_batch_room(const ExampleBatch *batch);
void example_batch_add(ExampleBatch *batch, const Example *example, int64_t place);

/* Writes all of the micro-batch but its order, and gives its sizes. */
LoadedBatch example_batch_write(const ExampleBatch *batch, int32_t *to);
