/* Takes finished batches in order, on one thread, and puts their documents into shards. What is
 * written depends on the documents alone, never on how they were batched. */
#pragma once

#include "data/corpus/folder.h"
#include "data/corpus/pieces.h"
#include "data/corpus/rows.h"
#include "data/shard_writer.h"

/* Set the first part, and zero the rest. */
typedef struct {
    const RowSettings *rows;
    Folder *folder;
    Progress *progress;
    int64_t shard_tokens;
    double holdout;
    bool skips;

    ShardWriter *writers[PART_COUNT];
    int part; /* of the document in hand */
    int64_t document_tokens;
    bool in_text, drops_text;
    bool full;    /* a shard is, and ends with the entry in hand */
    Names unused; /* fields of rows */
    Joiner joiner;
    Failure first_skipped;
} Output;

Status output_take(Output *output, Batch *batch);
/* Closes the last shards. */
Status output_finish(Output *output);
void output_free(Output *output);
