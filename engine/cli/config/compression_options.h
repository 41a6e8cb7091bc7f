/* The flags of quantisation and pruning, checked against the model. */
#pragma once

#include "checkpoint/source.h"
#include "engine/cli/options/options.h"

/* Gives the model what they ask for, and decides --quantize-group. Its adapter is settled. The
 * activations of a model that is only run stay as it has them, unless a flag says otherwise. */
Status compression_options_resolve(const Options *given, bool trains, ModelSource *model,
                                   Options *options);
/* Once the run's steps are decided. */
Status compression_options_check_start(const Options *options, const Compression *compression);
