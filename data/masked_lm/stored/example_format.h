/* What a format of stored examples provides. No file stays open between calls, so any number of
 * them can be read in turn. The caller names the file in a failure, and a format names the row. */
#pragma once

#include "data/corpus/parquet/parquet_rows.h"
#include "data/masked_lm/stored/example_block.h"

typedef struct {
    const char *path;
    /* Set by the format's measure(). */
    const char *layout; /* the format and its variant, for people */
    int64_t examples;
    int64_t longest;       /* the width of its rows, or 0 */
    bool masked, labelled; /* it has masked positions; and next-sentence labels */
    int64_t *marks;        /* [mark_count]: the format's own; freed with the file */
    int64_t mark_count;
    int64_t reading_bytes; /* what a read takes for a moment, beside its values */
} ExampleFile;

enum { MAX_UNUSED_NAMES = 16 };

/* What the files of a source share. */
typedef struct {
    const Tokenizer *tokenizer; /* for read(), where the format `needs_tokenizer` */
    int32_t first, separator;
    ParquetRows parquet;
    Names unused; /* the columns or data sets that measure() has passed over */
} FormatContext;

typedef struct {
    bool needs_tokenizer;
    bool (*has_suffix)(const char *path); /* of its files in a folder */
    bool (*recognises)(const char *path);
    /* Also adds any other files that hold its values to `parts`. */
    Status (*measure)(FormatContext *context, ExampleFile *file, Names *parts);
    Status (*read)(FormatContext *context, const ExampleFile *file, Span examples,
                   ExampleBlock *block);
} ExampleFormat;

static inline void format_note_unused(FormatContext *context, const char *name) {
    for (int i = 0; i < context->unused.count; i++)
        if (strcmp(context->unused.items[i], name) == 0)
            return;
    if (context->unused.count < MAX_UNUSED_NAMES)
        names_add(&context->unused, name);
}

extern const ExampleFormat bert_hdf5_format, lddl_format;
