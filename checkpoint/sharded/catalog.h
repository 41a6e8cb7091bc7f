/* A folder of checkpoints. A checkpoint is committed when its folder has the name step-NNNNNNNN;
 * one being written or deleted has a hidden name. Order comes from the step, never from file times.
 * Only the rank 0 that holds the run's lock changes the folder. It may be in a bucket, where
 * bucket_steps.h does what renaming does here. */
#pragma once

#include "base/path.h"

#define CHECKPOINTS_FOLDER "checkpoints"
#define BEST_LINK "best"
#define SET_ASIDE_FOLDER "set-aside"
#define REHEARSAL_PREFIX ".rehearsal-"

typedef struct {
    int64_t *steps; /* newest first; the caller frees it */
    int count;
} Catalog;

/* A folder that does not exist has none. */
Status catalog_list(const char *folder, Catalog *catalog);

Path catalog_path(const char *folder, int64_t step);
/* Where a step's files are written until it is committed. */
Path catalog_partial_path(const char *folder, int64_t step);

/* A save by `ranks`, whose manifest is written just before the commit. */
Status catalog_begin(const char *folder, int64_t step, int ranks);
Status catalog_commit(const char *folder, int64_t step);

/* RUN/checkpoints or, where that is a link to a bucket, its URL. */
Path catalog_inside(const char *run);
/* Follows the links that the file system cannot: that one, and BEST_LINK in a bucket. Any other
 * path comes back as it is. */
Status catalog_follow(const char *path, Path *followed);
/* The folder of checkpoints that `path` is or, as a run, has. */
Path catalog_of(const char *path);
bool is_checkpoint(const char *path);

/* Removes what an interrupted save, rehearsal or deletion left. */
Status catalog_tidy(const char *folder);
/* Move into SET_ASIDE_FOLDER whatever has the name of one step, or of any past `step`. */
Status catalog_set_one_aside(const char *folder, int64_t step);
Status catalog_set_aside(const char *folder, int64_t step);

/* Points BEST_LINK at a step if that has a checkpoint. A link that leads nowhere is removed. */
Status catalog_mark_best(const char *folder, int64_t step);

/* Deletes a checkpoint atomically, unless it is `being_read`. One that holds anything that was not
 * saved with it stays, with a warning. */
Status catalog_delete(const char *folder, int64_t step, bool *being_read);
