/* Which of the files that a user names are read. A folder gives one split, as the tool that wrote
 * it would; a folder or a pattern gives no file that an evaluation set has; and a file that is
 * named outright is always read. */
#pragma once

#include "data/splits.h"

/* How a source is read. Zeroed, it is for training. */
typedef struct {
    DataSplit split;        /* the one that is wanted: SPLIT_TRAIN, or one that is held out */
    const Names *evaluated; /* the evaluation sets' files, or NULL; needed only while listing */
    /* For a run of data version 1, which must keep the samples that it began with: every file is
     * read, rows have no fields but their content, and examples without a target are packed. */
    bool legacy;
} Reading;

typedef enum {
    LEFT_OTHER_SPLIT,
    LEFT_NO_SPLIT,
    LEFT_NOT_DATA,
    LEFT_EVALUATED,
    LEFT_REASON_COUNT
} LeftReason;

/* Set `reading`, and zero the rest. */
typedef struct {
    Reading reading;
    Names files; /* to be read, in order */
    Names left_out[LEFT_REASON_COUNT];
    Names also_evaluated, held_out; /* of `files`: read all the same, with a warning */
    bool expanded;                  /* the user has not named each file */
} Selection;

/* `files` are all within `folder`, each sub-folder's together. */
Status selection_add_folder(Selection *selection, const char *folder, const Names *files);
void selection_add_matches(Selection *selection, const Names *files);
void selection_add_file(Selection *selection, const char *path);
/* Whether to read a member of an archive, as far as its name alone can say. */
bool selection_takes_member(Selection *selection, const char *archive, const char *member);

/* Says what is read, and what is left out. */
void selection_log(const Selection *selection, const char *label);
void selection_free(Selection *selection);
