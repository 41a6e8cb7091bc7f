/* A run's folder: its status and the files by which a user steers it. Only rank 0 uses it, and
 * writes nothing until run_folder_claim(), so a refused launch leaves the folder as it was. */
#pragma once

#include "base/json.h"
#include "bucket/lease.h"
#include "engine/run/files/lock.h"
#include "engine/run/files/owner.h"

typedef struct {
    Path path, checkpoints;
    FolderLock locks[2]; /* of the run, and of a --checkpoint-dir */
    Lease *lease;        /* in place of the second, where that is in a bucket */
} RunFolder;

/* Works out the paths, and refuses a folder that is not this run's to write in. `checkpoint_dir`
 * may be NULL. See owner_check_checkpoints() for `as_it_was`. */
Status run_folder_locate(const char *path, const char *checkpoint_dir, bool as_it_was,
                         RunFolder *folder);
/* Takes the locks of a folder that a job has used before. See lock_take() for `patience`. */
Status run_folder_lock(RunFolder *folder, double patience);
/* Makes the folders, and takes the locks that are not yet held. */
Status run_folder_claim(RunFolder *folder);
/* Fails if another job has taken the folder over. On any thread. The second is for just
 * before a write, and may have to ask a bucket. */
Status run_folder_check(const RunFolder *folder);
Status run_folder_confirm(const RunFolder *folder);
void run_folder_close(RunFolder *folder);

/* A free name in RUN/set-aside for what was in the file `name`. */
Path run_folder_aside(const RunFolder *folder, const char *name);

/* config.yaml, which --config reads back. One that says anything else is set aside. */
Status run_folder_write_config(const RunFolder *folder, json_t *settings);

/* The run and the lineage that the folder's metrics and checkpoints are of. */
Status run_folder_set_lineage(const RunFolder *folder, uint64_t run_id, json_t *lineage);
/* The last step, up to `step`, that those share with another's history; -1 for none. */
int64_t run_folder_shared_step(const RunFolder *folder, uint64_t run_id, const json_t *lineage,
                               int64_t step);

/* `reason` may be NULL. A failure here is only a warning: it must not cost the run. */
void run_folder_set_status(const RunFolder *folder, const char *state, int64_t step, int64_t steps,
                           const char *reason);
bool run_folder_is_finished(const RunFolder *folder, int64_t step);

/* Whether a file of this name, SAVE_FILE or STOP_FILE, is in the folder. The second also removes
 * it, or sets it aside if it holds anything. */
bool run_folder_has_request(const RunFolder *folder, const char *name);
bool run_folder_take_request(const RunFolder *folder, const char *name);
