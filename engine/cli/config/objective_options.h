/* The objective among the options, and the flags that make no sense with it. */
#pragma once

#include "engine/cli/options/options.h"

/* `kind` is what the flag, the model and any data have decided, or AUTO. The next token is recorded
 * as auto, which is what a run from before --objective has. */
Status objective_options_resolve(int64_t kind, const Options *given, Options *options);
