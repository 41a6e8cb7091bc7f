/* A run's folder: its lock, its status and the files by which a user steers it. Only rank 0 writes
 * there, and nothing until run_folder_claim(), so a refused launch leaves the folder as it was. */
#pragma once

#include "base/json.h"
#include "base/path.h"

typedef struct {
    Path path, checkpoints;
    int locks[2]; /* of the run, and of a --checkpoint-dir; -1 where not held */
} RunFolder;

/* Works out the paths, on any rank. `checkpoint_dir` may be NULL. */
Status run_folder_locate(const char *path, const char *checkpoint_dir, RunFolder *folder);
/* Takes the locks of a folder that a job has used before. A dead job's locks went with it. */
Status run_folder_lock(RunFolder *folder);
/* Makes the folders, and takes the locks that are not yet held. */
Status run_folder_claim(RunFolder *folder);
void run_folder_close(RunFolder *folder);

/* config.yaml, which --config reads back. */
Status run_folder_write_config(const RunFolder *folder, json_t *settings);

/* `reason` may be NULL. A failure here is only a warning: it must not cost the run. */
void run_folder_set_status(const RunFolder *folder, const char *state, int64_t step, int64_t steps,
                           const char *reason);
bool run_folder_is_finished(const RunFolder *folder, int64_t step);

/* Whether a file of this name is in the folder; removes it. */
bool run_folder_take_request(const RunFolder *folder, const char *name);
