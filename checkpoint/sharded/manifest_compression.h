/* What a checkpoint's manifest says of quantisation and pruning. */
#pragma once

#include "base/dtype.h"
#include "base/json.h"
#include "models/config/compression.h"
#include "shard/parallel/tensor_table.h"

/* What the forward pass makes of a checkpoint's weights. The masters are first rounded to `dtype`,
 * the run's precision, which the result has too. Zeroed, it is nothing. */
typedef struct {
    Compression compression;
    DType dtype;
} SavedCompression;

/* For every checkpoint of a run that compresses. Until that begins, `saved` is zeroed. */
void manifest_compression_describe(const SavedCompression *saved, json_t *description);
Status manifest_compression_read(const json_t *manifest, const TensorTable *table,
                                 SavedCompression *saved);
/* From a checksum of its shards, one of the model: the same masters, compressed otherwise, are
 * another. Without compression it is the same checksum. */
uint64_t manifest_compression_mix(const json_t *manifest, uint64_t checksum);
