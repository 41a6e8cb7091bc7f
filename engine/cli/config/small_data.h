/* The default batch and sequence length, which shrink until a small data set gives a useful number
 * of steps. Neither depends on the ranks, so the run is the same on any mesh. */
#pragma once

#include "engine/cli/options/options.h"
#include "engine/run/data/run_data.h"

/* Decides both in `options`, and cuts the data, unless it is NULL, into rows. Sets `context` to the
 * usual length if it has taken a shorter one. */
Status small_data_choose_sizes(const Options *given, const ModelConfig *model, RunData *data,
                               Options *options, int64_t *context);
