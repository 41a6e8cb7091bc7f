/* Whose a folder is. A run takes over neither a user's files nor another run's checkpoints. */
#pragma once

#include "base/json.h"
#include "data/selection/corpus_files.h"

/* A run's own files. */
#define CONFIG_FILE "config.yaml"
#define STATUS_FILE "status.json"
#define LOCK_FILE ".lock"
#define LINEAGE_FILE RUN_MARKER
#define SAVE_FILE "save"
#define STOP_FILE "stop"

/* The manifest's key for the absolute path of the run that wrote it. */
#define OWNER_KEY "run_folder"

/* Refuses a folder that is no run, and has files under the names that a run writes or removes. */
Status owner_check_run(const char *out);
/* Refuses a folder with the checkpoints of a run other than `out`. One whose own folder is gone
 * may be carried on here, but only `as_it_was`: with no roll-back and no changed setting. */
Status owner_check_checkpoints(const char *out, const char *checkpoints, bool as_it_was);
/* Whether the run that wrote a manifest is still there with checkpoints of its own, so that those
 * in `checkpoints` are a copy. */
bool owner_is_original(const json_t *manifest, const char *checkpoints);
