/* Draws the tokens that each inner layer keeps of a micro-batch, and makes the arrays of their
 * KeptTokens. They go to the device with the micro-batch's other fields.
 *
 * A sequence is a row, or an example's document. What it keeps in a layer depends only on the key,
 * the layer, its place in the global batch and its length.
 */
#pragma once

#include "data/sampling/batch.h"
#include "models/layers/kept_tokens.h"
#include "models/sharded_model.h"

/* What one micro-batch of a step is to drop. Zeroed, it is nothing. */
typedef struct {
    int64_t kept;                          /* of each sequence, at most */
    uint64_t key;                          /* the step's */
    int64_t first_sequence, sequence_step; /* as a MicroBatch has them */
} Dropping;

/* The most elements that a micro-batch of the model's has; 0 if it never drops any. */
int64_t kept_fields_capacity(const ShardedModel *model, const BatchFormat *format);

/* The length of the shorter rows, or 0 if the micro-batch drops nothing. `batch` is on the host. */
int64_t kept_fields_length(const ShardedModel *model, const BatchFormat *format,
                           const MicroBatch *batch, int64_t kept);

/* Where the arrays are made, and where they will be. Both are aligned for cuDNN. */
typedef struct {
    int32_t *host;
    const int32_t *device;
} FieldPlace;

enum { FIELD_ALIGNMENT = 256 / sizeof(int32_t) };

/* Fills `by_layer` for the layers that this rank holds, whose `cuts` are in place. Gives the count
 * of elements. */
int64_t kept_fields_make(const ShardedModel *model, const MicroBatch *batch, Dropping dropping,
                         int64_t length, FieldPlace place, KeptTokens *by_layer);
