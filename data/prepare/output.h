/* Takes finished batches in order, on one thread, and puts their documents into shards. What is
 * written depends on the documents alone, never on how they were batched. */
#pragma once

#include "data/formats/shard_writer.h"
#include "data/prepare/documents/pieces.h"
#include "data/prepare/documents/row_reader.h"
#include "data/prepare/folder.h"

/* Set the first part, and zero the rest. */
typedef struct {
    const RowReaderSettings *rows;
    Folder *folder;
    PrepareProgress *progress;
    int64_t shard_tokens;
    double holdout;
    bool skips;

    ShardWriter *writers[PART_COUNT];
    int part; /* of the document in hand */
    int64_t document_tokens;
    bool in_text, drops_text;
    bool keeps_part; /* the document in hand is of the same conversation as the last */
    bool full;       /* a shard is, and ends with the entry in hand */
    Names unused;    /* fields of rows */
    Joiner joiner;
    Failure first_skipped;
} Output;

Status output_take(Output *output, Batch *batch);
/* Closes the last shards. */
Status output_finish(Output *output);
void output_free(Output *output);
