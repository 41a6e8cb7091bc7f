/* A folder of checkpoints. A checkpoint is committed when its folder has the name step-NNNNNNNN;
 * one being written or deleted has a hidden name. Order comes from the step, never from file times.
 * Only the rank 0 that holds the run's lock changes the folder. */
#pragma once

#include "base/path.h"

#define CHECKPOINTS_FOLDER "checkpoints"
#define BEST_LINK "best"
#define SET_ASIDE_FOLDER "set-aside"

typedef struct {
    int64_t *steps; /* newest first; the caller frees it */
    int count;
} Catalog;

/* A folder that does not exist has none. */
Status catalog_list(const char *folder, Catalog *catalog);

Path catalog_path(const char *folder, int64_t step);
Path catalog_partial_path(const char *folder, int64_t step);

/* The folder of checkpoints that `path` is or, as a run, has. */
Path catalog_of(const char *path);
bool is_checkpoint(const char *path);

/* Removes what an interrupted save or deletion left. */
Status catalog_tidy(const char *folder);
/* Moves every checkpoint past `step` into SET_ASIDE_FOLDER. */
Status catalog_set_aside(const char *folder, int64_t step);

/* Points BEST_LINK, which retention spares, at a step if that has a checkpoint. A link that leads
 * nowhere is removed. */
Status catalog_mark_best(const char *folder, int64_t step);

typedef struct {
    int64_t keep;       /* the newest this many; 0 for all */
    int64_t keep_every; /* and every multiple of this step; 0 for none */
    uint64_t run_id;    /* checkpoints of any other run are left alone */
    bool newest_is_best;
} Retention;

/* Deletes, atomically, the run's checkpoints before `newest` that are not to be kept. One that is
 * being read stays until a later call. */
Status catalog_retain(const char *folder, int64_t newest, const Retention *retention);
