/* Choosing the masks of pruning, by the magnitudes of the master weights. Of equal ones, the first
 * in the logical matrix is kept, so the masks are the same on any mesh.
 *
 * It happens once in a run, and so on the host. For 2:4 a rank needs only its own pieces. For a
 * share, the ranks find each matrix's threshold together, by a radix selection on histograms, and
 * no rank ever has a whole matrix.
 */
#pragma once

#include "models/config/compression.h"
#include "shard/parallel/param_group.h"

typedef struct {
    const ParamGroup *groups;
    int group_count;
    Compression compression;
    /* [a unit's matrices, bins]: in host memory, and on the device for their sum. */
    double *histograms, *summed;
} Pruner;

void pruner_lay_out(Pruner *pruner, const Compression *compression, const ParamGroup *groups,
                    int count, Arena *arena);

/* Fills the mask of each group that has one. All ranks call it together, and it waits for the
 * device. */
Status pruner_choose(const Pruner *pruner);

/* Whether so many tensor ranks leave each run of 2:4 on one of them. */
bool pruning_splits_over(const TensorTable *table, int tensor_ranks);
