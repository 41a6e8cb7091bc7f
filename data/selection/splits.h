/* Which split of a data set a file belongs to, by its name and those of its folders. The words are
 * those that Hugging Face's datasets, nanoGPT and llm.c use: train-00001.parquet, val.bin, test/.
 */
#pragma once

#include <stddef.h>

#include "base/path.h"

typedef enum {
    SPLIT_TRAIN,
    SPLIT_VALIDATION,
    SPLIT_TEST,
    SPLIT_UNNAMED,  /* nothing says; it is trained on */
    SPLIT_OTHER,    /* it lies beside a training split, and is no part of it */
    SPLIT_NOT_DATA, /* it describes the data, or is left over from making it */
    SPLIT_COUNT
} DataSplit;

/* Some of a folder's files: those within one of its sub-folders, or all. */
typedef struct {
    char *const *paths; /* [count], each sub-folder's together */
    DataSplit *splits;  /* [count] */
    int count;
    size_t start; /* of what follows that sub-folder and its slash, in each path */
} SplitFiles;

static inline bool split_is_held_out(DataSplit split) {
    return split == SPLIT_VALIDATION || split == SPLIT_TEST;
}

/* What the words of one name say, such as a split's own. */
DataSplit split_of_name(const char *name);
/* For a path whose neighbours are not known, such as an archive's member. */
DataSplit split_of_path(const char *path);

/* Decides the files that are still SPLIT_UNNAMED from the names of the folder's own entries. */
void splits_by_entries(const SplitFiles *files);
/* Marks READMEs and licences, unless they are among other documents of their kind. */
void splits_by_descriptions(const SplitFiles *files);
/* The files of the entry that `first` is, or is in. */
SplitFiles split_entry(const SplitFiles *files, int first);

/* Whether the suffix is one that data has, rather than code or a picture. */
bool split_may_be_data(const char *path);
/* Whether it is one of rows, or of an archive of them. */
bool split_may_be_rows(const char *path);
/* Whether it is .parquet, or .parquet_K as a length bin of LDDL has it. */
bool split_is_parquet(const char *path);
