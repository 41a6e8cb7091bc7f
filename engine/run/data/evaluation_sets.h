/* The data that a run is evaluated on: its validation sets, and then its test sets. */
#pragma once

#include "data/sampling/blend.h"

enum { MAX_EVALUATION_SETS = 64 }; /* that each flag gives */
enum { EVALUATION_KEY_BYTES = 64 };

/* Besides these, a split of the training data gives sets. */
typedef struct {
    Names validation, test; /* each [NAME=]PATH */
} EvaluationPaths;

typedef struct {
    char key[EVALUATION_KEY_BYTES];
    Part part;
    const char *path; /* as it was given; NULL for a part of the training data */
    Blend blend;
} EvaluationSet;

typedef struct {
    EvaluationSet *items;
    int count;
} EvaluationSets;

/* The PATH of [NAME=]PATH. */
const char *evaluation_set_path(const char *text);

/* Names the sets, and leaves their blends closed. Refuses too many, and two of one name. Close them
 * even if this fails. */
Status evaluation_sets_list(const EvaluationPaths *paths, const BlendSettings *training,
                            EvaluationSets *sets);
void evaluation_sets_close(EvaluationSets *sets);
/* Adds the files of the paths, as far as they can be listed. */
void evaluation_files(const EvaluationPaths *paths, TokenHints hints, bool legacy, Names *files);

Status evaluation_sets_cut(EvaluationSets *sets, RowShape shape);
bool evaluation_sets_have_validation(const EvaluationSets *sets);
bool evaluation_sets_mask_documents(const EvaluationSets *sets);
/* Says which files and examples they leave out. */
void evaluation_sets_log(const EvaluationSets *sets);
