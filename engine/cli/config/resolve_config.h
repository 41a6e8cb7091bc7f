/* From the flags to a run's configuration. `train` and `plan` both go through one validation, so
 * they refuse the same, except for what only the data or a checkpoint can show. */
#pragma once

#include "engine/cli/config/settings.h"

/* The options have passed conflicts_refuse(). Free the results even if these fail. */

/* Also cuts the start's data into rows, and sets `progress` for the next step. It stops
 * short and sets `anew`, on all ranks, where the start must be made again by start_anew(). */
Status resolve_config(const Options *given, const Cluster *cluster, Start *start, RunConfig *config,
                      Progress *progress, bool *anew);
/* As for a fresh run on data that is large. */
Status resolve_config_without_data(const Options *given, const Cluster *cluster, ModelSource *model,
                                   CompanionSource *companion, RunConfig *config);
