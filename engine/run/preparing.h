/* A corpus to token shards as the options say, for the prepare command and for a run on raw text.
 */
#pragma once

#include "data/selection/selection.h"
#include "data/tokenizer/tokenizer.h"
#include "engine/cli/options/options.h"

/* Picks the end token, completes `files`, fills `out` and logs the result. Without a tokenizer and
 * its files, only rows that are already tokens are accepted. HDF5 is used on the calling thread
 * alone. */
Status preparing_run(const Options *options, const Selection *selection, const char *out,
                     const Tokenizer *tokenizer, TokenizerFiles *files);
