/* Which checkpoints are deleted, and when.
 *
 * A checkpoint's own manifest says what was promised for it, so no later flag takes that back. A
 * milestone stays for good, and a best step until a better one by the same measure is saved. The
 * manifests are read once, so a save costs the same however many are kept. It is rank 0's, and one
 * thread uses it at a time.
 */
#pragma once

#include "base/path.h"

typedef struct {
    int64_t keep;       /* the newest this many; 0 for all */
    int64_t keep_every; /* and every multiple of this step; 0 for none */
    bool keep_best;
} RetentionRules;

typedef struct {
    int64_t step;
    bool is_milestone, is_best;
    uint64_t measure; /* of a best step: the samples that its loss is of */
    double loss;
} KeptCheckpoint;

typedef struct {
    Path folder;
    RetentionRules rules;
    uint64_t run_id;       /* checkpoints of any other run are left alone */
    KeptCheckpoint *known; /* oldest first */
    int count;
    int settled; /* those before this one are gone, or stay for good */
    int *held;   /* but for these, which wait to be beaten, or for a reader to finish */
    int held_count;
    KeptCheckpoint *bests; /* one for each measure */
    int best_count;
} Retention;

/* Takes stock of the folder. Close it even if this fails. */
Status retention_open(Retention *retention, const char *folder, RetentionRules rules,
                      uint64_t run_id);
/* Takes in the newest checkpoint, once it is committed, and again if its manifest is amended. */
Status retention_add(Retention *retention, int64_t step);
/* Deletes those that are not to be kept. One that is being read stays until a later call. */
Status retention_prune(Retention *retention);
/* The best step that is kept by a measure, or NULL. */
const KeptCheckpoint *retention_best(const Retention *retention, uint64_t measure);
void retention_close(Retention *retention);
