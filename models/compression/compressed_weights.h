/* The blocks' matrices as a compressed model uses them: rounded to a few levels, and then pruned.
 *
 * The optimizer and the checkpoints see only the weights. Each rank makes its shards of the
 * compressed ones after those are loaded and after each update, and it is these that are gathered.
 * Their gradients go to the weights as they are, but for the mask.
 *
 * A group's scale comes from all of its logical values, so no mesh changes a result. Shards end
 * between groups, and usually tensor ranks' parts do too. Where some group does lie on several
 * ranks, one all-reduce gives every rank the amaxes of that tensor's groups.
 */
#pragma once

#include "models/config/compression.h"
#include "shard/parallel/fp8_weights.h"

typedef struct {
    const ParamGroup *groups;
    int group_count; /* 0 where no weights are compressed */
    Compression compression;
    bool has_begun; /* until then they are copies of the weights */
    float *amaxes;  /* [amax_count]: of the groups of the tensors that have shared ones */
    int64_t amax_count;
    int64_t *first_amax; /* by tensor, or NOT_SHARED */
} CompressedWeights;

/* Moves the matrices that are compressed to new groups like their old ones. */
void compressed_weights_part(TensorTable *table, const Compression *compression,
                             ParamGroupSpec specs[MAX_PARAM_GROUPS], int *count);
void compressed_weights_lay_out(CompressedWeights *weights, const Compression *compression,
                                const ParamGroup *groups, int count, Arena *arena);
void compressed_weights_free(CompressedWeights *weights);

/* On STREAM_COMPUTE. All ranks call it together, since it may have a collective over all of them.
 */
void compressed_weights_make(const CompressedWeights *weights, WeightsToCast which);
/* Clears the gradients of what is pruned, once STREAM_COMPUTE sees the step's shards of them. */
void compressed_weights_mask_gradients(const CompressedWeights *weights);
