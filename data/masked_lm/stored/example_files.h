/* Files of stored examples, in name order, as one list. */
#pragma once

#include "data/formats/dataset.h"
#include "data/masked_lm/stored/example_format.h"

/* Zeroed, it is closed. */
typedef struct {
    Dataset *dataset; /* which has their names and watches them, and is not owned */
    const ExampleFormat *format;
    FormatContext context;
    ExampleFile *files;
    int64_t *starts; /* by file, and then the end */
    int count;
    int64_t examples, longest; /* the second is 0 unless every file says */
    int64_t open_bytes;
    bool masked, labelled; /* all files agree */
} ExampleFiles;

/* The format of the files that a --data names, going by the first; NULL if they are not examples.
 */
const ExampleFormat *example_files_format(const char *name);
/* Adds them to the selection. Free that even if this fails. */
Status example_files_list(const char *name, const ExampleFormat *format, Selection *selection);

/* Set `format` and `context`, and zero the rest. Close both even if this fails. */
Status example_files_open(const char *name, Reading reading, Dataset *dataset, ExampleFiles *files);
void example_files_close(ExampleFiles *files);

/* Replaces the block's examples with these. */
Status example_files_read(ExampleFiles *files, Span examples, ExampleBlock *block);
