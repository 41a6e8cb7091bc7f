/* The flags of token dropping, checked against the model and the objective. */
#pragma once

#include "checkpoint/source.h"
#include "engine/cli/options/options.h"

/* Once the objective and --seq-len are decided. */
Status dropping_options_check(const Options *options, const ModelSource *source);
