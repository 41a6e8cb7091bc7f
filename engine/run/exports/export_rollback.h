/* The exports of steps that a run abandons. */
#pragma once

#include "checkpoint/source.h"

/* Sets aside the run's exports of steps past `shared`, which is -1 for all, whatever this launch
 * exports. Call it before their checkpoints are set aside; after a kill it may be called again.
 * `target` is this launch's --export, or NULL. An export that is the launch's `model` stays. */
Status export_rollback(const char *checkpoints, int64_t shared, const char *target,
                       const ModelSource *model);
