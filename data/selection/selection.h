/* Which of the files that a user names are read. A folder gives one split, as the tool that wrote
 * it would; a folder or a pattern gives no file that an evaluation set has; and a file that is
 * named outright is always read. */
#pragma once

#include "data/selection/splits.h"

/* How a source is read. Zeroed, it is for training. */
typedef struct {
    DataSplit split;        /* the one that is wanted: SPLIT_TRAIN, or one that is held out */
    const Names *evaluated; /* the evaluation sets' files, or NULL; needed only while listing */
    /* For a run of data version 1, which must keep the samples that it began with: every file is
     * read, rows have no fields but their content, the tokenizer is its tokenizer.json alone, and
     * examples without a target are packed. */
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
    Names mixed;                    /* archives that have given several splits */
    bool expanded;                  /* the user has not named each file */
} Selection;

/* `files` are all within `folder`, each sub-folder's together. */
Status selection_add_folder(Selection *selection, const char *folder, const Names *files);
void selection_add_matches(Selection *selection, const Names *files);
void selection_add_file(Selection *selection, const char *path);

/* An archive is read as it comes, so each member is chosen by its own name. Set `name`. */
typedef struct {
    const char *name;
    unsigned taken; /* a bit for the split of each member that has been read */
} SelectedArchive;

bool selection_takes_member(Selection *selection, SelectedArchive *archive, const char *member);
/* After its last member: notes an archive that has given more than one split. */
void selection_end_archive(Selection *selection, const SelectedArchive *archive);

/* Says what is read, and what is left out. */
void selection_log(const Selection *selection, const char *label);
void selection_free(Selection *selection);
