/* What a run has exported: one hidden file in its folder of checkpoints. For each target it lists
 * what may lie there, oldest first. An entry is added before the target changes and the older ones
 * are dropped afterwards, so the list is right after a kill at any instant. An entry has:
 *
 *   step, checkpoint   the step, and a fingerprint of its checkpoint's content
 *   settings           those that shape the files
 *   on_the_way         whether it is an export of --export-every
 *   files              its inventory; empty once it has been set aside
 *   done               whether it was published in full
 */
#pragma once

#include "base/json.h"
#include "base/path.h"

/* An object of lists, by target, which may have moved with the run. One that is missing or damaged
 * is empty, and then no export counts as the run's own. Only a bucket that is out of reach is a
 * failure. The caller releases it. */
Status export_record_read(const char *checkpoints, json_t **record);
/* The target that one of its keys stands for. */
Path export_record_target(const char *key);
/* A target's list, or NULL. */
json_t *export_record_get(const json_t *record, const char *target);
/* Replaces a target's list, which is released. */
Status export_record_put(const char *checkpoints, const char *target, json_t *entries);

/* The folder of another run's checkpoints, if that run is still there and the target is its export;
 * otherwise empty. */
Path export_record_rival(const char *checkpoints, const char *target);
/* Refuses a target that is a rival's, or that export_target_check() refuses. */
Status export_record_check(const char *checkpoints, const char *target);
