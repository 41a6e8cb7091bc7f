/* A corpus to token shards; docs/prepare.md says what is read.
 *
 * The calling thread unpacks the inputs and cuts them into batches, workers turn those into ids,
 * and the calling thread writes them in their order. data/corpus does the first, documents/ the
 * second, and output.h the third. */
#pragma once

#include "data/prepare/folder.h"
#include "data/prepare/row_flags.h"
#include "data/selection/selection.h"
#include "data/tokenizer/tokenizer.h"

typedef struct {
    const Selection *selection; /* as corpus_files_list() made it */
    const char *out;
    const char *pipe_flags; /* those of the command, for a remedy that repeats it */
    bool overwrite, skips;
    int threads;
    int64_t shard_tokens;
    double holdout;
    const Tokenizer *tokenizer; /* without one, only rows of tokens are accepted */
    const char *tokenizer_path; /* as it was given, or NULL */
    TokenizerFiles *files;      /* stored with the shards, unless it is `bytes` without chats */
    int32_t end;                /* ends each text, unless it is NO_TOKEN */
    RowFlags flags;
    /* The flags are also for other inputs, so their effects are noted in `out` and not checked. */
    bool shares_flags;
    /* The flags' date is taken even where work that an earlier launch began has another. */
    bool insists_on_date;
    /* For a run that an earlier version began, to which CSV files are text, as are files named .txt
     * of Alpaca's or ShareGPT's rows, and whose templates see only the role and the content of a
     * message. */
    bool tables_as_text;
} PrepareSettings;

/* `out` appears whole or not at all. Shards already there are replaced only by equal ones, or with
 * `overwrite`; a folder with anything else in it is refused. */
Status prepare_run(const PrepareSettings *settings, PrepareProgress *result);

/* Whether the first rows of a corpus's file are pairs of preferences. It needs no tokenizer, and
 * gives false for a file that cannot be read. */
bool prepare_finds_pairs(const char *file, const RowFlags *flags);
