/* What a run adds to its model: rows for new tokens, and the adapter that the flags ask for. */
#pragma once

#include "engine/cli/options/options.h"
#include "engine/run/data/run_vocabulary.h"

/* Extends the model, and decides the adapter's options that are `auto`. A model that has an adapter
 * keeps it, and flags that say otherwise are refused. */
Status adapter_options_resolve(const RunVocabulary *vocabulary, ModelSource *model,
                               Options *options);
