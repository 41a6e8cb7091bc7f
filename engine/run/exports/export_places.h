/* Refuses, before any work, an --export that would fail at the end of the run or cost the user
 * something: the run's own files, its inputs, or another run's export. */
#pragma once

#include "checkpoint/source.h"
#include "engine/run/data/run_data.h"

/* Paths that were not given are NULL. */
typedef struct {
    const char *target;
    int64_t every; /* as in ExportSettings */
    const char *run, *checkpoint_dir, *tensorboard_dir, *mllog;
} ExportPlaces;

/* `checkpoints` is the run's folder of them, and `step` the one that the launch starts from. */
Status export_places_check(const ExportPlaces *places, const char *checkpoints, int64_t step,
                           const ModelSource *model, const DataSettings *data);
