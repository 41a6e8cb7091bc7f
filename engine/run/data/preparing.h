/* A corpus to token shards, for the prepare command and for a run on raw text. */
#pragma once

#include "base/auto.h"
#include "data/prepare/row_flags.h"
#include "data/selection/selection.h"
#include "data/tokenizer/tokenizer.h"

/* Texts that were not given are NULL. */
typedef struct {
    const char *tokenizer, *eos;
    RowFlags rows;
    Names added_tokens;
    bool with_lora; /* so adding a token that is there already makes its rows train */
    bool overwrite, skips;
    bool shares_flags, insists_on_date, tables_as_text; /* as a PrepareSettings' */
    int64_t threads;                                    /* or AUTO */
    int64_t shard_tokens;
    double holdout;
    Path flags; /* that say all this, to be typed again: each with a space before it */
} PreparingSettings;

/* Gives the tokenizer, which may be NULL, and its files the tokens of --add-token. */
Status preparing_add_tokens(const PreparingSettings *given, bool must_be_new, TokenizerFiles *files,
                            Tokenizer **tokenizer);

/* Whether the first rows of a corpus's file are pairs of preferences. */
bool preparing_finds_pairs(const PreparingSettings *given, const char *file);

/* Picks the end token, completes `files`, fills `out` and logs the result. Without a tokenizer and
 * its files, only rows that are already tokens are accepted. HDF5 is used on the calling thread
 * alone. */
Status preparing_run(const PreparingSettings *given, const Selection *selection, const char *out,
                     const Tokenizer *tokenizer, TokenizerFiles *files);
