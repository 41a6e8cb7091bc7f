/* A corpus to token shards, for the prepare command and for a run on raw text. */
#pragma once

#include "base/auto.h"
#include "data/chat/chat.h"
#include "data/selection/selection.h"

/* Texts that were not given are NULL. */
typedef struct {
    const char *tokenizer, *eos, *field;
    ChatSettings chat;
    bool overwrite, skips;
    int64_t threads; /* or AUTO */
    int64_t shard_tokens;
    double holdout;
    Path flags; /* that say all this, to be typed again: each with a space before it */
} PreparingSettings;

/* Picks the end token, completes `files`, fills `out` and logs the result. Without a tokenizer and
 * its files, only rows that are already tokens are accepted. HDF5 is used on the calling thread
 * alone. */
Status preparing_run(const PreparingSettings *given, const Selection *selection, const char *out,
                     const Tokenizer *tokenizer, TokenizerFiles *files);
